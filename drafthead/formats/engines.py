"""Which engine loads which drafter, and the command that serves it. Nothing here needs PyTorch."""

import json
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from drafthead.runtime.errors import nearest, require

GGUF_FILE = "head.gguf"
TARGET_GGUF = "target.gguf"


@dataclass(frozen=True)
class Serving:
    """What a serving command is made of. To engines, DFlash with a Markov head is a kind of its own: `dspark`."""

    kind: str
    chain: int
    target: str
    head: str  # the exported folder, or its Hub id
    taps: tuple[int, ...] = ()
    target_gguf: str = TARGET_GGUF

    @property
    def has_weights(self) -> bool:
        return self.kind != "ngram"


@dataclass(frozen=True)
class ExportFormat:
    name: str  # as `--format` spells it
    title: str
    methods: Mapping[str, str]  # the kinds that it loads, each with the engine's own word for it
    words: Callable[[Serving, str], list[str]]  # of the command, given that word
    settings_file: tuple[str, Callable[[Serving, str], str]] | None = None  # its name, and what makes its text
    # The kinds whose reduced output layer it loads. For the others it scores the whole vocabulary with the target's.
    reduced_vocabulary: frozenset[str] = frozenset({"eagle3"})
    reads_gguf: bool = False

    def arguments(self, serving: Serving) -> list[str]:
        return self.words(serving, self.methods[serving.kind])

    def command(self, serving: Serving) -> str:
        return shlex.join(self.arguments(serving))

    def files(self, serving: Serving) -> dict[str, str]:
        """The text files that `command` expects beside the head."""
        if not self.settings_file:
            return {}
        name, text = self.settings_file
        return {name: text(serving, self.methods[serving.kind])}

    def script(self, serving: Serving) -> str:
        """`command`, after the lines that write its files."""
        lines = [
            f"printf '%s\\n' {shlex.join(text.splitlines())} > {shlex.quote(f'{serving.head}/{name}')}"
            for name, text in self.files(serving).items()
        ]
        return "\n".join([*lines, self.command(serving)])


def _vllm(serving: Serving, method: str) -> list[str]:
    drafter = {"model": serving.head} if serving.has_weights else {"prompt_lookup_min": 2, "prompt_lookup_max": 4}
    config = {"method": method, **drafter, "num_speculative_tokens": serving.chain}
    return ["vllm", "serve", serving.target, "--speculative-config", json.dumps(config)]


def _sglang(serving: Serving, method: str) -> list[str]:
    options: dict[str, object] = {"algorithm": method}
    if serving.has_weights:
        options["draft-model-path"] = serving.head
    if serving.kind == "dflash":
        options["dflash-block-size"] = serving.chain + 1
    elif serving.kind == "ngram":
        options["num-draft-tokens"] = serving.chain + 1
    elif serving.kind != "dspark":  # which takes its block from the head's configuration
        options |= {"num-steps": serving.chain, "eagle-topk": 1, "num-draft-tokens": serving.chain + 1}
    flags = [word for key, value in options.items() for word in (f"--speculative-{key}", str(value))]
    return ["python", "-m", "sglang.launch_server", "--model-path", serving.target, *flags]


def _trtllm_settings(serving: Serving, method: str) -> str:
    settings: dict[str, object] = {"decoding_type": method, "max_draft_len": serving.chain}
    if serving.has_weights:
        settings["speculative_model"] = serving.head
    if serving.kind == "eagle3" and serving.taps:  # it reads them from nowhere else, and counts layer outputs
        settings["eagle3_layers_to_capture"] = [tap - 1 for tap in serving.taps]
    return "speculative_config:\n" + "".join(f"  {key}: {json.dumps(value)}\n" for key, value in settings.items())


