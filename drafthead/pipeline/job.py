"""The facts that a run's sizes and estimates follow from: its target, its hardware and its data."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Self

import psutil
import torch

from drafthead.data.conversation import Conversation
from drafthead.data.prompt_openings import FOLLOW_UP_SHARE
from drafthead.data.store import ReplyStore
from drafthead.heads.shape import HeadShape
from drafthead.model.architecture import layer_config
from drafthead.model.info import ModelInfo
from drafthead.model.quantization import is_dequantized
from drafthead.model.skeleton import build_skeleton
from drafthead.pipeline.engine_layout import EngineLayout
from drafthead.runtime.errors import InputError

PROFILED_ROWS = 256
_LARGE_TARGET = 1e9  # parameters
_USABLE = 0.9  # of a GPU's memory; the rest goes to the CUDA context, to NCCL and to fragmentation
_EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_ACTIVE_EXPERT_KEYS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")
_SCALE_BITS = 0.25  # for each quantised weight, its share of the scales
_TEMPLATE_TOKENS, _MESSAGE_TOKENS = 30, 5  # what a chat template adds to a prompt, and to each later message
_SELF_PROMPT_TOKENS, _LONGEST_SELF_PROMPT, _FOLLOW_UP_TOKENS = 80, 140, 20
_ASSUMED_PROMPT_TOKENS, _LONGEST_ASSUMED_PROMPT = 200, 2048
_CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True)
class TargetSize:
    parameters: int
    active: int  # those that take part in one token's forward pass; fewer in a mixture of experts
    embeddings: int  # of the embedding and the output layer, which are neither sharded nor quantised
    bits: float | None  # for each of the other parameters, if the checkpoint is quantised
    shape: HeadShape  # the sizes of its layers
    file_bytes: int | None = None  # of a GGUF file, whose `bits` are those of all its parameters

    @classmethod
    def of(cls, model_info: ModelInfo, is_served: bool = False) -> Self:
        """A server keeps weights quantised that our own backends may dequantise."""
        config = model_info.config
        shape = HeadShape.like_target(config, config.vocab_size)
        bits = _quantised_bits(model_info) if is_served or not is_dequantized(model_info) else None
        try:
            model = build_skeleton(model_info)
        except InputError:  # a model that cannot be built without its weights can still be run
            embeddings = 2 * shape.vocab_size * shape.hidden_size
            parameters = 12 * shape.target_layers * shape.hidden_size**2 + embeddings
            return cls(parameters, parameters, embeddings, bits, shape)
        parameters = sum(each.numel() for each in model.parameters())
        layers = model.get_input_embeddings(), model.get_output_embeddings()
        tied = {weight for layer in layers for weight in layer.parameters() if weight.dim() > 1}
        file_bytes = model_info.file_bytes if model_info.gguf else None
        bits = 8 * model_info.packed_bytes / parameters if file_bytes and model_info.is_quantized else bits
        active = parameters - _idle_parameters(model, config)
        return cls(parameters, active, sum(map(torch.numel, tied)), bits, shape, file_bytes)

    def as_loaded(self, is_gpu: bool, backend: str) -> Self:
        """Only the fused backend on a CPU keeps a GGUF file's blocks."""
        return replace(self, bits=None) if self.file_bytes and (is_gpu or backend != "fused") else self

    @property
    def is_large(self) -> bool:
        return self.parameters >= _LARGE_TARGET

    @property
    def prefill_flops(self) -> float:
        """For a token. A mixture's products are small, and are taken to reach half of a dense layer's rate."""
        return 2.0 * (self.active - self.embeddings) * (2 if self.active < self.parameters else 1)

    def bytes(self, dtype: torch.dtype, tp_size: int = 1) -> float:
        """Its weights on one rank."""
        if self.bits and self.file_bytes:
            return self.parameters * self.bits / 8
        width = self.bits / 8 if self.bits else dtype.itemsize
        return (self.parameters - self.embeddings) * width / tp_size + self.embeddings * dtype.itemsize

    def cache_bytes(self, dtype: torch.dtype, tp_size: int = 1) -> float:
        """One token's keys and values on one rank."""
        shape = self.shape
        return 2 * shape.target_layers * shape.kv_heads * shape.head_size * dtype.itemsize / tp_size


