"""Building a head whose weights are about to be overwritten."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_RANDOM_FILLS = (nn.init.uniform_, nn.init.normal_, nn.init.kaiming_uniform_)


class Uninitialised(TorchFunctionMode):
    """Within it, modules draw no random weights, and on the meta device they compute no values at all.

    PyTorch computes on the meta device in Python, for which it first imports its compiler. That takes half a second.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _RANDOM_FILLS:
            return kwargs["tensor"] if "tensor" in kwargs else args[0]
        if func is torch.arange and len(args) == 1 and str(kwargs.get("device")) == "meta":
            return torch.empty(args[0], dtype=torch.long, device="meta")
        return func(*args, **kwargs)
