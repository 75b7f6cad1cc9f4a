"""scripts/run, in a copy of the checkout whose pip only writes down what it was asked."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# Stands in for the standard library's `venv`, and makes an environment whose `pip` is the one below.
FAKE_VENV = """
import pathlib, sys
python = pathlib.Path(sys.argv[1], "bin", "python")
python.parent.mkdir(parents=True)
python.symlink_to(sys.executable)
"""
FAKE_PIP = """
import os, sys
print("pip's noise")
print(sys.argv[-1], file=open(os.environ["PIP_CALLS"], "a"))
sys.exit("FAIL" in os.environ and "--editable" in sys.argv)
"""


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "my checkout"
    shutil.copytree(ROOT / "scripts", root / "scripts")
    (root / "pyproject.toml").write_text("one")
    (tmp_path / "venv.py").write_text(FAKE_VENV)
    (tmp_path / "pip.py").write_text(FAKE_PIP)
    return root


def launch(root, **variables):
    calls = root.parent / "calls"
    calls.write_text("")
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(root.parent), "PIP_CALLS": str(calls)}
    command = [root / "scripts" / "run", "sh", "-c", "command -v python; exit 7"]
    done = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
    return done, calls.read_text().splitlines()


def test_it_installs_once_and_again_when_the_dependencies_change(checkout):
    done, installs = launch(checkout)
    assert (done.returncode, done.stdout) == (7, f"{checkout}/.venv/bin/python\n")
    assert installs[0].startswith("torch==") and installs[1] == f"{checkout}[dev]"
    assert launch(checkout)[1] == []
    (checkout / ".venv" / "kept").touch()
    (checkout / "pyproject.toml").write_text("two")
    assert launch(checkout)[1] == installs and (checkout / ".venv" / "kept").exists()


def test_it_starts_afresh_after_an_install_that_did_not_finish(checkout):
    failed, _ = launch(checkout, FAIL="1")
    assert failed.returncode == 1 and "same command again" in failed.stderr and "Traceback" not in failed.stderr
    (checkout / ".venv" / "half a package").touch()
    assert launch(checkout)[0].returncode == 7 and not (checkout / ".venv" / "half a package").exists()


def test_it_notices_that_the_checkout_has_moved(checkout):
    launch(checkout)
    moved = checkout.rename(checkout.with_name("elsewhere"))
    assert launch(moved)[1][-1] == f"{moved}[dev]"
