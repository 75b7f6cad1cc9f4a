"""The C++ kernels as other compilers and processors have them. Those for Arm run in qemu."""

import ctypes
import platform
import shutil
import struct
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from drafthead.kernels import build, library

_PROGRAM = Path(__file__).parents[1] / "kernels" / "emulated.cpp"
_ARM_GCC = "aarch64-linux-gnu-g++"
# By name: the compiler with its flags, and a flag in /proc/cpuinfo that the result needs.
BUILDS = {
    "native": None,
    "avx2": ("g++ -march=haswell", "avx2"),
    "clang": ("clang++", ""),
    "arm": (f"{_ARM_GCC} -march=armv8.2-a+dotprod", ""),
    # The compiler splits vectors that are wider than the processor's, and pairs are then multiplied one by one.
    "16 generic lanes": ("g++ -march=x86-64 -DLANES=16 -DHAS_PAIRS=1", "sse2"),
    "sse2": ("g++ -march=x86-64", "sse2"),
    "avx-512 without vnni": ("g++ -march=skylake-avx512", "avx512bw"),
    "avx2 with vnni": ("g++ -march=haswell -mavxvnni", "avx_vnni"),
    "arm by clang": ("clang++ --target=aarch64-linux-gnu -march=armv8.2-a+dotprod", ""),
    "arm without dot products": (f"{_ARM_GCC} -march=armv8-a", ""),
}


@contextmanager
def built(name, folder):
    """A `Library`. `folder` is shared by the workers, so that each build is compiled once."""
    if not library.kernels_support(torch.zeros(1)):
        pytest.skip("no kernels on this machine")
    if not BUILDS[name]:
        yield library.library()
        return
    command, flag = BUILDS[name]
    programs = [command.split()[0], *([_ARM_GCC, "qemu-aarch64"] if "aarch64" in command else [])]
    if missing := [each for each in programs if not shutil.which(each)]:
        pytest.skip(f"there is no {missing[0]}")
    if flag and not (platform.system() == "Linux" and flag in Path("/proc/cpuinfo").read_text().split()):
        pytest.skip(f"this processor has no {flag}")
    program = folder / f"kernels {name}"
    with FileLock(f"{program}.lock"), pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", command)
        if "aarch64" not in command:
            path = build.build(folder)
        elif not program.exists():
            flags = [each for each in build._FLAGS.split() if each != "-shared"]
            more = ["-w", "-static", "-pthread", f"-I{build._SOURCES}", _PROGRAM, "-o", program]
            subprocess.run([*command.split(), *flags, *more], check=True)
    if "aarch64" not in command:
        yield library.Library(path)
        return
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["qemu-aarch64", "-cpu", "max", program], **pipes) as process:
        yield Emulated(process)


class Emulated:
    """It stands in for a `Library`, once `note` is told of each launch."""

    lanes = 4

    def __init__(self, process):
        self._process, self.channel_bytes = process, library.library().channel_bytes

    def note(self, call, work, tensors):
        self._tensors = tensors

    def run(self, call, work):
        before = [b"" if each is None else ctypes.string_at(each.data_ptr(), _extent(each)) for each in self._tensors]
        counts = struct.pack("2q", len(call) // 8, len(before))
        self._process.stdin.write(b"".join([counts, call, struct.pack(f"{len(before)}q", *map(len, before)), *before]))
        self._process.stdin.flush()
        for tensor, old in zip(self._tensors, before, strict=True):
            new = self._process.stdout.read(len(old))
            assert len(new) == len(old), "the emulated kernel has crashed"
            if new != old:
                ctypes.memmove(tensor.data_ptr(), new, len(new))


def _extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0
