"""A safetensors checkpoint that the fused backend can read without transformers, once that has loaded it before.

The first load shows that transformers takes the tensors as they are, and gives the probe its reference logits. Both
are remembered. Later loads are probed against the same logits.
"""

import math
from typing import Any, Self

import torch
from safetensors import safe_open
from torch import Tensor

from drafthead.kernels.quantized import Kind, Quantized
from drafthead.model.fused import FusedTarget
from drafthead.model.info import ModelInfo
from drafthead.model.loaded_info import LoadedModelInfo
from drafthead.model.probe import Probe
from drafthead.model.stock_code import stock_memo
from drafthead.model.stored_model import EMBEDDING, OUTPUT, StoredModel, parameter_shapes
from drafthead.runtime.hashing import file_version, is_settled
from drafthead.runtime.memo import Memo
from drafthead.runtime.memory import check_memory


class Checkpoint:
    def __init__(self, model_info: ModelInfo, dtype: torch.dtype, device: torch.device, memo: Memo) -> None:
        self._model_info, self._dtype, self._device, self._memo = model_info, dtype, device, memo
        files = [safe_open(path, "pt") for path in model_info.weight_files]
        self._files = {name: file for file in files for name in file.keys()}  # noqa: SIM118 (not a dict)

    @classmethod
    def of(cls, model_info: ModelInfo, dtype: torch.dtype, device: torch.device) -> Self | None:
        """None if the model is more than its files hold, or if nothing can be remembered of them."""
        if isinstance(model_info, LoadedModelInfo) or model_info.gguf or model_info.adapter or model_info.is_quantized:
            return None
        with model_info.reading("weights"):
            files = sorted({*model_info.weight_files, *model_info.folder.glob("*.safetensors*")})
            subject = [str(model_info.folder.resolve()), str(dtype), device.type]
            contents = [model_info.full_config.to_json_string(use_diff=False), list(map(file_version, files))]
            memo = stock_memo("probe", subject, contents)
            return cls(model_info, dtype, device, memo) if memo and all(map(is_settled, files)) else None

    def is_loaded_as_stored(self, model: Any) -> bool:
        """Whether the parameters of transformers' `model` are the stored tensors, none renamed, merged or untied."""
        parameters = dict(model.named_parameters())
        return (
            parameters.keys() <= self._files.keys()
            and {name: each.shape for name, each in parameters.items()} == parameter_shapes(self._model_info.config)
            and all(each.dtype == self._dtype for each in parameters.values())
            and all(each[:1].equal(self._stored(name)[:1].to(each)) for name, each in parameters.items())
        )

    def remember(self, probe: Probe) -> None:
        """Call this only for a model that `is_loaded_as_stored`, and whose reference has passed its checks."""
        self._memo.write(probe.to_json())

    def load(self, exact: bool) -> FusedTarget | None:
        """None if no probe is remembered, or if the target fails it."""
        if not (remembered := self._memo.read()):
            return None
        config = self._model_info.config
        if self._device.type == "cpu":
            check_memory(sum(map(math.prod, parameter_shapes(config).values())) * self._dtype.itemsize, "its weights")
        with self._model_info.reading("weights"):
            target = FusedTarget(self._model_info, StoredModel(config, self._read), exact)
        return None if Probe.from_json(remembered, self._device).failure(target) else target

    def _stored(self, name: str) -> Tensor:
        """It maps the file."""
        tensor: Tensor = self._files[name].get_tensor(name)
        return tensor

    def _read(self, name: str) -> Tensor | Quantized:
        """The target must keep nothing that maps a file, since that may be rewritten while it runs."""
        tensor = self._stored(name)
        is_widened = (tensor.dtype, self._dtype) == (torch.bfloat16, torch.float32)
        if not (is_widened and tensor.dim() == 2 and self._device.type == "cpu"):
            return tensor.to(self._device, self._dtype, copy=True)
        # The kernels would only narrow a matrix again. They copy it as they pack it, but these two are also kept.
        kept = tensor.clone() if name in (EMBEDDING, OUTPUT) else tensor
        return Quantized(kept.view(torch.uint8), Kind.BF16, kept.shape[1])
