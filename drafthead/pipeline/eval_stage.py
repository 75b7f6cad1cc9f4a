"""The stage `eval`. It measures the saved head, which is what users will load."""

from pathlib import Path

from drafthead.eval.evaluation import describe, evaluate
from drafthead.eval.gate import check_floors
from drafthead.eval.output.files import check_result
from drafthead.eval.report import REPORT_FILE, Report, differing_settings, metrics, read_report
from drafthead.eval.workloads import check_prompts, held_out_workloads, read_workloads
from drafthead.inference.decoder import DecoderPlan
from drafthead.model.device import dtype_name
from drafthead.pipeline.data_stage import DataStage
from drafthead.pipeline.setup import Setup
from drafthead.runtime.errors import require
from drafthead.runtime.files import make_folder
from drafthead.runtime.progress import say
from drafthead.runtime.tracking import Log


class EvalStage:
    def __init__(self, setup: Setup, data: DataStage) -> None:
        """Reads the workloads, which also fetches them."""
        self._setup, self._data, self.folder = setup, data, setup.output / "eval"
        require(
            not setup.recipe.eval.replay or setup.ranks.tp_size == 1,
            "eval.replay cannot record a target that is sharded over processes. Remove it, or use drafthead eval.",
        )
        self._workloads = read_workloads(setup.recipe.eval)
        check_prompts(self._workloads, data.chat, setup.model_info.context)

    @property
    def needs_replies(self) -> bool:
        return not self._workloads

    def check_folder(self) -> None:
        check_result(self.folder / REPORT_FILE, "output")

    def evaluate(self, head: Path, log: Log) -> Report:
        """A head that falls short of `eval.fail_under` stops the run here, so that it is not published."""
        report = self._report(head, log)
        check_floors(report["workloads"], self._setup.recipe.eval.fail_under)
        return report

    def _report(self, head: Path, log: Log) -> Report:
        setup = self._setup
        settings, seed = setup.recipe.eval, setup.recipe.seed
        workloads, prompts_from = self._workloads, "files"
        if not workloads:
            held_out, prompts_from = self._data.held_out()
            workloads = held_out_workloads(held_out, settings)
        plan = DecoderPlan(setup.model_info, [str(head)], settings)
        earlier = setup.ranks.on_main_process(lambda: read_report(self.folder))
        where = {"backend": setup.backend, "device": setup.ranks.device.type, "dtype": dtype_name(setup.eval_dtype)}
        same_place = earlier and where.items() <= earlier.get("environment", {}).items()
        if (
            earlier
            and same_place
            and not differing_settings(earlier["settings"], describe(plan, workloads, settings, seed))
        ):
            say(f"Evaluation is done: the report is in {self.folder}.")
            return earlier
        setup.ranks.on_main_process(self.check_folder)
        make_folder(self.folder, "output")
        report = evaluate(plan, setup.eval_target(), workloads, settings, seed, self.folder, prompts_from, setup.ranks)
        log(metrics(report))
        return report
