"""The registry of the families' formats, and the recognition of heads that other projects wrote."""

import re

from drafthead.formats.dflash import DFlashFormat
from drafthead.formats.draft_model import DraftModelFormat
from drafthead.formats.eagle import EagleFormat
from drafthead.formats.eagle3 import Eagle3Format
from drafthead.formats.engines import ENGINES, NGRAM, Method
from drafthead.formats.layouts import Config, FamilyFormat, normalise_names
from drafthead.formats.medusa import MedusaFormat
from drafthead.formats.mtp import MtpFormat
from drafthead.formats.weights import Shapes
from drafthead.heads.families import FAMILIES
from drafthead.runtime.errors import InputError, require

# An import asks them in this order, so a family comes before any whose tensors it also has.
_FORMATS: dict[str, FamilyFormat] = {
    "medusa": MedusaFormat(),
    "dflash": DFlashFormat(),
    "eagle3": Eagle3Format(),
    "mtp": MtpFormat(),
    "eagle": EagleFormat(),
    "draft_model": DraftModelFormat(),
}
_OTHER_HEADS = ("speculator", "draftmodel$")  # patterns in the names of heads that may be of no family here


def family_format(head_type: str) -> FamilyFormat:
    """A family needs no entry if it is stored only in drafthead's own layout."""
    return _FORMATS.get(head_type) or FamilyFormat()


METHODS = {method.name: method for name in FAMILIES for method in family_format(name).methods} | {NGRAM.name: NGRAM}


def find_method(name: str) -> Method:
    """An unknown name gives a method that no engine loads."""
    return METHODS.get(name) or Method(name, {})


def is_config_of_a_head(config: Config) -> bool:
    architectures = config.get("architectures")
    names = [config.get("model_type"), *(architectures if isinstance(architectures, list) else [])]
    keys = ["speculators_model_type", *(key for each in _FORMATS.values() for key in each.marker_keys)]
    markers = [*_OTHER_HEADS, *(name for each in _FORMATS.values() for name in each.marker_names)]
    pattern = re.compile("|".join(markers), re.IGNORECASE)
    return any(key in config for key in keys) or any(pattern.search(str(name)) for name in names)


def has_tensors_of_a_head(shapes: Shapes) -> bool:
    lacks_input_norm = (
        "layers.0.post_attention_layernorm.weight" in shapes and "layers.0.input_layernorm.weight" not in shapes
    )
    return lacks_input_norm or any(each.recognises({}, normalise_names(shapes)) for each in _FORMATS.values())


def convert_from(name: str, config: Config, shapes: Shapes) -> tuple[str, Config]:
    """The type of another project's head, and its configuration in our layout. Tensors outrank `architectures`."""
    if speculators_type := config.get("speculators_model_type"):
        *others, last = known = [each.name for each in METHODS.values() if ENGINES["speculators"].loads(each)]
        require(
            speculators_type in known,
            f"{name} is a speculators head of type {speculators_type}, which drafthead does not have. "
            f"Use an {', '.join(others)} or {last} head.",
        )
        config = {**config["transformer_layer_config"], **{key: v for key, v in config.items() if v is not None}}
    shapes = normalise_names(shapes)
    for head_type, each in _FORMATS.items():
        if each.recognises(config, shapes):
            return head_type, each.import_config(name, config, shapes)
    stated = ", ".join(map(str, config.get("architectures") or [config.get("model_type", "unnamed")]))
    raise InputError(
        f"{name} is a head of an architecture that drafthead does not have ({stated}): it is not Medusa, and has no "
        "fc.weight, which EAGLE and DFlash need. Use or train another."
    )
