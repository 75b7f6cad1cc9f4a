"""Find the best tree for each workload and batch size.

A tree's predicted speedup is its acceptance length, counted by replay, divided by the timed cost of its rounds.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from drafthead.data.conversation import Conversation
from drafthead.eval.costs import RoundCosts, measure_costs, with_half_reply
from drafthead.eval.evaluation import report_settings
from drafthead.eval.metrics import bootstrap
from drafthead.eval.recordings import Recorder
from drafthead.eval.report import environment
from drafthead.eval.settings import EvalSettings
from drafthead.eval.sweep import Rounds, Sweep, TreeShape, chain_configs
from drafthead.eval.workloads import RequestBuilder, Workloads
from drafthead.inference.decoder import DecoderPlan
from drafthead.inference.policy import TUNING_FORMAT, TreeConfig, fixed_tree
from drafthead.inference.sequence import Request
from drafthead.model.target import Target
from drafthead.runtime.errors import require
from drafthead.runtime.files import user_path
from drafthead.runtime.memory import is_out_of_memory
from drafthead.runtime.progress import Progress, warn

Result = dict[str, Any]

_MAX_RECORDING_BATCH, _RECORDING_BATCH_TOKENS = 16, 4096  # so that long prompts are recorded one at a time
_SIMULATED_BATCHES, _MIN_REPEATS = 2000, 3
_PLAIN_DECODING = {"nodes": 0, "depth": 0, "chain": False, "acceptance_length": 1.0, "speedup": 1.0}
_UNUSED_SETTINGS = ("batch_size", "timing", "by", "longest_chain", "rule", "sampled")


def grid(largest: TreeConfig) -> list[TreeConfig]:
    """The trees to try: every chain up to `largest`, or sizes that double up to it, each at up to three depths."""
    require(largest.nodes, "There is nothing to tune with no nodes. Raise --nodes, --depth or --chain.")
    if largest.chain:
        return chain_configs(largest.depth)
    tree_configs = []
    for nodes in _doubling(largest.nodes):
        depths = _doubling(min(nodes, largest.depth))
        deepest = depths[1:][-3:] if len(depths) > 2 else depths  # a depth of 1 is tried only for tiny trees
        tree_configs += [fixed_tree(nodes, depth) for depth in deepest]
    return tree_configs


def _doubling(largest: int) -> list[int]:
    """1, 2, 4 and so on, ending with `largest`."""
    return sorted({min(2**power, largest) for power in range(largest.bit_length() + 1)})


@dataclass
class _Workload:
    """One workload's replayed rounds under every tree config, and what a round costs on its prompts."""

    prompts: list[Request] = field(default_factory=list)  # each with half of its reply
    # By tree config: the tokens and the rounds of each conversation, and the shape of each round's tree.
    counts: dict[TreeConfig, list[tuple[int, int]]] = field(default_factory=lambda: defaultdict(list))
    shapes: dict[TreeConfig, list[TreeShape]] = field(default_factory=lambda: defaultdict(list))
    costs: dict[int, RoundCosts] = field(default_factory=dict)  # by batch size

    def add_conversation(self, tree_config: TreeConfig, turns: Sequence[Rounds]) -> None:
        accepted = [drafts for turn in turns for drafts in turn.accepted]
        self.counts[tree_config].append((len(accepted) + sum(accepted), len(accepted)))
        self.shapes[tree_config] += [shape for turn in turns for shape in turn.shapes]

    def mean_round(self, tree_config: TreeConfig, batch_size: int) -> tuple[float, float, float]:
        """A round's mean nodes, draft cost and verify cost. A batch pays for its largest and its deepest tree."""
        shapes = np.array(self.shapes[tree_config], float)  # [rounds, 2]
        if batch_size > 1:
            shapes = np.random.default_rng(0).choice(shapes, (_SIMULATED_BATCHES, batch_size)).max(1)
        costs, (nodes, depths) = self.costs[batch_size], shapes.T
        return nodes.mean(), costs.draft_cost(nodes, depths).mean(), costs.verify_cost(nodes).mean()


