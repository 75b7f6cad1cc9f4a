"""The two errors that users see without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(Exception):
    """The user's input was refused. The message names the cause and the fix."""


class RunError(Exception):
    """Valid work could not go on: memory or disk ran out, or training diverged."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def require_at_least(minimum: float, prefix: str, settings: object, *names: str) -> None:
    """Refuse the first named field of `settings` that is below `minimum`; None means unset."""
    for name in names:
        value = getattr(settings, name)
        require(value is None or value >= minimum, f"{prefix}{name} must be {minimum} or more, not {value}.")


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The known word that `word` is most likely a misspelling of, if any is close."""
    matches = get_close_matches(word, list(known), n=1, cutoff=0.6)
    return matches[0] if matches else None


def first_line(error: BaseException) -> str:
    """The first line of an error's message, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ")[:300] if lines else type(error).__name__


def exit_status_and_message(error: BaseException) -> tuple[int, str] | None:
    """How a command reports an expected error, or None for an unexpected one, which gets a traceback."""
    if isinstance(error, InputError | RunError):
        return 2 if isinstance(error, InputError) else 1, f"Error: {error}"
    if isinstance(error, OSError):
        return 1, f"Error: {first_line(error)}."
    if isinstance(error, KeyboardInterrupt):
        return 1, "Interrupted. Finished work is kept, and the same command goes on from there."
    return None
