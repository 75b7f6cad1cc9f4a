"""`FamilyFormat`, through which a head family states its imports, exports and limits, and the parts that they share.

A layout is one project's way of storing a head: the keys of its config.json and the names of its tensors.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import torch

from drafthead.formats.engines import Method, ServingConfig
from drafthead.formats.weights import Shapes, Tensors
from drafthead.heads.shape import SOFTCAP, HeadShape
from drafthead.model.info import ModelInfo

Config = Mapping[str, Any]

EMBEDDING, OUTPUT = "embed_tokens.weight", "lm_head.weight"
SPECULATORS_VERSION = "0.9.0"
# Imports drop these tensors: a cached RoPE table, and a trainer's copies of the target.
_UNUSED = re.compile(r"rotary_emb\.inv_freq$|^verifier_(norm|lm_head)\.")
_LAYER_KEYS = (
    *("model_type", "num_hidden_layers", "hidden_size", "intermediate_size", "hidden_act", "rms_norm_eps"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "attention_bias", "layer_types", "vocab_size"),
    *("max_position_embeddings", "rope_parameters", "rope_theta", "rope_scaling", "tie_word_embeddings"),
    *("sliding_window", "use_sliding_window", "mlp_bias", SOFTCAP),
)


@dataclass(frozen=True)
class Layout:
    """The contents of a head's files."""

    config: Config
    tensors: Tensors

    def with_config(self, *dropped: str, **changed: Any) -> "Layout":
        return replace(self, config={key: value for key, value in self.config.items() if key not in dropped} | changed)

    def with_tensors(self, tensors: Tensors) -> "Layout":
        return replace(self, tensors=self.tensors | tensors)


class Destination(NamedTuple):
    """What an export is written for."""

    engine: str  # the `--format` name
    serving: ServingConfig
    target_layers: int
    open_target: Callable[[], ModelInfo]  # most exports need none of the target's files, so it is opened on demand


class Limit(NamedTuple):
    """A property of a head that only some engines can represent."""

    applies: object  # truthy if this head has the property
    engines: Collection[str]  # those that can represent it
    description: str
    fix: str  # the setting that trains a head without it

    @classmethod
    def of_switch(cls, settings: object, key: str, meaning: str, engines: Collection[str]) -> "Limit":
        return cls(getattr(settings, key), engines, f"{key} ({meaning})", f"head.{key}=false")


class GgufNaming(NamedTuple):
    """How an architecture's tensors in a GGUF file differ from those of a plain Qwen model."""

    modules: Mapping[str, str]  # llama.cpp's names for our further modules
    first_layer: str = "layers.0"  # our name for `blk.0`
    interleaved_rope: bool = False  # llama.cpp rotates adjacent channels, where transformers rotates the two halves


class FamilyFormat:
    """The defaults describe a family that no other project writes and no engine serves.

    `settings` is always the family's own subclass of `HeadSettings`.
    """

    methods: ClassVar[tuple[Method, ...]] = ()
    marker_keys: ClassVar[tuple[str, ...]] = ()  # any of these keys in config.json shows that a folder holds a head
    marker_names: ClassVar[tuple[str, ...]] = ()  # and so does any of these patterns in `architectures` or `model_type`
    min_taps = 1
    own_embedding_engines: ClassVar[tuple[str, ...]] = ("vllm",)  # those that load an embedding from the head's files
    bias_engines: ClassVar[tuple[str, ...]] = ()  # those that load biases for attention and the MLP
    gguf = GgufNaming({})

    def recognises(self, config: Config, shapes: Shapes) -> bool:
        """Whether another project's head is of this family. The names in `shapes` have passed `normalise_names`."""
        return False

    def import_config(self, name: str, config: Config, shapes: Shapes) -> Config:
        """Convert the configuration of the recognised head `name` to our layout, or refuse it."""
        raise NotImplementedError

    def import_tensors(self, tensors: Tensors, config: Config) -> Tensors:
        """Give the tensors our names. `config` is the imported one. The caller checks that none is missing."""
        tensors = normalise_names(tensors)
        outputs = [name.removesuffix("weight") for name in tensors if name.endswith(".o_proj.weight")]
        if config.get("attention_bias") and not any(f"{name}bias" in tensors for name in outputs):  # as in Qwen2
            tensors |= {f"{name}bias": torch.zeros_like(tensors[f"{name}weight"][:, 0]) for name in outputs}
        return tensors

    def drop_placeholders(self, tensors: Tensors, settings: Any) -> Any:
        """Remove in place any tensors that only an engine needed, and return the settings that go with the rest."""
        return settings

    def method_name(self, settings: Any) -> str:
        return str(settings.type)

    def always_exports_output(self, settings: Any) -> bool:
        """Whether every engine loads the head's output layer, and never uses the target's in its place."""
        return False

    def limits(self, settings: Any, shape: HeadShape, target_type: str) -> Iterable[Limit]:
        return ()

    def needs_export(self, settings: Any, engine: str) -> bool:
        """Whether this head needs an export for the engine, although its method `loads_unexported`."""
        return False

    def settings_in(self, engine: str, settings: Any) -> Any:
        """The settings that `head_in` gives a head that is trained with these."""
        return settings

    def head_in(self, engine: str, head: Any, training: Mapping[str, Any]) -> Any:
        """The head itself, or one that drafts alike if the engine lacks a part of it. `training` is its record."""
        return head

    def warnings(self, engine: str) -> list[str]:
        return []

    def add_required_tensors(self, ours: Layout, to: Destination) -> Layout:
        """Add, under our names, any tensors that the engine needs and the head lacks."""
        return ours

    def convert_to(self, ours: Layout, to: Destination) -> Layout:
        """Convert to the layout of an engine that reads safetensors, changing only names and keys."""
        return ours

    def gguf_metadata(self, config: Config) -> dict[str, bool | int | list[int]]:
        """The family's own metadata in a GGUF file."""
        return {}

    def config_from_gguf(self, value: Callable[..., Any]) -> Config:
        """The inverse of `gguf_metadata`. `value` takes a key, with or without its architecture, and a default."""
        return {}


def normalise_names(tensors: Mapping[str, Any], first_layer: str = "layers.0.") -> dict[str, Any]:
    """Strip the `model.` prefix, give the first decoder layer one name, and drop the tensors that no draft needs."""
    normalised: dict[str, Any] = {}
    for stored, tensor in tensors.items():
        name = re.sub(r"^(midlayer|layers\.0)\.", first_layer, stored.removeprefix("model."))
        if not _UNUSED.search(name):
            # A duplicate keeps its stored name, so that loading refuses it as an unexpected tensor.
            normalised[stored if name in normalised else name] = tensor
    return normalised


def to_speculators(ours: Layout, to: Destination, family_keys: Config) -> Layout:
    """Convert to the speculators library's layout, which nests the layer's configuration and names the target."""
    config, serving, method = ours.config, to.serving, to.serving.method
    architectures = list(to.open_target().full_config.architectures or [])
    nested = {
        "speculators_model_type": method.name,
        "speculators_version": SPECULATORS_VERSION,
        "architectures": [method.engine_names["speculators"]],
        "transformer_layer_config": {key: config[key] for key in _LAYER_KEYS if key in config},
        "draft_vocab_size": config.get("draft_vocab_size", config["vocab_size"]),
        "target_hidden_size": None,
        **family_keys,
        "dtype": config["dtype"],
        "speculators_config": {
            "algorithm": method.name,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": serving.chain}],
            "verifier": {"name_or_path": serving.target, "architectures": architectures},
        },
    }
    return Layout(nested, normalise_names(ours.tensors))
