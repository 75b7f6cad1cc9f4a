"""The `Decoder` of the Python API, which puts a chat template and a detokenizer around an engine, and its settings."""

import secrets
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from drafthead.chat.chat import OVERRIDE, Chat
from drafthead.chat.images import ImageReader
from drafthead.chat.response_format import read_schema
from drafthead.inference import arguments
from drafthead.inference.adaptive import MOST_NODES, AdaptivePolicy
from drafthead.inference.detokenizer import Detokenizer
from drafthead.inference.drafters.base import Drafter
from drafthead.inference.drafters.choice import DrafterChoice
from drafthead.inference.engine import Engine
from drafthead.inference.generation_config import check_generation_config
from drafthead.inference.grammar import reply_grammar
from drafthead.inference.ladder import LadderPolicy
from drafthead.inference.options import SamplingOptions, SamplingParams, TreeOptions
from drafthead.inference.policy import FixedPolicy, Policy, fixed_tree, load_tuning
from drafthead.inference.prompts import LOCAL_IMAGES, Prompt, Tools, encode_prompt, split_prompts
from drafthead.inference.sampler import Sampler, keyed, rejection
from drafthead.inference.scheduler import Limits
from drafthead.inference.sequence import Request, SequenceState
from drafthead.model.device import dtype_name
from drafthead.model.info import ModelInfo
from drafthead.model.loading import verifies_trees
from drafthead.model.target import Target
from drafthead.runtime.errors import InputError, require
from drafthead.runtime.memory import memory_advice
from drafthead.runtime.progress import warn

DEFAULT_MAX_NEW_TOKENS, DEFAULT_BATCH_SIZE = 256, 16
_USUAL_GPU_DEPTH = 6

_REQUEST_TYPES = {"max_new_tokens": int, "seed": int | None, **arguments.field_types(SamplingOptions)}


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
        backend: str = "auto",
        adaptive: bool = False,
        tuned: str | None = None,
        workload: str | None = None,
    ) -> None:
        """With `adaptive`, each round's tree is sized at run time, unless the options or a tuning fix its size."""
        check_generation_config(model_info)
        options = tree_options or TreeOptions()
        self.model_info = model_info
        self._depth_is_open = options.nodes is not None and options.depth is None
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
        self.chains_only = not verifies_trees(model_info, backend)
        if self.chains_only and not self.tree_config.chain:
            self.tree_config = self.tree_config.as_chain()
            if drafts and not tuned:
                warn(
                    f"{model_info.name} {model_info.tree_obstacle}, so it cannot verify a tree. It decodes with chains "
                    f"of {'up to ' * self.adaptive}{self.tree_config.depth}. Set chain to choose their length."
                )

    def request(
        self,
        prompt: Prompt | None,
        max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        tools: Tools | None = None,
        images: Any = None,
        image_reader: ImageReader = LOCAL_IMAGES,
        response_format: Any = None,
        **sampling_options: Any,
    ) -> Request:
        sampling_params = SamplingParams(seed=secrets.randbits(32) if seed is None else seed, **sampling_options)
        stops = (stop,) if isinstance(stop, str) else tuple(stop)
        encoded = encode_prompt(prompt, self.chat, self.model_info.config.vocab_size, tools, images, image_reader)
        grammar = reply_grammar(self.chat, encoded.tokens, read_schema(response_format))
        request = Request(
            encoded.tokens, max_new_tokens, sampling_params, stop=stops, images=encoded.images, grammar=grammar
        )
        request.check(self.model_info.context)
        return request

    def engine(
        self,
        target: Target,
        batch_size: int = 1,
        measuring: bool = False,
        limits: Limits | None = None,
        share_replies: bool = True,
        policy: Policy | None = None,
    ) -> Engine:
        """The `policy` of an earlier engine brings along what it has learnt."""
        drafter = self.drafter.build(target, measuring, share_replies)
        sampler = Sampler(target.model_info, rejection if self.tree_config.sampled else keyed)
        return Engine(target, drafter, policy or self._policy(target, drafter), batch_size, sampler, limits)

    def _template_args(self, given: Mapping[str, Any] | None) -> Mapping[str, Any]:
        """The user's arguments replace the head's, except for a chat template that the head was trained with."""
        if given is None:
            return self.drafter.template_args
        with suppress(InputError, KeyError):  # the drafters disagree, or were trained with no template of their own
            return {OVERRIDE: self.drafter.template_args[OVERRIDE], **given}
        return given

    def _policy(self, target: Target, drafter: Drafter) -> Policy:
        if self.adaptive:
            return (LadderPolicy if drafter.fixed_shapes else AdaptivePolicy)(self.tree_config)
        if not self._tuned:
            if drafter.fixed_shapes and self._depth_is_open and self.tree_config.depth > _USUAL_GPU_DEPTH:
                warn(
                    f"On a GPU every round drafts all levels that its tree may have, here {self.tree_config.depth}. "
                    f"A depth of {_USUAL_GPU_DEPTH} is usually faster."
                )
            return FixedPolicy(self.tree_config)
        self._tuned.warn_of_differences(
            target=self.model_info.identity.weights,
            drafter=self.drafter.description,
            device=target.device.type,
            dtype=dtype_name(target.dtype),
        )
        return self._tuned


