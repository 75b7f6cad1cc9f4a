"""Each system's compiler builds the library, which is loaded only if it is whole and no other user could change it."""

import ctypes
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import threading

import pytest
import torch

from drafthead.kernels import build, compiler
from drafthead.kernels.build import cached_library
from drafthead.kernels.compiler import BuildError
from drafthead.kernels.openmp import openmp_functions

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
OTHER_USER = 12345


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A cache that holds a library whose code is b"old"."""
    (tmp_path / "tmp").mkdir(mode=0o700)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    assert fetch(tmp_path / "cache", b"old").parent == tmp_path / "cache" / "drafthead"
    return tmp_path / "cache"


def fetch(cache, code=b"new"):
    return cached_library(cache, "k", lambda path: path.write_bytes(code))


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
    change(damaged := fetch(cache))
    library = fetch(cache)
    assert library.read_bytes() == b"new" and library.parent == damaged.parent and not os.path.lexists(damaged)
    assert fetch(cache, b"newer") == library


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
    assert [each.read_bytes() for each in (cache / "drafthead").iterdir()] == [b"old"]
    assert fetch(cache) == library and library.parent.stat().st_mode & 0o777 == 0o700


def test_with_no_folder_to_trust_the_library_is_compiled_for_this_process(cache):
    (cache / "drafthead").chmod(0o777)
    (exposed := fetch(cache, b"old").parent).chmod(0o777)
    library = fetch(cache)
    assert library.read_bytes().startswith(b"new") and library.parent != exposed


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Stands in for a system with these compilers. Each writes its command line as the library, or runs `script`."""

    def become(name, machine, *programs, script='for last; do :; done; echo "$0 $*" > "$last"'):
        (folder := tmp_path / "bin").mkdir(exist_ok=True)
        for program in programs:
            (folder / program).write_text(f"#!/bin/sh\n{script}\n")
            (folder / program).chmod(0o755)
        monkeypatch.setenv("PATH", str(folder))
        monkeypatch.delenv("CXX", raising=False)
        monkeypatch.setattr(sys, "platform", name)
        monkeypatch.setattr(platform, "machine", lambda: machine)
        if name == "darwin":
            monkeypatch.delattr(os, "ST_NOEXEC", raising=False)

    return become


@pytest.mark.parametrize(
    ("name", "machine", "programs", "cxx", "expected"),
    [
        ("linux", "x86_64", ["g++", "clang++"], "", "/g++ -march=native"),
        ("linux", "aarch64", ["clang++"], "", "/clang++ -mcpu=native"),
        ("linux", "x86_64", ["g++", "ccache"], "ccache clang++", "/ccache clang++ -march=native"),
        ("linux", "aarch64", ["g++"], "g++ -march=armv8-a", "/g++ -march=armv8-a -std"),
        ("darwin", "arm64", ["g++", "clang++"], "", "/clang++ -mcpu=native"),
    ],
)
def test_each_system_gets_its_compiler_and_flag(name, machine, programs, cxx, expected, system, tmp_path, monkeypatch):
    system(name, machine, *programs)
    monkeypatch.setenv("CXX", cxx)
    assert expected in build.build(tmp_path).read_text()


@pytest.mark.parametrize(
    ("name", "programs", "cxx", "words"),
    [
        ("linux", [], "", "no g.. or clang.*apt install"),
        ("linux", ["g++"], "icpx", "no icpx.*CXX"),
        ("linux", ["g++"], "'g++", "CXX is not a command"),
        ("linux", ["g++"], "", "error: broken.*apt install"),
        ("darwin", ["clang++"], "", "xcode-select --install"),
    ],
)
def test_a_missing_or_broken_compiler_is_named_with_the_fix(name, programs, cxx, words, system, tmp_path, monkeypatch):
    system(name, "x86_64", *programs, script="echo 'error: broken' >&2; exit 1")
    monkeypatch.setenv("CXX", cxx)
    with pytest.raises(BuildError, match=words):
        build.build(tmp_path)


def test_the_compiler_runs_once_for_each_kind_of_processor(system, tmp_path, monkeypatch):
    system("linux", "x86_64", "g++", script=f'echo >> {tmp_path}/runs; for last; do :; done; echo > "$last"')
    monkeypatch.setattr(compiler, "_CPUINFO", cpuinfo := tmp_path / "cpuinfo")
    runs = []
    for flags, clock in (("avx2", 2000), ("avx2", 3500), ("avx2 avx512f", 2000), ("avx2", 2000)):
        cpuinfo.write_text(f"processor\t: 0\ncpu MHz\t\t: {clock}\nflags\t\t: {flags}\n\nprocessor\t: 1\n")
        build.build(tmp_path)
        runs.append(len((tmp_path / "runs").read_text()))
    assert runs == [1, 1, 2, 2]


@pytest.mark.skipif(not (shutil.which("g++") or shutil.which("clang++")), reason="no compiler")
def test_the_real_library_loads_after_it_was_cut_off(tmp_path):
    library = build.build(tmp_path, ["-O0"])
    library.write_bytes(library.read_bytes()[:20_000])
    load = "import ctypes, sys; assert ctypes.CDLL(sys.argv[1]).run_lanes() >= 4"
    subprocess.run([sys.executable, "-c", load, build.build(tmp_path, ["-O0"])], check=True)


def test_the_threads_are_those_of_pytorch():
    """PyTorch sets its number of threads in its own runtime, so a team of the default size shows which one it is."""
    size, members = torch.get_num_threads(), set()
    body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: members.add(threading.get_native_id()))
    parallel = ctypes.CFUNCTYPE(None, type(body), ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)(openmp_functions()[0])
    torch.set_num_threads(3)
    try:
        parallel(body, None, 0, 0)
    finally:
        torch.set_num_threads(size)
    assert len(members) == 3
