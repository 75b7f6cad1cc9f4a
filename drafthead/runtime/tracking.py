"""Weights & Biases, through accelerate's tracker. It is off unless a project is named, and it never prompts."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from drafthead.runtime.errors import InputError, first_line, require
from drafthead.runtime.files import write_text

Log = Callable[[Mapping[str, float]], None]


@dataclass(frozen=True)
class WandbSettings:
    """The `wandb` section of a recipe."""

    project: str | None = None
    entity: str | None = None
    name: str | None = None
    mode: Literal["online", "offline"] | None = None  # unset, WANDB_MODE decides

    def check(self) -> None:
        require(
            not self.project or find_spec("wandb"),
            "Logging to wandb needs its client. Install it with `pip install wandb`, or name no wandb project.",
        )


@contextmanager
def tracking(settings: WandbSettings, folder: Path, config: Mapping[str, Any]) -> Iterator[Log]:
    """Yield a function that logs metrics; for rank 0 only. `folder` keeps the wandb run's id, for resuming it."""
    settings.check()
    if not settings.project:
        yield lambda _: None
        return
    tracker = _start(settings, folder, config)
    status = 1
    try:
        yield tracker.log
        status = 0
    finally:
        tracker.run.finish(status)


def _start(settings: WandbSettings, folder: Path, config: Mapping[str, Any]) -> Any:
    import wandb
    from accelerate import PartialState
    from accelerate.tracking import WandBTracker

    PartialState(cpu=True)  # the tracker needs this singleton; in a distributed job it exists already
    id_file = folder / "wandb" / "run-id"
    if not id_file.exists():
        write_text(id_file, os.urandom(6).hex())
    mode = settings.mode or os.environ.get("WANDB_MODE", "online")
    try:
        require(
            mode != "online" or wandb.login(timeout=1, prompt=False),
            "wandb has no API key. Run `wandb login`, set WANDB_API_KEY, or log offline with WANDB_MODE=offline.",
        )
        tracker = WandBTracker(
            settings.project,
            entity=settings.entity,
            name=settings.name,
            id=id_file.read_text(),
            resume="allow",
            mode=mode,
            dir=folder,
            config=dict(config),
            # The console shows users' prompts, and the command line may hold a key.
            settings=wandb.Settings(console="off", silent=True, x_disable_meta=True),
        )
        tracker.start()
    except (wandb.Error, ValueError) as error:
        raise InputError(f"wandb did not start: {first_line(error)}. Mend that, or set WANDB_MODE=offline.") from error
    # A resumed run repeats the steps since its checkpoint, which wandb's own step counter would refuse.
    tracker.run.define_metric("train/*", step_metric="step")
    tracker.run.define_metric("held_out/*", step_metric="step")
    return tracker
