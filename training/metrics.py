"""Training metrics. They always go to metrics.jsonl and a plot of it, and to wandb if that is on."""

import json
import resource
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import torch

from drafthead.runtime.files import atomic, write_text, writing
from drafthead.runtime.tracking import Log

METRICS_FORMAT = 1

_PANELS = {
    "train/loss": "Loss per reply token",
    "held_out/accuracy_": "Held-out accuracy by draft step",
    "held_out/acceptance_length": "Held-out acceptance length",
    "train/learning_rate": "Learning rate",
    "train/tokens_per_second": "Tokens a second",
    "train/memory_gb": "Peak memory of a rank, GB",
}


class MetricsLog:
    """Only rank 0 has one. It drops the rows that an interrupted attempt wrote after its last checkpoint."""

    def __init__(self, folder: Path, resumed_after: int, log: Log) -> None:
        self._path, self._log = folder / "metrics.jsonl", log
        # Validation follows a step's checkpoint, so the resumed step's held-out row is written again.
        kept = [row for row in self._rows() if row["step"] + ("train/loss" not in row) <= resumed_after]
        write_text(self._path, "".join(json.dumps(row) + "\n" for row in kept))

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        with writing(self._path), self._path.open("a") as file:
            file.write(json.dumps({"format": METRICS_FORMAT, "step": step, **metrics}) + "\n")
        self._log({"step": step, **metrics})

    def acceptance_by_step(self) -> dict[int, float]:
        key = "held_out/acceptance_length"
        return {int(row["step"]): row[key] for row in self._rows() if key in row}

    def plot(self) -> None:
        from matplotlib.figure import Figure

        curves: dict[str, dict[float, float]] = {}
        for row in self._rows():
            for name, value in row.items():
                curves.setdefault(name, {})[row["step"]] = value
        figure = Figure(figsize=(12, 6.5))
        figure.subplots_adjust(0.06, 0.08, 0.98, 0.94, wspace=0.25, hspace=0.35)
        for axes, (prefix, title) in zip(figure.subplots(2, 3).flat, _PANELS.items(), strict=True):
            shown = {name.removeprefix(prefix): curve for name, curve in curves.items() if name.startswith(prefix)}
            for label, curve in shown.items():
                axes.plot(list(curve), list(curve.values()), marker="." if len(curve) < 30 else "", label=label)
            axes.set(title=title, xlabel="step")
            axes.set_xlim(left=0)
            axes.grid(alpha=0.3)
            if len(shown) > 1:
                axes.legend(ncols=2)
        with atomic(self._path.with_suffix(".png")) as scratch:
            figure.savefig(scratch, format="png", dpi=90)

    def _rows(self) -> Iterator[dict[str, float]]:
        for line in self._path.read_text().splitlines() if self._path.exists() else ():
            with suppress(ValueError):  # a line that a kill cut short
                yield json.loads(line)


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
