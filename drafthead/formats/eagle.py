"""EAGLE's layouts: those of its authors, of vLLM and of SGLang."""

from collections.abc import Iterator
from dataclasses import replace

from drafthead.formats.config_keys import check_keys
from drafthead.formats.engines import Method
from drafthead.formats.layouts import Config, Destination, FamilyFormat, Layout, Limit
from drafthead.formats.llama_layer import (
    LAYER_KEYS,
    LOGIT_KEYS,
    USUAL_LAYER,
    import_llama_layer,
    import_logits,
    import_windows,
)
from drafthead.formats.weights import Shapes, Tensors
from drafthead.heads.eagle import EagleSettings
from drafthead.heads.shape import HeadShape


def scaled_embedding_limit(target_type: str) -> Limit:
    """Gemma scales its embeddings, which no engine's layout records. EAGLE-3 norms them, and so is unaffected."""
    description = f"the scaled embedding of a {target_type} target"
    return Limit(target_type.startswith("gemma"), (), description, "head.type=eagle3")


class EagleFormat(FamilyFormat):
    methods = (Method("eagle", {"vllm": "eagle", "sglang": "EAGLE"}),)
    marker_names = ("lmeagle", "^eagle(llama|qwen)", "^eagle$")
    bias_engines = ("vllm",)

    def recognises(self, config: Config, shapes: Shapes) -> bool:
        return "fc.weight" in shapes

    def import_config(self, name: str, config: Config, shapes: Shapes) -> Config:
        layer = import_llama_layer(name, config)
        check_keys(name, config, (*LAYER_KEYS, *LOGIT_KEYS, "bias"), USUAL_LAYER)
        bias = config.get("bias", "fc.bias" in shapes)
        return {**layer, **import_windows(name, config), **import_logits(name, config), "bias": bias}

    def drop_placeholders(self, tensors: Tensors, settings: EagleSettings) -> EagleSettings:
        """An export for SGLang has a bias of zeros, which would keep the head from being exported for vLLM."""
        if "fc.bias" not in tensors or tensors["fc.bias"].any():
            return settings
        del tensors["fc.bias"]
        return replace(settings, fc_bias=False)

    def limits(self, settings: EagleSettings, shape: HeadShape, target_type: str) -> Iterator[Limit]:
        yield Limit.of_switch(settings, "fc_bias", "a bias on fc", ("sglang",))
        yield Limit(any(settings.windows), (), "a sliding window in an EAGLE head", "head.sliding_window=null")
        yield scaled_embedding_limit(target_type)

    def add_required_tensors(self, ours: Layout, to: Destination) -> Layout:
        if to.engine == "sglang" and not ours.config.get("bias"):  # SGLang would leave the bias uninitialised
            zeros = ours.tensors["fc.weight"].new_zeros(ours.config["hidden_size"])
            return ours.with_config(bias=True).with_tensors({"fc.bias": zeros})
        return ours

    def convert_to(self, ours: Layout, to: Destination) -> Layout:
        architecture = "LlamaForCausalLMEagle" if to.engine == "sglang" else "LlamaForCausalLM"
        keys = {"model_type": "llama", "bias": "fc.bias" in ours.tensors}
        return ours.with_config("draft_vocab_size", architectures=[architecture], **keys)
