"""The families' formats."""

from drafthead.formats.engines import ENGINES, Serving


def serving_commands(
    kind: str, chain: int, target: str = "TARGET", head: str = "HEAD", taps: tuple[int, ...] = ()
) -> dict[str, str]:
    """By engine, for those that load `kind`. speculators is a layout that vLLM serves."""
    serving = Serving(kind, chain, target, head, taps)
    return {e.title: e.script(serving) for e in ENGINES.values() if kind in e.methods and e.name != "speculators"}
