"""What an engine cannot represent. It would often load all the same, and only accept fewer drafts."""

from collections.abc import Iterator
from typing import NamedTuple

from drafthead.formats.engines import ENGINES, ExportFormat
from drafthead.formats.weights import are_copies, output_rows_of
from drafthead.heads.base import Head, HeadSettings, TapSettings, default_taps
from drafthead.heads.dflash import DFlashSettings
from drafthead.heads.eagle import EagleSettings
from drafthead.heads.eagle3 import Eagle3Settings
from drafthead.heads.medusa import MedusaSettings
from drafthead.heads.shape import HeadShape
from drafthead.model.info import ModelInfo
from drafthead.runtime.errors import InputError, require

_ALL_BUT_LLAMA_CPP = tuple(name for name, engine in ENGINES.items() if not engine.reads_gguf)
_YARN_IN_GGUF = {"rope_type", "rope_theta", "factor", "original_max_position_embeddings"}
_YARN_IN_GGUF |= {"beta_fast", "beta_slow", "truncate"}


class _Trait(NamedTuple):
    present: object
    engines: tuple[str, ...]  # those that can represent it
    what: str
    setting: str


def engine_kind(settings: HeadSettings) -> str:
    return "dspark" if isinstance(settings, DFlashSettings) and settings.markov_rank else settings.type


def check_method(engine: ExportFormat, kind: str) -> None:
    if kind in engine.methods:
        return
    takers = ", ".join(other.name for other in ENGINES.values() if kind in other.methods)
    elsewhere = f"Export it for {takers}" if takers else "No engine does for such a target: decode with drafthead"
    if kind == "dspark" and "dflash" in engine.methods:
        what, setting = "DFlash with a Markov head (DSpark)", "head.markov_rank=0"
    else:
        what, setting = f"a head of type {kind}", f"head.type={next(iter(engine.methods))}"
    raise InputError(f"{engine.title} cannot load {what}. {elsewhere}, or train one with {setting}.")


def check_portable(engine: ExportFormat, settings: HeadSettings, shape: HeadShape, target_type: str) -> None:
    check_method(engine, engine_kind(settings))
    lost = [
        trait for trait in _traits(settings, shape, target_type) if trait.present and engine.name not in trait.engines
    ]
    fixes = " and ".join(dict.fromkeys(trait.setting for trait in lost))
    require(
        not lost,
        f"{engine.title} cannot represent {' or '.join(trait.what for trait in lost)}. "
        f"Train the head with {fixes}, or choose another format.",
    )


def borrows_output(engine: ExportFormat, settings: HeadSettings, shape: HeadShape) -> bool:
    """Whether the export leaves the output layer out, for the engine to use the target's."""
    kind, is_whole = engine_kind(settings), shape.draft_vocab_size == shape.vocab_size
    has_own = kind == "eagle3" or (isinstance(settings, MedusaSettings) and settings.own_outputs)
    return not has_own and (is_whole or kind not in engine.reduced_vocabulary)


def check_output_layer(engine: ExportFormat, head: Head, model_info: ModelInfo) -> None:
    """For a head that began elsewhere. Ours take their output rows from the target and never train them."""
    if borrows_output(engine, head.settings, head.shape):
        require(
            are_copies(head.lm_head.weight, output_rows_of(model_info)[head.vocabulary], up_to_scale=True),
            f"{engine.title} would use the target's output layer, and this head has another in its lm_head. "
            "Train one with no head.init, or choose another format.",
        )


def vocabulary_warning(engine: ExportFormat, settings: HeadSettings, shape: HeadShape) -> str | None:
    """A note for the user, if the engine will score tokens that the head was not trained to rank."""
    kind = engine_kind(settings)
    if shape.draft_vocab_size == shape.vocab_size or not borrows_output(engine, settings, shape):
        return None
    return (
        f"{engine.title} has no reduced vocabulary for {kind}: it scores all {shape.vocab_size:,} tokens with the "
        f"target's output layer, and the head learnt to rank {shape.draft_vocab_size:,}. Acceptance may differ: run "
        f"`drafthead eval` on the export, or train with head.draft_vocab_size={shape.vocab_size}."
    )


def _traits(settings: HeadSettings, shape: HeadShape, target_type: str) -> Iterator[_Trait]:
    def switch(key: str, meaning: str, *engines: str) -> _Trait:
        return _Trait(getattr(settings, key), engines, f"{key} ({meaning})", f"head.{key}=false")

    if isinstance(settings, TapSettings):
        yield _taps(settings, shape.target_layers)
        odd = sorted(shape.rope.keys() - _YARN_IN_GGUF) if shape.rope["rope_type"] == "yarn" else []
        yield _Trait(odd, _ALL_BUT_LLAMA_CPP, f"the rope's {', '.join(odd)}", "a target whose YaRN has no such keys")
    own_embedding = ("vllm", "llamacpp", "speculators") if isinstance(settings, Eagle3Settings) else ("vllm",)
    yield _Trait(shape.own_embedding, own_embedding, "an embedding that is not the target's", "no head.init")
    if isinstance(settings, Eagle3Settings):
        yield switch("fc_norm", "a norm on each tap", *_ALL_BUT_LLAMA_CPP)
        yield switch("norm_output", "feeding the normed state back", *_ALL_BUT_LLAMA_CPP)
        yield switch("norm_before_residual", "a normed residual", "vllm", "llamacpp", "speculators")
        yield switch("qk_norm", "norms on queries and keys", "vllm", "speculators")
        if settings.fc_norm:
            yield switch("norm_before_fc", "together with fc_norm", "vllm", "sglang", "trtllm")
    if isinstance(settings, EagleSettings):
        yield switch("fc_bias", "a bias on fc", "sglang")
    if isinstance(settings, EagleSettings | DFlashSettings):  # EAGLE-3 norms the embedding, so its size is lost on it
        scaled = target_type.startswith("gemma")
        yield _Trait(scaled, (), f"the scaled embedding of a {target_type} target", "head.type=eagle3")
    if isinstance(settings, DFlashSettings) and not settings.markov_rank:
        yield switch("sample_from_anchor", "with no Markov head", "speculators")
    if isinstance(settings, MedusaSettings):
        reduced = settings.own_outputs and shape.draft_vocab_size < shape.vocab_size
        yield _Trait(reduced, (), "own_outputs over a reduced vocabulary", f"head.draft_vocab_size={shape.vocab_size}")


def _taps(settings: TapSettings, layers: int) -> _Trait:
    """Engines never see the final norm's output, and collect each layer once."""
    taps = list(settings.layers(layers))
    fits = taps[0] >= 1 and taps[-1] < layers and len(set(taps)) == len(taps)
    better = list(default_taps(layers)) if layers >= 4 else list(range(1, layers))
    is_possible = layers >= (4 if isinstance(settings, Eagle3Settings) else 2)
    setting = f"head.taps=[{','.join(map(str, better))}]" if is_possible else "a deeper target (head.taps has no room)"
    return _Trait(not fits, (), f"the taps {taps} (it reads distinct layers from 1 to {layers - 1})", setting)
