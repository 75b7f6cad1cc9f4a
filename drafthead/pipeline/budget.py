"""The token budget of a run that has `hours`, or whose sources have grown. It is the one size that may change."""

from dataclasses import replace

from drafthead.pipeline.estimate import Estimate, Speeds
from drafthead.pipeline.recipe import Recipe
from drafthead.pipeline.sizing import BUDGET


def follows_hours(recipe: Recipe, recorded_budget: int | None, recorded_hours: float | None) -> bool:
    """Whether the budget has yet to be worked out from `hours`. Once it is recorded, only more hours change it."""
    if not recipe.hours or BUDGET in recipe.given or recipe.data.borrows_replies:
        return False
    return recorded_budget is None or recipe.hours > (recorded_hours or 0)


def budget_for_hours(estimate: Estimate, speeds: Speeds, spent: float, recorded_budget: int | None) -> int:
    """The budget that ends the whole run after `hours`, of which `spent` seconds have gone. It never shrinks."""
    seconds = 3600 * (estimate.recipes[0].hours or 0) - spent
    return max(estimate.budget_for(seconds, speeds), recorded_budget or 1)


def seconds_spent_earlier(
    estimate: Estimate, speeds: Speeds, recorded_hours: float | None, recorded_budget: int | None
) -> float:
    """What the earlier commands of a run took, as far as its results show."""
    job = estimate.job
    if not job.written:
        return 0.0
    anew = Estimate(estimate.recipes, replace(job, has_held_out=False, written=0, trained=0))
    if not job.trained:
        return anew.whole_seconds(speeds, job.written) - estimate.whole_seconds(speeds, job.written)
    ran_out = job.written < (recorded_budget or 0)  # of prompts, and so ended early
    return 3600 * recorded_hours if recorded_hours and not ran_out else anew.whole_seconds(speeds, job.written)


def budget_for_rows(budget: int, written: int, rows_then: int, rows_now: int) -> int:
    """A budget under which added rows get replies at the same rate as the earlier rows did."""
    return max(budget, written * rows_now // rows_then) if rows_now > rows_then > 0 else budget
