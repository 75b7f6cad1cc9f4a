"""Is the server's model the target? Replies of another would train a head that drafts for the wrong one."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from drafthead.chat.chat import Chat
from drafthead.data.conversation import Conversation, Dialogue, Turn
from drafthead.data.endpoint.apis import ReplyRequest
from drafthead.data.endpoint.server import ReplyEndpoint
from drafthead.data.settings import DataSettings
from drafthead.inference.engine import Engine
from drafthead.inference.options import SamplingParams
from drafthead.inference.sequence import Request
from drafthead.model.info import ModelInfo
from drafthead.model.packed import SHAPE_STEP, Packed
from drafthead.model.target import Target
from drafthead.runtime.distributed import Ranks
from drafthead.runtime.errors import require
from drafthead.runtime.progress import say, warn

# Open questions, on which even models of one family soon part ways.
_PROMPTS = ("Tell me a story.", "Suggest a name for a cafe.", "What should I do today?", "Write a poem about rain.")
_REPLY_TOKENS = 24
_NEAR_TIE = 0.25  # logits; rounding and quantization move them about this far
LEAST_AGREEMENT, _FULL_AGREEMENT = 0.8, 0.95  # between them lies the target quantized to 4 bits


def open_server(
    settings: DataSettings, model_info: ModelInfo, chat: Chat, load_target: Callable[[], Target], ranks: Ranks
) -> ReplyEndpoint:
    """Every worker calls it, since the target may be sharded. The leader alone asks the server."""
    questions = [_question(text, chat, model_info) for text in _PROMPTS]
    server = ranks.on_main_process(lambda: ReplyEndpoint.find(settings, model_info.name, questions[0]))
    if not server.gives_ids:
        warn("The server gives no token ids. Its text is tokenised again, which may not give the tokens that it chose.")
    if settings.endpoint_probe:
        _check_model(server, model_info, questions, load_target, ranks)
    share = max(settings.endpoint_concurrency // ranks.dp_size, 1)
    limits = {
        "repetition_penalty": model_info.generation.repetition_penalty,
        "vocab_size": model_info.config.vocab_size,
    }
    return replace(server, settings=replace(settings, endpoint_concurrency=share), **limits)


def _check_model(
    server: ReplyEndpoint,
    model_info: ModelInfo,
    questions: Sequence[ReplyRequest],
    load: Callable[[], Target],
    ranks: Ranks,
) -> None:
    replies = ranks.on_main_process(lambda: server.answer(questions, Counter()))
    share = agreement(load(), questions, replies, server.gives_ids)
    require(
        share >= LEAST_AGREEMENT,
        f"The server's model does not seem to be the target: {model_info.name} would choose {share:.0%} of the "
        f"tokens in its greedy replies, and {LEAST_AGREEMENT:.0%} are needed. "
        "Check data.endpoint and data.endpoint_model. "
        "If it is the target, heavily quantized, set data.endpoint_probe=false.",
    )
    say(f"Replies come from the server ({server.api} API). The target agrees with {share:.0%} of its greedy tokens.")
    if share < _FULL_AGREEMENT:
        warn("The server's model is near the target but not the same: it may be quantized, or fine-tuned from it.")


def agreement(target: Target, questions: Sequence[ReplyRequest], replies: Sequence[list[int]], as_ids: bool) -> float:
    """The share of the server's tokens that are the target's choice, or nearly, after the server's earlier ones.

    Comparing whole replies would fail on the first near-tie.
    """
    scores = [_near_best(target, each.prompt, reply) for each, reply in zip(questions, replies, strict=True)]
    if not as_ids:  # the right text can come back in other tokens than the target's
        greedy = SamplingParams(repetition_penalty=1.0)
        own = Engine(target, batch_size=len(questions)).run(Request(q.prompt, q.max_tokens, greedy) for q in questions)
        for at, (question, generation) in enumerate(zip(questions, own, strict=True)):
            text = question.dialogue.chat.decode_text
            if (given := text(replies[at])) and text(generation.tokens).startswith(given.rstrip("\ufffd")):
                scores[at] = [True] * len(replies[at])
    return sum(map(sum, scores)) / max(sum(map(len, scores)), 1)


def _question(text: str, chat: Chat, model_info: ModelInfo) -> ReplyRequest:
    dialogue = Dialogue(Conversation((Turn(({"role": "user", "content": text},)),)), chat)
    prompt = dialogue.prompt()
    return ReplyRequest(dialogue, prompt, min(_REPLY_TOKENS, model_info.context - len(prompt)), 0.0, 0)


@torch.no_grad()
def _near_best(target: Target, prompt: list[int], reply: list[int]) -> list[bool]:
    if not reply or max(reply) >= target.vocab_size:
        return [False] * len(reply)
    tokens = torch.tensor(prompt + reply)
    length = math.ceil(len(tokens) / SHAPE_STEP) * SHAPE_STEP
    packed = Packed.of([(tokens, torch.zeros_like(tokens, dtype=torch.bool))], length, target.device)
    hidden = target.features(packed, [target.last_layer])[target.last_layer]
    logits = target.logits(hidden[len(prompt) - 1 : len(tokens) - 1]).float().cpu()  # [len(reply), V]
    chosen = logits[torch.arange(len(reply)), torch.tensor(reply)]
    return list((chosen >= logits.amax(-1) - _NEAR_TIE).tolist())
