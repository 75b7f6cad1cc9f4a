"""All that is known of a model without loading its weights, which is enough to refuse bad input within seconds."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers import AutoConfig, AutoTokenizer

from drafthead.chat.chat import Chat
from drafthead.chat.processor import Processor, load_processor
from drafthead.model import hub
from drafthead.model.adapter import locate_parts
from drafthead.model.architecture import cache_obstacle, tree_obstacle, usable_context
from drafthead.model.generation_settings import GenerationSettings
from drafthead.model.gguf.source import GgufSource, names_gguf
from drafthead.model.identity import TargetIdentity, first_row_hashes, full_hashes, norms_hash, stored_norms
from drafthead.model.stock_code import stock_memo
from drafthead.model.wrapper import auto_class, model_class, text_writing_config, wrapper_class
from drafthead.runtime.errors import InputError, RunError, first_line, require
from drafthead.runtime.files import read_json
from drafthead.runtime.hashing import digest
from drafthead.runtime.memory import is_out_of_memory

T = TypeVar("T")

_SIZES = ("hidden_size", "num_hidden_layers", "vocab_size")


class ModelInfo:
    """A model's files, configuration, tokenizer and hashes. `role` is what error messages call the model."""

    # These differ only for a model that the caller has loaded.
    device: torch.device | None = None  # where its weights already are
    customization: str | None = None  # what it computes beyond its configuration, such as a hook
    quantization: Mapping[str, Any] = {}  # what the files state; a loaded model's is applied already
    has_exact_identity = True  # whether another identity proves other weights

    gguf: GgufSource | None = None  # where its file is, if it is in that format

    def __new__(cls, name: object = None, *_: Any, **__: Any) -> "ModelInfo":
        """As with `pathlib.Path`, the result may be of a subclass: the name of a GGUF model gives a `GgufInfo`."""
        if cls is ModelInfo and isinstance(name, str) and names_gguf(name):
            from drafthead.model.gguf.info import GgufInfo  # it extends this class

            return super().__new__(GgufInfo)
        return super().__new__(cls)

    def __init__(self, name: str, role: str = "target", tokenizer: Any = None) -> None:
        """A `tokenizer` takes the place of the one in the model's files."""
        self.name, self.role = name, role
        self.base, self.adapter = locate_parts(name, role)
        self.folder, self.revision = self.base.folder, self.base.revision
        require(
            (self.folder / "config.json").is_file(),
            f"The {role} {name} has no config.json. Name a model in the transformers format, or a GGUF file: "
            "FILE.gguf, or OWNER/NAME:QUANT on the Hub.",
        )
        with self.reading("configuration"):
            full_config = text_writing_config(AutoConfig.from_pretrained(self.folder, trust_remote_code=False))
        self._describe(full_config, tokenizer)
        with self.reading("quantization settings"):
            self.quantization = self._read_quantization()
        self.is_quantized = bool(self.quantization)
        require(
            not (self.adapter and self.is_quantized),
            f"The base of the {role} {name} is quantized, so an adapter cannot be merged into it. "
            "Name the unquantized model: BASE+ADAPTER.",
        )
        self.stored_dtype: torch.dtype | None = full_config.dtype or self.config.dtype
        with self.reading("generation settings"):
            self.generation = GenerationSettings.read(self._folder_with("generation_config.json"), full_config)

    def _read_quantization(self) -> dict[str, Any]:
        """The `quantization_config`, from wherever vLLM would take it. It is empty for a model that has none."""
        for key in ("quantization_config", "compression_config"):
            if stated := getattr(self.full_config, key, None) or getattr(self.config, key, None):
                return dict(stated)
        file = self.folder / "hf_quant_config.json"  # older releases of ModelOpt write nothing into config.json
        stated = read_json(file, "quantization settings").get("quantization", {}) if file.is_file() else {}
        return {"quant_method": "modelopt", **stated} if stated.get("quant_algo") else {}

    def _describe(self, full_config: Any, tokenizer: Any) -> None:
        require(
            not getattr(full_config, "is_encoder_decoder", False),
            f"The {self.role} {self.name} is an encoder-decoder, not a causal language model. Use one that continues "
            "its prompt.",
        )
        require(
            auto_class(full_config),
            f"The {self.role} {self.name} is a {full_config.model_type} model, not a causal language model.",
        )
        self.full_config = full_config  # it differs from `config` if the language model is part of a larger one
        self.config = full_config.get_text_config(decoder=True)
        unstated = [key for key in _SIZES if not isinstance(getattr(self.config, key, None), int)]
        require(
            not unstated,
            f"The {self.role} {self.name} is not one stack of layers: its configuration has no "
            f"{' or '.join(unstated)}. Use another {self.role}.",
        )
        with self.reading("configuration"):
            self.context = self._remembered("context", lambda: usable_context(self.config))
        if tokenizer is not None:
            require(
                tokenizer.vocab_size <= self.config.vocab_size,
                f"The tokenizer has {tokenizer.vocab_size:,} tokens, and the {self.role} {self.name} only "
                f"{self.config.vocab_size:,}. Give the model's own tokenizer.",
            )
            self.tokenizer = tokenizer

    @cached_property
    def cache_obstacle(self) -> str | None:
        """Why each pass must read the whole text, if it must. The probe at load may find a reason too."""
        with self.reading("architecture"):
            return self._remembered("cache", lambda: cache_obstacle(model_class(self.full_config)))

    @cached_property
    def tree_obstacle(self) -> str | None:
        """Why it cannot verify a tree, if it cannot. The probe at load may find a reason too."""
        with self.reading("architecture"):
            return self.cache_obstacle or self._remembered(
                "tree", lambda: tree_obstacle(self.config, model_class(self.full_config))
            )

    def _remembered(self, fact: str, find: Callable[[], T]) -> T:
        """A fact that follows from the configuration and the modelling code, which need not be imported again."""
        memo = stock_memo("architecture", [fact, self.full_config.to_json_string(use_diff=False)])
        return memo.get(lambda: [find()])[0] if memo else find()

    @property
    def chains_only(self) -> bool:
        return self.tree_obstacle is not None

    def check_dtype(self, dtype: torch.dtype) -> None:
        """Refuse a dtype that would round quantized weights a second time."""

    def release(self) -> None:
        """Let go of a model that the caller has loaded, so that its memory is freed once the caller drops it too."""

    def check_unchanged(self) -> None:
        """Refuse a model that the caller has loaded and then changed, since a backend holds copies of some weights."""

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """Many chat models name the end of a turn only in their tokenizer. vLLM and SGLang stop there too."""
        token = self.tokenizer.eos_token_id
        is_writable = token is not None and token < self.config.vocab_size
        return self.generation.end_tokens | ({token} if is_writable else set())

    @cached_property
    def tokenizer(self) -> Any:
        with self.reading("tokenizer"):
            folder = self._folder_with("tokenizer_config.json")
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # With no tokenizer files, transformers builds one that holds the special tokens alone.
        require(
            len(tokenizer) > len(tokenizer.added_tokens_decoder) + 1,
            f"The {self.role} {self.name} has no tokenizer files. Save its tokenizer into the same folder.",
        )
        # A wrapper may keep its template among the files of its processor alone.
        if not tokenizer.chat_template and (file := folder / "chat_template.json").is_file():
            tokenizer.chat_template = read_json(file, "chat template").get("chat_template")
        return tokenizer

    def _folder_with(self, file: str) -> Path:
        """An adapter's copy of a file wins over its base's, since fine-tuning may change the template or end tokens."""
        own = self.adapter and self.adapter.files.folder
        return own if own and (own / file).is_file() else self.folder

    def chat(self, template_args: Mapping[str, Any] | None = None) -> Chat:
        return Chat(self.tokenizer, self.end_tokens, template_args or {}, self.processor)

    @cached_property
    def processor(self) -> Processor:
        return Processor(self._load_processor, is_expected=bool(wrapper_class(self.full_config)))

    def _load_processor(self) -> Any:
        require(self.processor.is_expected, "The target reads only text, so it takes no images.")
        with self.reading("processor"):
            processor = load_processor(self._folder_with("tokenizer_config.json"), self.full_config)
        require(
            getattr(processor, "image_processor", None) and isinstance(getattr(processor, "image_token", None), str),
            "The target has no processor that gives an image tokens, so it takes no images. If it is a vision model, "
            "save its processor into the same folder.",
        )
        return processor

    @cached_property
    def weight_files(self) -> list[Path]:
        """The safetensors files. For a model on the Hub, reading this downloads them."""
        if self.revision:
            hub.download_weights(self.base.name, self.role, self.revision)
        files = hub.weight_files_in(self.folder)
        require(
            files,
            f"The {self.role} {self.name} has no model.safetensors. Pickled weights can run code, so they are "
            "not read: load the model yourself and write it out with save_pretrained.",
        )
        # transformers unpickles a file that the configuration or a shard index names, even if told to use safetensors.
        named = [read_json(self.folder / "config.json", "configuration").get("transformers_weights")]
        for index in self.folder.glob("*.safetensors.index.json"):
            with self.reading("shard index"):
                named += read_json(index, "shard index")["weight_map"].values()
        for file in filter(None, named):
            require(
                str(file).endswith((".safetensors", ".safetensors.index.json")) and "/" not in str(file),
                f"The {self.role} {self.name} keeps weights in {file}. Pickled weights can run code, so only "
                "safetensors files beside its config.json are read.",
            )
        return files

    @property
    def file_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.weight_files)

    @property
    def packed_bytes(self) -> int:
        """The memory of its weights on the CPU's kernels."""
        return self.file_bytes

    @cached_property
    def identity(self) -> TargetIdentity:
        named, files = self.adapter.named if self.adapter else [self.base], self.weight_files
        with self.reading("weights"):
            first_rows, everything = first_row_hashes(files), full_hashes(files)
        adapter = [self.adapter.fingerprint()] if self.adapter else []
        return self._identity(
            "+".join(part.public_name for part in named),
            named[-1].revision if all(part.revision for part in named) else None,
            digest(first_rows, *adapter),
            digest(everything, *adapter, self.adapter and self.adapter.settings),
        )

    def _identity(self, name: str, revision: str | None, weights: str, all_weights: str) -> TargetIdentity:
        return TargetIdentity(
            name=name,
            revision=revision,
            model_type=self.config.model_type,
            hidden_size=self.config.hidden_size,
            layers=self.config.num_hidden_layers,
            vocab_size=self.config.vocab_size,
            tokenizer=self.tokenizer_hash,
            weights=weights,
            all_weights=all_weights,
        )

    @property
    def license(self) -> str | None:
        return hub.license_of(*self.base)

    @cached_property
    def norms_hash(self) -> str | None:
        """It is the same for a checkpoint and for all its GGUF files, since those do not quantize a norm's gains."""
        files = self.weight_files
        with self.reading("weights"):
            return norms_hash(stored_norms(files, self.config.num_hidden_layers, self.config.hidden_size))

    @cached_property
    def tokenizer_hash(self) -> str:
        return digest(self.tokenizer.get_vocab())

    def output_hashes(self) -> dict[str, Any]:
        """Hashes of all that decides what the target writes, each under the name that a message gives it."""
        return self.basic_output_hashes() | {
            "the target's weights in full": self.identity.all_weights,
            "the target's generation settings": digest(self.generation.describe(), sorted(self.end_tokens)),
        }

    def basic_output_hashes(self) -> dict[str, str]:
        """The hashes that every stored record has. Stored names are derived from them, so they must not change."""
        settings = self._stored_settings()
        return {
            "the target's weights": self.identity.weights,
            "the target's configuration": digest(
                settings, sorted(self.generation.end_tokens), self.generation.repetition_penalty
            ),
            "the target's tokenizer": self.tokenizer_hash,
            "the target's chat template": digest(self.tokenizer.chat_template),
        }

    def _stored_settings(self) -> dict[str, Any]:
        return read_json(self.folder / "config.json", "configuration")

    @cached_property
    def fingerprint(self) -> str:
        """Replies and features are reused only under the fingerprint that they were made with."""
        return digest(self.output_hashes())

    @contextmanager
    def reading(self, part: str) -> Iterator[None]:
        """Turn a failure to read a part of the model into an InputError. transformers raises errors of any type."""
        try:
            yield
        except (InputError, RunError):
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise
            if "trust_remote_code" in str(error):
                raise InputError(
                    f"The {self.role} {self.name} needs code from its own repository, which drafthead never "
                    "runs. Use a model that transformers itself supports."
                ) from error
            raise InputError(f"Cannot read the {part} of the {self.role} {self.name}: {first_line(error)}.") from error
