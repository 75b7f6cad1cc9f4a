"""EAGLE-3's layouts. drafthead's own is the one that vLLM, SGLang and TensorRT-LLM load."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from drafthead.formats.config_keys import check_keys, refuse_if
from drafthead.formats.engines import ALL_BUT_GGUF, ENGINES, Method, Options, ServingConfig, sglang_autoregressive
from drafthead.formats.layouts import (
    EMBEDDING,
    Config,
    Destination,
    FamilyFormat,
    GgufNaming,
    Layout,
    Limit,
    normalise_names,
    to_speculators,
)
from drafthead.formats.llama_layer import (
    LAYER_KEYS,
    LOGIT_KEYS,
    USUAL_LAYER,
    import_llama_layer,
    import_logits,
    import_windows,
)
from drafthead.formats.weights import Shapes, Tensors, target_embedding
from drafthead.heads.eagle3 import SWITCHES, TAPS_KEY, Eagle3, Eagle3Settings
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
_ALIASES = {"use_aux_norm": "fc_norm", "return_hidden_post_norm": "norm_output"}  # SGLang's and TensorRT-LLM's
_READ = (*LAYER_KEYS, *LOGIT_KEYS, *_CONFIG_SWITCHES, *_ALIASES, TAPS_KEY, "eagle_config")
# Engines read these at the top level or in `eagle_config`.
_USUAL = {
    **USUAL_LAYER,
    **dict.fromkeys(("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm"), (True,)),
    **dict.fromkeys(("bias", "use_mtp_layernorm", "eh_proj_before_attn", "parallel_drafting"), (False,)),
    **dict.fromkeys(("num_aux_hidden_states", "num_aux_layers"), (3,)),
    **dict.fromkeys(("parallel_draft_step", "parallel_draft_heads_num_layers"), (1,)),
    "next_layer_regular": (True,),
}
_TAP_NORMS = {"aux_norm_low.weight": 0, "aux_norm_mid.weight": 1, "aux_norm_high.weight": 2}  # with `use_aux_norm`
# A later layer has one norm before its attention. These engines name it `hidden_norm`, and others `input_layernorm`.
_HIDDEN_NORM_ENGINES = ("sglang", "trtllm")
_NO_NORMED_RESIDUAL = ("sglang", "trtllm")


def _trtllm_taps(serving: ServingConfig) -> Options:
    """TensorRT-LLM reads the taps only from its own settings, where they number layer outputs."""
    return {"eagle3_layers_to_capture": [tap - 1 for tap in serving.taps]} if serving.taps else {}


def _sglang_options(serving: ServingConfig) -> Options:
    """SGLang reads a window only from its own flag. Its attention counts the keys before the query's own."""
    window = {"speculative-draft-window-size": serving.window - 1} if serving.window else {}
    return {**sglang_autoregressive(serving), **window}


def _rename_later_norms(tensors: Tensors, old: str, new: str) -> Tensors:
    return {re.sub(rf"^(layers\.[1-9]\d*)\.{old}\.", rf"\1.{new}.", name): t for name, t in tensors.items()}


EAGLE3 = Method(
    "eagle3",
    {
        "vllm": "eagle3",
        "sglang": "EAGLE3",
        "trtllm": "Eagle3",
        "llamacpp": "draft-eagle3",
        "speculators": "Eagle3Speculator",
    },
    options={"trtllm": _trtllm_taps, "sglang": _sglang_options},
    loads_unexported=True,
)


