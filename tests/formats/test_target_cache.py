"""A drafter's KV cache against what engines expect, on the sizes of real targets."""

import json
import shlex

import pytest
from helpers.doubles import saved_head
from transformers import AutoConfig, LlamaConfig

from drafthead.formats.engines import ENGINES, ServingConfig
from drafthead.formats.families import METHODS
from drafthead.formats.target_cache import TargetCache, layer_shape
from drafthead.heads.base import LONG_RUN
from drafthead.heads.families import family
from drafthead.model.architecture import is_recurrent

# name: (model type, layers, hidden size, attention heads, key/value heads, head size)
LARGE = {
    "Llama-3.1-8B": ("llama", 32, 4096, 32, 8, 128),
    "Llama-3.3-70B": ("llama", 80, 8192, 64, 8, 128),
    "Qwen2.5-7B": ("qwen2", 28, 3584, 28, 4, 128),
    "Qwen3-30B-A3B": ("qwen3_moe", 48, 2048, 32, 4, 128),
    "gpt-oss-120b": ("gpt_oss", 36, 2880, 64, 8, 64),
    "Qwen3.5-27B": ("qwen3_5_text", 64, 5120, 24, 4, 256),
    "GLM-4.5": ("glm4_moe", 92, 5120, 96, 8, 128),
    "GLM-4.7-Flash": ("glm4_moe_lite", 47, 2048, 20, 20, 64),
    "DeepSeek-V3": ("deepseek_v3", 61, 7168, 128, 128, 64),
}
SMALL = {"Qwen2.5-0.5B": ("qwen2", 24, 896, 14, 2, 64), "Qwen3-0.6B": ("qwen3", 28, 1024, 16, 8, 128)}
KEYS = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")


def config_of(name):
    model_type, *sizes = (LARGE | SMALL)[name]
    return AutoConfig.for_model(model_type, **dict(zip(KEYS, sizes, strict=True)))


def head_shape(name, kind="eagle3", **changes):
    settings = family(kind).Settings
    sized = settings(type=kind).sizes_for(LONG_RUN, large_target=name in LARGE)
    return settings(type=kind, **sized | changes).shape_for(config_of(name))


def served(engine, name, shape, layers=1, method="eagle3"):
    """The command's words, and the warnings as one text."""
    fit = TargetCache.of(config := config_of(name), is_recurrent(config)).fit(shape, layers)
    serving = ServingConfig(METHODS[method], 3, "T", "H", cache=fit)
    return shlex.split(ENGINES[engine].command(serving)), " ".join(ENGINES[engine].warnings(serving))


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize(("kind", "layers"), [("eagle3", 1), ("eagle", 1), ("dflash", 2)])
def test_a_large_targets_default_head_loads_and_needs_no_flag_and_no_warning(name, kind, layers):
    shape = head_shape(name, kind)
    LlamaConfig(**shape.to_config())  # engines read it so, and it raises for sizes that it does not take
    assert shape.heads % shape.kv_heads == 0
    assert shape.heads % 8 == 0 or LARGE[name][3] % 8
    for engine in ("vllm", "sglang", "trtllm"):
        if ENGINES[engine].loads(METHODS[kind]):
            words, warnings = served(engine, name, shape, layers, kind)
            assert not warnings and not {"--mem-fraction-static", "--disable-hybrid-kv-cache-manager"} & set(words)


def test_only_sizes_that_an_engine_would_not_take_are_changed():
    found = {name: (shape.heads, shape.kv_heads) for name in LARGE for shape in [head_shape(name)]}
    changed = {"Qwen3.5-27B": (32, 4), "GLM-4.5": (80, 8), "GLM-4.7-Flash": (16, 4), "DeepSeek-V3": (128, 4)}
    assert found == {name: sizes[3:5] for name, sizes in LARGE.items()} | changed


def test_sglang_is_left_room_for_the_cache_that_it_does_not_count():
    # The head caches 8 heads of 128 for the target's 2 of 64. So 24 + 8 layers' worth are allocated, for 24 + 1.
    assert served("sglang", "Qwen2.5-0.5B", head_shape("Qwen2.5-0.5B"))[0][-2:] == ["--mem-fraction-static", "0.62"]
    # This draft model's 28 layers are twice as wide as the target's 48: 104 for 76.
    draft = layer_shape(config_of("Qwen3-0.6B"), 0)
    assert served("sglang", "Qwen3-30B-A3B", draft, 28, "draft_model")[0][-2:] == ["--mem-fraction-static", "0.58"]


def test_a_wide_head_does_not_split_vllms_cache_unannounced():
    words, warnings = served("vllm", "gpt-oss-120b", head_shape("gpt-oss-120b", copying=True))
    assert words[-1] == "--disable-hybrid-kv-cache-manager" and "keep every token" in warnings
    words, warnings = served("vllm", "Qwen3.5-27B", head_shape("Qwen3.5-27B", copying=True))
    assert len(words) == 5 and "head.copying=false" in warnings  # recurrent layers need the hybrid manager
    words, warnings = served("vllm", "Llama-3.1-8B", head_shape("Llama-3.1-8B", copying=True))
    assert len(words) == 5 and not warnings


def test_trtllm_is_warned_of_another_head_size_only():
    assert "enable_attention_dp" in served("trtllm", "Qwen2.5-0.5B", head_shape("Qwen2.5-0.5B"))[1]
    assert not served("trtllm", "Qwen3-0.6B", head_shape("Qwen3-0.6B"))[1]


def test_a_target_whose_layers_vary_is_judged_by_a_full_attention_layer():
    config = AutoConfig.for_model("gemma4_text")
    cache = TargetCache.of(config, is_recurrent=False)
    assert (cache.layers, cache.head_size) == (config.layer_types.count("full_attention"), 512) and cache.has_windows


def test_a_head_knows_its_targets_cache_from_its_record_or_else_from_the_target(cli, target, tmp_path):
    head = saved_head(target, tmp_path / "head")
    start = ("export", head, "--format", "sglang", "--out", tmp_path / "out")
    assert "--mem-fraction-static 0.66" in cli(*start).out  # twice as wide, so 4 + 2 layers' worth for 4 + 1
    config = json.loads((head / "config.json").read_text())
    config["drafthead"]["target_cache"]["width"] = 0
    (head / "config.json").write_text(json.dumps(config))
    cli(*start).refused("bad target_cache")
    del config["drafthead"]["target_cache"]
    (head / "config.json").write_text(json.dumps(config))
    assert "--mem-fraction-static 0.66" in cli(*start, "--target", target.model_info.folder).out
    assert "give --target" in cli(*start).out
