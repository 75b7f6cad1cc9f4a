"""vLLM in the target's place: it continues token ids, and with its connector it gives their hidden states too."""

import asyncio
import shlex
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from drafthead.chat.response_format import as_response_format
from drafthead.data.endpoint.apis import ReplyRequest, VllmApi, first_choice
from drafthead.data.endpoint.connector import ConnectorFiles, connector_flags
from drafthead.data.endpoint.pool import HttpRequest, RequestRefused, Route, Server, ServerPool
from drafthead.data.endpoint.replies import MIN_AGREEMENT, ReplyEndpoint, is_near_best
from drafthead.inference.options import SamplingParams
from drafthead.inference.sequence import Request
from drafthead.model.info import ModelInfo
from drafthead.model.outer_layers import OuterLayers
from drafthead.model.target import Features
from drafthead.runtime.errors import InputError, require

_NEARLY_GREEDY = 0.02  # at this temperature, a token that is not a near-tie is all but never drawn
_WRONG_SAMPLING = (
    "This vLLM writes nonsense when it samples with the connector on, as its CPU build 0.32 does. Its hidden states "
    "and greedy replies are right. So let the run start vLLM, with data.engine=vllm; or use the replies of another "
    "run, in data.replies; or sample nothing, with data.sources and data.temperatures=0."
)


@dataclass(frozen=True)
class Extraction:
    """What it takes to read features from servers that have the connector."""

    files: ConnectorFiles
    layers: Collection[int]  # those that the run needs
    layers_of: Callable[[Server], Sequence[int] | None]  # those that a server extracts, if that is known
    outer: OuterLayers


