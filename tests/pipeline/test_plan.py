"""`--plan`, the recipes for GPUs, and users' own launcher and DeepSpeed settings."""

import json
import re
import shutil
from importlib.resources import files
from pathlib import Path

import pytest
from accelerate.commands.config.config_args import load_config_from_file

from drafthead.data.reader import read_rows
from drafthead.model.info import ModelInfo
from drafthead.runtime.errors import InputError, RunError
from drafthead.training.settings import DistributedSettings, TrainSettings
from drafthead.training.zero_config import zero_config, zero_stage

RECIPES = Path(str(files("drafthead.recipes")))
# As the model cards give them.
PARAMETERS = {"qwen3-8b": "8,190,735,360", "llama-3.1-8b": "8,030,261,248", "llama-3.3-70b": "70,553,706,496"}
PARAMETERS |= {"qwen3-30b-a3b": "30,532,122,624", "gpt-oss-120b": "116,829,156,672"}
QWEN3_MOE = {  # Qwen3-30B-A3B
    **{"model_type": "qwen3_moe", "dtype": "bfloat16", "hidden_size": 2048, "num_hidden_layers": 48, "head_dim": 128},
    **{"num_attention_heads": 32, "num_key_value_heads": 4, "vocab_size": 151936, "max_position_embeddings": 40960},
    **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "intermediate_size": 6144},
}


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    def read_local_rows(source):
        if source.hub_id:
            raise RunError("There is no connection.")
        yield from read_rows(source)

    monkeypatch.setattr("drafthead.pipeline.plan.read_rows", read_local_rows)

    def open_local_model(name):
        if not Path(name).is_dir():
            raise RunError("There is no connection.")
        return ModelInfo(name)

    monkeypatch.setattr("drafthead.pipeline.plan.ModelInfo", open_local_model)


