"""Decode workloads with a drafter and, batch by batch beside it, without one. Or replay them."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace

from drafthead.data.conversation import Conversation
from drafthead.eval.asking import RequestBuilder
from drafthead.eval.chains import Counts, chain_counter
from drafthead.eval.outcome import ReplyRecord, Timed
from drafthead.eval.parts import token_parts
from drafthead.eval.recordings import Recorder
from drafthead.eval.settings import EvalSettings
from drafthead.inference.decoder import DecoderPlan
from drafthead.inference.engine import Engine
from drafthead.inference.replay import FeatureRecorder, Recording, Replay
from drafthead.inference.sequence import Request, SequenceState
from drafthead.model.target import Target
from drafthead.runtime.files import user_path

_WARM_UP_TOKENS = 16
_PROMPT_END = 16  # tokens in which a template may open the reply's reasoning


def counts_chains(plan: DecoderPlan, settings: EvalSettings) -> bool:
    """No engine merges drafters, and under the rejection rule the main figure is a chain's already."""
    kind = plan.drafter.description["type"]
    alone = kind != "none" and "+" not in kind
    return bool(settings.longest_chain) and alone and plan.drafter.replayable and not plan.tree_config.sampled


class Evaluator:
    def __init__(self, plan: DecoderPlan, target: Target, settings: EvalSettings, seed: int) -> None:
        self._plan, self._target, self._settings = plan, target, settings
        self.asker = RequestBuilder(plan.chat, plan.model_info.context, settings, seed)
        self._plain = Engine(target, batch_size=settings.batch_size) if settings.times_plain_decoding else None
        self._warm, self._plain_first = bool(settings.replay), False
        self.start_workload()
        self.recorder = None
        if settings.replay:
            layers = self._engine.drafter.layers
            self.recorder = Recorder(target, layers, settings.batch_size, user_path(settings.replay))

    def start_workload(self) -> None:
        """With fresh drafters, so that no workload's figures depend on another's."""
        plan, target, settings = self._plan, self._target, self._settings
        engine = self._engine = plan.engine(target, settings.batch_size, measuring=True)
        self._count_chains: Callable[[Recording], Counts] | None = None
        if counts_chains(plan, settings):
            self._count_chains = chain_counter(plan.drafter, target, settings.longest_chain)
        if settings.replay:
            self._engine = Replay(target, engine.drafter, engine.policy, settings.batch_size)
        elif self._count_chains:
            self._features = FeatureRecorder([target.last_layer], engine.drafter, on_host=False)
            self._engine = Engine(target, self._features, engine.policy, settings.batch_size)

    def measure(self, conversations: Sequence[Conversation]) -> list[list[ReplyRecord]]:
        """A later turn follows the drafter's run's own replies, and both engines get the same prompts."""
        return self.asker.converse(conversations, self._replayed if self.recorder else self._decoded)

    def _replayed(self, requests: Sequence[Request]) -> list[ReplyRecord]:
        assert self.recorder and isinstance(self._engine, Replay)
        recordings = self.recorder.recordings(requests)
        return list(map(self._outcome, self._engine.replay(recordings), recordings))

    def _decoded(self, requests: Sequence[Request]) -> list[ReplyRecord]:
        self._warm_up(requests)
        self._plain_first = not self._plain_first  # so that neither always finds the machine as the other left it
        arms = [self._engine, *filter(None, [self._plain])]
        runs = {arm: _timed(arm, requests) for arm in (arms[::-1] if self._plain_first else arms)}
        outcomes = []
        for row, (reply, timed) in enumerate(runs[self._engine]):
            features = self._features.take(reply.slot) if self._count_chains else None
            outcome = replace(self._outcome(reply, Recording(reply.request, reply.tokens, features or {})), timed=timed)
            if self._plain:
                plain, outcome.plain = runs[self._plain][row]
                outcome.differs = reply.tokens != plain.tokens if self._settings.replies_should_match else None
            outcomes.append(outcome)
        return outcomes

    def _outcome(self, reply: SequenceState, recording: Recording) -> ReplyRecord:
        prompt, tokenizer = reply.request.prompt, self._plan.chat.tokenizer
        chains = self._count_chains(recording) if self._count_chains else []
        outcome = ReplyRecord(len(prompt), reply.tokens, reply.accepted, reply.rejected, [], chains)
        pieces = tokenizer.batch_decode([[token] for token in reply.tokens])
        parts = token_parts(tokenizer.decode(prompt[-_PROMPT_END:]), pieces)
        return replace(outcome, parts=[parts[start] for start in outcome.starts])

    def _warm_up(self, requests: Sequence[Request]) -> None:
        """Kernels are built on first use. The drafter that sees these replies is then thrown away."""
        if not self._warm:
            self._warm = True
            for engine in filter(None, (self._engine, self._plain)):
                engine.run(replace(request, max_new_tokens=_WARM_UP_TOKENS) for request in requests)
            self.start_workload()


def _timed(engine: Engine, requests: Sequence[Request]) -> list[tuple[SequenceState, Timed]]:
    before = engine.round_seconds
    replies = engine.run(requests)
    seconds, rounds = asdict(engine.round_seconds - before), max(sum(len(reply.accepted) for reply in replies), 1)
    timed = []
    for reply in replies:
        share = {part: spent * len(reply.accepted) / rounds for part, spent in seconds.items()}
        timed.append((reply, Timed(len(reply.tokens) - 1, share, reply.first_token_seconds or 0.0)))
    return timed
