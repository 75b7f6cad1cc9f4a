"""What a run tells its user before the work, and after it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from drafthead.formats.mtp_module import OWN_MODULE
from drafthead.pipeline.engine_layout import EngineLayout
from drafthead.pipeline.estimate import H100, Estimate, Speeds
from drafthead.pipeline.recipe import Recipe
from drafthead.pipeline.sizing import BUDGET, Sizes, rounded, usual_budget
from drafthead.runtime.engine_process import VLLM
from drafthead.runtime.progress import hours

_TOO_FEW = 0.1  # of the usual token budget
_OVERRUN = 1.15
_WORTH_SHARE, _WORTH_SECONDS = 0.1, 900  # what another way must save to be mentioned
_OF_A_HEAD = ("head.", "train.")


def describe_sizes(all_sizes: Sequence[Sizes]) -> list[str]:
    """Each of several heads has its own sizes, and states them when its run begins."""
    lines = all_sizes[0].describe()
    if len(all_sizes) > 1:
        lines = [line for line in lines if not line.lstrip().startswith(_OF_A_HEAD)]
    return ["Chosen for this job; a key that you set wins:", *lines] if lines else []


def describe_estimate(all_sizes: Sequence[Sizes], estimate: Estimate, speeds: Speeds, budget: int | None) -> list[str]:
    recipe = estimate.recipes[0]
    wanted = {*recipe.stages, *(["prompts"] if "replies" in recipe.stages else [])}
    stages = {stage: seconds for stage, seconds in estimate.seconds(speeds, budget).items() if stage in wanted}
    parts = ", ".join(f"{stage} {hours(seconds)}" for stage, seconds in stages.items() if seconds >= 90)
    total = f"Expected: {hours(sum(stages.values()))}" + (f" ({parts})." if parts else ".")
    engines = [f"vLLM: {describe_engines(estimate)}."] if estimate.job.engines and estimate.job.engines.gpus > 1 else []
    hint = engine_hint(estimate, speeds, budget)
    return [*describe_sizes(all_sizes), *engines, total, *cautions(estimate, speeds, budget), *filter(None, [hint])]


def describe_engines(estimate: Estimate) -> str:
    layout, serves_features = estimate.job.engines, estimate.recipes[0].data.serves_features
    assert layout
    unit = "GPU" if estimate.job.hardware.is_gpu else "process"
    writing = f"{estimate.writing_engines()} x {layout.tp_size} {unit} for the replies"
    if not serves_features:
        return f"{writing}, and none in training"
    training = f"while {layout.nodes * layout.trainers} others train" if layout.serving else "beside the training"
    return f"{writing}; {layout.engines(with_features=True)} x {layout.tp_size} for the features, {training}"


def engine_hint(estimate: Estimate, speeds: Speeds, budget: int | None = None) -> str | None:
    """Say so if vLLM is installed beside a GPU, and would save much of the run."""
    job, recipe = estimate.job, estimate.recipes[0]
    writes = "replies" in recipe.stages and recipe.data.replies == "generate" and not recipe.data.has_server
    if not (job.hardware.is_gpu and writes and not job.model_info.adapter and VLLM.locate()):
        return None
    served = replace(recipe, data=replace(recipe.data, engine="vllm"))
    layout = EngineLayout(1, job.hardware.count, estimate.tp_size, job.hardware.count, serving=0)
    other = Estimate([served], replace(job, engines=layout))
    # Both sides are calculated alike, and their ratio is applied to the time that this run expects.
    ours, theirs = (each.writing_seconds(each.calculated_speeds(H100), budget) for each in (estimate, other))
    saved = estimate.writing_seconds(speeds, budget) * (1 - theirs / ours) if ours else 0
    if saved < max(_WORTH_SHARE * estimate.whole_seconds(speeds, budget), _WORTH_SECONDS):
        return None
    return f"vLLM is installed here. With data.engine=vllm it would write these replies about {hours(saved)} sooner."


def cautions(estimate: Estimate, speeds: Speeds, budget: int | None = None) -> list[str]:
    recipe, lines = estimate.recipes[0], []
    tokens, usual = estimate.reply_tokens(budget), usual_budget(recipe.head, estimate.job.target, estimate.job.hardware)
    if recipe.hours and (needed := estimate.whole_seconds(speeds, budget)) > _OVERRUN * 3600 * recipe.hours:
        cause = f"{BUDGET} is set, and wins" if BUDGET in recipe.given else "no smaller run is possible"
        cause = "the run keeps the replies that it has" if estimate.job.written >= tokens else cause
        lines.append(f"This takes {hours(needed)}, more than hours={recipe.hours:g}: {cause}.")
    if tokens < _TOO_FEW * usual and not (recipe.head.init or recipe.data.borrows_replies or BUDGET in recipe.given):
        ran_out = estimate.lengths.available <= tokens
        lines.append(
            f"About {rounded(tokens):,} reply tokens are few for a new head of {estimate.heads[0].trained:,} "
            f"parameters, which usually gets {rounded(usual):,}. "
            + ("Add sources, or adapt a trained head with head.init." if ran_out else "Expect a weak head.")
        )
    is_new_mtp = any(each.head.type == OWN_MODULE and not each.head.init for each in estimate.recipes)
    if is_new_mtp and estimate.has_own_module:
        lines.append(
            "This trains a new MTP head, which no other engine loads. The target has an MTP module of its own: "
            f"head.init={recipe.target} fine-tunes that, and engines serve the result."
        )
    return lines


def describe_outlook(
    recipe: Recipe, trainings: Mapping[str, Mapping[str, Any]], written: int, can_grow: bool, is_postponed: bool
) -> list[str]:
    """`trainings` has each saved head's summary, by family, and `written` counts the reply tokens.

    `can_grow` says whether there are prompts left to answer, and `is_postponed` whether more are asked for already.
    """
    several = len(trainings) > 1
    lines = [f"{name}: {line}" if several else line for name, each in trainings.items() for line in _gains(each)]
    twice = f"{BUDGET}={rounded(2 * written)}"
    if recipe.hours and BUDGET not in recipe.given:
        twice = f"hours={2 * recipe.hours:g}"
    if is_postponed:
        return [
            *lines,
            "The run has fewer replies than it is asked for. Repeat the command, with all stages, to add them.",
        ]
    if recipe.data.borrows_replies:
        return [*lines, "For more, let the run that wrote the replies grow, and then repeat this command."]
    if not can_grow:
        return [*lines, "Every row is answered. For more, add rows or a source, and then repeat this command."]
    return [*lines, f"The same command with {twice} goes on from here."]


def _gains(training: Mapping[str, Any]) -> list[str]:
    """A draft model has no held-out acceptance length."""
    if not (now := training.get("held_out_acceptance")):
        return []
    lines = []
    if before := training.get("initial_acceptance"):
        if round(now, 2) <= round(before, 2):
            kept = ", and the saved head has its weights" * (training["best_step"] == training["first_step"])
            return [
                f"Training did not improve the head that it started from{kept}: the held-out acceptance length is "
                f"still {now:.2f}. It needs more data, or a lower train.learning_rate in a new run."
            ]
        lines.append(f"Training raised the held-out acceptance length from {before:.2f} to {now:.2f}.")
    if (gain := training.get("gain_per_doubling")) is None:
        return [*lines, "The held-out curve is too short to tell what twice the time would give."]
    change = f"about {gain:.2f}" if gain >= 0.05 else "little"
    return [*lines, f"Twice the time would probably add {change} to the held-out acceptance length of {now:.2f}."]