class Eagle3Format(FamilyFormat):
    methods = (EAGLE3,)
    marker_keys, marker_names = ("draft_vocab_size",), ("eagle3",)
    min_taps = 3
    own_embedding_engines = ("vllm", "llamacpp", "speculators")
    bias_engines = ("vllm", "speculators")
    gguf = GgufNaming(
        {"hidden_norm": "attn_norm_2", "input_norm": "enc.output_norm"}, "midlayer", interleaved_rope=True
    )

    def recognises(self, config: Config, shapes: Shapes) -> bool:
        return "layers.0.hidden_norm.weight" in shapes or "draft_vocab_size" in config

    def import_config(self, name: str, config: Config, shapes: Shapes) -> Config:
        layer, nested = import_llama_layer(name, config), config.get("eagle_config") or {}
        refuse_if("target_layer_ids" in config, name, "DeepSpec's form of EAGLE-3 (target_layer_ids)")
        qk_norm, taps = "layers.0.self_attn.q_norm.weight" in shapes, config.get(TAPS_KEY) or nested.get(TAPS_KEY)
        usual = _USUAL | dict.fromkeys(("qk_norm", "use_qk_norm"), (qk_norm,))
        check_keys(name, config, _READ, usual)
        check_keys(name, nested, (*_CONFIG_SWITCHES, *_ALIASES, TAPS_KEY), usual, "eagle_config")
        refuse_if(taps and len(taps) != 3, name, f"the taps {taps}, and not three")
        refuse_if(
            {"layers.1.hidden_norm.weight", "layers.1.input_layernorm.weight"} <= shapes.keys(),
            name,
            "two input norms in its second layer",
        )
        keys = {**config, **nested}
        return {
            **layer,
            **import_windows(name, config),
            **import_logits(name, config),
            **{switch: bool(keys.get(switch)) for switch in _CONFIG_SWITCHES},
            **{switch: True for alias, switch in _ALIASES.items() if keys.get(alias)},
            "qk_norm": qk_norm,
            TAPS_KEY: config.get(TAPS_KEY),
            "eagle_config": {TAPS_KEY: nested.get(TAPS_KEY)},
        }

    def import_tensors(self, tensors: Tensors, config: Config) -> Tensors:
        tensors = normalise_names(super().import_tensors(tensors, config), first_layer="midlayer.")
        tensors = _rename_later_norms(tensors, "hidden_norm", "input_layernorm")
        return {f"fc_norm.{_TAP_NORMS[name]}.weight" if name in _TAP_NORMS else name: t for name, t in tensors.items()}

    def always_exports_output(self, settings: Eagle3Settings) -> bool:
        return True

    def limits(self, settings: Eagle3Settings, shape: HeadShape, target_type: str) -> Iterator[Limit]:
        yield from (Limit.of_switch(settings, switch, *support) for switch, support in _SUPPORT.items())
        if settings.fc_norm:
            yield Limit.of_switch(settings, "norm_before_fc", "together with fc_norm", ("vllm", "sglang", "trtllm"))
        yield Limit(settings.num_layers > 1, ALL_BUT_GGUF, "an EAGLE-3 head of several layers", "head.num_layers=1")
        yield Limit(settings.qk_norm and shape.mlp_bias, (), "biases in the MLP of a Qwen3 layer", "no head.init")
        windows = set(settings.windows)
        yield Limit(any(windows), ("vllm", "sglang", "speculators"), "a sliding window", "head.sliding_window=null")
        description = "layers of which only some have a sliding window"
        yield Limit(len(windows) > 1, ("vllm", "speculators"), description, "head.sliding_layers=null")

    def needs_export(self, settings: Eagle3Settings, engine: str) -> bool:
        is_deep = settings.num_layers > 1 and engine in _HIDDEN_NORM_ENGINES
        return is_deep or self.settings_in(engine, settings) is not settings

    def settings_in(self, engine: str, settings: Eagle3Settings) -> Eagle3Settings:
        if settings.norm_before_residual and not settings.norm_output and engine in _NO_NORMED_RESIDUAL:
            return replace(settings, norm_before_residual=False, norm_output=True)
        return settings

    @torch.no_grad()
    def head_in(self, engine: str, head: Eagle3, training: Mapping[str, Any]) -> Eagle3:
        """Move the residual's norm to the end of the step before, where these engines have one.

        The first step has no step before it. Its state is divided by the RMS that was usual in training instead of its
        own, so the two heads are close and not equal.
        """
        settings, state_rms = self.settings_in(engine, head.settings), training.get("state_rms")
        if settings is head.settings or not (isinstance(state_rms, float) and 0 < state_rms < math.inf):
            return head
        moved, gain = Eagle3(settings, head.shape), head.midlayer.hidden_norm.weight
        moved.load_state_dict(head.state_dict())
        moved.vocabulary, moved.sharpness = head.vocabulary, head.sharpness
        moved.fc.weight *= gain[:, None] / state_rms
        moved.lm_head.weight *= head.norm.weight / gain
        moved.norm.weight.copy_(gain)
        moved.midlayer.hidden_norm.weight.fill_(gain.square().mean().sqrt())
        for weight in moved.parameters():  # a trained head is stored in this type, and its export should be no larger
            weight.copy_(weight.bfloat16())
        return moved

    def add_required_tensors(self, ours: Layout, to: Destination) -> Layout:
        if to.engine == "speculators" and EMBEDDING not in ours.tensors:  # it would silently use zeros
            return ours.with_tensors({EMBEDDING: target_embedding(to.open_target())})
        return ours

    def convert_to(self, ours: Layout, to: Destination) -> Layout:
        if to.engine in _HIDDEN_NORM_ENGINES and ours.config["num_hidden_layers"] > 1:
            return Layout(
                ours.config, _rename_later_norms(normalise_names(ours.tensors), "input_layernorm", "hidden_norm")
            )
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
