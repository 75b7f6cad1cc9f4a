"""The serving engines that drafthead exports for, and the command that starts each with a drafter.

The command line imports this module for its help text, so it must not import PyTorch.
"""

import json
import math
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from drafthead.model.gguf.names import OLLAMA, hub_file
from drafthead.runtime.errors import nearest, require

WEIGHTS, TGI_WEIGHTS, GGUF_FILE = "model.safetensors", "medusa_lm_head.safetensors", "head.gguf"
TARGET_GGUF = "target.gguf"
_OLLAMA_MODEL = "drafted"
_SAME_SIZES = "An EAGLE-3 head gets the target's sizes with head.copying=false."
_SGLANG_MEMORY_SHARE = 0.8  # of a GPU, for weights and KV cache; SGLang works its own out, and gives an H100 up to 0.87

Options = Mapping[str, object]


@dataclass(frozen=True)
class Method:
    """A speculative decoding method as engines know it. Every mapping and tuple here holds `--format` names."""

    name: str
    engine_names: Mapping[str, str]  # the engines that load it, each with its own name for the method
    options: Mapping[str, Callable[["ServingConfig"], Options]] = field(default_factory=dict)  # if not the usual ones
    reduced_vocabulary: tuple[str, ...] = ()  # the engines that an export keeps to its draft vocabulary
    loads_unexported: bool = False  # vLLM and SGLang load drafthead's own layout of it
    # A variant of another method has these three: that method, a description, and the setting that removes the variant.
    variant: tuple["Method", str, str] | None = None
    in_target: bool = False  # its weights are in the target's checkpoint, so an export is a whole model


NGRAM = Method(
    "ngram",
    {"vllm": "ngram", "sglang": "NGRAM", "trtllm": "NGram", "llamacpp": "ngram-simple", "tgi": "ngram"},
    options={"sglang": lambda serving: {"speculative-num-draft-tokens": serving.chain + 1}},
)
OWN_MTP = Method("own_mtp", {"vllm": "mtp", "sglang": "NEXTN", "trtllm": "MTP"}, in_target=True)


@dataclass(frozen=True)
class CacheFit:
    """How a drafter's KV cache departs from what engines expect: layers that are shaped like the target's."""

    overrun: float = 1.0  # the size of both models' caches together, over the expected size
    other_head_size: bool = False
    # The drafter's layers are the rarest in shape, and the target mixes full attention with layers of these kinds.
    beside_windows: bool = False
    beside_recurrence: bool = False
    target_is_recurrent: bool = False


@dataclass(frozen=True)
class ServingConfig:
    """Everything that goes into a serving command."""

    method: Method
    chain: int  # draft tokens per round
    target: str
    head: str  # the exported folder, or its Hub id
    taps: tuple[int, ...] = ()
    target_gguf: str = TARGET_GGUF
    cache: CacheFit = CacheFit()
    shared: bool = False  # other people will get the files and the command
    window: int | None = None  # the sliding window of an autoregressive head

    @property
    def has_weights(self) -> bool:
        return self.method is not NGRAM and not self.method.in_target

    def options(self, engine: str, usual: Options) -> Options:
        return self.method.options[engine](self) if engine in self.method.options else usual


