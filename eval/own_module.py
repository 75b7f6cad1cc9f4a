"""Setting a drafter against the MTP module that its target ships with, which a user gets with no training at all."""

import copy
from collections.abc import Mapping
from typing import Any

from drafthead.eval.compare import compare_two
from drafthead.eval.report import Report
from drafthead.formats.mtp_module import OWN_MODULE
from drafthead.inference.decoder import DecoderPlan
from drafthead.inference.drafters.choice import DrafterChoice
from drafthead.model.mtp_tensors import MtpTensors

_KEPT = ("acceptance_length", "speedup", "end_to_end_speedup")


def has_rival_module(plan: DecoderPlan) -> bool:
    """Whether the plan drafts, and does so without a module that its target has."""
    drafter = plan.drafter
    return (
        drafter.description["type"] != "none"
        and not drafter.has_own_module
        and bool(MtpTensors.of_model(plan.model_info))
    )


def with_own_module(plan: DecoderPlan) -> DecoderPlan:
    """The same prompts and trees, drafted by the module."""
    rival = copy.copy(plan)
    rival.drafter = DrafterChoice([OWN_MODULE], plan.model_info)
    return rival


def module_results(report: Report, of_module: Report, has_same_cost: bool) -> dict[str, Any]:
    """A report's `own_module`. `of_module` holds the results of the module under the same settings."""

    def kept(row: Mapping[str, Any]) -> dict[str, Any]:
        return {key: row[key] for name in _KEPT for key in (name, f"{name}_interval")} | {"chains": row["chains"]}

    return {
        "overall": kept(of_module["overall"]),
        "workloads": [kept(row) for row in of_module["workloads"].values()],  # their names may be private
        "difference": compare_two(report | of_module, report, "The drafter and the module")["overall"],
        "same_cost": has_same_cost,
    }
