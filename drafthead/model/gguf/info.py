"""The `ModelInfo` of a GGUF file."""

import hashlib
import math
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from drafthead.kernels.quantized import KERNEL_KINDS
from drafthead.model import hub
from drafthead.model.adapter import Files
from drafthead.model.device import dtype_name
from drafthead.model.generation_settings import GenerationSettings
from drafthead.model.gguf.configuration import read_config
from drafthead.model.gguf.reader import StoredTensor, read_gguf
from drafthead.model.gguf.source import GgufSource, locate
from drafthead.model.gguf.tokenizer import Vocabulary
from drafthead.model.gguf.weights import FLOAT_TYPES, GgufWeights
from drafthead.model.identity import TargetIdentity, norms_hash
from drafthead.model.info import ModelInfo
from drafthead.model.stored_model import StoredModel
from drafthead.runtime.errors import require
from drafthead.runtime.hashing import digest, file_digest, file_version, is_settled
from drafthead.runtime.memo import Memo
from drafthead.runtime.progress import warn

_SAMPLED_BYTES = 4096  # of each tensor, for the quick hash
_LONGEST_SYSTEM_PROMPT = 1 << 20


class GgufInfo(ModelInfo):
    """Its `folder` is the file itself, so that no checkpoint beside the file is taken for a part of it."""

    gguf: GgufSource

    def __init__(self, name: str, role: str = "target", tokenizer: Any = None) -> None:
        self.name, self.role, self.adapter, subject = name, role, None, f"The {role} {name}"
        self.gguf = locate(name, role)
        self.folder, self.revision = self.gguf.path, self.gguf.revision
        self.base = Files(name, self.folder, self.revision)
        with self.reading("GGUF file"):
            self._contents = contents = read_gguf(self.gguf.path)
            require(contents.tensors, f"{subject} holds no weights. Name the model's own file.")
            config = read_config(contents, subject)
            self._vocabulary = vocabulary = Vocabulary(contents.metadata, config.vocab_size, subject)
            config.bos_token_id, config.eos_token_id = vocabulary.token("bos"), vocabulary.token("eos")
            suppressed = contents.metadata.get("tokenizer.ggml.suppress_tokens")
            settings = GenerationConfig(eos_token_id=vocabulary.end_tokens, suppress_tokens=suppressed)
            self.generation = GenerationSettings.of(settings, "GGUF metadata")
            self.weight_files, self.weights = contents.paths, GgufWeights(contents.tensors, config, subject)
        self._describe(config, tokenizer)
        self._has_given_tokenizer = tokenizer is not None
        kinds = {tensor.kind for tensor in contents.tensors.values()}
        self.is_quantized = not kinds <= FLOAT_TYPES.keys()
        # Only float32 holds the numbers of a block format, or those of both 16-bit types.
        narrow = {FLOAT_TYPES.get(kind) for kind in kinds} - {torch.float32}
        self.stored_dtype = narrow.pop() if len(narrow) == 1 and not self.is_quantized else torch.float32
        self._warn_of_ollama_settings()

    @property
    def license(self) -> str | None:
        return hub.known_license(self._contents.metadata.get("general.license"))

    @cached_property
    def widened_tensors(self) -> list[StoredTensor]:
        """Those of a type that the kernels do not read. An embedding is only looked up, unless it is tied."""
        looked_up = None if self.config.tie_word_embeddings else "token_embd.weight"
        tensors = self._contents.tensors.items()
        return [tensor for name, tensor in tensors if int(tensor.kind) not in KERNEL_KINDS and name != looked_up]

    @property
    def packed_bytes(self) -> int:
        return self.file_bytes + sum(4 * math.prod(tensor.shape) - tensor.size for tensor in self.widened_tensors)

    def stored_model(self, dtype: torch.dtype) -> StoredModel:
        return StoredModel(self.config, partial(self.weights.stored, dtype=dtype), self.weights.input_orders)

    def check_dtype(self, dtype: torch.dtype) -> None:
        require(
            dtype == torch.float32 or not self.is_quantized,
            f"The {self.role} {self.name} is quantized, and {dtype_name(dtype)} would round its weights again. Use the "
            "dtype auto, or the original checkpoint, which takes no more memory than this one would in 16 bits.",
        )

    def _warn_of_ollama_settings(self) -> None:
        """Ollama has a template of its own, in Go's language, and keeps a system prompt and messages beside it."""
        layers, template = (
            self.gguf.ollama_layers or {},
            str(self._contents.metadata.get("tokenizer.chat_template", "")),
        )
        if "template" in layers and not template:
            warn(
                f"{self.name} has its chat template only in Ollama's form, so prompts are continued as plain text. "
                "Give a Jinja template as the template argument chat_template."
            )
        system = ""
        with suppress(KeyError, OSError), layers["system"].open(errors="replace") as file:
            system = file.read(_LONGEST_SYSTEM_PROMPT).strip()
        if system not in template or "messages" in layers:
            warn(f"The SYSTEM and MESSAGE lines of {self.name} are not applied. Put them in your own messages.")

    @cached_property
    def tokenizer(self) -> Any:
        with self.reading("tokenizer"):
            return self._vocabulary.tokenizer()

    @cached_property
    def tokenizer_hash(self) -> str:
        """Asking the tokenizer for its vocabulary would take longer than building it."""
        return digest(self.tokenizer.get_vocab() if self._has_given_tokenizer else self._vocabulary.ids)

    @cached_property
    def identity(self) -> TargetIdentity:
        """The hashes are of the stored bytes, so each quantization has its own."""
        with self.reading("weights"):
            sampled = {
                name: hashlib.sha256(tensor.rows().blocks.flatten()[:_SAMPLED_BYTES].numpy().data).hexdigest()
                for name, tensor in self._contents.tensors.items()
            }
            files = [_file_hash(path) for path in self.weight_files]
        return self._identity(self.gguf.public_name, self.revision, digest(sampled), digest(files))

    @cached_property
    def norms_hash(self) -> str | None:
        names = (f"model.layers.{layer}.input_layernorm.weight" for layer in range(self.config.num_hidden_layers))
        with self.reading("weights"):
            return norms_hash([self.weights.widened(name) for name in names])

    def _stored_settings(self) -> dict[str, Any]:
        prefixes = (f"{self._contents.metadata['general.architecture']}.", "tokenizer.ggml.")
        return {key: value for key, value in self._contents.metadata.items() if key.startswith(prefixes)}


def _file_hash(path: Path) -> str:
    if not is_settled(path):
        return file_digest(path)
    return Memo("gguf", str(path.resolve()), file_version(path)).get(partial(file_digest, path))
