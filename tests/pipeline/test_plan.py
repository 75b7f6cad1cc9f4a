"""`--plan`, the recipes for GPUs, and users' own launcher and DeepSpeed settings."""

import json
import re
import shutil
from importlib.resources import files
from pathlib import Path

import pytest
from accelerate.commands.config.config_args import load_config_from_file

from drafthead.runtime.errors import InputError
from drafthead.training.settings import DistributedSettings, TrainSettings
from drafthead.training.zero_config import zero_config, zero_stage

RECIPES = Path(str(files("drafthead.recipes")))
# As the model cards give them.
PARAMETERS = {"qwen3-8b": "8,190,735,360", "llama-3.1-8b": "8,030,261,248", "llama-3.3-70b": "70,553,706,496"}


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*/*.yaml")), ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_gpu_recipe_validates_plans_and_fits(path, cli, tmp_path):
    outcome = cli("run", f"{path.parent.name}/{path.stem}", "--plan", f"output={tmp_path / 'run'}")
    assert outcome.status == 0 and f"{PARAMETERS[path.parent.name]} parameters" in outcome.out
    assert "stage" not in outcome.out and "accelerate launch" not in outcome.out and not (tmp_path / "run").exists()


def test_a_plan_warns_of_what_will_not_fit(cli):
    printed = cli("run", "llama-3.3-70b/eagle3", "--plan", "distributed.target_parallel=1").out
    assert "stage replies will not fit" in printed and "stage train will not fit" in printed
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
