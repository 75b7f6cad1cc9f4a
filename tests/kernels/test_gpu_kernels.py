"""The Triton kernels without a GPU. Triton decides on import whether it interprets, so each mode has a process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only")


def run_cases(name, **environment):
    cases = Path(__file__).with_name(name)
    command = [sys.executable, "-P", "-m", "pytest", "-q", "-n0", "--noconftest", "-p", "no:cacheprovider", str(cases)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_kernels_in_the_interpreter():
    run_cases("gpu_interpreted.py", TRITON_INTERPRET="1")


def test_the_kernels_compile_for_ampere_and_hopper(tmp_path):
    run_cases("gpu_compiled.py", TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