def _llamacpp(serving: Serving, method: str) -> list[str]:
    start = ["llama-server", "-m", serving.target_gguf, "--spec-type", method]
    if not serving.has_weights:
        return [*start, "--spec-ngram-simple-size-n", "2", "--spec-ngram-simple-size-m", str(serving.chain)]
    return [*start, "-md", f"{serving.head}/{GGUF_FILE}", "--spec-draft-n-max", str(serving.chain)]


def _modelfile(serving: Serving, _method: str) -> str:
    """Ollama resolves paths from the Modelfile's own folder."""
    path = f"./{TARGET_GGUF}" if serving.target_gguf == TARGET_GGUF else serving.target_gguf
    require(path.isprintable() and '"' not in path, f"A Modelfile cannot name {path!r}. Rename the file.")
    source = f'"{path}"' if " " in path else path
    return f"FROM {source}\nDRAFT ./{GGUF_FILE}\nPARAMETER draft_num_predict {serving.chain}\n"


def _tgi(serving: Serving, _method: str) -> list[str]:
    model = serving.head if serving.has_weights else serving.target  # a head's configuration names its target
    return ["text-generation-launcher", "--model-id", model, "--speculate", str(serving.chain)]


def _same(*kinds: str) -> dict[str, str]:
    return {kind: kind for kind in kinds}


_TAPPING = frozenset({"eagle3", "dflash", "dspark"})
_ALL = (
    ExportFormat(
        "vllm",
        "vLLM",
        _same("eagle3", "eagle", "medusa", "dflash", "dspark", "draft_model", "ngram"),
        _vllm,
        reduced_vocabulary=frozenset({"eagle3", "dspark"}),  # DFlash goes as its authors write it, for any release
    ),
    ExportFormat(
        "sglang",
        "SGLang",
        {kind: kind.upper() for kind in ("eagle3", "eagle", "dflash", "dspark", "ngram")}
        | {"draft_model": "STANDALONE"},
        _sglang,
    ),
    ExportFormat(
        "trtllm",
        "TensorRT-LLM",
        {"eagle3": "Eagle3", "dflash": "DFlash", "dspark": "DSpark", "draft_model": "Draft_Target", "ngram": "NGram"},
        lambda serving, _: ["trtllm-serve", serving.target, "--config", f"{serving.head}/spec.yaml"],
        settings_file=("spec.yaml", _trtllm_settings),
    ),
    ExportFormat(
        "llamacpp",
        "llama.cpp",
        {kind: f"draft-{kind}" for kind in ("eagle3", "dflash", "dspark")}
        | {"draft_model": "draft-simple", "ngram": "ngram-simple"},
        _llamacpp,
        reduced_vocabulary=_TAPPING,
        reads_gguf=True,
    ),
    ExportFormat(
        "ollama",
        "Ollama",
        _same("dflash"),
        lambda serving, _: ["ollama", "create", "drafted", "-f", f"{serving.head}/Modelfile"],
        settings_file=("Modelfile", _modelfile),
        reads_gguf=True,
    ),
    ExportFormat(
        "speculators",
        "speculators",
        _same("eagle3", "dflash", "dspark"),
        _vllm,  # `vllm serve HEAD` alone would do, but only for a target on the Hub
        reduced_vocabulary=_TAPPING,
    ),
    ExportFormat("tgi", "TGI", _same("medusa", "ngram"), _tgi),
)
ENGINES = {engine.name: engine for engine in _ALL}


def find_engine(name: str) -> ExportFormat:
    """By the format's name or the engine's own, in any letter case."""
    known = ENGINES | {engine.title.lower(): engine for engine in _ALL}
    wanted, advice = name.strip().lower(), f"Use one of: {', '.join(ENGINES)}."
    require(
        not any(word in wanted for word in ("deepspeed", "fastgen", "mii")),
        f"DeepSpeed-FastGen has no speculative decoding, so it loads no head. {advice}",
    )
    guess = nearest(wanted, ENGINES)
    require(wanted in known, f"Unknown format {name!r}. {f'Did you mean {guess}? ' if guess else ''}{advice}")
    return known[wanted]
