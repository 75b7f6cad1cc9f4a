"""A job's replies in OpenAI's shapes, whole or in chunks."""

import time
import uuid
from typing import Any

from drafthead.inference.server.job import Delta, Job

Json = dict[str, Any]


class CompletionResponse:
    def __init__(self, job: Job, model: str) -> None:
        self._job, self._order = job, job.order
        prefix = "chatcmpl" if job.order.is_chat else "cmpl"
        self.heading = {"id": f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    def whole(self) -> Json:
        choices = [self.choice(index) for index in range(len(self._job.texts))]
        if self._order.return_token_ids:
            for choice, generation in zip(choices, self._job.generations, strict=True):
                choice["token_ids"] = generation.tokens
        kind = "chat.completion" if self._order.is_chat else "text_completion"
        return {**self.heading, "object": kind, "choices": choices, "usage": self._usage()}

    def choice(self, index: int) -> Json:
        text = self._job.texts[index]
        said = {"message": {"role": "assistant", "content": text}} if self._order.is_chat else {"text": text}
        return _choice(index, said, self._job.generations[index].finish_reason)

    def opening_chunks(self) -> list[Json]:
        role = {"delta": {"role": "assistant", "content": ""}}
        return [self._chunk([_choice(index, role)]) for index in range(len(self._job.texts)) if self._order.is_chat]

    def chunks(self, piece: Delta) -> list[Json]:
        """Clients count on a chat's last chunk to hold no text."""
        is_chat, choices = self._order.is_chat, []
        ids = {"token_ids": piece.token_ids} if self._order.return_token_ids else {}
        if piece.text or ids or (piece.finish_reason and not is_chat):
            said = {"delta": {"content": piece.text}} if is_chat else {"text": piece.text}
            choices.append(_choice(piece.index, {**said, **ids}, None if is_chat else piece.finish_reason))
        if is_chat and piece.finish_reason:
            choices.append(_choice(piece.index, {"delta": {}}, piece.finish_reason))
        return [self._chunk([choice]) for choice in choices]

    def closing_chunks(self) -> list[Json]:
        return [self._chunk([]) | {"usage": self._usage()}] if self._order.include_usage else []

    def _chunk(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._order.is_chat else "text_completion"
        return {**self.heading, "object": kind, "choices": choices}

    def _usage(self) -> Json:
        generations = self._job.generations
        tokens = sum(len(generation.tokens) for generation in generations)
        accepted = sum(sum(generation.accepted) for generation in generations)
        rejected = sum(generation.drafted for generation in generations) - accepted
        return {
            "prompt_tokens": self._order.prompt_tokens,
            "completion_tokens": tokens,
            "total_tokens": self._order.prompt_tokens + tokens,
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": rejected,
            },
        }


def _choice(index: int, said: Json, finish_reason: str | None = None) -> Json:
    return {"index": index, **said, "logprobs": None, "finish_reason": finish_reason}
