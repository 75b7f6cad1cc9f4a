"""Other decoders, as arms of decode_speed.py."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from drafthead.engine_check.llamacpp import complete
from drafthead.formats.engines import ENGINES, ServingConfig
from drafthead.formats.families import METHODS
from drafthead.inference.sequence import Request
from drafthead.model.device import synchronize
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_hf_model
from drafthead.model.target import Target
from drafthead.runtime.engine_process import LLAMA_CPP, EngineProcess

Arm = Callable[[Request], tuple[int, float]]  # tokens after the first pass's, and the seconds that they took


class _Clock:
    """A streamer for `generate`, which hands it the prompt and then each pass's tokens."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.passes: list[tuple[int, float]] = []

    def put(self, tokens: Any) -> None:
        synchronize(self.device)
        self.passes.append((tokens.numel(), time.perf_counter()))

    def end(self) -> None:
        pass


def transformers_arms(target: Target, lookups: list[int], assistant: str | None) -> tuple[Arm, dict[str, Arm]]:
    """Plain `generate`, and its assisted modes."""
    model = load_hf_model(target.model_info, target.dtype, target.device)

    def arm(**assistance: Any) -> Arm:
        def decode(request: Request) -> tuple[int, float]:
            ids, clock = torch.tensor([request.prompt], device=target.device), _Clock(target.device)
            settings = {"max_new_tokens": request.max_new_tokens, "do_sample": False, **assistance}
            model.generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, **settings)
            return sum(tokens for tokens, _ in clock.passes[2:]), clock.passes[-1][1] - clock.passes[1][1]

        return decode

    assisted = {f"transformers, prompt lookup of {size}": arm(prompt_lookup_num_tokens=size) for size in lookups}
    if assistant:
        helper = load_hf_model(ModelInfo(assistant), target.dtype, target.device)
        assisted["transformers, assistant"] = arm(assistant_model=helper)
    return arm(), assisted


def llama_cpp_arms(
    stack: ExitStack, place: str | None, gguf: str, head: str | None, chains: dict[str, list[int]]
) -> dict[str, Arm]:
    """Plain, with its n-gram drafter and with an exported EAGLE-3 head: a server each, on as many threads as ours."""
    modes = {"plain": ["-m", gguf]}
    for kind, lengths in chains.items():
        for length in lengths:
            serving = ServingConfig(METHODS[kind], length, "", head or "", target_gguf=gguf)
            modes[f"{kind}, chain {length}"] = ENGINES["llamacpp"].arguments(serving)[1:]
    logs = Path(stack.enter_context(TemporaryDirectory()))
    common = ["-t", str(torch.get_num_threads()), "-c", "2048", "-np", "1"]

    def arm(mode: str) -> Arm:
        command = [LLAMA_CPP.find(place, "--llama-cpp"), *modes[mode], *common]
        server = stack.enter_context(EngineProcess(LLAMA_CPP, command, logs / f"{mode}.log"))

        def decode(request: Request) -> tuple[int, float]:
            timings = complete(server, request.prompt, request.max_new_tokens)["timings"]
            return timings["predicted_n"] - 1, timings["predicted_ms"] / 1000

        return decode

    return {f"llama.cpp, {Path(gguf).stem}, {mode}": arm(mode) for mode in modes}
