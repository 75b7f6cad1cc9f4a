"""The report of `drafthead eval --endpoint` as a document."""

from drafthead.eval.output.document import (
    Document,
    Lines,
    Row,
    Rows,
    Section,
    Table,
    cell,
    csv_fields,
    describe_replies,
    format_value,
    settings_section,
    skipped_notes,
    workload_rows,
)

_SERVER_COLUMNS = ["requests", "tokens", "tokens_per_second", "requests_per_second", "median_latency_seconds"]
_SERVER_COLUMNS += ["p95_latency_seconds", "acceptance_length", "drafted_tokens", "accepted_tokens", "drafting_rounds"]
_SERVER_COLUMNS += ["engine_acceptance_length", "engine_acceptance_rate"]


def endpoints_document(report: Row) -> Document:
    rows = workload_rows(report)
    # A level is one workload's metrics at one concurrency.
    levels = [(name, level) for name, row in rows for level in row["by_concurrency"]]
    records = [
        {"workload": name, **csv_fields(level, ["concurrency", "speedup", "request_speedup", "differing_replies"])}
        | {f"{role}_{key}": level[role][key] for role in ("head", "baseline") if level[role] for key in _SERVER_COLUMNS}
        for name, level in levels
    ]
    sections = [_speed(report, rows, levels), _acceptance(levels), settings_section(report)]
    return Document("A drafter in a serving engine", sections, records)


def _both_servers(level: Row, key: str, template: str) -> str:
    return " / ".join(format_value(level[role][key], template) for role in ("head", "baseline") if level[role])


def _speed(report: Row, rows: Rows, levels: Rows) -> Section:
    cells = {
        "At once": cell("concurrency", "{:,}"),
        "Tokens/s": lambda level: _both_servers(level, "tokens_per_second", "{:,.1f}"),
        "Speedup": cell("speedup", "{:.2f}x"),
        "Median latency, s": lambda level: _both_servers(level, "median_latency_seconds", "{:,.2f}"),
        "95th percentile, s": lambda level: _both_servers(level, "p95_latency_seconds", "{:,.2f}"),
        "Speedup of a request": cell("request_speedup", "{:.2f}x"),
    }
    settings, compared = report["settings"], "baseline" in report["settings"]["models"]
    notes = [
        f"{'With the drafter / without. ' * compared}Measured at the client, so with prefill and queueing; "
        f"{describe_replies(settings)}.",
        *skipped_notes(report),
    ]
    key, axis = ("speedup", "Speedup in throughput") if compared else ("tokens_per_second", "Tokens/s")
    series = [(name, [{**level["head"], **level}[key] for level in row["by_concurrency"]]) for name, row in rows]
    plot = Lines("Requests at once", axis, list(map(str, settings["concurrency"])), series, reference=compared or None)
    return Section("Speed", Table.of("Workload", levels, cells), notes, [plot], in_terminal=True)


def _acceptance(levels: Rows) -> Section:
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