class Tuner:
    def __init__(
        self, plan: DecoderPlan, target: Target, tree_configs: Sequence[TreeConfig], settings: EvalSettings, seed: int
    ) -> None:
        self._plan, self._target, self._grid, self._settings, self._seed = plan, target, tree_configs, settings, seed

    def tune(self, workloads: Workloads, batch_sizes: Sequence[int], repeats: int) -> Result:
        """Return the content of tuning.json."""
        with Progress("Replaying", sum(map(len, workloads.values())), "prompts") as progress:
            replayed = {name: self._replay(name, rows, progress) for name, rows in workloads.items()}
        batch_sizes = self._time_all(list(replayed.values()), batch_sizes, repeats)
        where, settings = environment(self._target), report_settings(self._plan, workloads, self._settings, self._seed)
        settings = {key: value for key, value in settings.items() if key not in _UNUSED_SETTINGS}
        tuned_for = {"target": settings["target"]["weights"], "drafter": settings["drafter"]}
        return {
            "format": TUNING_FORMAT,
            "tuned_for": tuned_for | {"device": where["device"], "dtype": where["dtype"]},
            "settings": settings | {"repeats": repeats},
            "environment": where,
            "overall": self._best_trees(list(replayed.values()), batch_sizes),
            "workloads": {name: self._best_trees([workload], batch_sizes) for name, workload in replayed.items()},
        }

    def _replay(self, name: str, conversations: Sequence[Conversation], progress: Progress) -> _Workload:
        """Record the target's replies, and replay each under every tree config."""
        plan, target, folder = self._plan, self._target, self._settings.replay
        builder = RequestBuilder(plan.chat, plan.model_info.context, self._settings, self._seed)
        requests = list(map(builder.first_request, conversations))
        longest = max(len(request.prompt) + request.max_new_tokens for request in requests)
        size = min(max(_RECORDING_BATCH_TOKENS // longest, 1), _MAX_RECORDING_BATCH)
        recorder = Recorder(target, plan.drafter.build(target).layers, size, user_path(folder) if folder else None)
        recorder.check_disk_space(requests)
        sweep, workload = Sweep(plan.drafter, target, self._grid), _Workload()
        for start in range(0, len(conversations), size):
            for recordings in builder.converse(conversations[start : start + size], recorder.recordings):
                workload.prompts += [with_half_reply(each.request, each.tokens) for each in recordings]
                for tree_config, *turns in zip(self._grid, *map(sweep.run, recordings), strict=True):
                    workload.add_conversation(tree_config, turns)
                progress.advance()
        require(
            any(workload.shapes.values()),
            f"Every reply of {name} is a single token, so nothing is drafted. Raise --max-new-tokens.",
        )
        return workload

    def _time_all(self, workloads: Sequence[_Workload], batch_sizes: Sequence[int], repeats: int) -> Sequence[int]:
        """Fill in each workload's costs, and return those of the ascending `batch_sizes` that fit in memory."""
        with Progress("Timing", len(batch_sizes) * len(workloads), "batches") as progress:
            for done, size in enumerate(batch_sizes):
                try:
                    for workload in workloads:
                        workload.costs[size] = self._time(workload, size, repeats)
                        progress.advance()
                except (MemoryError, RuntimeError) as error:
                    if not (done and is_out_of_memory(error)):
                        raise
                    warn(f"A batch of {size} does not fit in memory, so the tuning ends at {batch_sizes[done - 1]}.")
                    return batch_sizes[:done]
        return batch_sizes

    def _time(self, workload: _Workload, batch_size: int, repeats: int) -> RoundCosts:
        """A pass that costs more steps than any tree yields tokens cannot pay, so larger ones are not timed."""
        max_cost = max(map(_acceptance_length, workload.counts.values()))
        drafter = self._plan.drafter.build(self._target, measuring=True)
        repeats = max(round(repeats / math.sqrt(batch_size)), min(repeats, _MIN_REPEATS))  # long rounds vary less
        return measure_costs(self._target, drafter, workload.prompts, self._grid, batch_size, repeats, max_cost)

    def _best_trees(self, workloads: Sequence[_Workload], batch_sizes: Sequence[int]) -> Result:
        rows: list[Result] = []
        for size in batch_sizes:
            alpha = statistics.mean(workload.costs[size].alpha for workload in workloads)
            trees = [_prediction(workloads, tree_config, size, alpha) for tree_config in self._grid]
            rows.append(
                {
                    "batch_size": size,
                    "decode_seconds": statistics.mean(workload.costs[size].decode_seconds for workload in workloads),
                    "alpha": alpha,
                    "best": max([_PLAIN_DECODING, *trees], key=lambda tree: tree["speedup"]),
                    "trees": trees,
                }
            )
        last_paying = max((row["batch_size"] for row in rows if row["best"]["nodes"]), default=0)
        stops_paying_at = min((size for size in batch_sizes if size > last_paying), default=None)
        prompts = sum(len(workload.counts[self._grid[0]]) for workload in workloads)
        return {"prompts": prompts, "stops_paying_at": stops_paying_at, "batch_sizes": rows}


def _acceptance_length(counts: Sequence[tuple[int, int]]) -> float:
    return sum(tokens for tokens, _ in counts) / sum(rounds for _, rounds in counts)


def _prediction(workloads: Sequence[_Workload], tree_config: TreeConfig, batch_size: int, alpha: float) -> Result:
    """One entry of tuning.json's `trees`, pooled over `workloads`."""
    counts = [each for workload in workloads for each in workload.counts[tree_config]]
    rounds = [len(workload.shapes[tree_config]) for workload in workloads]
    costs = [workload.mean_round(tree_config, batch_size) for workload in workloads]
    nodes, draft_cost, verify_cost = np.average(costs, axis=0, weights=rounds).tolist()
    length, interval = _acceptance_length(counts), bootstrap(np.array(counts, float), np.divide)
    return {
        "nodes": tree_config.nodes,
        "depth": tree_config.depth,
        "chain": tree_config.chain,
        "acceptance_length": length,
        "verified_nodes": nodes,
        "draft_cost": draft_cost,
        "verify_cost": verify_cost,
        "speedup": length / (draft_cost + verify_cost),
        "speedup_interval": interval and [end / (draft_cost + verify_cost) for end in interval],
        "fitted_speedup": length / (draft_cost + 1 + alpha * nodes),
    }
