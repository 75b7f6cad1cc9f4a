"""One order on its way through the engine: the engine's thread writes to it, and the event loop reads."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from drafthead.inference.sequence import Generation
from drafthead.inference.server.errors import ApiError
from drafthead.inference.server.protocol import Order


@dataclass(frozen=True)
class Piece:
    """What one choice has gained."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None


class Job:
    """Its queue has no bound but the replies' length, so the engine never waits for a reader."""

    def __init__(self, order: Order) -> None:
        self.order, self.received_at = order, time.perf_counter()
        self.loop = asyncio.get_running_loop()
        self.events: asyncio.Queue[Piece | ApiError] = asyncio.Queue()
        self.generations: list[Generation] = []  # the engine's, until they have finished
        self.texts = [""] * len(order.requests)
        self.cancelled = False

    async def pieces(self) -> AsyncIterator[Piece]:
        unfinished = len(self.texts)
        while unfinished:
            event = await self.events.get()
            if isinstance(event, ApiError):
                raise event
            self.texts[event.index] += event.text
            unfinished -= event.finish_reason is not None
            yield event
