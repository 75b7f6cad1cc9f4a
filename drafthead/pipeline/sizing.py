"""Chooses the values that a recipe leaves open, from the facts of the job.

Nothing here depends on a measured speed, so a job gets the same sizes every time. With `hours`, the sizes follow the
token budget that a typical device would reach, and the run then corrects the budget alone.

The values for runs of up to 600,000 reply tokens were tuned on a target of 135M parameters. Those for larger runs
follow published recipes.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from drafthead.formats.mtp_module import tunes_own_module
from drafthead.heads.base import LONG_RUN, MEDIUM_RUN, HeadSettings
from drafthead.heads.draft_model import DraftModelSettings
from drafthead.heads.medusa import MedusaSettings
from drafthead.model.state_cache import estimated_cache
from drafthead.pipeline.estimate import H100, TWO_CORES, Estimate, Lengths, gathered_bytes
from drafthead.pipeline.job import Hardware, Job, TargetSize

if TYPE_CHECKING:  # the benchmarks size a head on machines that have no pydantic
    from drafthead.pipeline.recipe import Recipe

BUDGET = "data.token_budget"
# A run records these unless the user set them, and keeps them from then on.
SIZED_KEYS = (
    *(f"data.{name}" for name in ("token_budget", "max_new_tokens", "max_length", "held_out", "shard_size")),
    *(f"head.{name}" for name in ("draft_vocab_size", "steps", "copying", "middle_tap", "mlp_share")),
    *(f"head.{name}" for name in ("num_layers", "markov_rank", "sample_from_anchor", "confidence_head")),
    *(f"head.{name}" for name in ("anchor_share", "full_block_share", "step_decay")),
    *(f"train.{name}" for name in ("epochs", "batch_tokens", "optimizer", "learning_rate", "momentum")),
    *(f"train.{name}" for name in ("muon_rows", "loss_tokens", "warmup_steps", "micro_batch_tokens")),
    *(f"head.{name}" for name in ("norm_before_residual", "trained_output")),
    "data.batch_size",
)
# These follow the memory of the device. A run that moves to a smaller one, or gains longer rows, lowers them.
_BOUND_BY_MEMORY = ("data.batch_size", "train.micro_batch_tokens")
_RECORDED = "as this run began"
_SMALL_RUN, _SMALL_HIDDEN_SIZE, _SMALL_STEP = 140_000, 576, 640  # the run that the others are scaled from
_FEWEST_GPU_TOKENS = 2_000_000
_TOKENS_PER_REPLY_TOKEN = 4  # a default budget covers at most this many tokens, with the prompts
_CPU_CACHE_BYTES, _GPU_RESERVE_BYTES = 4e9, 4e9
_GPU_CACHE_SHARE = 0.9  # of what the target leaves; the rest is for a prefill's activations and the CUDA graphs
_PAGE_SLACK = 48  # tokens: a sequence's last page is part empty, and the cache has a page that nobody uses
_CPU_SHARD_TOKENS = 65_536  # a shard's features are in memory until it is written
_SHARDS_IN_HOURS = 12  # a store ends with a whole shard, so a run that must end on time needs many
_REQUESTS_TO_ANY_SERVER = 16  # it may be a small one, or have a rate limit
_MLP_WIDENING = 4  # of a usual dense layer
_SLOWEST_TOKENS_PER_SECOND, _ENGINE_TIMEOUT = 10, 3600
_FULL_RATE_REPLY_TOKENS = 300  # a step with fewer has a noisier gradient, and gets a lower learning rate


class Choice(NamedTuple):
    value: Any
    reason: str


@dataclass
class Sizes:
    """A recipe with no open values, and how each was chosen."""

    recipe: "Recipe"
    recorded: Mapping[str, Any]  # what an earlier command chose for this run
    choices: dict[str, Choice] = field(default_factory=dict)

    def choose(self, reason: str, values: Mapping[str, Any]) -> None:
        """Set the keys that the user has not. A run keeps the values that it began with."""
        for key, value in values.items():
            if key in self.recipe.given:
                continue
            kept = self.recorded.get(key, value)
            kept = min(kept, value) if key in _BOUND_BY_MEMORY else kept
            self.set(key, kept, _RECORDED if key in self.recorded and kept == self.recorded[key] else reason)

    def keep_recorded(self, sections: tuple[str, ...]) -> None:
        for key, value in self.recorded.items():
            if key.startswith(sections) and key not in self.recipe.given:
                self.set(key, value, _RECORDED)

    def record(self) -> dict[str, Any]:
        """The values to keep for the next command."""
        settings = self.recipe.settings()
        keys = (key.split(".") for key in SIZED_KEYS if key not in self.recipe.given)
        return {f"{section}.{name}": settings[section][name] for section, name in keys if name in settings[section]}

    def set(self, key: str, value: Any, reason: str) -> None:
        section, name = key.split(".")
        self.recipe = replace(self.recipe, **{section: replace(getattr(self.recipe, section), **{name: value})})
        self.choices.pop(key, None)  # the order is that in which they were chosen
        self.choices[key] = Choice(value, reason)

    def describe(self) -> list[str]:
        by_reason: dict[str, list[str]] = {}
        for key, (value, reason) in self.choices.items():
            by_reason.setdefault(reason, []).append(f"{key}={'null' if value is None else str(value).lower()}")
        kept = [f"  The {'other ' * (len(by_reason) > 1)}sizes are {_RECORDED}; run.json lists them."]
        lines = [f"  {' '.join(settings)}: {why}." for why, settings in by_reason.items() if why != _RECORDED]
        return lines + kept if _RECORDED in by_reason else lines


def choose_sizes(recipe: "Recipe", job: Job, recorded: Mapping[str, Any]) -> list[Sizes]:
    """The sizes for each of the recipe's heads. All have the same `data` section."""
    sizes = _sizes_for_budget(recipe, job, recorded, None)
    if recipe.hours and BUDGET not in recipe.given and not recipe.data.borrows_replies:
        estimate = Estimate([each.recipe for each in sizes], replace(job, has_held_out=False, written=0, trained=0))
        speeds = estimate.calculated_speeds(H100 if job.hardware.is_gpu else TWO_CORES)
        sizes = _sizes_for_budget(recipe, job, recorded, estimate.budget_for(3600 * recipe.hours, speeds))
    return sizes


