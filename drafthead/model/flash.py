"""The choice of PyTorch's attention backend."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_cudnn_lock = threading.Lock()
_cudnn_settings: list[bool] = []  # what each open `without_cudnn_attention` block found, the oldest first


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Keep SDPA off cuDNN, which PyTorch prefers for 16-bit types on an H100. This also works as a decorator.

    cuDNN builds a plan for every new shape, which takes tens of milliseconds, and its backward pass can give NaN under
    a mask. The block must include the backward pass, where checkpointed layers choose their backend again.

    The setting belongs to the process, so it is restored only when the last block of any thread ends.
    """
    with _cudnn_lock:
        _cudnn_settings.append(torch.backends.cuda.cudnn_sdp_enabled())
        torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        with _cudnn_lock:
            torch.backends.cuda.enable_cudnn_sdp(_cudnn_settings.pop())
