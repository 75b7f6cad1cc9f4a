"""The C++ compiler of this system: GCC or clang on Linux, and Apple's clang on macOS."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

_SECONDS = 300
_CPUINFO = Path("/proc/cpuinfo")
# The lines there that decide which instructions a processor has, on x86-64, Arm, POWER and RISC-V.
_CPU_FIELDS = {"vendor_id", "cpu family", "model", "flags", "CPU implementer", "CPU part", "Features", "cpu", "isa"}


class BuildError(Exception):
    pass


class Compiler:
    """The one that CXX names, or else the system's. It compiles for this processor, unless `flags` name another."""

    def __init__(self, flags: Sequence[str]) -> None:
        program, *arguments = _find()
        self._name = Path(program).name
        if not any(flag.startswith(("-march=", "-mcpu=")) for flag in (*arguments, *flags)):
            arguments.append("-march=native" if platform.machine() == "x86_64" else "-mcpu=native")
        self.command = [program, *arguments, *flags]

    def identity(self) -> tuple[object, ...]:
        """What decides whether its output runs here. Every start needs this, so the compiler is not run for it."""
        status = Path(self.command[0]).stat()
        system = platform.mac_ver()[0] if sys.platform == "darwin" else platform.libc_ver()
        return self.command, status.st_size, status.st_mtime_ns, system, processor()

    def compile(self, source: Path, library: Path) -> None:
        try:
            done = subprocess.run(
                [*self.command, str(source), "-o", str(library)],
                capture_output=True,
                text=True,
                errors="replace",
                stdin=subprocess.DEVNULL,
                timeout=_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise BuildError(f"{self._name} did not run: {error}; {_advice()}") from error
        if done.returncode:
            complaint = next((line for line in done.stderr.splitlines() if "error" in line), None)
            raise BuildError(f"{self._name} failed: {complaint or f'status {done.returncode}'}; {_advice()}")


def _find() -> list[str]:
    try:
        named = shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise BuildError(f"CXX is not a command: {error}; {_advice()}") from error
    usual = ["clang++"] if sys.platform == "darwin" else ["g++", "clang++"]
    if not (program := next(filter(None, map(shutil.which, named[:1] or usual)), None)):
        raise BuildError(f"there is no {' or '.join(named[:1] or usual)}; {_advice()}")
    return [program, *named[1:]]


def _advice() -> str:
    if os.environ.get("CXX", "").strip():
        return "set CXX to g++ or clang++, or unset it"
    if sys.platform == "darwin":  # its clang++ is always there, but fails until the tools behind it are installed
        return "install Apple's compiler with `xcode-select --install`"
    return "install a current g++, as with `apt install g++` or `dnf install gcc-c++`, or name a compiler in CXX"


def processor() -> str:
    """Where the processor cannot be told, the host's name keeps the libraries of different machines apart."""
    found = ""
    with suppress(OSError, subprocess.SubprocessError):
        if sys.platform == "darwin":
            found = subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True)
        else:
            with _CPUINFO.open() as lines:  # the first core is enough, and reading all is slow on a large machine
                first = takewhile(str.strip, lines)
                found = "".join(line for line in first if line.partition(":")[0].strip() in _CPU_FIELDS)
    return found or platform.node()
