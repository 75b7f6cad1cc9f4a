"""A few replies of each workload, cut into what was drafted and accepted and what was not."""

from collections.abc import Mapping, Sequence
from itertools import groupby

from drafthead.chat.chat import Chat
from drafthead.eval.outcome import Measured, ReplyRecord
from drafthead.eval.output.document import ExampleReply
from drafthead.eval.workloads import Workloads, groups
from drafthead.inference.detokenizer import Detokenizer

_PER_WORKLOAD, _MOST_GROUPS, _PROMPT_CHARACTERS = 3, 16, 600


def samples(
    workloads: Workloads, measured: Mapping[str, Sequence[Measured]], chat: Chat, by: str | None
) -> list[ExampleReply]:
    """The first rows, or the first of each category, so that nobody has picked them for their looks."""
    chosen = []
    for name, rows in workloads.items():
        firsts = [(f"{name}: {group}", places[0]) for group, places in groups(rows, by).items()]
        for title, at in firsts[:_MOST_GROUPS] or [(name, at) for at in range(min(len(rows), _PER_WORKLOAD))]:
            prompt = str(rows[at].turns[0].messages[-1]["content"])
            shown = prompt if len(prompt) <= _PROMPT_CHARACTERS else f"{prompt[:_PROMPT_CHARACTERS]} […]"
            chosen.append(ExampleReply(title, shown, pieces(measured[name][at].replies[0], chat)))
    return chosen


def pieces(reply: ReplyRecord, chat: Chat) -> list[tuple[str, bool]]:
    """A character whose bytes lie in several tokens goes with the last of them."""
    drafted = [False, *(flag for drafts in reply.accepted for flag in (*[True] * drafts, False))]
    stream = Detokenizer(chat)
    texts = [stream.add(token) for token in reply.tokens]
    texts[-1] += stream.flush()
    runs = groupby(zip(texts, drafted, strict=True), key=lambda token: token[1])
    return [("".join(text for text, _ in run), accepted) for accepted, run in runs]
