"""Whether a run keeps to its time: the clock against its opening estimate, and against `hours` if that is set.

    python benchmarks/run_times.py output=runs/timed [hours=0.25] [target=...]

The arguments are those of `drafthead run eagle3`. Give a new `output`, and run it on an idle machine.
"""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

from common import table


def main() -> None:
    keys = dict(word.partition("=")[::2] for word in sys.argv[1:])
    if "output" not in keys:
        sys.exit(__doc__)
    command, started, expected = [sys.executable, "-m", "drafthead", "run", "eagle3", *sys.argv[1:]], time.time(), 0.0
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as run:
        for line in run.stdout or ():
            print(f"{time.time() - started:6.0f} s  {line}", end="", file=sys.stderr)
            if found := re.match(r"Expected: ([\d.]+) (minutes|hours)", line):
                expected = float(found[1]) * (60 if found[2] == "hours" else 1)
    if run.returncode:
        sys.exit(run.returncode)
    minutes = (time.time() - started) / 60
    training = json.loads((Path(keys["output"]) / "head/config.json").read_text())["drafthead"]["training"]
    against_hours = f"{minutes / 60 / float(keys['hours']):.2f}" if "hours" in keys else "-"
    table(
        ["Minutes", "Against hours", "Opening estimate", "Reply tokens", "Held-out acceptance length"],
        [[f"{minutes:.1f}", against_hours, expected, f"{training['reply_tokens']:,}", training["held_out_acceptance"]]],
    )


if __name__ == "__main__":
    main()
