"""An engine's port stays its own, and its key goes to no other program."""

import socket
import sys
from urllib.parse import urlsplit

import pytest
from helpers.engine_stand_in import StandIn
from helpers.loopback import serving

from drafthead.runtime.engine_process import VLLM, EngineProcess
from drafthead.runtime.errors import RunError


def is_taken(port):
    with socket.socket() as other:
        try:
            other.bind(("127.0.0.1", port))
        except OSError:
            return True
    return False


def test_the_port_is_held_before_the_engine_binds_it_and_between_restarts(tmp_path):
    process = EngineProcess(VLLM, [str(StandIn(tmp_path / "bin").folder / "vllm")], tmp_path / "log")
    for _ in range(2):
        assert is_taken(urlsplit(process.url).port)
        with process:
            assert process.is_running


def test_another_program_on_the_port_is_not_taken_for_the_engine_and_gets_no_key(tmp_path):
    def answer(request, _):
        heard.append(str(request.headers))
        return 200, b"", {}

    heard, still_loading = [], [sys.executable, "-S", "-c", "import time; time.sleep(600)"]
    process = EngineProcess(VLLM, still_loading, tmp_path / "log")
    with serving(answer, urlsplit(process.url).port), pytest.raises(RunError, match="another program"), process:
        pass
    assert heard and process.key not in "".join(heard)