class Decoder:
    """`drafthead.load` makes it. Use it from one thread at a time."""

    def __init__(self, plan: DecoderPlan, target: Target) -> None:
        self._plan, self._engine = plan, plan.engine(target)

    def generate(self, prompt: Prompt | None = None, **options: Any) -> Reply:
        """Return the whole reply to a user's text, to a list of messages, or to token ids.

        The options are `max_new_tokens`, `stop`, `seed`, `tools`, `response_format` and the fields of
        `SamplingOptions`, such as `temperature`. `images` are paths, bytes or Pillow images, which go before the user's
        first text. `response_format` is "json_object", a JSON schema, a pydantic model or the object of OpenAI's API.
        """
        stream = self._stream("generate", prompt, options)
        for _ in stream:
            pass
        assert stream.reply
        return stream.reply

    def stream(self, prompt: Prompt | None = None, **options: Any) -> "Stream":
        """Like `generate`, but return the text in pieces as soon as they are verified."""
        return self._stream("stream", prompt, options)

    def generate_batch(
        self, prompts: Iterable[Prompt] | Prompt | None = None, *, batch_size: int = DEFAULT_BATCH_SIZE, **options: Any
    ) -> list[Reply]:
        """Return what `generate` would for each prompt, in order. Up to `batch_size` prompts are decoded together."""
        plan, requests = self._plan, []
        with arguments.naming_keywords():
            options = self._checked("generate_batch", options, "prompts", "batch_size")
            batch_size = arguments.checked("batch_size", batch_size, int)
            require(batch_size >= 1, f"batch_size must be 1 or more, not {batch_size}.")
            for index, prompt in enumerate(split_prompts(prompts)):
                try:
                    requests.append(plan.request(prompt, **options))
                except InputError as error:
                    raise InputError(f"For prompts[{index}]: {error}") from None
        # The batch has an engine of its own, so that its large KV cache is freed when it ends.
        engine = plan.engine(self._engine.target, batch_size, policy=self._engine.policy)
        with memory_advice("decoding", "Lower batch_size."):
            return _decode_batch(engine, plan.chat, requests)

    def _stream(self, method: str, prompt: Prompt | None, options: Mapping[str, Any]) -> "Stream":
        with arguments.naming_keywords():
            request = self._plan.request(prompt, **self._checked(method, options, "prompt", "images"))
        return Stream(self._engine, self._plan.chat, request)

    def _checked(self, method: str, options: Mapping[str, Any], *others: str) -> dict[str, Any]:
        """Check a call's `options`. `others` are the names of the method's other arguments."""
        self._plan.model_info.check_unchanged()
        arguments.refuse_unknown(method, options, [*others, *_REQUEST_TYPES, "stop", "tools", "response_format"])
        stop = () if options.get("stop") is None else options["stop"]
        stops = [stop] if isinstance(stop, str) else stop
        if not (isinstance(stops, list | tuple | set) and all(isinstance(each, str) for each in stops)):
            raise arguments.wrong_type("stop", "a string or a list of strings", stop)
        return {**options, **arguments.checked_options(options, _REQUEST_TYPES), "stop": stops}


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
    return _reply(sequence, text, engine.decode_seconds - seconds_before)


def _decode_batch(engine: Engine, chat: Chat, requests: Sequence[Request]) -> list[Reply]:
    sequences = [engine.add(request, Detokenizer(chat, request.stop)) for request in requests]
    seconds, seconds_before = dict.fromkeys(sequences, 0.0), engine.decode_seconds
    for advanced in engine.steps(sequences):
        for sequence in advanced:
            seconds[sequence] += engine.decode_seconds - seconds_before
        seconds_before = engine.decode_seconds
    return [_reply(sequence, sequence.read_text(), seconds[sequence]) for sequence in sequences]


def _reply(sequence: SequenceState, text: str, seconds: float) -> Reply:
    assert sequence.finish_reason
    seed = sequence.request.sampling_params.seed
    return Reply(text, sequence.tokens, sequence.finish_reason, len(sequence.accepted), seconds, seed)
