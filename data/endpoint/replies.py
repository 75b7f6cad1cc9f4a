"""A server that generates the target's replies: finding its API, checking that it runs the target, and using it."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from drafthead.chat.chat import Chat
from drafthead.data.conversation import Conversation, Dialogue, Turn
from drafthead.data.endpoint.apis import APIS, CompletionsApi, NoTokenIds, ReplyRequest
from drafthead.data.endpoint.client import RequestRefused, RetryingClient
from drafthead.data.settings import DataSettings
from drafthead.inference.engine import Engine
from drafthead.inference.options import SamplingParams
from drafthead.inference.sequence import Request
from drafthead.model.info import ModelInfo
from drafthead.model.packed import PAD_MULTIPLE, PackedBatch
from drafthead.model.target import Target
from drafthead.runtime.distributed import Ranks
from drafthead.runtime.errors import InputError, RunError, require
from drafthead.runtime.http_client import served_models
from drafthead.runtime.progress import say, warn

# The probe asks open questions, on which even models of one family soon diverge.
_PROMPTS = ("Tell me a story.", "Suggest a name for a cafe.", "What should I do today?", "Write a poem about rain.")
_PROBE_TOKENS = 24
_NEAR_TIE = 0.25  # rounding and quantization move a logit about this far
MIN_AGREEMENT, _FULL_AGREEMENT = 0.8, 0.95  # the target quantized to 4 bits scores between the two


@dataclass(frozen=True)
class ReplyEndpoint:
    settings: DataSettings
    api: CompletionsApi

    def generate(
        self, requests: Sequence[ReplyRequest], counts: Counter[str], advance: Callable[[int], None] = lambda _: None
    ) -> list[list[int]]:
        """Return the tokens of every request's reply, or raise. `advance` is told the length of each as it arrives.

        `counts` gains the numbers of requests, failures and replies.
        """

        async def fetch_reply(request: ReplyRequest) -> list[int]:
            try:
                reply = await client.fetch(*self.api.build(client, request), partial(self.api.parse, request))
            except RequestRefused as refusal:
                raise InputError(
                    f"The server at {client.root} refuses {request.dialogue.conversation.origin or 'a prompt'} "
                    f"({refusal}). If it is too long, raise the server's context or lower data.max_length."
                ) from None
            counts["replies_as_ids" if self.api.returns_ids else "replies_as_text"] += 1
            advance(len(reply))
            return reply

        # A request counts towards the concurrency while it backs off too, which eases the load on a failing server.
        with closing(RetryingClient(self.settings, counts)) as client:
            return client.map(fetch_reply, requests, self.settings.endpoint_concurrency)


def open_endpoint(
    settings: DataSettings, model_info: ModelInfo, chat: Chat, load_target: Callable[[], Target], ranks: Ranks
) -> ReplyEndpoint:
    """Find the server's API and probe its model: another model's replies would train a head for the wrong target.

    Every rank must call this, since the target may be sharded. Only the main process sends requests.
    """
    probes = [_probe_request(text, chat, model_info) for text in _PROMPTS]
    api = ranks.on_main_process(lambda: _find_api(settings, model_info.name, probes[0]))
    if not api.returns_ids:
        warn("The server gives no token ids. Its text is tokenised again, which may not give the tokens that it chose.")
    if settings.endpoint_probe:
        replies = ranks.on_main_process(lambda: ReplyEndpoint(settings, api).generate(probes, Counter()))
        _check_agreement(_agreement(load_target(), probes, replies, api.returns_ids), model_info.name, api.name)
    penalty, vocab_size = model_info.generation.repetition_penalty, model_info.config.vocab_size
    return ReplyEndpoint(
        replace(settings, endpoint_concurrency=max(settings.endpoint_concurrency // ranks.dp_size, 1)),
        replace(api, repetition_penalty=penalty, vocab_size=vocab_size),
    )


def _probe_request(text: str, chat: Chat, model_info: ModelInfo) -> ReplyRequest:
    dialogue = Dialogue(Conversation((Turn(({"role": "user", "content": text},)),)), chat)
    prompt = dialogue.prompt()
    return ReplyRequest(dialogue, prompt, min(_PROBE_TOKENS, model_info.context - len(prompt)), temperature=0.0, seed=0)


def _find_api(settings: DataSettings, target_name: str, request: ReplyRequest) -> CompletionsApi:
    """Send `request` through each API, in order of preference, and return the first that yields a reply."""

    def yields_reply(api: CompletionsApi, response: Any) -> bool:
        try:
            api.parse(request, response)
        except NoTokenIds:
            return False
        return True

    with closing(RetryingClient(settings, Counter(), has_responded=False)) as client:
        model = settings.endpoint_model or _served_name(client, target_name)
        for name in APIS if settings.endpoint_api == "auto" else [settings.endpoint_api]:
            api = APIS[name](model)
            try:
                if client.run(client.fetch(*api.build(client, request), partial(yields_reply, api))):
                    return api
                problem = "its answer has no token ids"
            except RequestRefused as refusal:
                problem = str(refusal)
            except RunError as error:
                raise RunError(f"{error} If it lacks the {name} API, name another in data.endpoint_api.") from error
    raise InputError(
        f"The server at {client.root} gives no reply for the model {model} ({problem}). "
        "Check data.endpoint, data.endpoint_model and data.endpoint_api."
    )


def _served_name(client: RetryingClient, target_name: str) -> str:
    """The name of the server's only model, or else the target's."""
    try:
        names = list(client.run(client.fetch(f"{client.root}/models", None, served_models)))
    except RequestRefused:
        return target_name
    require(
        len(names) <= 1 or target_name in names,
        f"The server at {client.root} has several models ({client.excerpt(', '.join(names[:10]))}). "
        "Name the target's in data.endpoint_model.",
    )
    return names[0] if len(names) == 1 else target_name


def _check_agreement(share: float, target_name: str, api_name: str) -> None:
    require(
        share >= MIN_AGREEMENT,
        f"The server's model does not seem to be the target: {target_name} would choose {share:.0%} of the "
        f"tokens in its greedy replies, and {MIN_AGREEMENT:.0%} are needed. "
        "Check data.endpoint and data.endpoint_model. "
        "If it is the target, heavily quantized, set data.endpoint_probe=false.",
    )
    say(f"Replies come from the server ({api_name} API). The target agrees with {share:.0%} of its greedy tokens.")
    if share < _FULL_AGREEMENT:
        warn("The server's model is near the target but not the same: it may be quantized, or fine-tuned from it.")


def _agreement(target: Target, requests: Sequence[ReplyRequest], replies: Sequence[list[int]], as_ids: bool) -> float:
    """The share of the server's greedy tokens that the target would choose too, or nearly, under teacher forcing.

    Comparing whole replies instead would fail at the first near-tie.
    """
    agrees = [_near_argmax(target, request.prompt, reply) for request, reply in zip(requests, replies, strict=True)]
    if not as_ids:
        # The right text may be tokenised differently from how the target generated it, so equal text agrees in full.
        greedy, engine = SamplingParams(repetition_penalty=1.0), Engine(target, batch_size=len(requests))
        sequences = engine.run(Request(request.prompt, request.max_tokens, greedy) for request in requests)
        for index, (request, sequence) in enumerate(zip(requests, sequences, strict=True)):
            decode = request.dialogue.chat.decode_text
            if (text := decode(replies[index])) and decode(sequence.tokens).startswith(text.rstrip("\ufffd")):
                agrees[index] = [True] * len(replies[index])
    return sum(map(sum, agrees)) / max(sum(map(len, agrees)), 1)


@torch.no_grad()
def _near_argmax(target: Target, prompt: list[int], reply: list[int]) -> list[bool]:
    """For each token of the reply, whether its logit is within `_NEAR_TIE` of the target's highest at its position."""
    if not reply or max(reply) >= target.vocab_size:
        return [False] * len(reply)
    tokens = torch.tensor(prompt + reply)
    length = math.ceil(len(tokens) / PAD_MULTIPLE) * PAD_MULTIPLE
    packed = PackedBatch.of([(tokens, torch.zeros_like(tokens, dtype=torch.bool))], length, target.device)
    hidden = target.features(packed, [target.last_layer])[target.last_layer]  # [length, H]
    logits = target.logits(hidden[len(prompt) - 1 : len(tokens) - 1]).float().cpu()  # [len(reply), V]
    chosen = logits[torch.arange(len(reply)), torch.tensor(reply)]
    return list((chosen >= logits.amax(-1) - _NEAR_TIE).tolist())