def _sizes_for_budget(recipe: "Recipe", job: Job, recorded: Mapping[str, Any], budget: int | None) -> list[Sizes]:
    data = Sizes(recipe, recorded)
    data.keep_recorded(("data.",))
    data.choose("the target's context, so that long prompts are kept", {"data.max_length": job.model_info.context})
    if not recipe.data.borrows_replies:
        _choose_data(data, job, budget)
    if recipe.data.has_server:
        _choose_requests(data, job)
    lengths = Lengths(data.recipe, job)
    wanted = data.recipe.data.token_budget if BUDGET in recipe.given or not budget else budget
    takes_all = recipe.data.borrows_replies and job.data.rows
    tokens = int(lengths.available if takes_all else min(wanted, lengths.available))
    all_sizes = []
    for head in recipe.heads:
        sizes = Sizes(replace(data.recipe, head=head), recorded, dict(data.choices))
        sizes.keep_recorded(("head.", "train."))
        why = f"for {rounded(tokens):,} reply tokens"
        why += ", and a KV cache that serving engines budget for" if job.target.is_large else ""
        chosen = {f"head.{key}": value for key, value in head_sizes(head, job.target, tokens, recipe.given).items()}
        if any(key.startswith(("head.", "train.")) for key in recorded):  # a later release may choose more keys
            chosen = {key: value for key, value in chosen.items() if key in recorded}
        sizes.choose(why, chosen)
        training = train_sizes(head, job.target, job.hardware, tokens, lengths.reply / lengths.turn, lengths.sample)
        why = f"for {rounded(tokens):,} reply tokens on {describe_hardware(job)}"
        sizes.choose(why, {f"train.{key}": value for key, value in training.items()})
        if job.hardware.is_gpu:
            sizes.choose("what fits a GPU's memory", {"train.micro_batch_tokens": _micro_batch(sizes.recipe, job)})
        all_sizes.append(sizes)
    return all_sizes