@dataclass(frozen=True)
class ExportFormat:
    name: str  # the value of `--format`
    title: str
    arguments: Callable[[ServingConfig], list[str]]  # builds the command line that takes the drafter
    settings_file: tuple[str, Callable[[ServingConfig], str]] | None = None  # its name, and what builds its text
    weights_file: str = WEIGHTS
    before: Callable[[ServingConfig], list[str]] = lambda _: []  # builds a command line that must run first
    after: tuple[str, ...] = ()  # the command line that serves, if `arguments` only installs
    needs_tokenizer: bool = False  # it looks for the target's tokenizer and chat template in the head's folder
    warnings: Callable[[ServingConfig], list[str]] = lambda _: []

    @property
    def reads_gguf(self) -> bool:
        return self.weights_file == GGUF_FILE

    def loads(self, method: Method) -> bool:
        return self.name in method.engine_names

    def command(self, serving: ServingConfig) -> str:
        """One shell line that serves the export."""
        steps = self.before(serving), self.arguments(serving), self.after
        return " && ".join(shlex.join(step) for step in steps if step)

    def files(self, serving: ServingConfig) -> dict[str, str]:
        """The text files that `command` expects beside the head, by name."""
        return {self.settings_file[0]: self.settings_file[1](serving)} if self.settings_file else {}

    def script(self, serving: ServingConfig) -> str:
        """Shell lines that write `files` and then run `command`."""
        lines = [
            f"printf '%s\\n' {shlex.join(text.splitlines())} > {shlex.quote(f'{serving.head}/{name}')}"
            for name, text in self.files(serving).items()
        ]
        return "\n".join([*lines, self.command(serving)])

    @property
    def folder(self) -> str:
        """Where the commands in reports and cards keep an export."""
        return f"head-{self.name}"

    def export_script(self, serving: ServingConfig, target: str | None) -> str:
        """Shell lines that export `serving.head` and serve the result. Give `target` if the head does not name it."""
        export = ["drafthead", "export", serving.head, "--format", self.name, "--out", self.folder]
        export += [*(["--target", target] if target else []), "--chain", str(serving.chain)]
        model = self.folder if serving.method.in_target else serving.target
        return f"{shlex.join(export)}\n{self.command(replace(serving, head=self.folder, target=model))}"


def _vllm(serving: ServingConfig) -> list[str]:
    lookup = {"prompt_lookup_min": 2, "prompt_lookup_max": 4} if serving.method is NGRAM else {}
    drafter = {"model": serving.head} if serving.has_weights else lookup
    config = {"method": serving.method.engine_names["vllm"], **drafter, "num_speculative_tokens": serving.chain}
    # vLLM's cache groups are as small as its rarest shape of layer, and each group costs it work in every step.
    # An autoregressive head's layers must also share one group. A recurrent target cannot do without groups.
    is_split = serving.cache.beside_windows or (serving.window and not serving.cache.target_is_recurrent)
    one_group = ["--disable-hybrid-kv-cache-manager"] if is_split else []
    return ["vllm", "serve", serving.target, "--speculative-config", json.dumps(config), *one_group]


def _vllm_warnings(serving: ServingConfig) -> list[str]:
    cause = "This drafter's attention has other sizes than the target's, so vLLM"
    if serving.cache.beside_recurrence:
        return [f"{cause} splits the KV cache into many groups, and each costs it work in every step. {_SAME_SIZES}"]
    if serving.cache.beside_windows:
        cost = "The command prevents that, but the sliding-window layers then keep every token."
        return [f"{cause} would split the KV cache into many groups. {cost} {_SAME_SIZES}"]
    return []


def _sglang(serving: ServingConfig) -> list[str]:
    options: dict[str, object] = {"speculative-algorithm": serving.method.engine_names["sglang"]}
    if serving.has_weights:
        options["speculative-draft-model-path"] = serving.head
    options |= serving.options("sglang", sglang_autoregressive(serving))
    flags = [word for key, value in options.items() for word in (f"--{key}", str(value))]
    return ["sglang", "serve", "--model-path", serving.target, *flags]


def sglang_autoregressive(serving: ServingConfig) -> Options:
    options: dict[str, object] = {
        "speculative-num-steps": serving.chain,
        "speculative-eagle-topk": 1,
        "speculative-num-draft-tokens": serving.chain + 1,  # it counts the root
    }
    # SGLang counts the tokens that fit its share of the GPU as if this drafter's layers were shaped like the target's.
    if serving.cache.overrun > 1:
        options["mem-fraction-static"] = math.floor(100 * _SGLANG_MEMORY_SHARE / serving.cache.overrun) / 100
    return options


def _trtllm(serving: ServingConfig) -> list[str]:
    return ["trtllm-serve", serving.target, "--config", f"{serving.head}/spec.yaml"]


def _trtllm_warnings(serving: ServingConfig) -> list[str]:
    problem = "Leave enable_attention_dp off: with it, TensorRT-LLM gives this drafter's cache the target's head size."
    return [f"{problem} {_SAME_SIZES}"] if serving.cache.other_head_size else []


