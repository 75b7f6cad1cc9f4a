"""The server's settings. `drafthead serve` makes its flags from them, so this module does not import PyTorch."""

import math
from dataclasses import dataclass, field
from typing import Any

from drafthead.runtime.errors import require

KEY_VARIABLE = "DRAFTHEAD_API_KEY"


def _option(default: Any, help: str, *flags: str, panel: str = "Limits") -> Any:
    return field(default=default, metadata={"help": help, "flags": flags, "panel": panel})


@dataclass(frozen=True, repr=False)  # a repr would show the API key
class ServerSettings:
    """Where a setting has two flags, the second is vLLM's name for it."""

    host: str = _option("127.0.0.1", "0.0.0.0 lets other machines in.", panel="Serving")
    port: int = _option(8000, "0 takes any free one.", panel="Serving")
    api_key: str | None = _option(None, f"Clients must send it. Also read from {KEY_VARIABLE}.", panel="Serving")
    served_model_name: str | None = _option(None, "What clients ask for; by default the target.", panel="Serving")
    prefix_caching: bool | None = _option(
        None,
        "Let all requests reuse each other's prefixes, which their timing then reveals. "
        "By default only on loopback with no key, or within a prompt_cache_key.",
        "--enable-prefix-caching/--no-enable-prefix-caching",
        panel="Serving",
    )
    stream_interval_ms: float = _option(
        25.0,
        "How often streams get their new tokens, and up to 4 times this under load. 0 is every round.",
        panel="Serving",
    )
    drain_seconds: float = _option(30.0, "How long open requests get after SIGTERM.", panel="Serving")
    max_batch: int = _option(32, "Replies decoded at once.", "--max-batch", "--max-num-seqs")
    max_queue: int = _option(256, "Replies that may wait; more get a 429.")
    max_length: int | None = _option(
        None, "Tokens of prompt and reply; more get a 400.", "--max-length", "--max-model-len"
    )
    max_body_mb: float = _option(4.0, "A larger request gets a 413.")
    max_images: int = _option(8, "In one request, as data URLs; more get a 400.")
    max_image_megapixels: float = _option(16.0, "Of each image; more get a 400.")
    prefill_chunk: int = _option(256, "Prompt tokens read between two rounds.")
    cache_gb: float | None = _option(None, "By default at most half of the free memory.")
    gpu_memory_utilization: float | None = _option(
        None, "Instead: the share of the device's memory for weights and cache."
    )

    def __post_init__(self) -> None:
        require(0 <= self.port <= 65535, f"--port must be from 0 (any free one) to 65535, not {self.port}.")
        require(self.host.strip(), "--host is empty. Give an address, or 0.0.0.0 for all of this machine's.")
        require(
            self.api_key is None or (self.api_key and self.api_key == self.api_key.strip()),
            "The API key is empty, or has space around it. Give a key, or neither --api-key nor DRAFTHEAD_API_KEY.",
        )
        minimums = {"max_batch": 1, "max_queue": 0, "max_length": 2, "prefill_chunk": 1, "drain_seconds": 0}
        sizes = {"max_body_mb": 0.001, "cache_gb": 1e-9, "max_images": 0, "max_image_megapixels": 0.001}
        minimums["stream_interval_ms"] = 0
        for name, minimum in (minimums | sizes).items():
            value, flag = getattr(self, name), f"--{name.replace('_', '-')}"
            require(value is None or minimum <= value < math.inf, f"{flag} must be {minimum} or more, not {value}.")
        share = self.gpu_memory_utilization
        require(
            share is None or 0 < share <= 1, f"--gpu-memory-utilization must be above 0 and at most 1, not {share}."
        )
        require(None in (share, self.cache_gb), "Give --cache-gb or --gpu-memory-utilization, not both.")

    @property
    def max_body_bytes(self) -> int:
        return int(self.max_body_mb * 2**20)

    @property
    def capacity(self) -> int:
        """The most replies that may be running or waiting at once."""
        return self.max_batch + self.max_queue
