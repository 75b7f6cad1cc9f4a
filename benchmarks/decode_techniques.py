"""What each technique adds to decode speed: the best decoder beside itself without that one.

python benchmarks/decode_techniques.py --drafter runs/eagle3/head --data mt_bench.jsonl humaneval.jsonl ...
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from unittest.mock import patch

from common import parser, prompts, start
from decode_speed import engine_arm, one_run, report, warm_up
from rivals import Arm

from drafthead.heads.base import Head
from drafthead.inference.drafters.base import Drafter
from drafthead.inference.drafters.heads import head_drafter
from drafthead.inference.sequence import Request
from drafthead.model.loading import load_target
from drafthead.model.target import Target
from drafthead.runtime.progress import Progress

ALL, MERGED = "all of them", "drafthead.inference.drafters.merged"


def under(change: Callable[[], AbstractContextManager[object]], make: Callable[[], Arm]) -> Arm:
    """An arm that is both made and run with `change` in force."""
    with change():
        arm = make()

    def decode(request: Request) -> tuple[int, float]:
        with change():
            return arm(request)

    return decode


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--drafter", required=True, help="a head; it is merged with suffix")
    arguments.add_argument("--data", nargs="+", type=Path, required=True)
    arguments.add_argument("--runs", type=int, default=5, help="each takes one other prompt per workload")
    arguments.add_argument("--max-new-tokens", type=int, default=128)
    options = arguments.parse_args()
    target, both = start(options), [options.drafter, "suffix"]
    best = partial(engine_arm, target, both, None)

    def reloaded() -> Arm:
        return engine_arm(load_target(target.model_info, options.dtype, options.device), both, None)

    def exact(head: Head, target: Target, approximate: bool) -> Drafter:
        return head_drafter(head, target)

    arms = {
        ALL: best(),
        "without the CPU kernels": under(partial(patch, "drafthead.kernels.library._opened", lambda: None), reloaded),
        **{f"{nodes} nodes, not adaptive": engine_arm(target, both, nodes) for nodes in (4, 16)},
        "without the head": engine_arm(target, ["suffix"], None),
        "without suffix": engine_arm(target, [options.drafter], None),
        "copies counted as independent": under(partial(patch, f"{MERGED}._COPY_DISCOUNT", 0), best),
        "the head unrounded": under(partial(patch, "drafthead.inference.drafters.choice.head_drafter", exact), best),
        "without recordings": under(partial(patch, "drafthead.model.graphs._MAX_CPU_TOKENS", 0), best),
        "control: all of them again": best(),
    }
    length = options.max_new_tokens
    workloads = [[Request(prompt, length) for prompt in prompts(path, target, options.runs)] for path in options.data]
    warm_up(arms, target, learners=arms)
    with Progress("Timing", options.runs * len(workloads), "prompts") as progress:
        runs = [one_run(arms, [[each[run]] for each in workloads], progress) for run in range(options.runs)]
    report(runs, [[ALL]])


if __name__ == "__main__":
    main()
