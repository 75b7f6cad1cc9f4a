"""A small program that runs a serving engine, and ends it when drafthead ends, even by `kill -9`.

Its standard input is a pipe that only drafthead holds open, and the kernel closes that however drafthead dies. It
leads a process group, which the engine's workers inherit. Its arguments are a folder to delete at the end, or an
empty word, and then the engine's command. It imports only the standard library, so that it starts at once.
"""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from select import select

_POLL_SECONDS, _STOP_SECONDS = 0.1, 10


def main(scratch: str, *command: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # the engine would inherit SIG_IGN, but it inherits no handler
    try:
        engine = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        while engine.poll() is None and not select([sys.stdin], [], [], _POLL_SECONDS)[0]:
            pass
        if engine.returncode is not None:
            print(f"The process ended with status {engine.returncode}.", flush=True)
        os.killpg(0, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            engine.wait(_STOP_SECONDS)
    except OSError as error:
        print(f"Error: {error}", flush=True)
    finally:
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)  # workers that outlive the engine, and this process


if __name__ == "__main__":
    main(*sys.argv[1:])