def _choose_data(sizes: Sizes, job: Job, budget: int | None) -> None:
    if sizes.recipe.data.replies == "generate":
        length, reason = _reply_length(job)
        sizes.choose(reason, {"data.max_new_tokens": max(min(length, job.model_info.context), 2)})
    lengths, recipe, hardware = Lengths(sizes.recipe, job), sizes.recipe, job.hardware
    if budget:
        sizes.choose(f"what fits hours={recipe.hours:g}", {BUDGET: budget})
    else:
        share = min(_TOKENS_PER_REPLY_TOKEN * lengths.reply / lengths.turn, 1)
        reason = f"for a head of this size on {describe_hardware(job)}" + ", with such long prompts" * (share < 1)
        usual = usual_budget(recipe.head, job.target, hardware)
        sizes.choose(f"{reason}; hours=N sets it by time", {BUDGET: rounded(share * usual)})

    tp_size = recipe.distributed.target_parallel
    cache_bytes = min(_CPU_CACHE_BYTES, hardware.memory / 4)
    if hardware.is_gpu:
        cache_bytes = _GPU_CACHE_SHARE * (hardware.memory - job.target.bytes(job.dtype, tp_size) - _GPU_RESERVE_BYTES)
    attending, state = estimated_cache(job.model_info.config)
    token_bytes = attending * job.target.cache_bytes(job.dtype, tp_size) + _feature_bytes(recipe, job)

    def sequence_bytes(tokens: float) -> float:
        """An engine gives the states of recurrent layers at most half of its budget."""
        return state + max(state, tokens * token_bytes)

    # The cache is paged, so a batch takes the memory of its usual samples and not that of its longest.
    gathered = lengths.longest_possible * gathered_bytes(job, tp_size)
    # vLLM queues the requests that its cache has no room for.
    fitting = math.inf if recipe.data.runs_in_vllm else cache_bytes / (sequence_bytes(lengths.sample) + gathered)
    batch = _batch_size(min(fitting, 256 if hardware.is_gpu else 128))
    shard = 4 * batch if hardware.is_gpu else _batch_size(min(_CPU_SHARD_TOKENS / lengths.sample, 128))
    if budget:
        writers = hardware.count if recipe.data.serves_features else max(hardware.count // tp_size, 1)
        shard = min(shard, _batch_size(max(budget / lengths.replies_per_row / writers / _SHARDS_IN_HOURS, 8)))
    reason = f"for samples of {lengths.sample:,.0f} tokens, and up to {lengths.longest_sample:,}"
    held_out = 128 if job.target.is_large else 32
    sizes.choose(reason, {"data.batch_size": batch, "data.shard_size": shard, "data.held_out": held_out})
    if recipe.data.replies == "generate" and not recipe.data.has_server:
        data = sizes.recipe.data
        batch = min(data.batch_size, data.shard_size, job.data.rows or data.batch_size)
        useful = state + batch * sequence_bytes(lengths.longest_sample + _PAGE_SLACK)
        # The data's lengths are known from a sample, so there is room for one sequence that is much longer.
        alone = min(4 * lengths.longest_possible, data.max_length, job.model_info.context) + _PAGE_SLACK
        least, roomy = (
            (2 if state else 1) * sequence_bytes(tokens) for tokens in (lengths.longest_possible + _PAGE_SLACK, alone)
        )
        gigabytes = max(min(max(useful, roomy), cache_bytes - batch * gathered), least) / 1e9
        sizes.choose(reason, {"data.cache_gb": math.ceil(100 * gigabytes) / 100})


def _choose_requests(sizes: Sizes, job: Job) -> None:
    """These are no part of a run's record, so every command chooses them anew."""
    data = sizes.recipe.data
    servers = job.engines.engines(with_features=False) if job.engines else len(data.endpoints) or 1
    batch = data.batch_size if data.runs_in_vllm else _REQUESTS_TO_ANY_SERVER
    # A request's time grows with the batch. An engine of our own is known to be alive, so it gets all that it needs.
    seconds = _ENGINE_TIMEOUT if data.engine else data.max_new_tokens / _SLOWEST_TOKENS_PER_SECOND * (1 + batch / 32)
    values = {"endpoint_concurrency": servers * batch, "endpoint_timeout": round(max(seconds, data.endpoint_timeout))}
    values |= {"endpoint_wait": _ENGINE_TIMEOUT} if data.engine else {}
    sizes.choose(f"for {servers} server{'s' * (servers > 1)}", {f"data.{key}": value for key, value in values.items()})


def _feature_bytes(recipe: "Recipe", job: Job) -> int:
    """For each token, of the features that lie beside the KV cache if the run keeps them."""
    last_layer = job.target.shape.target_layers
    layers = {last_layer, *(tap for head in recipe.heads for tap in head.layers(last_layer))}
    return len(layers) * job.target.shape.hidden_size * job.dtype.itemsize


def _reply_length(job: Job) -> Choice:
    if job.reasons:
        usual = Choice(8192 if job.target.is_large else 4096, "the target reasons first, and must reach its answer")
    elif job.target.is_large or job.hardware.is_gpu:
        usual = Choice(2048, "long enough for a reply to end")
    else:
        reason = "a small target on a CPU writes few tokens, and many short replies cover more than a few long ones"
        usual = Choice(160 if job.target.parameters < 5e8 else 512, reason)
    seen = 32 * math.ceil(1.25 * job.data.long_reply / 32)
    return Choice(seen, "long enough for replies like those in the data") if seen > usual.value else usual


def usual_budget(head: HeadSettings, target: TargetSize, hardware: Hardware) -> int:
    """Reply tokens in proportion to a head's parameters, which grow with the square of the target's width."""
    tokens = _SMALL_RUN * max(target.shape.hidden_size / _SMALL_HIDDEN_SIZE, 1) ** 2
    tokens = max(4 * tokens, _FEWEST_GPU_TOKENS) if hardware.is_gpu else tokens
    return int(tokens / 10 if isinstance(head, DraftModelSettings) else tokens)  # a draft model is trained already


def head_sizes(head: HeadSettings, target: TargetSize, tokens: int, given: Collection[str] = ()) -> dict[str, Any]:
    """A head from `head.init` keeps its shape. `given` are the keys that the user has set."""
    if head.init:
        return {}
    vocabulary = 32000 if target.is_large or tokens >= LONG_RUN else 24576 if tokens >= MEDIUM_RUN else 16384
    sizes = {"draft_vocab_size": vocabulary, **head.sizes_for(tokens, target.is_large)}
    # Some of a family's choices depend on its others, which the user may have overridden.
    head = replace(head, **{key: value for key, value in sizes.items() if f"head.{key}" not in given})
    sizes |= head.sizes_for(tokens, target.is_large)
    widening = target.shape.intermediate_size / target.shape.hidden_size
    if target.is_large and "mlp_share" in sizes and widening < 2:  # a mixture's configuration states one expert's width
        sizes["mlp_share"] = float(round(_MLP_WIDENING / widening))
    return sizes


def train_sizes(
    head: HeadSettings, target: TargetSize, hardware: Hardware, tokens: int, reply_share: float, sample: float
) -> dict[str, Any]:
    """`reply_share` of a sample's `sample` tokens are replies."""
    scale = (tokens >= MEDIUM_RUN) + (tokens >= LONG_RUN)
    batch = _SMALL_STEP * 2 ** int(math.log2(max(tokens / _SMALL_RUN, 1)) / 2)  # it doubles with four times the data
    if hardware.is_gpu:  # a GPU needs a large batch to be busy, but the head needs some hundreds of steps
        batch = max(batch, min(4096 * hardware.count, 2 ** int(math.log2(max(tokens / reply_share / 150, 1)))))
    if isinstance(head, DraftModelSettings):  # its weights are trained already, so it takes small, careful steps
        return {"batch_tokens": max(batch, 1024), "optimizer": "adamw", "learning_rate": 5e-4, "warmup_steps": 5}
    if tunes_own_module(head):  # FastMTP's optimizer and rate, with a softmax over all that an engine will score
        return {"batch_tokens": max(batch, 1024), "optimizer": "adamw", "learning_rate": 5e-5, "warmup_steps": 20}
    rate = 0.001 if target.is_large else (0.003, 0.0025, 0.001)[scale]
    rate *= math.sqrt(min(max(batch, sample) * reply_share / _FULL_RATE_REPLY_TOKENS, 1))
    return {
        # A pass costs Medusa a third of what it costs EAGLE-3.
        **({"epochs": 4} if isinstance(head, MedusaSettings) and not target.is_large else {}),
        "batch_tokens": batch,
        "learning_rate": float(f"{rate:.2g}"),
        "momentum": (0.8, 0.85, 0.95)[scale],
        "warmup_steps": (20, 20, 200)[scale],
        # These two approximations save a CPU most of a small step's work, and would save a GPU little.
        "muon_rows": None if hardware.is_gpu else 96 * batch // _SMALL_STEP,
        "loss_tokens": None if hardware.is_gpu else (2560, 3584, 8192)[scale],
    }


def _micro_batch(recipe: "Recipe", job: Job) -> int:
    for tokens in (8192, 4096, 2048):
        trial = replace(recipe, train=replace(recipe.train, micro_batch_tokens=tokens))
        if sum(Estimate([trial], job).memory()["train"].values()) + _GPU_RESERVE_BYTES <= job.hardware.memory:
            return tokens
    return 1024


def _batch_size(most: float) -> int:
    """Round down to a multiple of 8, where that leaves any."""
    return int(most // 8 * 8) if most >= 8 else max(int(most), 1)


def rounded(count: float) -> int:
    """To two significant digits."""
    return max(int(float(f"{count:.2g}")), 1)


def describe_hardware(job: Job) -> str:
    count = job.hardware.count
    return "a CPU" if not job.hardware.is_gpu else "one GPU" if count == 1 else f"{count} GPUs"
