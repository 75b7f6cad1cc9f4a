"""Servers that generate the target's replies: finding their API, checking that they run the target, and using them."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from drafthead.chat.chat import Chat
from drafthead.data.conversation import Conversation, Dialogue, Turn
from drafthead.data.endpoint.apis import APIS, CompletionsApi, NoTokenIds, ReplyRequest
from drafthead.data.endpoint.pool import RequestRefused, Route, Server, ServerPool
from drafthead.data.settings import DataSettings
from drafthead.inference.engine import Engine
from drafthead.inference.options import SamplingParams
from drafthead.inference.sequence import Request
from drafthead.model.info import ModelInfo
from drafthead.model.packed import PAD_MULTIPLE, PackedBatch
from drafthead.model.target import Features, Target
from drafthead.runtime.distributed import Ranks
from drafthead.runtime.errors import InputError, RunError, require
from drafthead.runtime.http_client import api_root, read_key, served_models
from drafthead.runtime.progress import say, warn

# The probe asks open questions, on which even models of one family soon diverge.
_PROMPTS = ("Tell me a story.", "Suggest a name for a cafe.", "What should I do today?", "Write a poem about rain.")
_PROBE_TOKENS = 24
_NEAR_TIE = 0.25  # rounding and quantization move a logit about this far
MIN_AGREEMENT, _FULL_AGREEMENT = 0.8, 0.95  # the target quantized to 4 bits scores between the two


class ReplyEndpoint:
    has_features = False
    max_length: float = math.inf  # of a prompt with its reply, if it was we who set the server's limit

    def __init__(self, pool: ServerPool, api: CompletionsApi) -> None:
        self.pool, self.api = pool, api

    async def reply(self, request: ReplyRequest, route: Route, layers: Collection[int]) -> tuple[list[int], Features]:
        """The reply's tokens, and the hidden states of `layers` if the server gives any. Call it in a pool's job."""
        try:
            answer = await self._reply(request, route, layers)
        except RequestRefused as refusal:
            origin = request.dialogue.conversation.origin or "a prompt"
            raise InputError(
                f"The server at {route.server and route.server.client.root} refuses {origin} ({refusal}). "
                "If it is too long, raise the server's context or lower data.max_length."
            ) from None
        route.counts["replies_as_ids" if self.api.returns_ids else "replies_as_text"] += 1
        return answer

    async def _reply(self, request: ReplyRequest, route: Route, layers: Collection[int]) -> tuple[list[int], Features]:
        async def parse(server: Server, response: Any) -> list[int]:
            _refuse_connector(server, response)
            return self.api.parse(request, response)

        return await self.pool.fetch(route, lambda server: self.api.build(server.client, request), parse), {}

    def as_features(self, states: Features) -> Features:
        """Turn the states that `reply` gave into features. It may use the device, so the main thread calls it."""
        return states


def _refuse_connector(server: Server, response: Any) -> None:
    require(
        not (isinstance(response, dict) and "hidden_states_path" in str(response.get("kv_transfer_params"))),
        f"The server at {server.client.root} writes a file of hidden states for every request, which would fill its "
        "disk. Use them, with data.features=endpoint and data.features_dir, or start it without the connector.",
    )


def endpoint_notice(settings: DataSettings) -> str | None:
    """Tell the user where the prompts will be sent, and with which key. Returns None if there is no endpoint."""
    if not settings.endpoints:
        return None
    variable = settings.endpoint_key_env
    key = f"the key in {variable}" if read_key(variable) else "no key"
    return f"Prompts will be sent to {' and '.join(map(api_root, settings.endpoints))}, with {key}."


def open_endpoint(
    pool: ServerPool,
    settings: DataSettings,
    model_info: ModelInfo,
    chat: Chat,
    load_target: Callable[[], Target],
    ranks: Ranks,
) -> ReplyEndpoint:
    """Find the servers' API and probe their models: another model's replies would train a head for the wrong target.

    Every rank must call this, since the target may be sharded. Only the main process sends requests.
    """
    probes = probe_requests(chat, model_info)
    api = ranks.on_main_process(lambda: _find_api(pool, settings, model_info.name, probes[0]))
    if not api.returns_ids:
        warn("The server gives no token ids. Its text is tokenised again, which may not give the tokens that it chose.")

    def answer(server: Server) -> list[list[int]]:
        jobs = (partial(ReplyEndpoint(pool, api).reply, each, Route(server, is_fixed=True), ()) for each in probes)
        return [tokens for tokens, _ in pool.run_all(jobs)]

    for server in pool.servers:
        if settings.endpoint_probe:
            share = _agreement(load_target(), probes, ranks.on_main_process(partial(answer, server)), api.returns_ids)
            _check_agreement(share, server.client.root, model_info.name, api.name)
        server.has_responded = True
    penalty, vocab_size = model_info.generation.repetition_penalty, model_info.config.vocab_size
    return ReplyEndpoint(pool, replace(api, repetition_penalty=penalty, vocab_size=vocab_size))


def probe_requests(chat: Chat, model_info: ModelInfo) -> list[ReplyRequest]:
    dialogues = [Dialogue(Conversation((Turn(({"role": "user", "content": text},)),)), chat) for text in _PROMPTS]
    return [
        ReplyRequest(dialogue, prompt, min(_PROBE_TOKENS, model_info.context - len(prompt)), temperature=0.0, seed=0)
        for dialogue, prompt in zip(dialogues, map(Dialogue.prompt, dialogues), strict=True)
    ]


def _find_api(pool: ServerPool, settings: DataSettings, target_name: str, request: ReplyRequest) -> CompletionsApi:
    """Send `request` through each API, in order of preference, and return the first that yields a reply."""

    async def yields_reply(api: CompletionsApi) -> bool:
        async def parse(_: Server, response: Any) -> bool:
            _refuse_connector(first, response)
            try:
                api.parse(request, response)
            except NoTokenIds:
                return False
            return True

        return await pool.fetch(Route(first, is_fixed=True), lambda _: api.build(first.client, request), parse)

    first, model = pool.servers[0], served_name(pool, settings, target_name)
    for name in APIS if settings.endpoint_api == "auto" else [settings.endpoint_api]:
        try:
            if pool.submit(partial(yields_reply, api := APIS[name](model))).result():
                return api
            problem = "its answer has no token ids"
        except RequestRefused as refusal:
            problem = str(refusal)
        except RunError as error:
            raise RunError(f"{error} If it lacks the {name} API, name another in data.endpoint_api.") from error
    raise InputError(
        f"The server at {first.client.root} gives no reply for the model {model} ({problem}). "
        "Check data.endpoint, data.endpoint_model and data.endpoint_api."
    )


def served_name(pool: ServerPool, settings: DataSettings, target_name: str) -> str:
    """The name under which all servers offer the target: that of their only model, or else the target's own.

    It refuses a server that cannot be reached.
    """

    async def parse(_: Server, response: Any) -> list[str]:
        return list(served_models(response))

    async def name_on(server: Server) -> str:
        client = server.client
        try:
            names = await pool.fetch(Route(server, is_fixed=True), lambda _: (f"{client.root}/models", None), parse)
        except RequestRefused:
            names = []
        if settings.endpoint_model:
            return settings.endpoint_model
        require(
            len(names) <= 1 or target_name in names,
            f"The server at {client.root} has several models ({client.excerpt(', '.join(names[:10]))}). "
            "Name the target's in data.endpoint_model.",
        )
        return names[0] if len(names) == 1 else target_name

    first, *others = dict.fromkeys(pool.run_all(partial(name_on, server) for server in pool.servers))
    require(
        not others,
        f"The servers of data.endpoint name their models differently ({pool.servers[0].client.excerpt(first)} is one). "
        "Start all of them with the same model and the same --served-model-name.",
    )
    return first


def _check_agreement(share: float, root: str, target_name: str, api_name: str) -> None:
    require(
        share >= MIN_AGREEMENT,
        f"The model at {root} does not seem to be the target: {target_name} would choose {share:.0%} of the "
        f"tokens in its greedy replies, and {MIN_AGREEMENT:.0%} are needed. "
        "Check data.endpoint and data.endpoint_model. "
        "If it is the target, heavily quantized, set data.endpoint_probe=false.",
    )
    say(f"Replies come from {root} ({api_name} API). The target agrees with {share:.0%} of its greedy tokens.")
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
    """For each token of the reply, whether the target would choose it too, or nearly."""
    if not reply or max(reply) >= target.vocab_size:
        return [False] * len(reply)
    tokens = torch.tensor(prompt + reply)
    length = math.ceil(len(tokens) / PAD_MULTIPLE) * PAD_MULTIPLE
    packed = PackedBatch.of([(tokens, torch.zeros_like(tokens, dtype=torch.bool))], length, target.device)
    hidden = target.features(packed, [target.last_layer])[target.last_layer]  # [length, H]
    return is_near_best(target.logits(hidden[len(prompt) - 1 : len(tokens) - 1]), reply)


def is_near_best(logits: torch.Tensor, tokens: list[int]) -> list[bool]:
    """For each of N tokens, whether its logit is within `_NEAR_TIE` of the highest in its row of [N, V] `logits`."""
    logits = logits.float().cpu()
    chosen = logits[torch.arange(len(tokens)), torch.tensor(tokens)]
    return list((chosen >= logits.amax(-1) - _NEAR_TIE).tolist())
