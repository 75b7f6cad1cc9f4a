"""Checks that an engine can represent a head. Often it would load the head anyway, and only accept fewer drafts."""

from collections.abc import Iterator

from drafthead.formats.engines import ALL_BUT_GGUF, ENGINES, ExportFormat, Method
from drafthead.formats.families import METHODS, family_format, find_method
from drafthead.formats.layouts import Limit
from drafthead.formats.weights import are_copies, target_output_weight
from drafthead.heads.base import Head, HeadSettings, TapSettings, default_taps
from drafthead.heads.shape import HeadShape
from drafthead.model.info import ModelInfo
from drafthead.runtime.errors import InputError, require

_YARN_KEYS_IN_GGUF = {"rope_type", "rope_theta", "factor", "original_max_position_embeddings"}
_YARN_KEYS_IN_GGUF |= {"beta_fast", "beta_slow", "truncate"}
# The smallest draft vocabulary that a run chooses. Served over the whole vocabulary, a head that learnt on this many
# tokens did as well as one that learnt on all, and one that learnt on 2,048 did worse: see docs/engines/README.md.
_ENOUGH_DRAFT_TOKENS = 16384


def method_of(settings: HeadSettings) -> Method:
    return find_method(family_format(settings.type).method_name(settings))


def check_method(engine: ExportFormat, name: str) -> None:
    """Refuse a method that the engine does not load. A family's `head.type` is also the name of its basic method."""
    if engine.loads(method := find_method(name)):
        return
    others = ", ".join(other.name for other in ENGINES.values() if other.loads(method))
    elsewhere = f"Export it for {others}" if others else "No engine does for such a target: decode with drafthead"
    if method.variant and engine.loads(method.variant[0]):
        _, description, fix = method.variant
    else:
        description, fix = f"a head of type {name}", f"head.type={next(filter(engine.loads, METHODS.values())).name}"
    raise InputError(f"{engine.title} cannot load {description}. {elsewhere}, or train one with {fix}.")


def check_portable(engine: ExportFormat, settings: HeadSettings, shape: HeadShape, target_type: str) -> None:
    """Refuse a head that exceeds any of the engine's limits. `target_type` is the target's `model_type`."""
    check_method(engine, method_of(settings).name)
    limits = _limits(settings, shape, target_type)
    exceeded = [limit for limit in limits if limit.applies and engine.name not in limit.engines]
    fixes = " and ".join(dict.fromkeys(limit.fix for limit in exceeded))
    require(
        not exceeded,
        f"{engine.title} cannot represent {' or '.join(limit.description for limit in exceeded)}. "
        f"Train the head with {fixes}, or choose another format.",
    )


def _limits(settings: HeadSettings, shape: HeadShape, target_type: str) -> Iterator[Limit]:
    family = family_format(settings.type)
    if isinstance(settings, TapSettings):
        yield _taps_limit(settings, shape.target_layers, family.min_taps)
        extra = sorted(shape.rope.keys() - _YARN_KEYS_IN_GGUF) if shape.rope["rope_type"] == "yarn" else []
        yield Limit(extra, ALL_BUT_GGUF, f"the rope's {', '.join(extra)}", "a target whose YaRN has no such keys")
    description = "an embedding that is not the target's"
    yield Limit(shape.own_embedding, family.own_embedding_engines, description, "no head.init")
    has_biases = shape.attention_bias or shape.mlp_bias
    yield Limit(has_biases, family.bias_engines, "biases in a head's attention or MLP", "no head.init")
    yield from family.limits(settings, shape, target_type)


def _taps_limit(settings: TapSettings, layers: int, min_taps: int) -> Limit:
    """Engines capture only the states between two decoder layers, and each of them only once."""
    taps = list(settings.layers(layers))
    fits = taps[0] >= 1 and taps[-1] < layers and len(set(taps)) == len(taps)
    better = list(default_taps(layers)) if layers >= 4 else list(range(1, layers))
    fix = (
        f"head.taps=[{','.join(map(str, better))}]" if layers > min_taps else "a deeper target (head.taps has no room)"
    )
    return Limit(not fits, (), f"the taps {taps} (it reads distinct layers from 1 to {layers - 1})", fix)


def uses_target_output(engine: ExportFormat, settings: HeadSettings, shape: HeadShape) -> bool:
    """Whether the export omits the head's output layer, so that the engine uses the target's."""
    if family_format(settings.type).always_exports_output(settings):
        return False
    return shape.draft_vocab_size == shape.vocab_size or engine.name not in method_of(settings).reduced_vocabulary


def check_output_layer(engine: ExportFormat, head: Head, model_info: ModelInfo) -> None:
    """Refuse to omit an imported head's output layer if it differs from the target's. Our own heads' never do."""
    if uses_target_output(engine, head.settings, head.shape):
        require(copies_target_output(head, model_info), own_output_refusal(engine))


def copies_target_output(head: Head, model_info: ModelInfo) -> bool:
    return are_copies(head.lm_head.weight, target_output_weight(model_info)[head.vocabulary], up_to_scale=True)


def own_output_refusal(engine: ExportFormat) -> str:
    return (
        f"{engine.title} would use the target's output layer, and this head has another in its lm_head. "
        "Train one with no head.init, or choose another format."
    )


def vocabulary_warning(engine: ExportFormat, settings: HeadSettings, shape: HeadShape) -> str | None:
    """A warning if the engine scores the whole vocabulary, and the head learnt to rank too little of it."""
    enough = min(_ENOUGH_DRAFT_TOKENS, shape.vocab_size)
    if shape.draft_vocab_size >= enough or not uses_target_output(engine, settings, shape):
        return None
    return (
        f"{engine.title} has no reduced vocabulary for {method_of(settings).name}: it scores all "
        f"{shape.vocab_size:,} tokens with the target's output layer, and the head learnt to rank only "
        f"{shape.draft_vocab_size:,}. It may accept fewer drafts: run `drafthead eval` on the export, or train with "
        f"head.draft_vocab_size={enough}."
    )
