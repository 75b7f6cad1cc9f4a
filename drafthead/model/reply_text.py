"""The text that a target wrote for a reply, which is not always what its template shows of a finished one."""

from collections.abc import Sequence
from typing import NamedTuple

from drafthead.model.messages import Message
from drafthead.model.template import MARK, Inexpressible, Template

THINK, END_THINK = "<think>", "</think>"


class _Parts(NamedTuple):
    reasoning: str  # in its think tags, with the space that follows them
    answer: str


def written_text(template: Template, messages: Sequence[Message], reply: Message, prompt: str) -> str:
    """All that follows `prompt`, to the end of the conversation."""
    parts = _split(reply)
    written = _after(template.render([*messages, reply], False), prompt)
    if written is None or (parts.reasoning and template.strips_think_tags):
        is_open, is_closed = (prompt.rstrip().endswith(tag) for tag in (THINK, END_THINK))
        if is_open or is_closed or template.strips_think_tags:
            written = ("" if is_closed else _unopened(parts.reasoning, prompt)) + _answer(
                template, messages, reply, parts.answer, prompt
            )
        else:
            written = _answer(template, messages, reply, reply["content"], prompt)
    if calls := reply.get("tool_calls"):
        if parts.answer.strip() not in written:
            raise Inexpressible("text and a tool call in one reply")
        if any(isinstance(text := call["function"]["arguments"], str) and text not in written for call in calls):
            raise Inexpressible("tool arguments that are not valid JSON")
    return written


def unfinished_reasoning(template: Template, messages: Sequence[Message], reply: Message, prompt: str) -> str | None:
    """The text of a reply that was cut off in the middle of its reasoning, which a template would close."""
    content, thought = reply["content"], reply.get("reasoning_content", "").strip()
    if thought and not content and "tool_calls" not in reply:
        opening, found, _ = written_text(template, messages, reply, prompt).partition(thought)
        return opening + found if found else None
    return _unopened(content, prompt) if content.lstrip().startswith(THINK) and END_THINK not in content else None


def _unopened(reasoning: str, prompt: str) -> str:
    """Less the think tag, if the prompt ends with it."""
    return reasoning.lstrip().removeprefix(THINK).lstrip("\n") if prompt.rstrip().endswith(THINK) else reasoning


def _answer(template: Template, messages: Sequence[Message], reply: Message, content: str, prompt: str) -> str:
    """The reply without its reasoning."""
    bare = {key: value for key, value in reply.items() if key != "reasoning_content"}
    whole = template.render([*messages, {**bare, "content": content}], False)
    if (written := _after(whole, prompt)) is not None:
        return written
    # The template writes a finished conversation otherwise than a prompt, so find where a reply starts in one.
    start, found, _ = template.render([*messages, {"role": "assistant", "content": MARK}], False).rpartition(MARK)
    if not found or (written := _after(whole, start)) is None:
        raise Inexpressible(
            f"{'a tool call' if 'tool_calls' in reply else 'this reply'} after the prompt that it writes"
        )
    return written


def _split(reply: Message) -> _Parts:
    content = reply["content"]
    if reasoning := reply.get("reasoning_content"):
        return _Parts(f"{THINK}\n{reasoning.strip()}\n{END_THINK}\n\n", content.lstrip("\n"))
    if END_THINK in content:
        answer = content.rpartition(END_THINK)[2].lstrip("\n")
        return _Parts(content[: len(content) - len(answer)], answer)
    return _Parts(content, "") if content.lstrip().startswith(THINK) else _Parts("", content)


def _after(text: str, start: str) -> str | None:
    return text[len(start) :] if text.startswith(start) else None
