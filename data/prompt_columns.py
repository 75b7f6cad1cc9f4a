"""The columns that make up a prompt: those that plainly belong to it are joined, and those that might are refused."""

import json
import re
from collections.abc import Iterator
from string import ascii_uppercase
from typing import Any

from drafthead.chat.messages import first_of, read_fields, read_text
from drafthead.data.cells import AmbiguousRow, Cells, is_empty, structured
from drafthead.data.columns import CHOICE, CHOICES, CONTEXTS, INPUTS, PAIRS, QUESTIONS, may_be_prompt
from drafthead.data.conversation import Conversation
from drafthead.data.sources.records import listed

_LABELLED = re.compile(r"\(?[A-Za-z0-9][.):] ")
_SHORTEST_QUOTE = 20  # characters; a shorter input may stand in the prompt by chance
_MOST_COMPARED = 50  # columns of one row, each of which is searched for in its whole text


def joined_prompt(cells: Cells, lead: str, reply: Any) -> dict[str, str]:
    """The text of each column in the prompt, in order. `lead` is the column by which the row was recognised."""
    names = [lead] if cells.is_settled else [lead, "prompt", cells.find(*QUESTIONS), *INPUTS, *CONTEXTS]
    present = [name for name in filter(None, names) if cells.find(name) and _is_plain(name, cells.fields[name], lead)]
    parts = {name: _as_text(cells.fields[name]) for name in present}
    if lead == "instruction" and _is_whole_example(parts, "input" in cells.fields, reply):
        del parts["prompt"]
    # `prompt` is often the other columns in a template, and they are then not repeated after it.
    whole = parts.get("prompt", "")
    is_template = any(text in whole for name, text in parts.items() if name in ("instruction", *QUESTIONS))
    for name, text in list(parts.items()):
        cells.take(name)
        is_quoted = name != "prompt" and text in whole and (is_template or len(text) >= _SHORTEST_QUOTE)
        if is_quoted or name != next(first for first in parts if parts[first] == text):
            del parts[name]
    parts |= named_inputs(cells)
    if not cells.is_settled and (choices := _choices(cells)):
        is_shown = is_template and len(choices) <= _MOST_COMPARED and all(text in whole for _, text in choices)
        parts |= {} if is_shown else {"choices": _listing(choices)}
    return parts


def _is_plain(name: str, value: Any, lead: str) -> bool:
    """In a log, `context` may hold a trace's details or token ids."""
    if name not in CONTEXTS or isinstance(value, str) or lead in ("instruction", "question"):
        return True
    return isinstance(value, list) and not isinstance(value[0], int)


def _is_whole_example(parts: dict[str, str], has_input: bool, reply: Any) -> bool:
    """Copies of Alpaca often have a `prompt` that is the other columns in a template, the answer included."""
    whole, answer = parts.get("prompt", ""), reply.strip() if isinstance(reply, str) else ""
    has_answer = answer in whole if has_input else len(answer) >= _SHORTEST_QUOTE and whole.rstrip().endswith(answer)
    return bool(answer) and has_answer and all(text in whole for text in parts.values())


def named_inputs(cells: Cells) -> dict[str, str]:
    """Those of the option `input`."""
    return {
        name: _listing(choices) if name in CHOICES and (choices := _labelled(value)) else _as_text(value)
        for name, value in cells.inputs
        if not is_empty(value)
    }


def _as_text(value: Any) -> str:
    return read_text(json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict | list) else value)


def _choices(cells: Cells) -> list[tuple[str, str]]:
    """Labels and texts, from one column or from a column each."""
    if (name := cells.find(*CHOICES)) and (choices := _labelled(cells.fields[name])):
        cells.take(name)
        return choices
    labels = {name: match[1] for name in cells.fields if (match := CHOICE.fullmatch(name))}
    if not labels and cells.fields.keys() >= {"a", "b", "c"}:
        labels = {name: name for name in "abcdefghij" if name in cells.fields}
    return [(label.upper(), _as_text(cells.take(name))) for name, label in labels.items() if cells.find(name)]


def _labelled(value: Any) -> list[tuple[str, str]]:
    """Nothing if the value is not a list of choices, as the `options` of a logged request are not."""
    value = structured(value)
    if isinstance(value, str):
        return [("", read_text(value))]
    pairs: list[tuple[Any, Any]] = []
    if isinstance(value, dict):
        labels, texts = (read_fields(value, "choices").get(key) for key in ("label", "text"))
        if isinstance(labels, list) and isinstance(texts, list) and len(labels) == len(texts):
            pairs = list(zip(labels, texts, strict=True))
        elif all(len(label) <= 2 for label in value):
            pairs = list(value.items())
    elif isinstance(value, list) and all(isinstance(item, dict) for item in value):
        pairs = [(first_of(item, "label", "key"), first_of(item, "text", "value")) for item in value]
    elif isinstance(value, list):
        has_labels = all(_LABELLED.match(str(item)) for item in value)
        order = ascii_uppercase if len(value) <= len(ascii_uppercase) else range(1, len(value) + 1)
        pairs = [("" if has_labels else label, item) for label, item in zip(order, value, strict=False)]
    if any(part is None or isinstance(part, dict | list) for pair in pairs for part in pair):
        return []
    return [(read_text(label), read_text(text)) for label, text in pairs]


def _listing(choices: list[tuple[str, str]]) -> str:
    return "\n".join(f"{label}. {text}" if label else text for label, text in choices)


def check_nothing_left_out(cells: Cells, conversation: Conversation, option: str) -> None:
    """Refuse an unused column that may belong to the prompt. `option` names the column that was read."""
    doubtful = [name for name in cells.unused() if name in cells.fields and _is_doubtful(name, cells)]
    if cells.is_settled or not doubtful:
        return
    messages = [each for turn in conversation.turns for each in (*turn.messages, turn.reply) if each]
    text = _squeezed(" ".join(f"{each.get('reasoning_content', '')} {each['content']}" for each in messages))
    asked = next(each["content"] for each in messages if each["role"] == "user")
    opening = _squeezed(asked.strip().partition("\n\n")[0])

    def is_copy(name: str) -> bool:
        """Data sets often hold a row twice: a column repeats a message, or holds them all in a template."""
        longest = _squeezed(max(_texts(structured(cells.fields[name])), key=len, default=""))
        return longest in text or (name.endswith(("text", "prompt")) and name != "context" and opening in longest)

    if left_out := [name for at, name in enumerate(doubtful) if at >= _MOST_COMPARED or not is_copy(name)]:
        raise AmbiguousRow(
            f"it has {listed(left_out)}, which may belong to the prompt. Add ::input={'+'.join(left_out[:10])} to join "
            f"that to the prompt, or ::{option} to leave it out. A reply or a system prompt is named with ::reply= "
            "or ::system="
        )


def _is_doubtful(name: str, cells: Cells) -> bool:
    return may_be_prompt(name) or any(name == ask and answer in cells.fields for ask, answer in PAIRS)


def _texts(value: Any) -> Iterator[str]:
    """A number counts only in a list. Alone or under a key it is a count or a setting."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from () if key in ("role", "from") else _texts(item)
    elif isinstance(value, list):
        for item in value:
            yield from _texts(str(item) if isinstance(item, int | float) else item)
    elif isinstance(value, str):
        yield value


def _squeezed(text: str) -> str:
    return " ".join(text.split())