class VllmEndpoint(ReplyEndpoint):
    def __init__(self, pool: ServerPool, model: str, model_info: ModelInfo, extraction: Extraction | None) -> None:
        super().__init__(pool, VllmApi(model, model_info.generation.repetition_penalty, model_info.config.vocab_size))
        self.model_info, self.extraction, self.has_features = model_info, extraction, bool(extraction)
        self._end_tokens, self._last_layer = model_info.end_tokens, model_info.config.num_hidden_layers
        self.samples_rightly = True
        # By server and its `system_fingerprint`, which changes if it is restarted with other layers.
        self._extracted: dict[tuple[Server, str], Sequence[int]] = {}

    async def _reply(self, request: ReplyRequest, route: Route, layers: Collection[int]) -> tuple[list[int], Features]:
        params, grammar = (
            SamplingParams(temperature=request.temperature),
            request.dialogue.grammar_after(request.prompt),
        )
        return await self.complete(Request(request.prompt, request.max_tokens, params, grammar=grammar), route, layers)

    async def complete(
        self, request: Request, route: Route, layers: Collection[int] = ()
    ) -> tuple[list[int], Features]:
        """The reply, and [T - 1, H] hidden states by layer: the model never reads the last of the T tokens.

        No seed is sent. vLLM samples seeded requests one by one, and its CPU build crashes on one that it chunks.
        """
        params, ends = request.sampling_params, self._end_tokens if request.end_tokens is None else request.end_tokens
        body = {
            "model": self.api.model,
            "prompt": request.prompt,
            "max_tokens": min(request.max_new_tokens, self.model_info.context - len(request.prompt)),
            "temperature": params.temperature,
            # vLLM takes any filter that a request leaves out from the model's generation_config.json.
            **{"top_p": params.top_p, "top_k": params.top_k or -1, "min_p": params.min_p},
            "repetition_penalty": params.repetition_penalty or self.api.repetition_penalty,
            **{"ignore_eos": True, "stop_token_ids": sorted(ends)},  # so a reply ends exactly where ours would
            "return_token_ids": True,
        }
        if request.grammar and request.grammar.schema is not None:
            body |= {"response_format": as_response_format(request.grammar.schema)}
        if self.extraction:
            require(self.samples_rightly or not params.temperature, _WRONG_SAMPLING)
            body |= {"request_id": self.extraction.files.request_id}
            body |= {"kv_transfer_params": {"include_output_tokens": bool(layers)}}

        def build(server: Server) -> HttpRequest:
            return f"{server.client.root}/completions", body

        async def parse(server: Server, response: Any) -> tuple[list[int], Features]:
            tokens = self.api.valid_ids(first_choice(response).get("token_ids"))
            read = [*request.prompt, *tokens[:-1]] if layers else request.prompt
            return tokens, await self._states(server, response, read, layers)

        return await self.pool.fetch(route, build, parse)

    def complete_all(self, requests: Sequence[Request], layers: Collection[int]) -> list[tuple[list[int], Features]]:
        """Each reply with the [T, H] features of its prompt and itself."""
        answers = self.pool.run_all(partial(self.complete_or_refuse, request, layers) for request in requests)
        return [(tokens, self.as_features(states)) for tokens, states in answers]

    async def complete_or_refuse(
        self, request: Request, layers: Collection[int], route: Route | None = None
    ) -> tuple[list[int], Features]:
        route = route or Route()
        try:
            return await self.complete(request, route, layers)
        except RequestRefused as refusal:
            raise InputError(
                f"The server at {route.server and route.server.client.root} refuses a text of "
                f"{len(request.prompt):,} tokens ({refusal}). If it is too long, raise vLLM's --max-model-len."
            ) from None

    @torch.no_grad()
    def as_features(self, states: Features, device: torch.device | str = "cpu") -> Features:
        """vLLM's last state has not passed the final norm. As in our own decoding, the last token gets zeros."""
        if not states:
            return {}
        assert self.extraction
        outer, features = self.extraction.outer, {}
        for layer, hidden in states.items():
            if layer == self._last_layer:
                hidden = outer.norm(hidden.to(outer.output.weight))
            features[layer] = F.pad(hidden.to(device, outer.output.weight.dtype), (0, 0, 0, 1))
        return features

    def check(self, server: Server, probes: Sequence[ReplyRequest]) -> float:
        """Refuse a server whose last state does not give its own greedy tokens. Returns the share that it gives."""
        share = self._agreement(server, probes, temperature=0.0)
        require(
            share >= MIN_AGREEMENT,
            f"The last hidden state from {server.client.root} gives only {share:.0%} of that server's own tokens under "
            f"the output layer of {self.model_info.name}. It serves another model, or its last layer is not "
            f"{self._last_layer}. {self._advice()}",
        )
        # The connector works through speculative decoding, whose sampler is another than the usual one.
        self.samples_rightly = self.samples_rightly and self._agreement(server, probes, _NEARLY_GREEDY) >= MIN_AGREEMENT
        return share

    def _agreement(self, server: Server, probes: Sequence[ReplyRequest], temperature: float) -> float:
        """The share of the server's tokens that its last state ranks first, or nearly, under the target's own head."""
        assert self.extraction
        last, output, agrees = self._last_layer, self.extraction.outer.output, []
        params = SamplingParams(temperature=temperature, repetition_penalty=1.0)
        requests = [Request(each.prompt, each.max_tokens, params) for each in probes]
        jobs = (partial(self.complete_or_refuse, each, [last], Route(server, is_fixed=True)) for each in requests)
        for tokens, states in self.pool.run_all(jobs):
            hidden = self.as_features(states, output.weight.device)[last][-len(tokens) - 1 : -1]
            agrees += is_near_best(output(hidden), tokens)
        return sum(agrees) / len(agrees)

    async def _states(self, server: Server, response: Any, tokens: list[int], layers: Collection[int]) -> Features:
        if not self.extraction:
            return {}
        try:
            require(response.get("kv_transfer_params"), "gives no hidden states")
            extracted = await self._layers_of(server, str(response.get("system_fingerprint")))
            columns = {layer: extracted.index(layer) for layer in layers}
            shape = [len(extracted), self.model_info.config.hidden_size]
            return await self.extraction.files.take(response, tokens, columns, shape)
        except InputError as error:
            raise InputError(f"The server at {server.client.root} {error}. {self._advice()}") from None

    async def _layers_of(self, server: Server, fingerprint: str) -> Sequence[int]:
        assert self.extraction
        if (server, fingerprint) not in self._extracted:
            needed = sorted(self.extraction.layers)
            extracted = await asyncio.to_thread(self.extraction.layers_of, server) or ()
            require(
                extracted,
                "does not say which layers it extracts, and its command line is out of sight. Look at its "
                f"eagle_aux_hidden_state_layer_ids, and state them in data.features_layers. This run needs {needed}",
            )
            require(set(needed) <= set(extracted), f"extracts the layers {extracted}, and this run needs {needed}")
            self._extracted[server, fingerprint] = extracted
        return self._extracted[server, fingerprint]

    def _advice(self) -> str:
        assert self.extraction
        flags = connector_flags(self.extraction.layers, str(self.extraction.files.folder))
        return f"The server for this run is: {shlex.join(['vllm', 'serve', self.model_info.name, *flags])}"
