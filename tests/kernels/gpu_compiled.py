"""Compiles what the kernels' callers would launch, for GPUs that are not here. test_gpu_kernels.py runs this."""

import re
import subprocess
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from drafthead.kernels.attention import PageTable
from drafthead.kernels.gpu.checks import KERNELS
from drafthead.kernels.gpu.trials import Trials, Workload

HIDDEN, INTERMEDIATE, HEADS, GROUPS, SIZE, VOCABULARY = 4096, 12288, 32, 8, 128, 151936  # Qwen3-8B
SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}  # sm_80's kernels must also fit the smaller cards of sm_86 and sm_89


@pytest.fixture(params=SHARED_MEMORY)
def compiled(request, monkeypatch):
    """A launch only compiles. The binaries are kept by the name of their kernel."""
    binaries, run = defaultdict(dict), triton.JITFunction.run

    def compile_only(kernel, *arguments, **options):
        binary = run(kernel, *arguments, **options | {"warmup": True})
        binaries[binary.name][binary.hash] = binary

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
        get_current_device=lambda: request.param,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(driver)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return SimpleNamespace(binaries=binaries, shared_memory=SHARED_MEMORY[request.param])


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def attend(batch, new, tail, pages, is_causal, layer=0, window=None, sizes=(HEADS, GROUPS, SIZE), dtype=torch.bfloat16):
    heads, groups, size = sizes
    table = PageTable(empty(batch, pages, dtype=torch.int32), empty(batch + 1, dtype=torch.long)[batch % 2 :][:batch])
    visible = empty(1 if is_causal else batch, new, tail, dtype=torch.bool).expand(batch, -1, -1)
    attention = KERNELS["attention"](empty(2, 2, groups, 16 * pages, size, dtype=dtype), table, visible, is_causal)
    attention(
        layer, *empty(batch, new, heads + 2 * groups, size, dtype=dtype).split([heads, groups, groups], 2), window
    )


def spilled_bytes(binary, folder):
    (cubin := folder / "kernel.cubin").write_bytes(binary.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def test_one_binary_without_spills_serves_every_pass_of_an_8b_model(compiled, tmp_path):
    attend(1, 1, 1, 64, True)
    attend(16, 16, 16, 128, False, layer=1)
    attend(3, 4, 13, 1, False, window=16)
    attend(1, 300, 300, 22, True, window=1)
    weight = empty(HIDDEN, INTERMEDIATE)
    for batch, new in [(1, 1), (16, 1), (3, 7)]:
        rotation, qk = empty(batch, new, 1, SIZE), empty(batch, new, HEADS + 2 * GROUPS, SIZE)[:, :, :-GROUPS]
        KERNELS["rotate"](qk, rotation, rotation, empty(HEADS + GROUPS, SIZE), 1e-6)
        KERNELS["rms_norm"](empty(batch, new, HIDDEN + 1)[..., 1:], empty(HIDDEN), 1e-6)
        KERNELS["silu_gate"](empty(batch, new, 2 * INTERMEDIATE))
        KERNELS["matmul"](empty(batch, new, INTERMEDIATE), weight)
        logits, settings = torch.empty(batch, new, VOCABULARY), torch.empty(batch, new + 3)
        KERNELS["filter_floors"](logits[:, 0], settings[:, 0], settings[:, 1:4])
        keys, tokens = empty(batch, new, 2, dtype=torch.int32)[:, -1], empty(VOCABULARY, dtype=torch.int32)
        KERNELS["add_noise"](logits, settings[:, 0], keys, tokens, settings[:, :new])
        trials = Trials(torch.device("cpu"), torch.bfloat16, Workload(batch, new))
        for trial in trials.delta_rule(4, 2, 4, SIZE, SIZE):
            trial(KERNELS["delta_rule"])()
        gate_up, down = empty(2, 2 * INTERMEDIATE, 256), empty(2, 256, INTERMEDIATE)
        KERNELS["experts"](empty(new, 256), torch.zeros(new, batch, dtype=torch.long), gate_up, down)
    assert len(compiled.binaries) == len(KERNELS) + 4  # attention is four kernels, and the delta rule two
    for name, binaries in compiled.binaries.items():
        assert len(binaries) == 1 + (name == "_grouped_matmul"), name  # an expert has two shapes of weights
        for binary in binaries.values():
            assert spilled_bytes(binary, tmp_path) == 0, name
            assert binary.metadata.shared <= compiled.shared_memory, name


@pytest.mark.parametrize(("sizes", "dtype"), [((14, 2, 64), torch.float16), ((8, 4, 256), torch.bfloat16)])
def test_attention_fits_in_shared_memory_at_other_sizes(compiled, sizes, dtype):
    attend(1, 1, 1, 64, True, sizes=sizes, dtype=dtype)
    (binary,) = compiled.binaries["attend_splits"].values()
    assert binary.metadata.shared <= compiled.shared_memory
