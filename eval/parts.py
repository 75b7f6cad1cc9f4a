"""Which tokens of a reply are reasoning, which a tool call and which the answer, by the markers that models write."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

REASONING, ANSWER, TOOL_CALL = PARTS = ("reasoning", "answer", "tool_call")

# A closing marker belongs to the part that it closes.
_MARKERS = re.compile(
    r"""(?P<reasoning> <think> | <thinking> | \[THINK\] | <\|channel\|>analysis )
      | (?P<tool_call> <tool_calls?> | <\|tool_call\|> | \[TOOL_CALLS\] | <\|python_tag\|> | <function=
                     | <.tool.calls.begin.> | <\|channel\|>commentary )
      | (?P<answer> <\|channel\|>final )
      | (?P<closing> </think> | </thinking> | \[/THINK\] | </tool_calls?> | <.tool.calls.end.> )""",
    re.VERBOSE,
)
_BARE_CALL = re.compile(r'\s*\{\s*"name"\s*:\s*"[^"]*"\s*,\s*"(?:parameters|arguments)"')  # as Llama 3 writes one


def token_parts(prompt_end: str, pieces: Sequence[str]) -> list[str]:
    """The part of each token, from its text with special tokens shown. A prompt may end by opening a part."""
    opened = list(_MARKERS.finditer(prompt_end))[-1:]
    text = "".join(pieces)
    part = TOOL_CALL if _BARE_CALL.match(text) else ANSWER
    if opened and opened[0].lastgroup == REASONING and prompt_end[opened[0].end() :].strip() in ("", "<|message|>"):
        part = REASONING
    starts, parts = [0], [part]
    for marker in _MARKERS.finditer(text):
        closing = marker.lastgroup == "closing"
        starts.append(marker.end() if closing else marker.start())
        parts.append(ANSWER if closing else str(marker.lastgroup))
    offsets = [0, *accumulate(map(len, pieces))][:-1]
    return [parts[bisect_right(starts, offset) - 1] for offset in offsets]
