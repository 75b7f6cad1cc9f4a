"""Messages and progress: bars on a terminal, plain lines elsewhere, silence for library users."""

import time
import warnings
from datetime import timedelta
from typing import IO, Self

from rich import progress as bars
from rich.console import Console, RenderableType

PLAIN_LINE_SECONDS = 20.0
_LOG_WIDTH = 140

_console: Console | None = None


def show_on(stream: IO[str] | None) -> None:
    """Send messages to `stream` from now on. Only commands call this."""
    global _console
    if stream is None:
        _console = None
        return
    width = None if stream.isatty() else _LOG_WIDTH
    _console = Console(file=stream, markup=False, emoji=False, highlight=False, width=width)


def say(message: RenderableType) -> None:
    if _console:
        _console.print(message, soft_wrap=isinstance(message, str))


def warn(message: str) -> None:
    if _console:
        _console.print(f"Warning: {message}", style="yellow", soft_wrap=True)
    else:
        warnings.warn(message, stacklevel=2)


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def hours(seconds: float) -> str:
    if seconds < 90:
        return "a minute or so"
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:,.1f} hours"


def _rate_text(rate: float) -> str:
    return f"{rate:,.1f}/s" if rate >= 1 else f"{1 / rate:,.1f} s each"


class Progress:
    """Shows a long task's progress, rate and remaining time. `done` is how much of it an earlier run finished."""

    def __init__(self, title: str, total: int, unit: str, done: int = 0) -> None:
        self.title, self.total, self.unit, self.done = title, total, unit, done
        self.note = ""
        self._done_before = done
        self._started = self._printed = time.monotonic()
        self._bar: bars.Progress | None = None

    def __enter__(self) -> Self:
        if _console and _console.is_terminal:
            self._bar = bars.Progress(
                bars.TextColumn(self.title, markup=False),
                bars.BarColumn(bar_width=None),
                bars.TextColumn("{task.description}", markup=False),
                console=_console,
                refresh_per_second=2,
                transient=True,
            )
            self._task = self._bar.add_task(self._status(), total=self.total, completed=self.done)
            if self.total:  # otherwise there may turn out to be nothing to do
                self._bar.start()
        return self

    def skip(self, amount: int) -> None:
        """Count work that an earlier run finished; it stays out of the rate."""
        self.done += amount
        self._done_before += amount

    def advance(self, amount: int = 1) -> None:
        self.done += amount
        if self._bar:
            self._bar.start()
            self._bar.update(self._task, total=self.total, completed=self.done, description=self._status())
        elif time.monotonic() - self._printed >= PLAIN_LINE_SECONDS:
            self._printed = time.monotonic()
            say(f"{self.title}: {self._status()}")

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._bar:
            self._bar.stop()
        if error is None and self.done > self._done_before:
            elapsed = clock(time.monotonic() - self._started)
            say(f"{self.title}: {self.done:,} {self.unit} in {elapsed} ({_rate_text(self._rate())})")

    def seconds_left(self) -> float:
        return max(self.total - self.done, 0) / self._rate()

    def _rate(self) -> float:
        return (self.done - self._done_before) / max(time.monotonic() - self._started, 1e-9)

    def _status(self) -> str:
        parts = [f"{self.done:,}/{self.total:,} {self.unit}"]
        # The first few units also bear the cost of starting, such as a batch's prefill, so their rate would mislead.
        if (rate := self._rate()) and self.done - self._done_before >= min(0.05 * self.total, 2000):
            parts += [_rate_text(rate), f"{clock(self.seconds_left())} left"]
        return ", ".join([*parts, self.note] if self.note else parts)