def _idle_parameters(model: Any, config: Any) -> int:
    """The parameters of the experts that a token is not routed to."""
    config = layer_config(config, -1)  # the first layers may be dense
    experts, chosen = (
        next((value for key in keys if isinstance(value := getattr(config, key, None), int) and value), 0)
        for keys in (_EXPERT_COUNT_KEYS, _ACTIVE_EXPERT_KEYS)
    )
    if not 0 < chosen < experts:
        return 0
    routed = sum(
        weight.numel()
        for name, weight in model.named_parameters()
        if ".experts." in name or (weight.dim() == 3 and len(weight) == experts)
    )
    return int(routed * (experts - chosen) // experts)


def _quantised_bits(model_info: ModelInfo) -> float | None:
    """Each method states its width in its own way. One that states none, such as FP8, is taken for 8 bits."""
    if not (stated := model_info.quantization):
        return None
    groups = (group.get("weights") or {} for group in (stated.get("config_groups") or {}).values())
    names = " ".join(str(stated.get(key, "")) for key in ("quant_method", "quant_algo", "quant_type")).lower()
    implied = 4 if stated.get("load_in_4bit") or "fp4" in names or "int4" in names else 8
    return float(stated.get("bits") or max((each.get("num_bits", 0) for each in groups), default=0) or implied) + (
        _SCALE_BITS
    )


@dataclass(frozen=True)
class Hardware:
    is_gpu: bool
    count: int  # ranks
    memory: float  # the usable bytes of one GPU, or the bytes of the machine

    @classmethod
    def of(cls, device: torch.device, count: int) -> Self:
        """It takes the total memory and not the free one, so that a machine gives the same sizes on every day."""
        if device.type == "cuda":
            return cls.of_gpus(count, torch.cuda.get_device_properties(device).total_memory / 1e9)
        return cls(False, count, psutil.virtual_memory().total)

    @classmethod
    def of_gpus(cls, count: int, gigabytes: float) -> Self:
        return cls(True, count, gigabytes * 1e9 * _USABLE)


@dataclass(frozen=True)
class DataProfile:
    """The size of the training data. Lengths are in tokens, and are means over its turns unless they say otherwise."""

    prompt: float  # what a turn adds to the history before its reply
    longest_prompt: int  # of a whole conversation, without its replies
    turns: float = 1.0  # in a conversation
    most_turns: int = 1
    rows: int | None = None  # conversations to train on; None if there is no end to them
    reply: float | None = None  # None if no replies have been seen
    long_reply: int = 0  # 95% of the replies that were seen are no longer than this

    @classmethod
    def without_reading(cls, has_sources: bool) -> Self:
        if has_sources:
            return cls(_ASSUMED_PROMPT_TOKENS, _LONGEST_ASSUMED_PROMPT)
        turns = 1 + FOLLOW_UP_SHARE
        prompt = (_SELF_PROMPT_TOKENS + FOLLOW_UP_SHARE * _FOLLOW_UP_TOKENS) / turns
        return cls(prompt, _LONGEST_SELF_PROMPT + _FOLLOW_UP_TOKENS, turns, most_turns=2)

    @classmethod
    def of_rows(cls, sample: Sequence[Conversation], rows: int | None, tokenizer: Any, longest: int = 0) -> Self:
        """From a sample of `rows` conversations. With no tokenizer, lengths are estimated from their characters."""
        count = _token_counter(tokenizer)
        prompts = [
            _TEMPLATE_TOKENS
            + (count(str(row.tools)) if row.tools else 0)
            + sum(count(_text(message)) + _MESSAGE_TOKENS for turn in row.turns for message in turn.messages)
            for row in sample
        ]
        turns = [len(row.turns) for row in sample]
        profile = cls(sum(prompts) / sum(turns), max(longest, *prompts), fmean(turns), _percentile_95(turns), rows)
        return profile.with_replies([count(_text(turn.reply)) for row in sample for turn in row.turns if turn.reply])

    @classmethod
    def of_store(cls, store: ReplyStore) -> Self:
        """From the samples of a finished store, each of which counts as one turn."""
        shards = store.manifest()["shards"]
        lengths = [sample.length for sample in store.samples(shards[:PROFILED_ROWS])]
        reply = sum(len(store.reply_tokens(shard)) for shard in shards[:PROFILED_ROWS]) / len(lengths)
        rows = math.ceil(store.manifest()["reply_tokens"] / max(reply, 1))
        return cls(fmean(lengths) - reply, max(lengths), rows=rows, reply=reply)

    def with_replies(self, lengths: Sequence[int]) -> Self:
        return replace(self, reply=fmean(lengths), long_reply=_percentile_95(lengths)) if any(lengths) else self


def _token_counter(tokenizer: Any) -> Callable[[str], int]:
    if tokenizer is None:
        return lambda text: math.ceil(len(text) / _CHARACTERS_PER_TOKEN)
    return lambda text: len(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _text(message: Mapping[str, Any]) -> str:
    return "".join(str(message.get(key) or "") for key in ("reasoning_content", "content", "tool_calls"))


def _percentile_95(values: Sequence[int]) -> int:
    return sorted(values)[math.ceil(0.95 * len(values)) - 1]


@dataclass(frozen=True)
class Job:
    model_info: ModelInfo
    target: TargetSize
    reasons: bool  # whether the target thinks before it answers, under the run's chat template
    hardware: Hardware
    dtype: torch.dtype
    zero_stage: int
    backend: str  # that of the target in training
    data: DataProfile
    engines: EngineLayout | None = None  # if the run starts vLLM; `hardware` then counts only the ranks that train
    has_held_out: bool = False  # whether the held-out replies are written
    written: int = 0  # reply tokens that the run has already
    trained: int = 0  # those of them that its head has learnt from
