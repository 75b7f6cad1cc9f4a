"""A server that writes the target's replies: what it speaks, and what it answers."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from drafthead.data.endpoint.apis import APIS, NoTokenIds, ReplyRequest
from drafthead.data.endpoint.client import Client, Refused, T
from drafthead.data.settings import DataSettings
from drafthead.runtime.errors import InputError, RunError, require


@dataclass(frozen=True)
class ReplyEndpoint:
    settings: DataSettings
    model: str
    api: str
    repetition_penalty: float = 1.0  # the target's own
    vocab_size: float = math.inf

    @classmethod
    def find(cls, settings: DataSettings, target: str, question: ReplyRequest) -> "ReplyEndpoint":
        """Ask `question` in each way, best first, until the server takes one."""
        return asyncio.run(_find(settings, target, question))

    @property
    def gives_ids(self) -> bool:
        return APIS[self.api].gives_ids

    def answer(
        self, questions: Sequence[ReplyRequest], counts: Counter[str], advance: Callable[[int], None] = lambda _: None
    ) -> list[list[int]]:
        """One reply for each question, or an error and none. `counts` gains the requests, failures and replies."""

        async def one(client: Client, question: ReplyRequest) -> list[int]:
            try:
                reply = await self._ask(client, question, APIS[self.api].read)
            except Refused as refusal:
                raise InputError(
                    f"The server at {client.root} refuses {question.dialogue.conversation.origin or 'a prompt'} "
                    f"({refusal}). If it is too long, raise the server's context or lower data.max_length."
                ) from None
            counts["replies_as_ids" if self.gives_ids else "replies_as_text"] += 1
            advance(len(reply))
            return reply

        async def every() -> list[list[int]]:
            async with Client(self.settings, counts) as client:
                try:
                    async with asyncio.TaskGroup() as group:
                        tasks = [group.create_task(one(client, question)) for question in questions]
                except ExceptionGroup as errors:
                    raise errors.exceptions[0] from None
            return [task.result() for task in tasks]

        return asyncio.run(every())

    async def _ask(self, client: Client, question: ReplyRequest, read: Callable[[ReplyRequest, Any], T]) -> T:
        question = replace(question, repetition_penalty=self.repetition_penalty, vocab_size=self.vocab_size)
        url, body = APIS[self.api].request(client.root, question)
        return await client.ask(url, {"model": self.model, **body}, partial(read, question))


async def _find(settings: DataSettings, target: str, question: ReplyRequest) -> ReplyEndpoint:
    async with Client(settings, Counter(), has_answered=False) as client:
        model = settings.endpoint_model or await _served_model(client, target)
        problem = ""
        for name in APIS if settings.endpoint_api == "auto" else [settings.endpoint_api]:
            server = ReplyEndpoint(settings, model, name)
            try:
                if await server._ask(client, question, partial(_speaks, name)):
                    return server
                problem = "its answer has no token ids"
            except Refused as refusal:
                problem = str(refusal)
            except RunError as error:
                raise RunError(f"{error} If it lacks the {name} API, name another in data.endpoint_api.") from error
    raise InputError(
        f"The server at {client.root} gives no reply for the model {model} ({problem}). "
        "Check data.endpoint, data.endpoint_model and data.endpoint_api."
    )


def _speaks(api: str, question: ReplyRequest, answer: Any) -> bool:
    try:
        APIS[api].read(question, answer)
    except NoTokenIds:
        return False
    return True


async def _served_model(client: Client, target: str) -> str:
    try:
        names = await client.ask(f"{client.root}/models", None, _model_names)
    except Refused:
        return target
    require(
        len(names) <= 1 or target in names,
        f"The server at {client.root} has several models ({client.hide_key(', '.join(names[:10]))}). "
        "Name the target's in data.endpoint_model.",
    )
    return names[0] if len(names) == 1 else target


def _model_names(answer: Any) -> list[str]:
    models = answer.get("data") if isinstance(answer, dict) else None
    return (
        [str(each["id"]) for each in models if isinstance(each, dict) and "id" in each]
        if isinstance(models, list)
        else []
    )
