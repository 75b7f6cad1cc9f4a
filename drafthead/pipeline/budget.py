"""The token budget of a run that has `hours`, or whose sources have grown. It is the one size that may change."""

from dataclasses import dataclass, replace

from drafthead.pipeline.estimate import Estimate, Speeds
from drafthead.pipeline.recipe import Recipe
from drafthead.pipeline.sizing import BUDGET


@dataclass(frozen=True)
class RecordedBudget:
    """What an earlier command has settled."""

    tokens: int | None
    hours: float | None  # that it was worked out for
    is_reached: bool  # whether the reply store was finished, after which the budget may only grow

    def is_outdated(self, recipe: Recipe) -> bool:
        """Whether the budget has yet to be worked out from the recipe's `hours`."""
        if not recipe.hours or BUDGET in recipe.given or recipe.data.borrows_replies:
            return False
        if self.tokens is None:
            return True
        return recipe.hours > (self.hours or 0) if self.is_reached else recipe.hours != self.hours

    def for_hours(self, estimate: Estimate, speeds: Speeds, spent: float) -> int:
        """The budget that ends the whole run after `hours`. This command has `spent` some seconds of them."""
        seconds = 3600 * (estimate.recipes[0].hours or 0) - spent - self._spent_earlier(estimate, speeds)
        return max(estimate.budget_for(seconds, speeds), (self.is_reached and self.tokens) or 1)

    def for_rows(self, written: int, rows_then: int, rows_now: int) -> int:
        """A budget under which added rows get replies at the same rate as the earlier rows did."""
        return max(self.tokens or 0, written * rows_now // rows_then if rows_now > rows_then > 0 else 0)

    def _spent_earlier(self, estimate: Estimate, speeds: Speeds) -> float:
        """What the earlier commands took, as far as their results show."""
        job = estimate.job
        if not job.written:
            return 0.0
        anew = Estimate(estimate.recipes, replace(job, has_held_out=False, written=0, trained=0))
        so_far = anew.whole_seconds(speeds, job.written)
        if not job.trained:
            return so_far - estimate.whole_seconds(speeds, job.written)
        ran_out = job.written < (self.tokens or 0)  # of prompts, and so ended early
        return 3600 * self.hours if self.hours and not ran_out else so_far
