"""The Python API: `load` returns a `Decoder`, which puts a chat template and a detokenizer around one engine."""

import os
import secrets
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from drafthead.chat.chat import OVERRIDE, Chat, Message
from drafthead.inference.adaptive import MOST_NODES, AdaptivePolicy
from drafthead.inference.detokenizer import Detokenizer
from drafthead.inference.drafters.choice import DrafterChoice
from drafthead.inference.engine import Engine
from drafthead.inference.generation_config import check_generation_config
from drafthead.inference.options import SamplingParams, TreeOptions
from drafthead.inference.policy import FixedPolicy, Policy, fixed_tree, load_tuning
from drafthead.inference.sampler import Sampler, keyed, rejection
from drafthead.inference.scheduler import Limits
from drafthead.inference.sequence import Request
from drafthead.model.device import dtype_name
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target
from drafthead.model.target import Target
from drafthead.runtime.errors import InputError, require
from drafthead.runtime.files import is_valid_text
from drafthead.runtime.progress import warn

DEFAULT_MAX_NEW_TOKENS = 256

Name = str | os.PathLike[str]
Prompt = str | Sequence[Message]


@dataclass(frozen=True)
class Reply:
    text: str
    token_ids: list[int]  # including the end token, if there was one
    finish_reason: str  # "stop" or "length"
    rounds: int  # the target passes after prefill
    seconds: float  # the time spent in those rounds
    seed: int

    @property
    def acceptance_length(self) -> float | None:
        return (len(self.token_ids) - 1) / self.rounds if self.rounds else None


class DecoderPlan:
    """The checked settings of a decoder. It refuses bad input before the target's weights take time to load."""

    def __init__(
        self,
        model_info: ModelInfo,
        drafters: Sequence[str] = (),
        tree_options: TreeOptions | None = None,
        *,
        template_args: Mapping[str, Any] | None = None,
        draft_device: str | None = None,
        adaptive: bool = False,
        tuned: str | None = None,
        workload: str | None = None,
    ) -> None:
        """With `adaptive`, each round's tree is sized at run time, unless the options or a tuning fix its size."""
        check_generation_config(model_info)
        options = tree_options or TreeOptions()
        self.model_info = model_info
        self.tree_config = fixed_tree(options.nodes, options.depth, options.chain, options.rule)
        require(tuned or workload is None, "workload picks a part of a tuning. Give tuned as well.")
        require(
            not tuned or options == TreeOptions(),
            "A tuning sets the trees itself: give tuned without nodes, depth, chain or rule.",
        )
        self._tuned = load_tuning(tuned, workload) if tuned else None
        drafts = bool(set(drafters) - {"none"})
        self.adaptive = adaptive and drafts and options.nodes is None and not self.tree_config.chain and not tuned
        if self.adaptive:
            self.tree_config = fixed_tree(MOST_NODES, options.depth)
        self.drafter = DrafterChoice(drafters, model_info, draft_device)
        self.chat = model_info.chat(self._template_args(template_args))
        if model_info.chains_only and not self.tree_config.chain:
            self.tree_config = self.tree_config.as_chain()
            if drafts and not tuned:
                warn(
                    f"{model_info.name} has recurrent layers, which cannot verify a tree, so it decodes with chains of "
                    f"{'up to ' * self.adaptive}{self.tree_config.depth}. Set chain to choose their length."
                )

    def request(
        self,
        prompt: Prompt,
        max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        **sampling_options: Any,
    ) -> Request:
        sampling_params = SamplingParams(seed=secrets.randbits(32) if seed is None else seed, **sampling_options)
        stops = (stop,) if isinstance(stop, str) else tuple(stop)
        request = Request(_prompt_tokens(prompt, self.chat), max_new_tokens, sampling_params, stop=stops)
        request.check(self.model_info.context)
        return request

    def engine(
        self,
        target: Target,
        batch_size: int = 1,
        measuring: bool = False,
        limits: Limits | None = None,
        share_replies: bool = True,
    ) -> Engine:
        drafter = self.drafter.build(target, measuring, share_replies)
        sampler = Sampler(target.model_info, rejection if self.tree_config.sampled else keyed)
        return Engine(target, drafter, self._policy(target), batch_size, sampler, limits)

    def _template_args(self, given: Mapping[str, Any] | None) -> Mapping[str, Any]:
        """The user's arguments replace the head's, except for a chat template that the head was trained with."""
        if given is None:
            return self.drafter.template_args
        with suppress(InputError, KeyError):  # the drafters disagree, or were trained with no template of their own
            return {OVERRIDE: self.drafter.template_args[OVERRIDE], **given}
        return given

    def _policy(self, target: Target) -> Policy:
        if not self._tuned:
            return AdaptivePolicy(self.tree_config) if self.adaptive else FixedPolicy(self.tree_config)
        self._tuned.warn_of_differences(
            target=self.model_info.identity.weights,
            drafter=self.drafter.description,
            device=target.device.type,
            dtype=dtype_name(target.dtype),
        )
        return self._tuned


