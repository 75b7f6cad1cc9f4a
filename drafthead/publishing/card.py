"""The README.md beside a head's weights, which the Hub shows as its model card."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from huggingface_hub import EvalResult, ModelCardData

from drafthead.eval.output.acceptance import describe_figures
from drafthead.eval.output.document import Table, cell, describe_replies, format_value
from drafthead.eval.output.render import escape_markdown
from drafthead.eval.report import Report, verdict
from drafthead.formats.engines import TARGET_GGUF, ExportFormat, ServingConfig
from drafthead.formats.export import Export
from drafthead.formats.servable import ORIGINAL, target_to_give
from drafthead.model.gguf.names import OLLAMA, hub_file

CARD, PLOT, RECIPE = "README.md", "acceptance.png", "recipe.yaml"
_UNPUBLISHED = "THIS_HEAD"  # stands for the Hub id
_NOT_EVALUATED = "There is no verdict on deploying it, since it comes with no report: measure it with `drafthead eval`."
_RESULTS = {  # the metrics in the Hub's metadata
    "acceptance_length": "Acceptance length",
    "acceptance_rate": "Acceptance rate",
    "speedup": "Speedup in drafthead",
    "end_to_end_speedup": "Speedup with prefill in drafthead",
}


@dataclass(frozen=True)
class Card:
    """The card shows whatever it is given, so `metadata` and `report` must already be free of private text."""

    export: Export
    metadata: Mapping[str, Any]
    name: str = _UNPUBLISHED  # the Hub id
    report: Report | None = None
    license: str | None = None

    @property
    def _target(self) -> str:
        origin = self.export.origin
        return origin.gguf_name(None, shared=True) if origin.is_gguf else origin.shared_name

    @property
    def _serving_config(self) -> ServingConfig:
        return self.export.serving(self.name, shared=True)

    @property
    def _is_gguf_model(self) -> bool:
        """Whether this is a draft model in GGUF, which only llama.cpp can open."""
        return self.export.is_gguf and not self.export.head

    def text(self) -> str:
        title = "Tuned MTP module"
        if not self.export.method.in_target:
            title = f"{self.export.stored.head_type} draft head" if self.export.head else "Draft model"
        target = escape_markdown(self._target) if self.export.origin.is_on_hub else "a model that is not on the Hub"
        target = escape_markdown(self._target) if self.export.origin.is_gguf else target
        generate = ["drafthead", "generate", "--target", self._target, "--drafter", self.name, "--prompt", "Hello"]
        blocks = [
            f"---\n{self._card_data().to_yaml()}\n---",
            f"# {title} for {target}",
            escape_markdown(verdict(self.report)) if self.report else _NOT_EVALUATED,
            "It guesses the target's next tokens, and the target checks them in one pass. The output stays the "
            "target's own. It was made for that one model, whose licence may bind it too.",
            *([] if self._is_gguf_model else [_code_block(shlex.join(generate))]),
            *map(escape_markdown, self.export.warnings()),
            *self._acceptance(),
            "## Training",
            _table(("", ""), [(fact, value) for fact, value in self._facts().items() if value]),
            *self._serving(),
        ]
        return "\n\n".join(blocks) + "\n"

    def _card_data(self) -> ModelCardData:
        engine, on_hub = self.export.engine, self.export.origin.is_on_hub
        engines = [each.name for each in self._engines() if self._loads_as_is(each)]
        results = list(_eval_results(self.report)) if self.report else []
        return ModelCardData(
            library_name="speculators" if engine and engine.name == "speculators" else "drafthead",
            pipeline_tag="text-generation",
            license=self.license or self.metadata.get("license") or "unknown",
            tags=["speculative-decoding", "draft-model", self.export.stored.head_type, *engines],
            base_model=self._target.rpartition("+")[2].partition(":")[0] if on_hub else None,
            base_model_relation="adapter" if on_hub else None,
            datasets=self._datasets() or None,
            model_name=self.name.rpartition("/")[2] if results else None,
            eval_results=results or None,
        )

    @property
    def _kept_initial_weights(self) -> bool:
        """Whether no training step beat `head.init` on held-out prompts, so that the weights saw none of the data."""
        return bool(self.metadata.get("training", {}).get("best_step") == 0)

    def _datasets(self) -> list[str]:
        sources = self.metadata.get("recipe", {}).get("data", {}).get("sources", [])
        return [] if self._kept_initial_weights else list(dict.fromkeys(source["path"] for source in sources))

    def _acceptance(self) -> list[str]:
        if not self.report:
            return []
        report, chain = self.report, self._serving_config.chain
        cells = {
            "Prompts": cell("prompts", "{:,}"),
            "Acceptance length": cell("acceptance_length"),
            f"With a chain of {chain}": lambda row: format_value(_chain_acceptance(row, chain), "{:.2f}"),
            "Speedup in drafthead": cell("speedup", "{:.2f}x"),
            "With prefill": cell("end_to_end_speedup", "{:.2f}x"),
        }
        table = Table.of("Data set", [*report["workloads"].items(), ("overall", report["overall"])], cells)
        published = ["All figures are in report.json.", f"![Acceptance length by data set]({PLOT})"]
        return [
            "## Acceptance",
            _table(table.columns, table.rows),
            escape_markdown(_describe_measurement(report)),
            *(published if self.name != _UNPUBLISHED else []),
        ]

    def _facts(self) -> dict[str, str | None]:
        training, recipe = self.metadata.get("training", {}), self.metadata.get("recipe") or {}
        is_module = self.export.method.in_target  # it loads only with its target, which may be out of reach
        head = None if is_module else self.export.head
        withheld = self.metadata.get("withheld_template_args") or []
        arguments = [f"{key}={value}" for key, value in self.metadata.get("template_args", {}).items()]
        return {
            "Target's revision": self.metadata.get("target", {}).get("revision"),
            "Started from": _describe_init(training, recipe, "model's MTP module" if is_module else "drafter"),
            **self._training_facts(training, recipe),
            "Held-out accuracy by draft step": ", ".join(f"{s:.1%}" for s in training.get("held_out_accuracy") or ()),
            "Draft vocabulary in training": head
            and f"{head.shape.draft_vocab_size:,} of {head.shape.vocab_size:,} tokens",
            "Taps (inputs of the target's layers)": head and ", ".join(map(str, head.taps)),
            "Template arguments": ", ".join(
                arguments + [f"{key} (not published)" for key in withheld if key != "chat_template"]
            ),
            "Chat template": "its own (not published)" if "chat_template" in withheld else None,
        }

    def _training_facts(self, training: Mapping[str, Any], recipe: Mapping[str, Any]) -> dict[str, str | None]:
        if self._kept_initial_weights:
            return {"Training": "none: these are the starting head's weights, which did best on held-out prompts"}
        authors = {"keep": ", as given in the data", "generate": ", written by the target"}
        budget, best_step = recipe.get("data", {}).get("token_budget"), training.get("best_step")
        is_last = best_step in (None, training.get("steps"))
        best = "" if is_last else f"; the weights are those of step {best_step:,}"

        def count(key: str, unit: str) -> str | None:
            return f"{training[key]:,} {unit}" if isinstance(training.get(key), int) else None

        tokens = count("reply_tokens", f"reply tokens{authors.get(training.get('replies', ''), '')}")
        return {
            "Prompts": self._prompts(training, recipe),
            "Training data": tokens or "not recorded",
            "Budget": f"{budget:,} reply tokens" if budget else None,
            "Training": count("steps", f"steps{best}"),
            "Longest sample": count("longest_sample", "tokens"),
        }

    def _prompts(self, training: Mapping[str, Any], recipe: Mapping[str, Any]) -> str | None:
        if training.get("self_prompts"):
            return "written by the target"
        has_own = {"data.sources", "data.replies"} & set(recipe.get("withheld", ()))
        return ", ".join([*self._datasets(), *(["data that is not published"] if has_own else [])])

    def _engines(self) -> list[ExportFormat]:
        """The engines that can serve this drafter, from these files or after `drafthead export`."""
        engines = self.export.servable.engines(self.export.engine)
        return [engine for engine in engines if not self._is_gguf_model or self._loads_as_is(engine)]

    def _loads_as_is(self, engine: ExportFormat) -> bool:
        """Whether `engine` loads the published files as they are."""
        written_for = self.export.engine
        if engine.needs_tokenizer and not self.export.holds_tokenizer(self._serving_config):
            return False
        is_our_layout = all(self.export.servable.keeps_our_layout(each) for each in (engine, written_for) if each)
        return engine is written_for or (is_our_layout and engine.name in ("vllm", "sglang"))

    def _script(self, engine: ExportFormat) -> str:
        serving = self._serving_config
        if not self._loads_as_is(engine):
            return engine.export_script(serving, target_to_give(self.metadata, self._target))
        if not (engine.reads_gguf or engine.settings_file):
            return engine.command(serving)
        download = shlex.join(["hf", "download", self.name, "--local-dir", engine.folder])
        return f"{download}\n{engine.command(replace(serving, head=engine.folder))}"

    def _target_note(self, engine: ExportFormat) -> str:
        """What the reader must provide for the command to find its target."""
        name, origin = self._serving_config.target_gguf, self.export.origin
        if not engine.reads_gguf:
            return f", with the checkpoint that the file was made from as `{ORIGINAL}`" if origin.is_gguf else ""
        is_ollama = engine.name == "ollama"
        if hub_file(name) or (is_ollama and name.startswith(OLLAMA)):
            return ""
        where = f" in `{engine.folder}`" if is_ollama else ""
        return f", with the target as `{TARGET_GGUF if name.startswith(OLLAMA) else name}`{where}"

    def _serving(self) -> list[str]:
        blocks = ["## Serving"]
        is_gguf = self.export.origin.is_gguf
        for engine in sorted(
            self._engines(), key=lambda each: (is_gguf > each.reads_gguf, not self._loads_as_is(each))
        ):
            blocks += [f"{engine.title}{self._target_note(engine)}:", _code_block(self._script(engine))]
        return blocks if len(blocks) > 1 else [*blocks, "No other engine loads this head. Use `drafthead serve`."]


def _describe_init(training: Mapping[str, Any], recipe: Mapping[str, Any], kind: str) -> str | None:
    """Name `head.init` by its Hub id. A local path is private, so a local drafter is named by its hash."""
    if hub_id := recipe.get("head", {}).get("init"):
        return str(hub_id)
    if "head.init" not in recipe.get("withheld", ()):
        return None
    return f"a local {kind}" + (f" with the hash {training['init']}" if training.get("init") else "")


def _chain_acceptance(row: Mapping[str, Any], length: int) -> float | None:
    return next((chain["acceptance_length"] for chain in row.get("chains") or () if chain["length"] == length), None)


def _eval_results(report: Report) -> Iterator[EvalResult]:
    for name, row in report["workloads"].items():
        slug = re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip("-.") or "custom"
        config = None if slug == name else name  # the library merges results that share a slug and a config
        for key, title in _RESULTS.items():
            if row.get(key) is not None:
                value = round(row[key], 3)
                yield EvalResult("text-generation", slug, name, key, value, dataset_config=config, metric_name=title)


def _describe_measurement(report: Report) -> str:
    settings, where = report["settings"], report["environment"]
    prompts = "" if report["prompts_from"] == "files" else f" on {report['prompts_from']}"
    return (
        f"Measured in its own layout, by drafthead{prompts}: {describe_replies(settings)}, batch "
        f"{settings['batch_size']}, {where['dtype']}, on {where['hardware']}. {describe_figures(report)} Serving "
        "engines draft a chain, and their speed was not measured."
    )


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(escape_markdown(str(text)) for text in row)} |" for row in (columns, *rows))
    return "\n".join([head, "|---" * len(columns) + "|", *body])


def _code_block(text: str) -> str:
    return "\n".join(f"    {line}" for line in text.splitlines())
