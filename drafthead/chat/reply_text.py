"""Recover the text that the target would have generated for a reply.

That is not always what its template shows of a finished reply: templates drop reasoning, or open it in the prompt.
"""

from collections.abc import Sequence
from typing import NamedTuple

from drafthead.chat.messages import Message
from drafthead.chat.template import MARK, Inexpressible, Template


class _Parts(NamedTuple):
    reasoning: str  # in its think tags, with the space that follows them
    answer: str


def written_text(template: Template, messages: Sequence[Message], reply: Message, prompt: str) -> str:
    """All text that follows `prompt` when `reply` answers `messages`, to the end of the conversation."""
    parts, (opening, closing) = _split_reasoning(template, reply), template.think_tags
    prompt_opens, prompt_closes = (prompt.rstrip().endswith(tag) for tag in (opening, closing))
    written = _render_reply(template, messages, reply, prompt)
    is_lost = bool(parts.reasoning) and _loses_reasoning(template, reply)
    if written is None or is_lost or (prompt_opens and closing not in written):
        if prompt_opens:
            answer = _render_answer(template, messages, reply, parts.answer, prompt)
            if answer.lstrip().startswith(closing):  # the template has closed an empty reasoning block itself
                answer = answer.partition(closing)[2].lstrip("\n")
            written = (_without_opening_tag(parts.reasoning, opening) or template.after_no_reasoning) + answer
        elif prompt_closes or is_lost:
            written = ("" if prompt_closes else parts.reasoning) + _render_answer(
                template, messages, reply, parts.answer, prompt
            )
        else:
            written = _render_answer(template, messages, reply, reply["content"], prompt)
    if calls := reply.get("tool_calls"):
        if parts.answer.strip() not in written:
            raise Inexpressible("text and a tool call in one reply")
        position = 0
        for arguments in (call["function"]["arguments"] for call in calls):
            if isinstance(arguments, str) and (position := written.find(arguments, position)) < 0:
                raise Inexpressible("tool arguments that are not valid JSON")
    return written


def unfinished_reasoning(template: Template, messages: Sequence[Message], reply: Message, prompt: str) -> str | None:
    """The text of a reply that was cut off in the middle of its reasoning, which a template would close."""
    content, reasoning = reply["content"], reply.get("reasoning_content", "").strip()
    if reasoning and not content and "tool_calls" not in reply:
        before, found, _ = written_text(template, messages, reply, prompt).partition(reasoning)
        return before + found if found else None
    opening, closing = template.think_tags
    if not content.lstrip().startswith(opening) or closing in content:
        return None
    return _without_opening_tag(content, opening) if prompt.rstrip().endswith(opening) else content


def _loses_reasoning(template: Template, reply: Message) -> bool:
    """Whether the template leaves out reasoning in the form that this reply has it, although the target writes some."""
    if "reasoning_content" in reply:
        return not template.after_reasoning and template.knows_think_tags
    return template.strips_think_tags


def _without_opening_tag(reasoning: str, opening: str) -> str:
    """The reasoning without its opening tag, which the prompt has already written."""
    return reasoning.lstrip().removeprefix(opening).lstrip("\n")


def _render_reply(template: Template, messages: Sequence[Message], reply: Message, prompt: str) -> str | None:
    """What the template adds to the prompt for this reply, or None if it opens a finished reply in another way."""
    if (written := _text_after(template.render([*messages, reply], False), prompt)) is not None:
        return written
    # A new reply can change how earlier messages are written, as when only the latest one keeps its reasoning.
    # A marker at the end of the last message lets us compare only what follows the history.
    marked = [*messages[:-1], {**messages[-1], "content": messages[-1]["content"] + MARK}]
    _, found, header = template.render(marked, True).rpartition(MARK)
    if not found or not prompt.endswith(header):
        return None
    return _text_after(template.render([*marked, reply], False).rpartition(MARK)[2], header)


def _render_answer(template: Template, messages: Sequence[Message], reply: Message, content: str, prompt: str) -> str:
    """The rendered reply with `content` as its text, and no reasoning."""
    bare = {key: value for key, value in reply.items() if key != "reasoning_content"}
    whole = template.render([*messages, {**bare, "content": content}], False)
    if (written := _text_after(whole, prompt)) is not None:
        return written
    # The template writes a finished conversation otherwise than a prompt, so find where a reply starts in one.
    start, found, _ = template.render([*messages, {"role": "assistant", "content": MARK}], False).rpartition(MARK)
    if not found or (written := _text_after(whole, start)) is None:
        raise Inexpressible(
            f"{'a tool call' if 'tool_calls' in reply else 'this reply'} after the prompt that it writes"
        )
    return written


def _split_reasoning(template: Template, reply: Message) -> _Parts:
    """Separate a reply's reasoning from its answer, whether it is in `reasoning_content` or in think tags."""
    content, (opening, closing) = reply["content"], template.think_tags
    if reasoning := reply.get("reasoning_content"):
        separator = template.after_reasoning if closing in template.after_reasoning else f"\n{closing}\n\n"
        return _Parts(f"{opening}\n{reasoning.strip()}{separator}", content.lstrip("\n"))
    if closing in content:
        answer = content.rpartition(closing)[2].lstrip("\n")
        return _Parts(content[: len(content) - len(answer)], answer)
    return _Parts(content, "") if content.lstrip().startswith(opening) else _Parts("", content)


def _text_after(text: str, start: str) -> str | None:
    return text[len(start) :] if text.startswith(start) else None
