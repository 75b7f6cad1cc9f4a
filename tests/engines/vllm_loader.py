"""Run in vLLM's environment: build its model class for each head on a CPU, and load the head's tensors into it.

Takes a JSON list of `vllm serve` commands. Prints, for each, what was left unloaded and what vLLM understood.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from vllm.config import (
    DeviceConfig,
    ModelConfig,
    ParallelConfig,
    SpeculativeConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.model_executor.models import llama, qwen3, qwen3_dflash
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config


class NoAttention(torch.nn.Module):
    """Attention needs a GPU's kernels, and holds no weights of a checkpoint."""

    def __init__(self, *_, **__):
        super().__init__()


def load(command, store):
    target, settings = command[2], json.loads(command[4])
    model, parallel = ModelConfig(model=target, dtype="float32", skip_tokenizer_init=True), ParallelConfig()
    drafting = SpeculativeConfig(target_model_config=model, target_parallel_config=parallel, **settings)
    config = VllmConfig(model_config=model, speculative_config=drafting, device_config=DeviceConfig("cpu"))
    draft = drafting.draft_model_config
    with set_current_vllm_config(config):
        if not torch.distributed.is_initialized():
            init_distributed_environment(1, 0, f"file://{store}", 0, "gloo")
            ensure_model_parallel_initialized(1, 1)
        head = draft.registry.resolve_model_cls(draft.architectures, draft)[0](vllm_config=config)
        for parameter in head.parameters():
            parameter.data.fill_(torch.nan if parameter.is_floating_point() else -1)
        head.load_weights(load_file(Path(settings["model"]) / "model.safetensors").items())
    mapping = getattr(head, "draft_id_to_target_id", None)
    return {
        "class": type(head).__name__,
        "unloaded": sorted(name for name, parameter in head.named_parameters() if parameter.isnan().any()),
        "taps": list(get_eagle3_aux_layers_from_config(drafting) or ()),
        "vocabulary": None if mapping is None else (mapping + torch.arange(len(mapping))).tolist(),
        "causal": any(head.get_draft_attn_causal()) if hasattr(head, "get_draft_attn_causal") else None,
        "chain": drafting.num_speculative_tokens,
    }


if __name__ == "__main__":
    llama.Attention = qwen3.Attention = qwen3_dflash.Attention = NoAttention
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps([load(command, f"{folder}/store") for command in json.loads(sys.argv[1])]))
