"""One order on its way through the engine: the engine's thread writes to it, and the event loop reads."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from drafthead.inference.sequence import SequenceState
from drafthead.inference.server.errors import ApiError
from drafthead.inference.server.protocol import CompletionRequest


@dataclass(frozen=True)
class Delta:
    """What one choice has gained."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None


class Job:
    """Its queue has no bound but the replies' length, so the engine never waits for a reader."""

    def __init__(self, order: CompletionRequest) -> None:
        self.order, self.received_at = order, time.perf_counter()
        self.loop = asyncio.get_running_loop()
        self.events: asyncio.Queue[Delta | ApiError] = asyncio.Queue()
        self.generations: list[SequenceState] = []  # the engine's, until they have finished
        self.texts = [""] * len(order.requests)
        self.cancelled = False

    async def pieces(self) -> AsyncIterator[Delta]:
        unfinished = len(self.texts)
        while unfinished:
            event = await self.events.get()
            if isinstance(event, ApiError):
                raise event
            self.texts[event.index] += event.text
            unfinished -= event.finish_reason is not None
            yield event
