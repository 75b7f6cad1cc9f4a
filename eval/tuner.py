"""The best tree for each workload and batch size: acceptance by replay, over the cost of a round on this device."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from drafthead.data.conversation import Conversation
from drafthead.eval.asking import RequestBuilder
from drafthead.eval.chains import chain_budgets
from drafthead.eval.costs import Costs, halfway, measure_costs
from drafthead.eval.environment import environment
from drafthead.eval.evaluation import describe
from drafthead.eval.intervals import bootstrap
from drafthead.eval.recordings import Recorder
from drafthead.eval.settings import EvalSettings
from drafthead.eval.sweep import Rounds, Sweep
from drafthead.eval.workloads import Workloads
from drafthead.inference.decoder import DecoderPlan
from drafthead.inference.policy import TUNING_FORMAT, TreeConfig, fixed_tree
from drafthead.inference.sequence import Request
from drafthead.model.target import Target
from drafthead.runtime.errors import require
from drafthead.runtime.files import user_path
from drafthead.runtime.memory import is_out_of_memory
from drafthead.runtime.progress import Progress, warn

Result = dict[str, Any]

_MOST_RECORDED, _TOKENS_RECORDED = 16, 4096  # at once, so that long prompts go one at a time
_DRAWN_BATCHES, _FEWEST_TIMINGS = 2000, 3
_PLAIN_DECODING = {"nodes": 0, "depth": 0, "chain": False, "acceptance_length": 1.0, "speedup": 1.0}
_NOT_USED = ("batch_size", "timing", "by", "longest_chain", "rule", "sampled")


def grid(most: TreeConfig) -> list[TreeConfig]:
    """Every chain up to `most`, or trees whose sizes double up to it, each at a few depths that double."""
    require(most.nodes, "There is nothing to tune with no nodes. Raise --nodes, --depth or --chain.")
    if most.chain:
        return chain_budgets(most.depth)
    budgets = []
    for nodes in _doubling(most.nodes):
        depths = _doubling(min(nodes, most.depth))
        budgets += [fixed_tree(nodes, depth) for depth in depths[len(depths) > 2 :][-3:]]
    return budgets


def _doubling(most: int) -> list[int]:
    return sorted({min(2**power, most) for power in range(most.bit_length() + 1)})


@dataclass
class _Replayed:
    """One workload under every budget."""

    prompts: list[Request] = field(default_factory=list)  # halfway through their replies
    rounds: dict[TreeConfig, list[list[Rounds]]] = field(default_factory=dict)  # by conversation and turn
    costs: dict[int, Costs] = field(default_factory=dict)  # by batch size

    def counts(self, budget: TreeConfig) -> list[tuple[int, int]]:
        """Tokens and rounds of each conversation."""
        accepted = [[drafts for turn in turns for drafts in turn.accepted] for turns in self.rounds[budget]]
        return [(len(each) + sum(each), len(each)) for each in accepted]

    def round_costs(self, budget: TreeConfig, batch_size: int) -> tuple[float, float, float]:
        """The mean nodes, drafting and verifying of a round. A batch pays for its largest and its deepest tree."""
        shapes = np.array([shape for turns in self.rounds[budget] for turn in turns for shape in turn.shapes], float)
        if batch_size > 1:
            shapes = np.random.default_rng(0).choice(shapes, (_DRAWN_BATCHES, batch_size)).max(1)
        costs, (nodes, depths) = self.costs[batch_size], shapes.T
        return nodes.mean(), costs.drafting(nodes, depths).mean(), costs.verifying(nodes).mean()


class Tuner:
    def __init__(
        self, plan: DecoderPlan, target: Target, budgets: Sequence[TreeConfig], settings: EvalSettings, seed: int
    ) -> None:
        self._plan, self._target, self._settings, self._seed = plan, target, settings, seed
        self._asker, self._budgets = RequestBuilder(plan.chat, plan.model_info.context, settings, seed), budgets

    def tune(self, workloads: Workloads, batch_sizes: Sequence[int], repeats: int) -> Result:
        with Progress("Replaying", sum(map(len, workloads.values())), "prompts") as progress:
            replayed = {name: self._replay(name, rows, progress) for name, rows in workloads.items()}
        batch_sizes = self._time_all(list(replayed.values()), batch_sizes, repeats)
        where, settings = environment(self._target), describe(self._plan, workloads, self._settings, self._seed)
        made_for = {"target": settings["target"]["weights"], "drafter": settings["drafter"]}
        return {
            "format": TUNING_FORMAT,
            "tuned_for": made_for | {"device": where["device"], "dtype": where["dtype"]},
            "settings": {key: value for key, value in settings.items() if key not in _NOT_USED} | {"repeats": repeats},
            "environment": where,
            "overall": self._advice(list(replayed.values()), batch_sizes),
            "workloads": {name: self._advice([workload], batch_sizes) for name, workload in replayed.items()},
        }

    def _replay(self, name: str, rows: Sequence[Conversation], progress: Progress) -> _Replayed:
        plan, target, folder = self._plan, self._target, self._settings.replay
        requests = list(map(self._asker.first_request, rows))
        longest = max(len(request.prompt) + request.max_new_tokens for request in requests)
        size = min(max(_TOKENS_RECORDED // longest, 1), _MOST_RECORDED)
        recorder = Recorder(target, plan.drafter.build(target).layers, size, user_path(folder) if folder else None)
        recorder.check_room(requests)
        sweep, replayed = Sweep(plan.drafter, target, self._budgets), _Replayed()
        for start in range(0, len(rows), size):
            for turns in self._asker.converse(rows[start : start + size], recorder.recordings):
                replayed.prompts += [halfway(turn.request, turn.tokens) for turn in turns]
                for budget, rounds in zip(self._budgets, zip(*map(sweep.run, turns), strict=True), strict=True):
                    replayed.rounds.setdefault(budget, []).append(list(rounds))
                progress.advance()
        require(
            any(rounds for _, rounds in replayed.counts(self._budgets[0])),
            f"Every reply of {name} is a single token, so nothing is drafted. Raise --max-new-tokens.",
        )
        return replayed

    def _time_all(self, workloads: Sequence[_Replayed], batch_sizes: Sequence[int], repeats: int) -> Sequence[int]:
        """Returns those of the ascending sizes that fit in memory."""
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

    def _time(self, workload: _Replayed, batch_size: int, repeats: int) -> Costs:
        """A pass that costs more steps than any tree yields tokens cannot pay, so larger ones are not timed."""
        hopeless = max(_length(workload.counts(budget)) for budget in self._budgets)
        drafter = self._plan.drafter.build(self._target, measuring=True)
        repeats = max(round(repeats / math.sqrt(batch_size)), min(repeats, _FEWEST_TIMINGS))  # long rounds vary less
        return measure_costs(self._target, drafter, workload.prompts, self._budgets, batch_size, repeats, hopeless)

    def _advice(self, workloads: Sequence[_Replayed], batch_sizes: Sequence[int]) -> Result:
        rows = []
        for size in batch_sizes:
            alpha = statistics.mean(workload.costs[size].alpha for workload in workloads)
            trees = [_prediction(workloads, budget, size, alpha) for budget in self._budgets]
            rows.append(
                {
                    "batch_size": size,
                    "decode_seconds": statistics.mean(workload.costs[size].decode_seconds for workload in workloads),
                    "alpha": alpha,
                    "best": max([_PLAIN_DECODING, *trees], key=lambda tree: tree["speedup"]),
                    "trees": trees,
                }
            )
        prompts = sum(len(workload.rounds[self._budgets[0]]) for workload in workloads)
        return {"prompts": prompts, "stops_paying_at": stops_paying_at(rows), "batch_sizes": rows}


def stops_paying_at(rows: Sequence[Mapping[str, Any]]) -> int | None:
    """The smallest batch size from which on no tree pays."""
    last_paying = max((row["batch_size"] for row in rows if row["best"]["nodes"]), default=0)
    return min((row["batch_size"] for row in rows if row["batch_size"] > last_paying), default=None)


def _length(counts: Sequence[tuple[int, int]]) -> float:
    return sum(tokens for tokens, _ in counts) / sum(rounds for _, rounds in counts)


def _prediction(workloads: Sequence[_Replayed], budget: TreeConfig, batch_size: int, alpha: float) -> Result:
    counts = [each for workload in workloads for each in workload.counts(budget)]
    rounds = [sum(rounds for _, rounds in workload.counts(budget)) for workload in workloads]
    costs = [workload.round_costs(budget, batch_size) for workload in workloads]
    nodes, drafting, verifying = np.average(costs, axis=0, weights=rounds).tolist()
    length, interval = _length(counts), bootstrap(np.array(counts, float), np.divide)
    return {
        "nodes": budget.nodes,
        "depth": budget.depth,
        "chain": budget.chain,
        "acceptance_length": length,
        "verified_nodes": nodes,
        "draft_cost": drafting,
        "verify_cost": verifying,
        "speedup": length / (drafting + verifying),
        "speedup_interval": interval and [end / (drafting + verifying) for end in interval],
        "fitted_speedup": length / (drafting + 1 + alpha * nodes),
    }
