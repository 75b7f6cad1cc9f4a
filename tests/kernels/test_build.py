"""A compiled library is loaded only if it is whole and no other user could have changed it."""

import os
import shutil
import subprocess
import sys
import tempfile

import pytest

from drafthead.kernels import build
from drafthead.kernels.build import cached_library

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the kernels are built on Linux only")
needs_root = pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="only root can give files away")
OTHER_USER = 12345


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A cache that holds a library whose code is b"old"."""
    (tmp_path / "tmp").mkdir(mode=0o700)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    assert fetch(tmp_path / "cache", b"old").parent == tmp_path / "cache" / "drafthead"
    return tmp_path / "cache"


def fetch(cache, code=b"new"):
    return cached_library(cache, "k.so", lambda path: path.write_bytes(code))


def move_and_link(path):
    path.symlink_to(path.rename(path.with_name("moved")))


def give_away(path):
    os.chown(path, OTHER_USER, -1)


def test_an_intact_library_is_reused_also_through_a_link_or_below_a_sticky_folder(cache):
    cache.chmod(0o1777)
    move_and_link(cache)
    assert fetch(cache).read_bytes().startswith(b"old")


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda path: path.write_bytes(b""), id="empty"),
        pytest.param(lambda path: path.write_bytes(path.read_bytes()[:-1]), id="cut off"),
        pytest.param(lambda path: path.write_bytes(b"\0" + path.read_bytes()[1:]), id="zeroed"),
        pytest.param(lambda path: path.chmod(0o666), id="writable"),
        move_and_link,
        pytest.param(give_away, marks=needs_root),
    ],
)
def test_a_damaged_or_exposed_library_is_compiled_again_in_place(change, cache):
    change(library := cache / "drafthead" / "k.so")
    assert fetch(cache) == library and library.read_bytes().startswith(b"new")
    assert fetch(cache, b"newer").read_bytes() == library.read_bytes() and b"newer" not in library.read_bytes()


@pytest.mark.parametrize(
    ("folder", "change"),
    [
        ("drafthead", lambda path: path.chmod(0o770)),
        ("drafthead", lambda path: path.chmod(0o1777)),
        ("drafthead", move_and_link),
        (".", lambda path: path.chmod(0o777)),
        pytest.param("drafthead", give_away, marks=needs_root),
        pytest.param(".", give_away, marks=needs_root),
    ],
)
def test_a_cache_that_others_can_change_is_left_alone(folder, change, cache, tmp_path):
    change(cache / folder)
    library = fetch(cache)
    assert library.read_bytes().startswith(b"new") and library.is_relative_to(tmp_path / "tmp")
    assert (cache / "drafthead" / "k.so").read_bytes().startswith(b"old")
    assert fetch(cache) == library and library.parent.stat().st_mode & 0o777 == 0o700


def test_with_no_folder_to_trust_the_library_is_compiled_for_this_process(cache):
    (cache / "drafthead").chmod(0o777)
    (exposed := fetch(cache, b"old").parent).chmod(0o777)
    library = fetch(cache)
    assert library.read_bytes().startswith(b"new") and library.parent != exposed


@pytest.mark.skipif(not shutil.which("g++"), reason="no compiler")
def test_the_real_library_loads_after_it_was_cut_off(tmp_path):
    library = build.build(tmp_path, ["-O0"])
    library.write_bytes(library.read_bytes()[:20_000])
    load = "import ctypes, sys; assert ctypes.CDLL(sys.argv[1]).run_lanes() >= 4"
    subprocess.run([sys.executable, "-c", load, build.build(tmp_path, ["-O0"])], check=True)
