"""DFlash's layouts. DSpark (with a Markov head) and DFlash 2 (with a selector) count as methods of their own."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch.nn.functional as F

from drafthead.formats.dflash_import import CONFIDENCE, import_block_config
from drafthead.formats.eagle import scaled_embedding_limit
from drafthead.formats.engines import ALL_BUT_GGUF, Method
from drafthead.formats.layouts import (
    Config,
    Destination,
    FamilyFormat,
    GgufNaming,
    Layout,
    Limit,
    normalise_names,
    to_speculators,
)
from drafthead.formats.weights import Shapes, Tensors
from drafthead.heads.dflash import DFLASH2_KEYS, SCALE_KEYS, DFlashSettings
from drafthead.heads.shape import HeadShape
from drafthead.heads.stack import FULL, SLIDING

_GGUF_MASK_TOKEN = "tokenizer.ggml.mask_token_id"
_GGUF_SCALES = dict(zip(SCALE_KEYS, ("embedding_scale", "logit_scale", "final_logit_softcapping"), strict=True))
_CODEBOOKS = ("candidate_selector.predecessor_codebook", "candidate_selector.successor_codebook")  # no `.weight` there
_WINDOW_ENGINES = ("vllm", "sglang", "llamacpp", "speculators")

DFLASH = Method(
    "dflash",
    {
        "vllm": "dflash",
        "sglang": "DFLASH",
        "trtllm": "DFlash",
        "llamacpp": "draft-dflash",
        "ollama": "dflash",
        "speculators": "DFlashSpeculator",
    },
    options={"sglang": lambda serving: {"speculative-dflash-block-size": serving.chain + 1}},
    reduced_vocabulary=("vllm", "llamacpp", "speculators"),
)
DSPARK = Method(
    "dspark",
    {
        "vllm": "dspark",
        "sglang": "DSPARK",
        "trtllm": "DSpark",
        "llamacpp": "draft-dspark",
        "speculators": "DSparkSpeculator",
    },
    # SGLang's DSpark block counts only the drafts. The stored `block_size`, its default, may count the root too.
    options={"sglang": lambda serving: {"speculative-dspark-block-size": serving.chain}},
    reduced_vocabulary=("vllm", "llamacpp", "speculators"),
    variant=(DFLASH, "DFlash with a Markov head (DSpark)", "head.markov_rank=0"),
)


DFLASH2 = Method(
    "dflash2",
    {
        **{engine: DFLASH.engine_names[engine] for engine in ("vllm", "sglang", "trtllm", "llamacpp")},
        "speculators": "DFlash2DraftModel",
    },
    options=DFLASH.options,
    variant=(DFLASH, "DFlash 2", "head.selector_rank=0"),
)


class DFlashFormat(FamilyFormat):
    methods = (DFLASH, DSPARK, DFLASH2)
    marker_keys, marker_names = ("dflash_config", "markov_rank"), ("dflash", "dspark")
    gguf = GgufNaming(
        {
            "hidden_norm": "enc.output_norm",
            **{f"markov_head.markov_w{n}": f"markov_w{n}" for n in (1, 2)},
            "confidence_head.proj": "conf_proj",
            "candidate_selector.predecessor_codebook": "selector_predecessor",
            "candidate_selector.successor_codebook": "selector_successor",
            "candidate_selector.hidden_projection": "selector_hidden",
            "attention_conv.base_kernel": "attn_conv_base",
            "attention_conv.kernel_projection": "attn_conv_proj",
            "mlp_conv.base_kernel": "ffn_conv_base",
            "mlp_conv.kernel_projection": "ffn_conv_proj",
        }
    )

    def recognises(self, config: Config, shapes: Shapes) -> bool:
        return "hidden_norm.weight" in shapes or any(key in config for key in (*self.marker_keys, "block_size"))

    def import_config(self, name: str, config: Config, shapes: Shapes) -> Config:
        return import_block_config(name, config, shapes)

    def import_tensors(self, tensors: Tensors, config: Config) -> Tensors:
        tensors = {f"{name}.weight" if name in _CODEBOOKS else name: t for name, t in normalise_names(tensors).items()}
        if not config["enable_confidence_head"]:  # without a Markov head, no engine reads one
            return {name: tensor for name, tensor in tensors.items() if not name.startswith("confidence_head.")}
        if tensors[CONFIDENCE].shape[-1] == config["hidden_size"]:  # it ignores the Markov head, as zeros do
            tensors[CONFIDENCE] = F.pad(tensors[CONFIDENCE], (0, config["markov_rank"]))
        return tensors

    def method_name(self, settings: DFlashSettings) -> str:
        return (DFLASH2 if settings.selector_rank else DSPARK if settings.markov_rank else DFLASH).name

    def limits(self, settings: DFlashSettings, shape: HeadShape, target_type: str) -> Iterator[Limit]:
        if not settings.markov_rank:
            yield Limit.of_switch(settings, "sample_from_anchor", "with no Markov head", ("speculators",))
        if settings.selector_rank:
            top_k, most = settings.selector_top_k, (math.isqrt(4 * shape.hidden_size + 1) - 1) // 2
            description = f"{top_k} candidates (it keeps the scores of all their pairs in one hidden state)"
            yield Limit(top_k > most, ALL_BUT_GGUF, description, f"head.selector_top_k={most}")
        yield from _scale_limits(settings, target_type)
        yield from _attention_limits(settings)

    def convert_to(self, ours: Layout, to: Destination) -> Layout:
        config, method = ours.config, to.serving.method
        tensors = {name.replace("_codebook.weight", "_codebook"): tensor for name, tensor in ours.tensors.items()}
        qwen = Layout(config, tensors).with_config(
            *([] if "d2t" in tensors else ["draft_vocab_size"]),
            model_type="qwen3",
            layer_types=config.get("layer_types", [FULL] * config["num_hidden_layers"]),
            num_target_layers=to.target_layers,
        )
        confidence = dict.fromkeys(("enable_confidence_head", "confidence_head_with_markov"), CONFIDENCE in tensors)
        markov = {"markov_rank": config["markov_rank"], "markov_head_type": "vanilla", **confidence}
        if to.engine == "speculators":
            return _to_speculators(qwen, to, markov if method is DSPARK else {})
        if method is DSPARK:
            return qwen.with_config(
                "dflash_config",
                **config["dflash_config"],
                architectures=["Qwen3DSparkModel"],
                **markov,
                shift_label=config["sample_from_anchor"],  # TensorRT-LLM's name for it
            )
        architecture = "DFlash2DraftModel" if method is DFLASH2 else "DFlashDraftModel"
        return qwen.with_config("markov_rank", architectures=[architecture])

    def gguf_metadata(self, config: Config) -> dict[str, Any]:
        nested, kinds = config["dflash_config"], config.get("layer_types")
        optional = {
            **{key: nested.get(key) for key in DFLASH2_KEYS},
            **{theirs: float(nested[ours]) for ours, theirs in _GGUF_SCALES.items() if ours in nested},
            "attention.sliding_window": config.get("sliding_window"),
            "attention.sliding_window_pattern": kinds and [kind == SLIDING for kind in kinds],
            "attention.causal": config.get("is_causal"),
        }
        return {
            "dflash.sample_from_anchor": bool(config["sample_from_anchor"]),
            "dflash.target_layers": [layer + 1 for layer in nested["target_layer_ids"]],
            "dflash.block_size": config["block_size"],
            "dflash.has_confidence_head": bool(config.get("enable_confidence_head")),
            **{f"dflash.{key}": value for key, value in optional.items() if value is not None},
            _GGUF_MASK_TOKEN: nested["mask_token_id"],
        }

    def config_from_gguf(self, value: Callable[..., Any]) -> Config:
        pattern, causal = value("attention.sliding_window_pattern", []), value("attention.causal", False)
        return {
            "sample_from_anchor": value("sample_from_anchor", False),
            "block_size": value("block_size"),
            "enable_confidence_head": value("has_confidence_head", False),
            "layer_types": [SLIDING if is_sliding else FULL for is_sliding in pattern],
            "sliding_window": value("attention.sliding_window"),
            "is_causal": causal,
            "dflash_config": {
                "target_layer_ids": [tap - 1 for tap in value("target_layers")],  # llama.cpp numbers layer inputs
                "mask_token_id": value(_GGUF_MASK_TOKEN),
                **{key: value(key) for key in DFLASH2_KEYS},
                **{ours: value(theirs) for ours, theirs in _GGUF_SCALES.items()},
            },
        }


def _scale_limits(settings: DFlashSettings, target_type: str) -> Iterator[Limit]:
    """vLLM and SGLang apply the scales only to DFlash 2. Those of the logits change no greedy draft of plain DFlash."""
    if not settings.input_embedding_scale:
        yield scaled_embedding_limit(target_type)
    for_logits = () if settings.markov_rank else ("vllm", "sglang", "llamacpp")
    for_embedding = ("vllm", "llamacpp") if settings.selector_rank else ("llamacpp",)
    for key in SCALE_KEYS:
        engines = for_embedding if key == "input_embedding_scale" else for_logits
        yield Limit(getattr(settings, key), engines, f"this head's {key}", f"head.{key}=null")


def _attention_limits(settings: DFlashSettings) -> Iterator[Limit]:
    windowed, causal = {bool(each.window) for each in settings.patterns}, {each.causal for each in settings.patterns}
    yield Limit(True in windowed, _WINDOW_ENGINES, "a sliding window", "head.sliding_window=null")
    # llama.cpp has one switch for all layers. That of speculators is for windows, and vLLM applies it to all layers.
    engines = {"vllm", "sglang"}
    engines |= {"llamacpp"} if False not in causal else set()
    engines |= {"speculators"} if False not in windowed else set()
    yield Limit(True in causal, engines, "this head's causal blocks", "head.causal=false")


def _to_speculators(qwen: Layout, to: Destination, markov: Config) -> Layout:
    config, nested = qwen.config, qwen.config["dflash_config"]
    keys = {
        **{key: config[key] for key in ("block_size", "sample_from_anchor")},
        **{key: nested[key] for key in ("mask_token_id", *DFLASH2_KEYS) if key in nested},
        **markov,
        "aux_hidden_state_layer_ids": list(to.serving.taps),
        # Without this key, vLLM makes every layer causal, even one with no window.
        "sliding_window_non_causal": not config.get("is_causal"),
    }
    layout = to_speculators(qwen, to, keys)
    if "sliding_window" not in config:
        return layout
    # vLLM's DSpark reads only `is_causal`.
    window = {key: config[key] for key in ("sliding_window", "use_sliding_window", "is_causal")}
    return layout.with_config(
        transformer_layer_config=layout.config["transformer_layer_config"] | window,
        window_from_anchor=config.get("window_from_anchor", False),
    )
