"""The server's settings, and the memory that they leave the cache."""

import math
import os
from dataclasses import dataclass, field

import psutil
import torch

from drafthead.runtime.errors import require
from drafthead.runtime.memory import available_memory

_SHARE_OF_FREE_MEMORY = 0.5
_SHARE_OF_THE_REST = 0.9  # passes need memory too
_KERNELS_KEPT = 256


@dataclass(frozen=True)
class ServerSettings:
    model_name: str
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    max_batch: int = 32
    max_queue: int = 256
    max_length: int | None = None
    max_body_mb: float = 4.0
    prefill_chunk: int = 256
    cache_gb: float | None = None
    memory_utilization: float | None = None
    drain_seconds: float = 30.0

    def __post_init__(self) -> None:
        require(0 <= self.port <= 65535, f"--port must be from 0 (any free one) to 65535, not {self.port}.")
        require(self.host.strip(), "--host is empty. Give an address, or 0.0.0.0 for all of this machine's.")
        require(
            self.api_key is None or (self.api_key and self.api_key == self.api_key.strip()),
            "The API key is empty, or has space around it. Give a key, or neither --api-key nor DRAFTHEAD_API_KEY.",
        )
        least = {"max_batch": 1, "max_queue": 0, "max_length": 2, "prefill_chunk": 1, "drain_seconds": 0}
        for name, minimum in (least | {"max_body_mb": 0.001, "cache_gb": 1e-9}).items():
            value, flag = getattr(self, name), f"--{name.replace('_', '-')}"
            require(value is None or minimum <= value < math.inf, f"{flag} must be {minimum} or more, not {value}.")
        share = self.memory_utilization
        require(
            share is None or 0 < share <= 1, f"--gpu-memory-utilization must be above 0 and at most 1, not {share}."
        )
        require(None in (share, self.cache_gb), "Give --cache-gb or --gpu-memory-utilization, not both.")

    @property
    def max_body_bytes(self) -> int:
        return int(self.max_body_mb * 2**20)

    @property
    def capacity(self) -> int:
        """Replies that may be in work or waiting."""
        return self.max_batch + self.max_queue

    def cache_bytes(self, device: torch.device) -> int:
        """Ask once the weights are loaded."""
        if self.cache_gb is not None:
            return int(self.cache_gb * 2**30)
        free, ours, total = _memory(device)
        if self.memory_utilization is None:
            return int(free * _SHARE_OF_FREE_MEMORY)
        rest = min(self.memory_utilization * total - ours, free)
        require(
            rest > 0,
            f"--gpu-memory-utilization {self.memory_utilization} allows {self.memory_utilization * total / 2**30:.2f} "
            f"GiB, and the model alone takes {ours / 2**30:.2f}. Raise it.",
        )
        return int(rest * _SHARE_OF_THE_REST)


def keep_few_kernels() -> None:
    """oneDNN keeps a kernel of about 0.4 MB for each shape of a product, and a server meets new shapes for hours.

    It changes the whole process, and only if it comes before the first product.
    """
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # its own cache, and PyTorch's of it
        os.environ.setdefault(variable, str(_KERNELS_KEPT))


def _memory(device: torch.device) -> tuple[int, int, int]:
    """Bytes that are free, that this process holds, and that there are for it in all."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        return free, torch.cuda.memory_reserved(device), total
    free, ours = available_memory(), psutil.Process().memory_info().rss
    return free, ours, free + ours
