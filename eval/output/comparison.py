"""The result of `drafthead compare` as a document."""

from drafthead.eval.output.document import Bars, Document, Row, Section, Table, cell, flat

_TITLES = {"acceptance_length": "Acceptance length", "speedup": "Speedup", "tokens_per_second": "Tokens/s"}


def comparison_document(result: Row) -> Document:
    sections, records = [], []
    for comparison in result["comparisons"]:
        rows = list(comparison["workloads"].items())
        rows += [("overall", comparison["overall"])] if len(rows) > 1 and comparison["overall"] else []
        sections.append(_section(comparison, rows, result["baseline"]))
        records += [
            {"report": comparison["report"], "workload": name, "prompts": row["prompts"], "figure": figure}
            | flat(row[figure], ["baseline", "value", "difference"])
            for name, row in rows
            for figure in _TITLES
        ]
    return Document(f"Comparison with {result['baseline']}", sections, records)


def _section(comparison: Row, rows: list[tuple[str, Row]], baseline: str) -> Section:
    differences = [
        (name, {"figure": title, "prompts": row["prompts"], **row[figure]})
        for figure, title in _TITLES.items()
        for name, row in rows
        if row[figure]["difference"] is not None
    ]
    cells = {
        "Prompts": cell("prompts", "{:,}"),
        "Figure": cell("figure", "{}"),
        "Baseline": cell("baseline"),
        "This": cell("value"),
        "Difference": cell("difference", "{:+.2f}"),
        "Verdict": _verdict,
    }
    notes = [f"This is {comparison['report']}, and the baseline {baseline}. In brackets: paired 95% intervals."]
    measured = [(name, row["acceptance_length"]) for name, row in rows if row["acceptance_length"]["difference"]]
    labels, values = [name for name, _ in measured], [row["difference"] for _, row in measured]
    bars = Bars(
        "Difference in acceptance length", labels, values, [row["difference_interval"] for _, row in measured], 0
    )
    table, plots = Table.of("Workload", differences, cells), [bars] if measured else []
    return Section(comparison["report"], table, [*notes, *comparison["notes"]], plots, in_terminal=True)


def _verdict(row: Row) -> str:
    if not row["difference_interval"]:
        return "-"
    low, high = row["difference_interval"]
    return "higher" if low > 0 else "lower" if high < 0 else "same" if low == high else "unclear"
