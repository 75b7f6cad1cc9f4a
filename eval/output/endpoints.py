"""The report of `drafthead eval --endpoint` as a document."""

from drafthead.eval.output.document import Document, Lines, Row, Section, Table, cell, flat, shown
from drafthead.eval.output.method import method_section, sampling_words

_OF_A_SERVER = ["requests", "tokens", "tokens_per_second", "requests_per_second", "median_latency_seconds"]
_OF_A_SERVER += ["p95_latency_seconds", "acceptance_length", "drafted_tokens", "accepted_tokens", "drafting_rounds"]
_OF_A_SERVER += ["engine_acceptance_length", "engine_acceptance_rate"]

Levels = list[tuple[str, Row]]


def endpoints_document(report: Row) -> Document:
    rows = list(report["workloads"].items())
    rows += [("overall", report["overall"])] if len(rows) > 1 else []
    levels = [(name, level) for name, row in rows for level in row["by_concurrency"]]
    records = [
        {"workload": name, **flat(level, ["concurrency", "speedup", "request_speedup", "differing_replies"])}
        | {f"{arm}_{key}": level[arm][key] for arm in ("head", "baseline") if level[arm] for key in _OF_A_SERVER}
        for name, level in levels
    ]
    sections = [_speed(report, rows, levels), _acceptance(levels), method_section(report)]
    return Document("A drafter in a serving engine", sections, records)


def _both(level: Row, key: str, form: str) -> str:
    return " / ".join(shown(level[arm][key], form) for arm in ("head", "baseline") if level[arm])


def _speed(report: Row, rows: Levels, levels: Levels) -> Section:
    cells = {
        "At once": cell("concurrency", "{:,}"),
        "Tokens/s": lambda level: _both(level, "tokens_per_second", "{:,.1f}"),
        "Speedup": cell("speedup", "{:.2f}x"),
        "Median latency, s": lambda level: _both(level, "median_latency_seconds", "{:,.2f}"),
        "95th percentile, s": lambda level: _both(level, "p95_latency_seconds", "{:,.2f}"),
        "Speedup of a request": cell("request_speedup", "{:.2f}x"),
    }
    settings, compared = report["settings"], "baseline" in report["settings"]["models"]
    notes = [
        f"{'With the drafter / without. ' * compared}Measured at the client, so with prefill and queueing; "
        f"{sampling_words(settings)}, up to {settings['max_new_tokens']} new tokens."
    ]
    key, axis = ("speedup", "Speedup in throughput") if compared else ("tokens_per_second", "Tokens/s")
    series = [(name, [{**level["head"], **level}[key] for level in row["by_concurrency"]]) for name, row in rows]
    plot = Lines("Requests at once", axis, list(map(str, settings["concurrency"])), series, reference=compared or None)
    return Section("Speed", Table.of("Workload", levels, cells), notes, [plot], in_terminal=True)


def _acceptance(levels: Levels) -> Section:
    cells = {
        "At once": cell("concurrency", "{:,}"),
        "Acceptance length": cell("acceptance_length"),
        "Drafted": cell("drafted_tokens", "{:,}"),
        "Accepted": cell("accepted_tokens", "{:,}"),
        "Their ratio": cell("engine_acceptance_rate", "{:.1%}"),
        "By position": lambda row: " ".join(f"{share:.0%}" for share in row["acceptance_by_position"] or ()) or "-",
        "Differing replies": cell("differing_replies", "{:,}"),
    }
    rows = [(name, level | level["head"]) for name, level in levels]
    notes = ["From the engine's own counters, which also count any other client's requests."]
    if not any(row["acceptance_length"] for _, row in rows):
        notes = ["The server at --endpoint reported no drafts. Check that it runs the drafter, with its metrics on."]
    if any(level["baseline"] and level["baseline"]["drafted_tokens"] for _, level in levels):
        notes.append("The server at --baseline-endpoint drafts too. Check that the two are not swapped.")
    return Section("Acceptance in the engine", Table.of("Workload", rows, cells), notes, in_terminal=True)
