"""What scripts/run does: it brings .venv up to date and then executes the command. It needs no packages."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
STAMP = VENV / "installed"  # written last, so an install that was cut short has none

# The release that the tests and measurements are made with; the package itself accepts a range.
TORCH = "torch==2.13.0"


def wanted_stamp() -> str:
    """If the first line differs, .venv is rebuilt, since it holds absolute paths. If the second does, it is updated."""
    dependencies = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + TORCH.encode()).hexdigest()
    return f"{ROOT} {sys.version_info[:2]}\n{dependencies}\n"


def install() -> None:
    python = VENV / "bin" / "python"
    found = STAMP.read_text() if STAMP.exists() and python.exists() else ""
    if found == wanted_stamp():
        return
    STAMP.unlink(missing_ok=True)
    if found.splitlines()[:1] == wanted_stamp().splitlines()[:1]:
        say("The dependencies changed. Updating .venv ...")
    else:  # pip cannot be trusted to mend a package that it was killed in the middle of
        say("Setting up .venv. This takes a few minutes, once ...")
        base = os.path.realpath(sys.executable)
        shutil.rmtree(VENV, ignore_errors=True)
        step([base, "-m", "venv", str(VENV)], "On Debian and Ubuntu, install the package python3-venv.")
    pip = [str(python), "-m", "pip", "install", "--disable-pip-version-check"]
    step([*pip, TORCH], "Check the connection, and that PyTorch has a build for this Python.")
    step([*pip, "--editable", f"{ROOT}[dev]"], "Check the connection.")
    STAMP.write_text(wanted_stamp())


def step(command: list[str], advice: str) -> None:
    """Output goes to standard error, so that the command's own stays clean for a pipe."""
    if subprocess.run(command, stdin=subprocess.DEVNULL, stdout=sys.stderr).returncode:
        sys.exit(f"Error: setting up .venv failed. {advice} Then run the same command again.")


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def main(command: list[str]) -> None:
    if not command:
        say("Usage: scripts/run COMMAND [ARGUMENT...], such as: scripts/run pytest")
        sys.exit(2)
    with (ROOT / ".venv.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # a second terminal waits for the first one's install
        try:
            install()
        except KeyboardInterrupt:
            sys.exit("\nInterrupted. The same command starts the set-up again.")
    os.environ["VIRTUAL_ENV"] = str(VENV)
    os.environ["PATH"] = f"{VENV / 'bin'}{os.pathsep}{os.environ.get('PATH', '')}"
    try:
        os.execvp(command[0], command)
    except OSError as error:
        say(f"Error: cannot run {command[0]}: {error.strerror}.")
        sys.exit(127)


if __name__ == "__main__":
    main(sys.argv[1:])
