"""What the server in ranks.py imports before it forks."""

import os
from importlib import import_module

os.environ |= {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "TRANSFORMERS_VERBOSITY": "error"}
os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR", "TOKENIZERS_PARALLELISM": "false"}
for module in (
    "conftest",
    "drafthead.pipeline.run",
    "deepspeed",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "matplotlib.backends.backend_agg",
    "matplotlib.figure",
    "torch.utils.cpp_extension",
    "transformers.models.llama.modeling_llama",
):
    import_module(module)
