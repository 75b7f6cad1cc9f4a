"""DFlash's layouts. Engines treat DFlash with a Markov head as a separate method, DSpark."""

from collections.abc import Callable, Iterator
from typing import Any

from drafthead.formats.config_keys import refuse_if
from drafthead.formats.eagle import scaled_embedding_limit
from drafthead.formats.engines import Method
from drafthead.formats.layouts import Config, Destination, FamilyFormat, GgufNaming, Layout, Limit, to_speculators
from drafthead.formats.llama_layer import import_llama_layer, import_windows
from drafthead.formats.weights import Shapes
from drafthead.heads.dflash import DFlashSettings
from drafthead.heads.shape import HeadShape

_GGUF_MASK_TOKEN = "tokenizer.ggml.mask_token_id"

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
    reduced_vocabulary=("llamacpp", "speculators"),  # vLLM gets the authors' layout, which all its releases load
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


class DFlashFormat(FamilyFormat):
    methods = (DFLASH, DSPARK)
    marker_keys, marker_names = ("dflash_config", "markov_rank"), ("dflash", "dspark")
    gguf = GgufNaming(
        {"hidden_norm": "enc.output_norm", **{f"markov_head.markov_w{n}": f"markov_w{n}" for n in (1, 2)}}
    )

    def recognises(self, config: Config, shapes: Shapes) -> bool:
        return "hidden_norm.weight" in shapes or any(key in config for key in (*self.marker_keys, "block_size"))

    def import_config(self, name: str, config: Config, shapes: Shapes) -> Config:
        keys = {**config, **(config.get("dflash_config") or {})}
        markov_type = keys.get("markov_head_type", "vanilla")
        refuse_if(keys.get("use_swa") or import_windows(name, config), name, "sliding-window attention")
        refuse_if(keys.get("causal") or keys.get("is_causal"), name, "causal attention within a block")
        refuse_if(markov_type != "vanilla", name, f"a {markov_type} Markov head")
        refuse_if(keys.get("attention_value_scale"), name, "an attention_value_scale")
        if speculators_type := config.get("speculators_model_type"):  # it numbers layer inputs, and the others outputs
            layers, from_anchor = [tap - 1 for tap in keys["aux_hidden_state_layer_ids"]], False
        else:
            layers, from_anchor = keys["target_layer_ids"], "DSpark" in str(config.get("architectures"))
        stored_rank = shapes.get("markov_head.markov_w1.weight", [0])[-1]
        return {
            **import_llama_layer(name, config),
            "block_size": keys["block_size"],
            "markov_rank": 0 if speculators_type == "dflash" else keys.get("markov_rank", stored_rank),
            "sample_from_anchor": keys.get("sample_from_anchor", keys.get("shift_label", from_anchor)),
            "dflash_config": {"target_layer_ids": layers, "mask_token_id": int(keys["mask_token_id"])},
        }

    def method_name(self, settings: DFlashSettings) -> str:
        return DSPARK.name if settings.markov_rank else DFLASH.name

    def limits(self, settings: DFlashSettings, shape: HeadShape, target_type: str) -> Iterator[Limit]:
        yield scaled_embedding_limit(target_type)
        if not settings.markov_rank:
            yield Limit.of_switch(settings, "sample_from_anchor", "with no Markov head", ("speculators",))

    def convert_to(self, ours: Layout, to: Destination) -> Layout:
        config = ours.config
        qwen = ours.with_config(
            *([] if "d2t" in ours.tensors else ["draft_vocab_size"]),
            model_type="qwen3",
            layer_types=["full_attention"] * config["num_hidden_layers"],
            num_target_layers=to.target_layers,
        )
        markov = {"markov_head_type": "vanilla", "enable_confidence_head": False, "confidence_head_with_markov": False}
        if to.engine == "speculators":
            keys = {
                **{key: config[key] for key in ("block_size", "sample_from_anchor")},
                **({"markov_rank": config["markov_rank"], **markov} if to.serving.method is DSPARK else {}),
                "aux_hidden_state_layer_ids": list(to.serving.taps),
                "mask_token_id": config["dflash_config"]["mask_token_id"],
                "sliding_window_non_causal": True,  # otherwise vLLM makes every layer causal, even without a window
            }
            return to_speculators(qwen, to, keys)
        if to.serving.method is DFLASH:
            return qwen.with_config("markov_rank", architectures=["DFlashDraftModel"])
        return qwen.with_config(
            "dflash_config",
            **config["dflash_config"],
            architectures=["Qwen3DSparkModel"],
            **markov,
            shift_label=config["sample_from_anchor"],  # TensorRT-LLM's name for it
        )

    def gguf_metadata(self, config: Config) -> dict[str, bool | int | list[int]]:
        return {
            "dflash.sample_from_anchor": bool(config["sample_from_anchor"]),
            "dflash.target_layers": [layer + 1 for layer in config["dflash_config"]["target_layer_ids"]],
            "dflash.block_size": config["block_size"],
            "dflash.has_confidence_head": False,
            _GGUF_MASK_TOKEN: config["dflash_config"]["mask_token_id"],
        }

    def config_from_gguf(self, value: Callable[..., Any]) -> Config:
        layers = [tap - 1 for tap in value("target_layers")]  # llama.cpp numbers layer inputs
        return {
            "sample_from_anchor": value("sample_from_anchor", False),
            "block_size": value("block_size"),
            "dflash_config": {"target_layer_ids": layers, "mask_token_id": value(_GGUF_MASK_TOKEN)},
        }
