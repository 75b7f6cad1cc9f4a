"""Decode workloads with a drafter and, batch by batch beside it, without one."""

from collections.abc import Sequence
from dataclasses import replace

from drafthead.data.conversation import Conversation, Dialogue
from drafthead.eval.settings import EvalSettings
from drafthead.eval.tally import Tally
from drafthead.inference.decoder import DecoderPlan
from drafthead.inference.engine import Engine
from drafthead.inference.request import Generation, Request
from drafthead.model.target import Target
from drafthead.runtime.hashing import derive_seed
from drafthead.runtime.progress import warn

_WARM_UP_TOKENS = 16


class Bench:
    def __init__(self, plan: DecoderPlan, target: Target, settings: EvalSettings, seed: int) -> None:
        self._plan, self._target, self._settings, self._seed = plan, target, settings, seed
        self._plain = Engine(target, batch_size=settings.batch_size) if settings.timing else None
        self._warm = False
        self.start_workload()

    def start_workload(self) -> None:
        """With a fresh drafter, so that no workload's figures depend on another's."""
        self._engine = self._plan.engine(self._target, self._settings.batch_size, measuring=True)

    def measure(self, conversations: Sequence[Conversation]) -> Tally:
        """A later turn follows the drafter's run's own replies, and both engines get the same prompts."""
        tally = Tally(prompts=len(conversations), skipped_turns=sum(len(each.turns) for each in conversations))
        dialogues = [Dialogue(conversation, self._plan.chat) for conversation in conversations]
        while asked := [(each, request) for each in dialogues if (request := self._next_request(each))]:
            dialogues, requests = [each for each, _ in asked], [request for _, request in asked]
            self._warm_up(requests)
            replies, seconds = _timed(self._engine, requests)
            tally.seconds += seconds
            for dialogue, reply in zip(dialogues, replies, strict=True):
                tally.replies += 1
                tally.skipped_turns -= 1
                tally.accepted += reply.accepted
                tally.refusals += reply.refusals
                dialogue.answer(reply.tokens)
            if self._plain:
                plain_replies, seconds = _timed(self._plain, requests)
                tally.plain_seconds += seconds
                for reply, plain in zip(replies, plain_replies, strict=True):
                    tally.plain_tokens += len(plain.tokens) - 1
                    tally.differing_replies += reply.tokens != plain.tokens
        return tally

    def _next_request(self, dialogue: Dialogue) -> Request | None:
        if dialogue.finished:
            return None
        conversation, prompt = dialogue.conversation, dialogue.prompt()
        if len(prompt) >= self._target.source.context:
            warn(f"{conversation.origin}: turn {dialogue.turn + 1} no longer fits the context, so it ends before.")
            return None
        # From the first turn alone, so that `turns` does not change a reply.
        seed = derive_seed(self._seed, "eval", conversation.turns[0].messages, dialogue.turn)
        return Request(prompt, self._settings.max_new_tokens, self._settings.sampling(seed), stop=self._settings.stop)

    def _warm_up(self, requests: Sequence[Request]) -> None:
        """Kernels are built on first use. The drafter that sees these replies is then thrown away."""
        if not self._warm:
            self._warm = True
            for engine in filter(None, (self._engine, self._plain)):
                engine.run(replace(request, max_new_tokens=_WARM_UP_TOKENS) for request in requests)
            self.start_workload()


def _timed(engine: Engine, requests: Sequence[Request]) -> tuple[list[Generation], float]:
    before = engine.decode_seconds
    return engine.run(requests), engine.decode_seconds - before
