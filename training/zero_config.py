"""Builds DeepSpeed's configuration from the recipe and the user's own settings, and refuses any conflict by name."""

import copy
import logging
import os
import warnings
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from accelerate import DeepSpeedPlugin

from drafthead.runtime.distributed import Ranks
from drafthead.runtime.errors import InputError, first_line, require
from drafthead.runtime.files import read_json, user_path
from drafthead.runtime.process import is_on
from drafthead.runtime.progress import warn
from drafthead.training.settings import DistributedSettings, TrainSettings

_BATCH_KEYS = "train.batch_tokens sets the size of a step, and train.micro_batch_tokens how much of it runs at once"
_UNTESTED_LAUNCHERS = {"FSDP": "FSDP", "MEGATRON_LM": "Megatron-LM", "PARALLELISM_CONFIG": "accelerate's parallelism"}
_PRECISION_KEYS = ("bf16", "bfloat16", "fp16", "amp", "torch_autocast", "data_types")
_OFFLOAD_KEYS = ("offload_optimizer", "offload_param")


def zero_config(settings: DistributedSettings, train: TrainSettings) -> dict[str, Any] | None:
    """The configuration to give `deepspeed.initialize`, or None if the head trains with DDP."""
    for variable, name in _UNTESTED_LAUNCHERS.items():
        require(
            not is_on(f"ACCELERATE_USE_{variable}"),
            f"The launcher asks for {name}, which drafthead is not tested with. Launch with --multi_gpu; "
            "distributed.zero_stage shards the head, and distributed.target_parallel the target.",
        )
    config, origin = _users_config(settings)
    zero = _section(config, "zero_optimization", origin)
    stage = zero.get("stage", settings.zero_stage or 0)
    require(stage in (0, 1, 2, 3), f"{origin} has the ZeRO stage {stage!r}. Use 0, 1, 2 or 3.")
    require(
        settings.zero_stage in (None, stage),
        f"{origin} has ZeRO stage {stage}, but the recipe has distributed.zero_stage={settings.zero_stage}. "
        "Remove one of the two.",
    )
    _refuse_conflicts(config, origin, train)
    if not stage:
        return None
    require(
        find_spec("deepspeed"), "ZeRO needs DeepSpeed. Run `pip install deepspeed`, or set distributed.zero_stage=0."
    )
    own = {
        "zero_optimization": {
            **{key: value for key, value in zero.items() if key not in _OFFLOAD_KEYS},
            "stage": stage,
        },
        "train_micro_batch_size_per_gpu": 1,  # a micro-batch is one packed sequence
        "gradient_clipping": train.clip_norm,
        "zero_allow_untested_optimizer": True,
    }
    # DeepSpeed's own bfloat16 would round the head's weights; autocast does the same work without that.
    return {key: value for key, value in config.items() if key not in _PRECISION_KEYS} | own


def zero_stage(config: Mapping[str, Any] | None) -> int:
    return int(config["zero_optimization"]["stage"]) if config else 0


def check_deepspeed(config: Mapping[str, Any], ranks: Ranks) -> None:
    """Call at the start of a run, so that a broken install or a misspelt key is found before replies are written."""
    try:
        start_deepspeed(ranks).DeepSpeedConfig(copy.deepcopy(dict(config)))
    except Exception as error:  # DeepSpeed has no error type of its own
        reason = " ".join(str(error).split())[:300]
        raise InputError(f"DeepSpeed did not start ({reason}). Mend its configuration, or use DDP.") from error


def start_deepspeed(ranks: Ranks) -> Any:
    """Import DeepSpeed, attach it to the existing process group, and return the module."""
    os.environ.setdefault("DS_ACCELERATOR", ranks.device.type)
    import deepspeed

    warnings.filterwarnings("ignore", category=FutureWarning, module="torch.distributed")  # about DeepSpeed's calls
    deepspeed.utils.logger.setLevel(logging.ERROR)
    # On a CPU it would compile collectives that spin on shared memory, and so never notice a dead rank.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("nccl" if ranks.device.type == "cuda" else "gloo", auto_mpi_discovery=False)
    return deepspeed


def warn_of_launcher_precision(dtype: str) -> None:
    asked = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if asked != "no" and (asked, dtype) not in (("bf16", "bfloat16"), ("fp16", "float16")):
        warn(f"The launcher's mixed precision, {asked}, has no effect: the recipe's dtype decides, and gives {dtype}.")


def _users_config(settings: DistributedSettings) -> tuple[dict[str, Any], str]:
    """The user's DeepSpeed configuration, from a file or from the launcher's options, and its name in messages."""
    uses_deepspeed = is_on("ACCELERATE_USE_DEEPSPEED")
    file = os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none") if uses_deepspeed else "none"
    require(
        not (uses_deepspeed and settings.deepspeed_config) or file == settings.deepspeed_config,
        "Both the launcher and distributed.deepspeed_config configure DeepSpeed. Remove one of the two.",
    )
    if path := settings.deepspeed_config or (file != "none" and file):
        # DeepSpeedPlugin would refuse a file that leaves the stage to the recipe, and would fill `auto` values in.
        config = read_json(user_path(path), "DeepSpeed configuration")
        return _without_auto(config), f"The DeepSpeed configuration {path}"
    stage: int | None = settings.zero_stage or 0
    if uses_deepspeed and (not stage or "ACCELERATE_DEEPSPEED_ZERO_STAGE" in os.environ):
        stage = None  # the plugin then takes the launcher's stage, or its own default
    try:
        plugin = DeepSpeedPlugin(hf_ds_config="none", zero_stage=stage, zero3_init_flag=False)
    except ValueError as error:
        raise InputError(f"The launcher's DeepSpeed options are not valid: {first_line(error)}.") from error
    return _without_auto(plugin.deepspeed_config), "The launcher's configuration"


def _refuse_conflicts(config: dict[str, Any], origin: str, train: TrainSettings) -> None:
    clipping = f"is clipped at {train.clip_norm:g}" if train.clip_norm else "is never clipped"
    owned_by_recipe = {  # for each key, the one value that is harmless, and why any other is refused
        "optimizer": (None, "the recipe's train.optimizer chooses it"),
        "scheduler": (None, "the recipe's train.learning_rate, warmup_steps and decay_share set the schedule"),
        "train_batch_size": (None, _BATCH_KEYS),
        "train_micro_batch_size_per_gpu": (1, _BATCH_KEYS),
        "gradient_accumulation_steps": (1, _BATCH_KEYS),
        "gradient_clipping": (train.clip_norm, f"the recipe's train.optimizer={train.optimizer} {clipping}"),
    }
    for key, (harmless, reason) in owned_by_recipe.items():
        require(config.get(key) in (None, harmless), f"{origin} sets {key}, but {reason}. Remove {key} there.")
    config.pop("gradient_accumulation_steps", None)
    require(
        not _section(config, "fp16", origin).get("enabled"),
        f"{origin} enables fp16, but a head never trains in it. Remove fp16 there: the recipe's dtype decides.",
    )
    for key in _OFFLOAD_KEYS:
        require(
            _section(_section(config, "zero_optimization", origin), key, origin).get("device", "none") == "none",
            f"{origin} sets {key}, which drafthead is not tested with. Remove it: a head's state fits on the GPUs.",
        )


def _section(config: dict[str, Any], key: str, origin: str) -> dict[str, Any]:
    section: dict[str, Any] = config.get(key) or {}
    require(isinstance(section, dict), f"{origin} must hold an object under {key}, not {section!r}.")
    return section


def _without_auto(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_auto(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if value != "auto"
    }