@pytest.fixture
def plan(cli, tmp_path):
    """Plans for one GPU and a folder that holds Qwen3-8B's config.json alone, or another configuration."""

    def call(*words, config=None, **changes):
        config = config or json.loads((RECIPES / "qwen3-8b/config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        common = [f"target={tmp_path}", "distributed.planned_gpus=1", f"output={tmp_path / 'run'}"]
        outcome = cli("run", "eagle3", *common, *words, "--plan", "--json")
        assert outcome.status == 0, outcome
        return json.loads(outcome.out)

    return call


def test_eight_hours_on_one_gpu_are_filled_and_fit(plan):
    found = plan("hours=8")
    assert found["reply_tokens"] > 5e6 and 1024 <= found["max_new_tokens"] < found["max_length"] == 40960
    assert 7.5 < found["hours"] <= 8 and found["hours"] == pytest.approx(sum(found["stage_hours"].values()))
    assert 16.4 < found["peak_gb"] < 72 and not found["warnings"]
    assert (found["basis"], found["device"]) == ("calculated", "80 GB H100")
    assert found["chosen"]["head.copying"] is False and found["chosen"]["head.middle_tap"] == 0.5
    assert plan("hours=8", "distributed.planned_gpus=4")["reply_tokens"] > 3 * found["reply_tokens"]


def test_a_mixture_of_experts_computes_with_few_parameters_and_stores_all(plan):
    found = plan("data.token_budget=1e7", config=QWEN3_MOE)
    assert round(found["target_parameters"], -8) == 30.5e9 and 3.3e9 < found["active_parameters"] < 3.4e9
    assert (
        found["peak_gb"] > 61 and found["stage_hours"]["train"] < plan("data.token_budget=1e7")["stage_hours"]["train"]
    )


@pytest.mark.parametrize(
    ("stated", "bits"),
    [
        ({"quant_method": "fp8"}, 8),
        ({"quant_method": "gptq", "bits": 4}, 4),
        ({"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"num_bits": 4}}}}, 4),
    ],
)
def test_a_quantised_target_takes_less_memory(stated, bits, plan, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "1")  # without it, FP8 is dequantised at load
    words = ["data.token_budget=1e6", "data.batch_size=8", "backend=transformers"]  # which a quantised one runs on
    saved = plan(*words)["stage_gb"]["replies"] - plan(*words, quantization_config=stated)["stage_gb"]["replies"]
    assert saved == pytest.approx(6.95 * (16 - bits) / 8, rel=0.05)  # Qwen3-8B has 6.95B outside its embeddings


def test_the_estimates_follow_the_data(plan, jsonl):
    few = plan(f"data.sources={jsonl([{'prompt': f'Question {n}'} for n in range(5)])}", "data.token_budget=1e8")
    assert few["reply_tokens"] <= 5 * few["max_new_tokens"] and few["keeps_features"] and few["hours"] < 0.1
    long = plan(f"data.sources={jsonl([{'prompt': f'{n} ' + 'word ' * 20_000} for n in range(20)])}")
    assert long["longest_sample"] > 25_000 and long["chosen"]["data.batch_size"] < few["chosen"]["data.batch_size"] / 8
    assert "Add sources" in long["warnings"][0]


def test_replies_from_elsewhere_take_no_memory_here(plan, run, finished_run):
    served = plan("data.endpoint=http://127.0.0.1:1")
    assert "replies" not in served["stage_gb"] and not served["keeps_features"]
    borrowed = json.loads(run(f"data.replies={finished_run}", "--plan", "--json").out)
    tokens = json.loads((finished_run / "replies/store.json").read_text())["reply_tokens"]
    assert borrowed["stage_hours"]["replies"] == 0 and borrowed["reply_tokens"] == pytest.approx(tokens, rel=0.05)


@pytest.mark.parametrize("family", ["medusa", "dflash", "[eagle3,mtp]"])
def test_another_family_works_on_a_gpu_recipe(family, cli):
    outcome = cli("run", "qwen3-8b/eagle3", f"head.type={family}", "--plan")
    assert outcome.status == 0 and all(f"{name}: " in outcome.out for name in family.strip("[]").split(","))


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*/*.yaml")), ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_gpu_recipe_validates_plans_and_fits(path, cli, tmp_path):
    outcome = cli("run", f"{path.parent.name}/{path.stem}", "--plan", f"output={tmp_path / 'run'}")
    assert outcome.status == 0 and f"{PARAMETERS[path.parent.name]} parameters" in outcome.out
    assert "Warning" not in outcome.out and "accelerate launch" not in outcome.out and not (tmp_path / "run").exists()


def test_a_plan_through_vllm_divides_the_gpus_and_holds_no_layers(plan):
    words = ["data.engine=vllm", "data.features=endpoint", "data.token_budget=1e8"]
    node, cluster = (plan(*words, f"distributed.planned_gpus={gpus}", config=QWEN3_MOE) for gpus in (8, 64))
    assert node["vllm"] == {"nodes": 1, "gpus": 8, "tp_size": 2, "trainers": 2, "serving": 6} and node["ranks"] == 2
    assert cluster["vllm"] == node["vllm"] | {"nodes": 8} and 4 < node["hours"] / cluster["hours"] < 8
    assert node["stage_gb"]["train"] < 15 < 30 < node["stage_gb"]["replies"] and not node["warnings"]
    alone = plan(*words)  # an 8B target, whose engine shares the one GPU with the training
    assert alone["vllm"]["serving"] == 0 and alone["stage_gb"]["train"] > 16.4 + 5 and not alone["warnings"]


def test_a_head_for_a_mixture_of_narrow_experts_gets_an_mlp_of_the_usual_width(plan):
    assert plan(config=json.loads((RECIPES / "gpt-oss-120b/config.json").read_text()))["chosen"]["head.mlp_share"] == 4
    assert plan(config=QWEN3_MOE)["chosen"]["head.mlp_share"] == 1


@pytest.mark.parametrize(
    ("is_installed", "budget", "says"), [(True, 1e8, True), (False, 1e8, False), (True, 1e6, False)]
)
def test_vllm_is_suggested_if_it_is_installed_and_would_save_much(
    is_installed, budget, says, cli, tmp_path, monkeypatch
):
    (tmp_path / "vllm").touch(0o755 if is_installed else 0o644)
    monkeypatch.setenv("PATH", str(tmp_path))
    words = [f"target={RECIPES / 'qwen3-8b'}", "distributed.planned_gpus=1", f"data.token_budget={int(budget)}"]
    assert ("With data.engine=vllm" in cli("run", "eagle3", *words, "--plan").out) == says


def test_a_plan_warns_of_what_will_not_fit(cli):
    printed = cli("run", "llama-3.3-70b/eagle3", "--plan", "distributed.target_parallel=1").out
    assert "stage replies will not fit" in printed and "target_parallel=4" in printed
    printed = cli(
        "run", "llama-3.3-70b/eagle3", "--plan", "distributed.target_parallel=1", "distributed.planned_gpus=1"
    ).out
    assert "at least 4 such GPUs" in printed and "target_parallel" not in printed
    printed = cli("run", "qwen3-8b/eagle3", "--plan", "data.feature_cache_gb=1e9", "data.token_budget=1e11").out
    assert "results will not fit" in printed


def test_a_plan_needs_only_the_configuration_and_counts_the_real_head(run, model_folder, finished_run, tmp_path):
    from safetensors.torch import load_file

    shutil.copy(model_folder() / "config.json", tmp_path)
    trained, frozen = re.search(
        r"([\d,]+) parameters trained, ([\d,]+)", run("--plan", f"target={tmp_path}").out
    ).groups()
    saved = [
        each for each in load_file(finished_run / "head" / "model.safetensors").values() if each.is_floating_point()
    ]
    assert int(trained.replace(",", "")) + int(frozen.replace(",", "")) == sum(each.numel() for each in saved)


def test_the_launcher_configurations_are_ones_that_accelerate_reads():
    paths = sorted((Path(__file__).parents[2] / "scripts" / "accelerate").glob("*.yaml"))
    assert [load_config_from_file(str(path)).num_processes for path in paths] == [32, 8, 8]


def resolve(**settings):
    return zero_config(DistributedSettings(**settings), TrainSettings())


def test_the_launcher_or_the_recipe_may_choose_the_stage(monkeypatch):
    assert resolve() is None and zero_stage(resolve(zero_stage=3)) == 3
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_ZERO_STAGE", "1")
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE", "none")
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1")
    assert zero_stage(resolve()) == zero_stage(resolve(zero_stage=1)) == 1
    with pytest.raises(InputError, match=r"launcher's configuration has ZeRO stage 1.*distributed.zero_stage=0"):
        resolve(zero_stage=0)
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    with pytest.raises(InputError, match="FSDP"):
        resolve()


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"zero_optimization": {"stage": 3}}, "stage 3.*distributed.zero_stage=2"),
        ({"gradient_clipping": 1.0}, "gradient_clipping.*train.optimizer=muon"),
        ({"gradient_accumulation_steps": 4}, "gradient_accumulation_steps.*train.micro_batch_tokens"),
        ({"optimizer": {"type": "AdamW"}}, "train.optimizer"),
        ({"scheduler": {"type": "WarmupLR"}}, "train.learning_rate"),
        ({"fp16": {"enabled": True}}, "fp16"),
        ({"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}, "offload_optimizer.*not tested"),
        ({"zero_optimization": 2}, "must hold an object"),
    ],
)
def test_a_conflict_with_the_users_deepspeed_file_is_named(config, words, tmp_path, monkeypatch):
    (tmp_path / "ds.json").write_text(json.dumps(config))
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_CONFIG_FILE", str(tmp_path / "ds.json"))
    with pytest.raises(InputError, match=f"ds.json.*{words}"):
        resolve(zero_stage=2)


def test_a_few_long_prompts_shrink_the_batch_only_where_attention_pads_to_the_longest(plan, jsonl):
    source = jsonl([{"prompt": f"question {n} " * (2000 if n < 3 else 2)} for n in range(600)])
    fused, stock = (plan(f"data.sources={source}", f"backend={name}") for name in ("fused", "transformers"))
    assert fused["chosen"]["data.batch_size"] == 256 > stock["chosen"]["data.batch_size"]
    assert stock["chosen"]["data.cache_gb"] < fused["chosen"]["data.cache_gb"] - 15 and stock["peak_gb"] < 72