def _trtllm_settings(serving: ServingConfig) -> str:
    settings = {"decoding_type": serving.method.engine_names["trtllm"], "max_draft_len": serving.chain}
    if serving.has_weights:
        settings["speculative_model"] = serving.head
    settings |= serving.options("trtllm", {})
    return "speculative_config:\n" + "".join(f"  {key}: {json.dumps(value)}\n" for key, value in settings.items())


def _llamacpp(serving: ServingConfig) -> list[str]:
    start = [
        "llama-server",
        *_llamacpp_model(serving.target_gguf),
        "--spec-type",
        serving.method.engine_names["llamacpp"],
    ]
    if not serving.has_weights:
        return [*start, "--spec-ngram-simple-size-n", "2", "--spec-ngram-simple-size-m", str(serving.chain)]
    return [*start, "-md", f"{serving.head}/{GGUF_FILE}", "--spec-draft-n-max", str(serving.chain)]


def _llamacpp_model(name: str) -> list[str]:
    if not (on_hub := hub_file(name)):
        return ["-m", TARGET_GGUF if name.startswith(OLLAMA) else name]
    return ["-hf", on_hub[0], "-hff", on_hub[1]] if name.endswith(".gguf") else ["-hf", name]


def _ollama(serving: ServingConfig) -> list[str]:
    return ["ollama", "create", _OLLAMA_MODEL, "-f", f"{serving.head}/Modelfile"]


def _modelfile(serving: ServingConfig) -> str:
    """Ollama resolves relative paths from the Modelfile's own folder."""
    path = serving.target_gguf
    if path.startswith(OLLAMA) or hub_file(path):
        path = path.removeprefix(OLLAMA) if path.startswith(OLLAMA) else f"hf.co/{path}"
    elif "/" not in path:
        path = f"./{path}"
    require(path.isprintable() and '"' not in path, f"A Modelfile cannot name {path!r}. Rename the file.")
    source = f'"{path}"' if " " in path else path
    return f"FROM {source}\nDRAFT ./{GGUF_FILE}\nPARAMETER draft_num_predict {serving.chain}\n"


def _tgi(serving: ServingConfig) -> list[str]:
    model = serving.head if serving.has_weights else serving.target  # a head's configuration names its target
    return ["text-generation-launcher", "--model-id", model, "--speculate", str(serving.chain)]


def _tgi_download(serving: ServingConfig) -> list[str]:
    """The launcher takes a head's weights for the model's, and so would not download the target."""
    return ["text-generation-server", "download-weights", serving.target] if serving.has_weights else []


ENGINES = {
    engine.name: engine
    for engine in (
        ExportFormat("vllm", "vLLM", _vllm, warnings=_vllm_warnings),
        ExportFormat("sglang", "SGLang", _sglang),
        ExportFormat("trtllm", "TensorRT-LLM", _trtllm, ("spec.yaml", _trtllm_settings), warnings=_trtllm_warnings),
        ExportFormat("llamacpp", "llama.cpp", _llamacpp, weights_file=GGUF_FILE),
        ExportFormat(
            "ollama", "Ollama", _ollama, ("Modelfile", _modelfile), GGUF_FILE, after=("ollama", "run", _OLLAMA_MODEL)
        ),
        ExportFormat("speculators", "speculators", _vllm, warnings=_vllm_warnings),  # a layout that vLLM serves
        ExportFormat("tgi", "TGI", _tgi, weights_file=TGI_WEIGHTS, before=_tgi_download, needs_tokenizer=True),
    )
}
ALL_BUT_GGUF = tuple(name for name, engine in ENGINES.items() if not engine.reads_gguf)


def find_engine(name: str) -> ExportFormat:
    """Look up an engine by its `--format` name or its title, in any letter case."""
    known = ENGINES | {engine.title.lower(): engine for engine in ENGINES.values()}
    wanted, advice = name.strip().lower(), f"Use one of: {', '.join(ENGINES)}."
    require(
        not any(word in wanted for word in ("deepspeed", "fastgen", "mii")),
        f"DeepSpeed-FastGen has no speculative decoding, so it loads no head. {advice}",
    )
    guess = nearest(wanted, ENGINES)
    require(wanted in known, f"Unknown format {name!r}. {f'Did you mean {guess}? ' if guess else ''}{advice}")
    return known[wanted]
