"""The report of `drafthead eval --engine` or `--endpoint` as a document."""

from drafthead.eval.output.document import (
    Cell,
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
    sections, engine = [_speed(report, rows, levels), _acceptance(report, levels)], report["settings"].get("engine")
    if engine:
        sections += [_chains(report), _command(report)]
    title = f"A drafter in {engine['title'] if engine else 'a serving engine'}"
    return Document(title, [*sections, settings_section(report)], records)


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
    drafter = f"a chain of {report['overall']['best_chain']}" if "engine" in settings else "the drafter"
    notes = [
        f"{f'With {drafter} / without. ' * compared}Measured at the client, so with prefill and queueing; "
        f"{describe_replies(settings)}.",
        *skipped_notes(report),
    ]
    key, axis = ("speedup", "Speedup in throughput") if compared else ("tokens_per_second", "Tokens/s")
    series = [(name, [{**level["head"], **level}[key] for level in row["by_concurrency"]]) for name, row in rows]
    plot = Lines("Requests at once", axis, list(map(str, settings["concurrency"])), series, reference=compared or None)
    return Section("Speed", Table.of("Workload", levels, cells), notes, [plot], in_terminal=True)


def _acceptance(report: Row, levels: Rows) -> Section:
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
    is_ours, notes = "engine" in report["settings"], []
    if not any(row["acceptance_length"] for _, row in rows):
        server = "The engine" if is_ours else "The server at --endpoint"
        notes.append(f"{server} reported no drafts. Check that it runs the drafter, with its metrics on.")
    elif not is_ours:
        notes.append("From the engine's own counters, which also count any other client's requests.")
    if not is_ours and any(level["baseline"] and level["baseline"]["drafted_tokens"] for _, level in levels):
        notes.append("The server at --baseline-endpoint drafts too. Check that the two are not swapped.")
    if any(level["differing_replies"] for _, level in levels):
        notes.append(
            "Replies differ when sampling, and in 16 bits or fewer also where rounding decides a near-tie. "
            "Speeds are per token, so a shorter reply gains nothing."
        )
    return Section("Acceptance in the engine", Table.of("Workload", rows, cells), notes, in_terminal=True)


def _chains(report: Row) -> Section:
    settings, trials = report["settings"], report["overall"]["by_chain"]

    def speedup_at(index: int) -> Cell:
        return lambda trial: cell("request_speedup", "{:.2f}x")(trial["by_concurrency"][index])

    cells: dict[str, Cell] = {
        "Acceptance length": lambda trial: cell("acceptance_length")(trial["by_concurrency"][0]["head"]),
        **{f"{level:,} at once": speedup_at(index) for index, level in enumerate(settings["concurrency"])},
    }
    notes = ["The speedup of a request with each chain length that was tried. --chain K measures another."]
    if settings["engine"]["in_turn"]:
        notes.append(
            "The engines ran one after the other, so the intervals leave out any change in the machine's load."
        )
    if settings["engine"]["converted_target"]:
        notes.append(
            "The target was not quantized, and the speedup depends on that. The command needs a target.gguf from "
            "llama.cpp's convert_hf_to_gguf.py."
        )
    series = [
        (f"chain of {trial['chain']}", [level["request_speedup"] for level in trial["by_concurrency"]])
        for trial in trials
    ]
    plot = Lines(
        "Requests at once", "Speedup of a request", list(map(str, settings["concurrency"])), series, reference=1
    )
    table = Table.of("Chain", [(str(trial["chain"]), trial) for trial in trials], cells)
    return Section("Chain lengths", table, notes, [plot], in_terminal=True)


def _command(report: Row) -> Section:
    notes = [
        "The export is in this report's folder. Local paths, and values that could be private, are left out.",
        f"Both engines were measured with the further flags {' '.join(report['settings']['engine']['flags'])}.",
    ]
    return Section("The command with the fastest chain", notes=notes, commands=report["serving"])