def _prompt_tokens(prompt: Prompt, chat: Chat) -> list[int]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    require(
        all(isinstance(m, Mapping) and "role" in m and isinstance(m.get("content"), str) for m in messages),
        'A prompt is a string, or a list of messages such as {"role": "user", "content": "..."}.',
    )
    require(any(message["content"] for message in messages), "The prompt is empty. Give some text to reply to.")
    require(all(is_valid_text(message["content"]) for message in messages), "The prompt is not valid UTF-8.")
    return chat.encode_prompt(messages)


class Decoder:
    """`drafthead.load` makes it. Use it from one thread at a time."""

    def __init__(self, plan: DecoderPlan, target: Target) -> None:
        self._plan, self._engine = plan, plan.engine(target)

    def generate(self, prompt: Prompt, **options: Any) -> Reply:
        """Return the whole reply to a user's text, or to a list of messages.

        The options are `max_new_tokens`, `stop`, `seed` and the fields of `SamplingOptions`, such as `temperature`.
        """
        stream = self.stream(prompt, **options)
        for _ in stream:
            pass
        assert stream.reply
        return stream.reply

    def stream(self, prompt: Prompt, **options: Any) -> "Stream":
        """Like `generate`, but return the text in pieces as soon as they are verified."""
        return Stream(self._engine, self._plan.chat, self._plan.request(prompt, **options))


class Stream(Iterator[str]):
    """An iterator over pieces of text. Once it is exhausted, `reply` holds the whole reply."""

    def __init__(self, engine: Engine, chat: Chat, request: Request) -> None:
        self.reply: Reply | None = None
        # The generator must not refer to `self`, so that a stream that is dropped half read frees its slot at once.
        self._pieces = _decode(engine, chat, request)

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            self.reply = self.reply or end.value
            raise

    def close(self) -> None:
        self._pieces.close()


def _decode(engine: Engine, chat: Chat, request: Request) -> Generator[str, None, Reply]:
    sequence, seconds_before, text = engine.add(request, Detokenizer(chat, request.stop)), engine.decode_seconds, ""
    with closing(engine.steps([sequence])) as steps:
        finish_reason = None
        while not finish_reason:
            next(steps, None)  # another stream on this engine may already have finished the sequence
            finish_reason = sequence.finish_reason
            if piece := sequence.read_text():
                text += piece
                yield piece
    seconds = engine.decode_seconds - seconds_before
    return Reply(text, sequence.tokens, finish_reason, len(sequence.accepted), seconds, request.sampling_params.seed)


def load(
    target: Name,
    drafter: Name | Sequence[Name] = "none",
    *,
    tuned: Name | None = None,
    workload: str | None = None,
    dtype: str = "auto",
    device: str = "auto",
    draft_device: str | None = None,
    backend: str = "auto",
    template_args: Mapping[str, Any] | None = None,
    **tree_options: Any,
) -> Decoder:
    """Load a target and a drafter, or several to merge. The options are those of `drafthead generate`.

    `tree_options` are the fields of `TreeOptions`, such as `nodes`.
    """
    model_info = ModelInfo(os.fspath(target))
    names = [os.fspath(name) for name in ([drafter] if isinstance(drafter, str | os.PathLike) else drafter)]
    plan = DecoderPlan(
        model_info,
        names,
        TreeOptions(**tree_options),
        template_args=template_args,
        draft_device=draft_device,
        adaptive=True,
        tuned=None if tuned is None else os.fspath(tuned),
        workload=workload,
    )
    return Decoder(plan, load_target(model_info, dtype, device, backend))
