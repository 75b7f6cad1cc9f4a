"""EAGLE-3's layouts. drafthead's own is the one that vLLM, SGLang and TensorRT-LLM load."""

from collections.abc import Callable, Iterator
from typing import Any

from drafthead.formats.engines import ALL_BUT_GGUF, ENGINES, Method, Options, ServingConfig
from drafthead.formats.layouts import (
    EMBEDDING,
    Config,
    Destination,
    FamilyFormat,
    GgufNaming,
    Layout,
    Limit,
    import_llama_layer,
    normalise_names,
    refuse_if,
    to_speculators,
)
from drafthead.formats.weights import Shapes, Tensors, target_embedding
from drafthead.heads.eagle3 import SWITCHES, TAPS_KEY, Eagle3Settings
from drafthead.heads.shape import HeadShape

# For each switch: its meaning in an error message, and the engines that can represent it.
_SUPPORT = {
    "fc_norm": ("a norm on each tap", ALL_BUT_GGUF),
    "norm_output": ("feeding the normed state back", ALL_BUT_GGUF),
    "norm_before_residual": ("a normed residual", ("vllm", "llamacpp", "speculators")),
    "norm_before_fc": ("one norm over all taps", tuple(ENGINES)),
    "qk_norm": ("norms on queries and keys", ("vllm", "speculators")),
}
_GGUF_SWITCHES = [switch for switch, (_, engines) in _SUPPORT.items() if "llamacpp" in engines]
_CONFIG_SWITCHES = [switch for switch in SWITCHES if switch != "qk_norm"]  # other projects have no key for that one


def _trtllm_taps(serving: ServingConfig) -> Options:
    """TensorRT-LLM reads the taps only from its own settings, where they number layer outputs."""
    return {"eagle3_layers_to_capture": [tap - 1 for tap in serving.taps]} if serving.taps else {}


EAGLE3 = Method(
    "eagle3",
    {
        "vllm": "eagle3",
        "sglang": "EAGLE3",
        "trtllm": "Eagle3",
        "llamacpp": "draft-eagle3",
        "speculators": "Eagle3Speculator",
    },
    options={"trtllm": _trtllm_taps},
    loads_unexported=True,
)


class Eagle3Format(FamilyFormat):
    methods = (EAGLE3,)
    marker_keys, marker_names = ("draft_vocab_size",), ("eagle3",)
    min_taps = 3
    own_embedding_engines = ("vllm", "llamacpp", "speculators")
    gguf = GgufNaming(
        {"hidden_norm": "attn_norm_2", "input_norm": "enc.output_norm"}, "midlayer", interleaved_rope=True
    )

    def recognises(self, config: Config, shapes: Shapes) -> bool:
        return "layers.0.hidden_norm.weight" in shapes or "draft_vocab_size" in config

    def import_config(self, name: str, config: Config, shapes: Shapes) -> Config:
        layer, nested = import_llama_layer(name, config), config.get("eagle_config") or {}
        refuse_if(layer["num_hidden_layers"] != 1, name, f"{layer['num_hidden_layers']} EAGLE-3 layers, not one")
        refuse_if("target_layer_ids" in config, name, "DeepSpec's form of EAGLE-3 (target_layer_ids)")
        return {
            **layer,
            **{switch: bool(nested.get(switch, config.get(switch))) for switch in _CONFIG_SWITCHES},
            "qk_norm": "layers.0.self_attn.q_norm.weight" in shapes,
            TAPS_KEY: config.get(TAPS_KEY),
            "eagle_config": {TAPS_KEY: nested.get(TAPS_KEY)},
        }

    def import_tensors(self, tensors: Tensors, config: Config) -> Tensors:
        return normalise_names(tensors, first_layer="midlayer.")

    def always_exports_output(self, settings: Eagle3Settings) -> bool:
        return True

    def limits(self, settings: Eagle3Settings, shape: HeadShape, target_type: str) -> Iterator[Limit]:
        yield from (Limit.of_switch(settings, switch, *support) for switch, support in _SUPPORT.items())
        if settings.fc_norm:
            yield Limit.of_switch(settings, "norm_before_fc", "together with fc_norm", ("vllm", "sglang", "trtllm"))

    def add_required_tensors(self, ours: Layout, to: Destination) -> Layout:
        if to.engine == "speculators" and EMBEDDING not in ours.tensors:  # it would silently use zeros
            return ours.with_tensors({EMBEDDING: target_embedding(to.open_target())})
        return ours

    def convert_to(self, ours: Layout, to: Destination) -> Layout:
        if to.engine != "speculators":
            return ours
        # Every switch is written, since vLLM and speculators have different defaults for a missing one.
        switches = {switch: bool(ours.config.get(switch)) for switch in _CONFIG_SWITCHES}
        return to_speculators(ours, to, {**switches, TAPS_KEY: list(to.serving.taps)})

    def gguf_metadata(self, config: Config) -> dict[str, bool | int | list[int]]:
        return {
            **{f"eagle3.{switch}": bool(config.get(switch)) for switch in _GGUF_SWITCHES},
            "eagle3.target_layers": config[TAPS_KEY],  # llama.cpp numbers layer inputs, as we do
            "eagle3.target_hidden_size": config["hidden_size"],
        }

    def config_from_gguf(self, value: Callable[..., Any]) -> Config:
        switches = {switch: value(switch, False) for switch in _GGUF_SWITCHES}
        return {**switches, TAPS_KEY: value("target_layers"), "eagle_config": {}}
