"""The result of `drafthead tune`, read as a policy: the best tree for each batch size."""

from collections.abc import Mapping
from typing import Any

from drafthead.inference.policy import Allowance, Policy, TreeConfig, fixed_tree
from drafthead.runtime.errors import InputError, first_line, require
from drafthead.runtime.files import check_format, read_json, user_path
from drafthead.runtime.progress import warn

TUNING_FORMAT = 1
TUNING_FILE = "tuning.json"


class TunedPolicy(Policy):
    """Between two tuned batch sizes it takes the larger one's tree, which is the safer of the two."""

    def __init__(self, by_batch_size: Mapping[int, TreeConfig], tuned_for: Mapping[str, Any]) -> None:
        """A budget has no nodes where speculation does not pay."""
        super().__init__(max(by_batch_size.values(), key=lambda budget: budget.nodes))
        self.by_batch_size, self.tuned_for = by_batch_size, tuned_for

    def budget(self, batch_size: int) -> TreeConfig:
        sizes = self.by_batch_size
        return sizes[min((size for size in sizes if size >= batch_size), default=max(sizes))]

    def allowance(self, sequences: int) -> Allowance:
        return Allowance(self.budget(sequences))

    def warn_of_differences(self, **now: object) -> None:
        """Give any of `target` (the hash of its weights), `drafter` (its description), `device` and `dtype`."""
        if changed := [key for key, value in now.items() if self.tuned_for[key] != value]:
            warn(f"The tuning was made with another {' and '.join(changed)}, so it may not be the best. Tune again.")


def load_tuning(name: str, workload: str | None = None) -> TunedPolicy:
    """`name` is the folder that `drafthead tune` wrote, or its tuning.json. With no workload, it is for all of them."""
    path = user_path(name)
    path = path / TUNING_FILE if path.is_dir() else path
    tuning = read_json(path, "tuning")
    advice = f"Name the {TUNING_FILE} that `drafthead tune` wrote."
    require("tuned_for" in tuning, f"{path} is not a tuning. {advice}")
    check_format(tuning.get("format"), TUNING_FORMAT, path)
    try:
        known = list(tuning["workloads"])
        require(workload in (None, *known), f"{path} has no workload {workload!r}. It has: {', '.join(known)}.")
        rows = (tuning["overall"] if workload is None else tuning["workloads"][workload])["batch_sizes"]
        budgets = {int(row["batch_size"]): _budget(row["best"]) for row in rows}
        tuned_for = {key: tuning["tuned_for"][key] for key in ("target", "drafter", "device", "dtype")}
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise InputError(f"The tuning {path} is damaged ({first_line(error)}). {advice}") from error
    require(budgets, f"The tuning {path} holds no batch size. {advice}")
    return TunedPolicy(budgets, tuned_for)


def _budget(best: Mapping[str, Any]) -> TreeConfig:
    nodes, depth = int(best["nodes"]), int(best["depth"])
    return fixed_tree(chain=depth) if best["chain"] else fixed_tree(nodes, depth)
