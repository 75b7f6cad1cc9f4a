"""Estimates of a run's tokens, memory, disk and time, from the facts of its job and the speed of its devices."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from drafthead.data.packing import largest_micro_batch
from drafthead.formats.mtp_module import StoredModule, open_init
from drafthead.formats.stored import Stored, StoredHead
from drafthead.heads.base import Head, HeadSettings
from drafthead.heads.draft_model import DraftModel, DraftModelSettings
from drafthead.heads.families import family
from drafthead.model.info import ModelInfo
from drafthead.model.mtp_tensors import MtpTensors
from drafthead.model.readout import Readout
from drafthead.model.skeleton import build_skeleton
from drafthead.pipeline.job import Job
from drafthead.runtime.errors import require
from drafthead.training.cost import HeadCost
from drafthead.training.settings import VALIDATIONS

if TYPE_CHECKING:  # the benchmarks size a head on machines that have no pydantic
    from drafthead.pipeline.recipe import Recipe

_TYPICAL_REPLY, _TYPICAL_REASONING = 500, 2500  # tokens, if no limit cuts them off
_FILLED_SHARE = 0.85  # of a limit that cuts most replies off
_SELF_WRITTEN, _LONGEST_SELF_WRITTEN = 42, 80  # the tokens that the target adds to a prompt's first words
_REPLAYED_TOKENS = 96  # of each held-out prompt in a validation
_VALIDATION_STEPS = 1.2  # a validation costs as much for each token as this many steps of training
_EVAL_PASSES = 2.4  # an evaluation costs as much for each token as this many plain decoding steps
_EVAL_PREFILLS = 2
_HELD_OUT_EVAL_PROMPTS, _BENCHMARK_PROMPTS = 4, 80  # of each workload; self-written prompts have four
_OVERHEAD_SECONDS = 10.0  # of training and of evaluating: building the head, saving it, and drawing the plots
_ENDPOINT_TOKENS_PER_SECOND = 40  # assumed for each open request, until the server has answered some
_MOST_TOKENS = 10**12
REPLAYED_BATCH_SIZE = 32  # of an evaluation whose replies come from vLLM
_SHORTEST_EXTRACTION = 8192  # tokens; it leaves room for the evaluation's prompts
_ENGINE_START_SECONDS, _LOADING_BYTES_PER_SECOND = 90, 1e9
_LONG_REPLIES = 10  # times the start of an engine
_FEATURE_BYTES_PER_SECOND = 1e9  # what one rank is taken to read from the connector's files
_CPU_ENGINE_SLOWDOWN = 2.0  # of vLLM's CPU build against the rate of large products


@dataclass(frozen=True)
class DeviceRates:
    """What one device sustains."""

    flops: float  # a second, in large matrix products
    bandwidth: float  # bytes of weights a second
    layer_seconds: float  # the cost of launching a decoder layer's kernels, outside the fused backend
    token_seconds: float  # the host's work for each generated token


H100 = DeviceRates(flops=380e12, bandwidth=2.6e12, layer_seconds=6e-4, token_seconds=5e-5)
TWO_CORES = DeviceRates(flops=95e9, bandwidth=40e9, layer_seconds=6e-4, token_seconds=2e-4)


@dataclass(frozen=True)
class Speeds:
    """In seconds, on one rank or tensor-parallel group."""

    decode_pass: float  # the part of a decoding pass that does not depend on its batch
    decode_token: float  # what each sequence adds to it
    prefill_token: float
    train_token: Sequence[float]  # for each head: a step's time for each of its tokens, given the target's features
    endpoint_token: float | None = None  # for a reply token of `data.endpoint`, over all requests
    reply_token: float | None = None  # as timed on the run's first shards, with their prompts and over all ranks


def check_init_type(init: Stored, wanted: HeadSettings) -> None:
    require(init.head_type == wanted.type, f"head.init is of type {init.head_type}, but head.type is {wanted.type}.")


def untrained_head(settings: HeadSettings, model_info: ModelInfo) -> Head:
    """A head of the shape that the run will train, with random weights."""
    if isinstance(settings, DraftModelSettings):
        base = build_skeleton(ModelInfo(settings.init or "", "draft model"))
        return DraftModel(settings, base, model_info.config.vocab_size, Readout())
    if not settings.init:
        return family(settings.type)(settings, settings.shape_for(model_info.config))
    stored = open_init(settings)
    check_init_type(stored, settings)
    assert isinstance(stored, StoredHead)
    stored.check_fits(model_info)
    if isinstance(stored, StoredModule):  # random weights would route its tokens otherwise
        build = stored.without_weights if torch.get_default_device().type == "meta" else stored.load
        return build(model_info, settings)
    return family(settings.type)(stored.resolve_settings(settings, model_info), stored.shape(model_info))


def gathered_bytes(job: Job, tp_size: int) -> float:
    """For each token of a padded batch, what the transformers backend copies out of the pages for one layer.

    It gathers the keys and values, and the model may then repeat them for each query head.
    """
    shape = job.target.shape
    layer = job.target.cache_bytes(job.dtype, tp_size) / shape.target_layers
    return layer * (1 + shape.heads / shape.kv_heads) if job.backend == "transformers" else 0


class Lengths:
    """The lengths to expect, in tokens. Means are over turns."""

    def __init__(self, recipe: "Recipe", job: Job) -> None:
        data, profile = recipe.data, job.data
        limit = min(data.max_length, job.model_info.context)
        generates = data.replies == "generate"
        longest_reply = data.max_new_tokens if generates else profile.long_reply
        typical = min(_TYPICAL_REASONING if job.reasons else _TYPICAL_REPLY, _FILLED_SHARE * data.max_new_tokens)
        self.prompt = min(profile.prompt, limit - 1)
        self.reply = max(min(profile.reply or typical, longest_reply or math.inf, limit - self.prompt), 1)
        self.longest_reply = int(max(min(longest_reply, limit - self.prompt), self.reply))
        self.turn = self.prompt + self.reply
        self.sample = min(profile.turns * self.turn, limit)
        self.history = self.prompt + (self.sample - self.turn) / 2  # the context of a turn's first reply token
        earlier_replies = (profile.most_turns - 1) * self.reply
        self.longest_sample = int(min(profile.longest_prompt + earlier_replies + longest_reply, limit))
        self.longest_possible = int(min(profile.longest_prompt + profile.most_turns * longest_reply, limit))
        self.replies_per_row = profile.turns * self.reply
        self.available = profile.rows * self.replies_per_row if profile.rows is not None else math.inf


class Estimate:
    """The estimates for `recipes`, which share their data and differ in the head."""

    def __init__(self, recipes: Sequence["Recipe"], job: Job) -> None:
        self.recipes, self.job, self.lengths = recipes, job, Lengths(recipes[0], job)
        self._data = recipes[0].data
        self.tp_size = job.engines.tp_size if job.engines else recipes[0].distributed.target_parallel
        self._groups = max(job.hardware.count // (1 if self._data.serves_features else self.tp_size), 1)
        with torch.device("meta"):
            heads = [untrained_head(recipe.head, job.model_info) for recipe in recipes]
        self.heads = [HeadCost(head, recipe.train, job.dtype) for head, recipe in zip(heads, recipes, strict=True)]
        self.has_own_module = MtpTensors.is_known_of(job.model_info)  # the evaluation then measures that too
        layers = {job.target.shape.target_layers, *(tap for head in heads for tap in head.taps)}
        self._token_feature_bytes = len(layers) * job.target.shape.hidden_size * job.dtype.itemsize

    def reply_tokens(self, budget: int | None = None) -> int:
        """The reply tokens that a budget gives. A store ends with a whole shard, so it is half of one over."""
        data, lengths = self._data, self.lengths
        if data.borrows_replies:
            return round(lengths.available)
        if (budget := budget or data.token_budget) <= self.job.written:
            return self.job.written
        overshoot = min(data.shard_size * lengths.replies_per_row, budget) / 2
        return max(round(min(budget + overshoot, lengths.available)), self.job.written, 1)

    def with_prompts(self, reply_tokens: float) -> float:
        return reply_tokens * self.lengths.turn / self.lengths.reply

    def step_tokens(self, recipe: "Recipe") -> float:
        """A sample that is longer than `train.batch_tokens` makes a step of its own."""
        return max(recipe.train.batch_tokens, self.lengths.sample)

    def steps(self, recipe: "Recipe", reply_tokens: float) -> int:
        """A run that grows makes one more pass over the replies that it has learnt from."""
        train, trained = recipe.train, self.job.trained
        passes = train.epochs * (reply_tokens - trained) + trained
        steps = math.ceil(self.with_prompts(passes) / self.step_tokens(recipe))
        return steps if train.max_steps is None else min(steps, train.max_steps)

    def micro_batch_tokens(self, recipe: "Recipe") -> int:
        """The most tokens that one rank runs at once."""
        share = math.ceil(recipe.train.batch_tokens / self.job.hardware.count)
        return max(largest_micro_batch(min(recipe.train.micro_batch_tokens, share)), self.lengths.longest_sample)

    def memory(self) -> dict[str, dict[str, float]]:
        """By stage and part: the bytes on one rank when every sample is as long as the longest."""
        job, data = self.job, self._data
        target, stages = job.target.bytes(job.dtype, self.tp_size), {}
        if data.replies == "generate" and job.engines:  # vLLM takes all that is left, and needs this much
            stages["replies"] = {"target": target, "KV cache": self._engine_cache_bytes(self.lengths.longest_possible)}
        elif data.replies == "generate" and not data.has_server:
            batch = min(data.batch_size, data.shard_size, job.data.rows or data.batch_size)
            stages["replies"] = {
                "target": target,
                "KV cache": data.cache_gb * 1e9,
                "logits": batch * job.target.shape.vocab_size * 4 * 4,  # sampling holds about four float32 copies
            }
            if gathered := gathered_bytes(job, self.tp_size):
                stages["replies"]["attention"] = batch * self.lengths.longest_possible * gathered
        training = {"target": target, **self._largest_head_memory()}
        if data.serves_features:
            outer = {"embedding and output layer": job.target.embeddings * job.dtype.itemsize}
            training = outer | self._largest_head_memory()
            if job.engines and not job.engines.serving:
                training |= {"target": target, "KV cache": self._engine_cache_bytes(self.extraction_length())}
        return stages | {"train": training}

    def training_bytes(self) -> float:
        """What a rank takes beside an engine on the same GPU."""
        return self.job.target.embeddings * self.job.dtype.itemsize + sum(self._largest_head_memory().values())

    def writing_engines(self) -> int:
        """Replies that come with their features are written only by the engines that serve in training."""
        assert self.job.engines
        return self.job.engines.engines(self._data.serves_features and self.keeps_features(self.reply_tokens()))

    def extraction_length(self) -> int:
        """vLLM's --max-model-len with the connector, which needs room to prefill a whole text in one pass."""
        return min(max(2 * self.lengths.longest_possible, _SHORTEST_EXTRACTION), self.job.model_info.context)

    def _engine_cache_bytes(self, tokens: float) -> float:
        """The connector keeps the hidden states in the KV cache too."""
        job = self.job
        features = self._data.serves_features * self._token_feature_bytes
        return tokens * (job.target.cache_bytes(job.dtype, self.tp_size) + features)

    def _largest_head_memory(self) -> dict[str, float]:
        return max(map(self._training_memory, self.recipes, self.heads), key=lambda parts: sum(parts.values()))

    def _training_memory(self, recipe: "Recipe", cost: HeadCost) -> dict[str, float]:
        hardware = self.job.hardware
        head = cost.memory(self.micro_batch_tokens(recipe), hardware.count, self.job.zero_stage, hardware.is_gpu)
        return {"head": head.weights, "gradients and optimizer": head.optimizer, "activations": head.activations}

    def feature_bytes(self, reply_tokens: float) -> float:
        return self.with_prompts(reply_tokens) * self._token_feature_bytes

    def keeps_features(self, reply_tokens: float) -> bool:
        """They come with the replies, from the target or vLLM. Borrowed replies have them if their run kept them."""
        data = self._data
        fits = self.feature_bytes(reply_tokens) <= data.feature_cache_gb * 1e9
        samples = not data.sources or any(data.temperatures)
        if data.engine and data.replies == "generate" and samples and not self.job.hardware.is_gpu:
            return False  # vLLM's CPU build samples wrongly with the connector on, so it writes the replies without
        return fits and data.replies != "keep" and (data.serves_features or not data.has_server)

    def disk(self) -> dict[str, float]:
        """Bytes by kind of result. A checkpoint has float32 weights and one or two moments; a head is 16-bit."""
        tokens = 0 if self._data.borrows_replies else self.reply_tokens()
        sizes = {
            "replies": 5 * self.with_prompts(tokens),
            "features": self.feature_bytes(tokens) if self.keeps_features(tokens) else 0,
            "checkpoints": 0,
            "head": 0,
        }
        for recipe, head in zip(self.recipes, self.heads, strict=True):
            checkpoint = 4 * head.trained * (2 if recipe.train.optimizer == "muon" else 3)
            # A new checkpoint is written before the oldest is deleted, and the best weights are kept too.
            sizes["checkpoints"] += (recipe.train.keep_checkpoints + 1) * checkpoint + 4 * head.trained
            sizes["head"] += 2 * (head.trained + head.frozen)
        return sizes

    def calculated_speeds(self, rates: DeviceRates) -> Speeds:
        job, lengths, target = self.job, self.lengths, self.job.target
        prefill = target.prefill_flops / self.tp_size / rates.flops
        logits = 2 * target.shape.vocab_size * target.shape.hidden_size / rates.flops
        context = lengths.history + lengths.reply / 2
        attention = context * target.cache_bytes(job.dtype, self.tp_size) / rates.bandwidth
        # A batch is routed to nearly every expert, so a pass reads all weights.
        # The fused backend has half the launches, and replays them as a graph unless it is sharded.
        launch_share = (0.1 if self.tp_size == 1 else 0.5) if job.backend == "fused" else 1
        # vLLM replays graphs on any target, and overlaps the host's work with the device's.
        launch_share, host = (0.1, 0.0) if self._data.runs_in_vllm else (launch_share, rates.token_seconds)
        launches = target.shape.target_layers * rates.layer_seconds * launch_share
        decode_pass = target.bytes(job.dtype, self.tp_size) / rates.bandwidth + launches
        train = [
            head.flops(self.step_tokens(recipe) * lengths.reply / lengths.turn, 1) / self.step_tokens(recipe)
            for recipe, head in zip(self.recipes, self.heads, strict=True)
        ]
        # On a CPU, a head's small products and its elementwise work stay below the rate of a large product.
        efficiency = 1.0 if job.hardware.is_gpu else 0.75
        train_seconds = [flops / rates.flops / efficiency for flops in train]
        return Speeds(decode_pass, prefill + logits + attention + host, prefill, train_seconds)

    def seconds(self, speeds: Speeds, budget: int | None = None) -> dict[str, float]:
        """The time that each stage still needs."""
        data, lengths, tokens = self._data, self.lengths, self.reply_tokens(budget)
        rows = 0 if data.borrows_replies else (tokens - self.job.written) / lengths.replies_per_row
        held_out = min(data.held_out_prompts, max((self.job.data.rows or math.inf) / 9, 1))
        stages = {"prompts": 0.0, "replies": 0.0, "train": 0.0, "eval": 0.0}
        for count in (rows, held_out) if rows and not (self.job.written or self.job.has_held_out) else (rows,):
            if not data.sources:
                opening = lengths.prompt - _SELF_WRITTEN
                stages["prompts"] += self._generating(speeds, count, opening / 2, _SELF_WRITTEN, _LONGEST_SELF_WRITTEN)
            stages["replies"] += self._replying(speeds, count)
        stages["replies"] += self._engine_start() if rows and not self.job.has_held_out else 0
        if speeds.reply_token:
            stages |= {"prompts": 0.0, "replies": rows * lengths.replies_per_row * speeds.reply_token}
        for recipe, train_token in zip(self.recipes, speeds.train_token, strict=True):
            stages["train"] += self._training(recipe, speeds, train_token, tokens, held_out)
            stages["eval"] += self._evaluating(recipe, speeds, held_out)
        return stages

    def writing_seconds(self, speeds: Speeds, budget: int | None = None) -> float:
        seconds = self.seconds(speeds, budget)
        return seconds["prompts"] + seconds["replies"]

    def has_long_replies(self) -> bool:
        """Whether one more start of the engines would add little to the time for the replies."""
        speeds = self.calculated_speeds(H100 if self.job.hardware.is_gpu else TWO_CORES)
        return self.writing_seconds(speeds) > _LONG_REPLIES * self._engine_start()

    def whole_seconds(self, speeds: Speeds, budget: int | None = None) -> float:
        """`hours` covers all stages, also when separate commands run them."""
        return sum(self.seconds(speeds, budget).values())

    def budget_for(self, seconds: float, speeds: Speeds) -> int:
        """The largest token budget for which the work that is left takes no more than `seconds`, and at least 1.

        It supposes that the prompts never run out, so that rows which are added later can use the time that is left.
        """
        endless = Estimate(self.recipes, replace(self.job, data=replace(self.job.data, rows=None)))
        budgets = range(1, _MOST_TOKENS)
        return max(bisect_right(budgets, seconds, key=lambda budget: endless.whole_seconds(speeds, budget)), 1)

    def _generating(self, speeds: Speeds, rows: float, prefill: float, mean: float, longest: float) -> float:
        """Decode `rows` sequences shard by shard. Each shard's last batch drains until its longest sequence ends."""
        if not rows:
            return 0.0
        if self._data.runs_in_vllm:
            return self._serving(speeds, rows, prefill, mean, longest)
        shard = min(self._data.shard_size, rows)
        batch = min(self._data.batch_size, shard)
        passes = rows / shard * ((shard - batch) / batch * mean + longest)
        work = passes * speeds.decode_pass + rows * (mean * speeds.decode_token + prefill * speeds.prefill_token)
        return work / min(self._groups, rows / shard)

    def _serving(self, speeds: Speeds, rows: float, prefill: float, mean: float, longest: float) -> float:
        """vLLM's batch stays as full as its KV cache allows, from the first shard to the last."""
        job, layout = self.job, self.job.engines
        rows /= self.writing_engines() if layout else len(self._data.endpoints) or 1
        batch = float(self._data.batch_size)
        if layout and job.hardware.is_gpu:
            room = job.hardware.memory - job.target.bytes(job.dtype, self.tp_size)
            batch = max(min(batch, room / (prefill + mean / 2) / job.target.cache_bytes(job.dtype, self.tp_size)), 1)
        passes = max(rows / batch * mean, longest)
        work = passes * speeds.decode_pass + rows * (mean * speeds.decode_token + prefill * speeds.prefill_token)
        return work * self._engine_slowdown

    @property
    def _engine_slowdown(self) -> float:
        return 1.0 if self.job.hardware.is_gpu else _CPU_ENGINE_SLOWDOWN

    def _engine_start(self) -> float:
        loading = self.job.target.bytes(self.job.dtype) / _LOADING_BYTES_PER_SECOND
        return _ENGINE_START_SECONDS + loading if self.job.engines else 0.0

    def _replying(self, speeds: Speeds, rows: float) -> float:
        data, lengths = self._data, self.lengths
        if data.endpoints and data.replies == "generate":
            assumed = 1 / (_ENDPOINT_TOKENS_PER_SECOND * data.endpoint_concurrency)
            return rows * lengths.replies_per_row * (speeds.endpoint_token or assumed)
        if data.replies != "generate":
            return 0.0
        # A conversation keeps its place in the batch, and its history in the cache, from one turn to the next.
        turns = self.job.data.turns
        longest = min(lengths.longest_reply, 4 * lengths.reply) + (turns - 1) * lengths.reply
        return self._generating(speeds, rows, turns * lengths.prompt, lengths.replies_per_row, longest)

    def _training(self, recipe: "Recipe", speeds: Speeds, train_token: float, tokens: int, held_out: float) -> float:
        lengths, train, steps = self.lengths, recipe.train, self.steps(recipe, tokens)
        # Without stored features the target runs on every sample, and a tensor-parallel group runs on each rank's.
        per_token = train_token + (0 if self.keeps_features(tokens) else speeds.prefill_token * self.tp_size)
        starting = 0.0
        if self._data.serves_features and not self.keeps_features(tokens):
            per_token, starting = self._token_with_served_features(speeds, train_token), self._engine_start()
        stepping = steps * self.step_tokens(recipe) * per_token / self.job.hardware.count
        stepping = min(stepping, 3600 * (train.max_hours or math.inf))
        validations = (steps // train.validate_every + 1) if train.validate_every else VALIDATIONS
        validations += bool(recipe.head.init or self.job.trained)
        validating = validations * held_out * lengths.sample * (per_token + (_VALIDATION_STEPS - 1) * train_token)
        replayed, length = min(held_out, train.replay_prompts), min(lengths.reply, _REPLAYED_TOKENS)
        recording = self._generating(speeds, replayed, lengths.history, length, length)
        return stepping + validating / self._groups + recording + starting + _OVERHEAD_SECONDS

    def _token_with_served_features(self, speeds: Speeds, train_token: float) -> float:
        """A rank's seconds for each token. A server of the user's is taken to keep pace."""
        train_token = max(train_token, self._token_feature_bytes / _FEATURE_BYTES_PER_SECOND)
        if not (layout := self.job.engines):
            return train_token
        fetching = speeds.prefill_token * self._engine_slowdown * self.job.hardware.count / layout.engines(True)
        return max(train_token, fetching) if layout.serving else train_token + fetching

    def _evaluating(self, recipe: "Recipe", speeds: Speeds, held_out: float) -> float:
        settings, lengths = recipe.eval, self.lengths
        of_held_out = _HELD_OUT_EVAL_PROMPTS * max(len(self._data.sources) or 4, 2)
        prompts = len(settings.data) * (settings.limit or _BENCHMARK_PROMPTS) or min(held_out, of_held_out)
        prompts *= 2 if self.has_own_module else 1
        if self._data.serves_features:
            batches = prompts * self.job.data.turns / REPLAYED_BATCH_SIZE / self._groups
            rows, reply = min(prompts, REPLAYED_BATCH_SIZE), min(lengths.reply, settings.reply_limit())
            # Replaying a batch takes about as long as writing it.
            return (
                2 * math.ceil(batches) * self._serving(speeds, rows, lengths.history, reply, reply) + _OVERHEAD_SECONDS
            )
        decoding = (
            _EVAL_PASSES * min(lengths.reply, settings.reply_limit()) * (speeds.decode_pass + speeds.decode_token)
        )
        turn = decoding + _EVAL_PREFILLS * lengths.history * speeds.prefill_token
        return prompts * self.job.data.turns * turn / self._groups + _OVERHEAD_SECONDS
