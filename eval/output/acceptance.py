"""The report of `drafthead eval` as a document."""

from collections.abc import Sequence
from dataclasses import replace

from drafthead.eval.output.document import Bars, Document, ExampleReply, Lines, Row, Section, Table, cell, flat, shown
from drafthead.eval.output.method import method_section, summary_line

_COLUMNS = ["prompts", "replies", "skipped_turns", "tokens", "rounds", "acceptance_length", "acceptance_rate"]
_COLUMNS += ["tokens_per_second", "plain_tokens_per_second", "speedup", "first_token_seconds"]
_COLUMNS += ["plain_first_token_seconds", "differing_replies", "vocabulary_coverage", "repetitive_share"]
_COLUMNS += ["acceptance_length_not_repetitive", "trained_on_prompts", "acceptance_length_not_trained_on", "best_chain"]
_MOST_LINES = 8
_ROUND_PARTS = {"draft": "Drafting", "target": "Target pass", "verify": "Verifying", "observe": "Drafter's update"}
_WHY_THEY_DIFFER = {
    False: "In 16 bits, rounding depends on how many tokens share a pass and flips near-ties; float32 is exact.",
    True: "In float32 that takes two logits within about 1e-4 of each other, so it should be very rare.",
}

Rows = list[tuple[str, Row]]


def acceptance_document(report: Row, samples: Sequence[ExampleReply] = ()) -> Document:
    rows = _workloads(report)
    sections = [_summary(report), _groups(report), _chains(report), _positions(rows), _lengths(rows)]
    sections += [_contexts(rows), _replies(report), _time(rows), _samples(samples), method_section(report)]
    records = [
        {"workload": name, "group": group, **_record(figures)}
        for name, row in [*report["workloads"].items(), ("overall", report["overall"])]
        for group, figures in [("", row), *(row["groups"] or {}).items()]
    ]
    title = f"Acceptance of {report['settings']['drafter']['type']} on {report['settings']['target']['name']}"
    return Document(title, [section for section in sections if section], records)


def acceptance_bars(report: Row) -> Bars:
    rows = []
    for name, row in report["workloads"].items():
        prefix = f"{name}: " if len(report["workloads"]) > 1 else ""
        rows += [(prefix + group, figures) for group, figures in (row["groups"] or {}).items()]
        rows += [(f"{name}, all" if row["groups"] else name, row)]
    return _bars(rows, "acceptance_length", "Acceptance length: tokens per target pass, with 95% intervals")


def _workloads(report: Row) -> Rows:
    """With the pooled row only where it differs."""
    rows = list(report["workloads"].items())
    return [*rows, ("overall", report["overall"])] if len(rows) > 1 else rows


def _record(row: Row) -> Row:
    positions = enumerate(row["acceptance_by_position"] or (), start=1)
    return flat(row, _COLUMNS) | {f"acceptance_at_position_{position}": share for position, share in positions}


def _bars(rows: Rows, key: str, axis: str) -> Bars:
    values, intervals = ([row[each] for _, row in rows] for each in (key, f"{key}_interval"))
    return Bars(axis, [name for name, _ in rows], values, intervals, reference=1)


def _headline(rows: Rows, first: str) -> Table:
    cells = {
        "Prompts": cell("prompts", "{:,}"),
        "Acceptance length": cell("acceptance_length"),
        "Acceptance rate": cell("acceptance_rate", "{:.1%}"),
        "Tokens/s": cell("tokens_per_second", "{:,.1f}"),
        "Speedup": cell("speedup", "{:.2f}x"),
    }
    return Table.of(first, rows, cells)


def _summary(report: Row) -> Section:
    overall, rows = report["overall"], list(report["workloads"].items())
    notes = [*_verdicts(rows), summary_line(report)]
    notes.append(
        "Acceptance length is tokens per target pass; plain decoding scores 1. Speedup is over plain decoding. "
        "In brackets: 95% intervals over prompts."
    )
    if report["prompts_from"] != "files":
        notes.append(f"Measured on {report['prompts_from']}. To measure on your own traffic, set eval.data.")
    notes += [
        f"The drafter was trained on {row['trained_on_prompts']:,} of the {row['prompts']:,} prompts of {name}, which "
        f"flatters it. Acceptance length on the others: {shown(row['acceptance_length_not_trained_on'], '{:.2f}')}."
        for name, row in rows
        if row["trained_on_prompts"]
    ]
    if overall["differing_replies"]:
        notes.append(
            f"{overall['differing_replies']:,} of {overall['replies']:,} replies differ from plain decoding. "
            + _WHY_THEY_DIFFER[report["environment"]["dtype"] == "float32"]
        )
    plots = [acceptance_bars(report)]
    if overall["speedup"]:
        plots.append(_bars(rows, "speedup", "Speedup over plain decoding, with 95% intervals"))
    return Section("Summary", _headline(_workloads(report), "Workload"), notes, plots, in_terminal=True)


def _verdicts(rows: Rows) -> list[str]:
    verdicts: dict[str, list[str]] = {}
    for name, row in rows:
        if row["speedup_interval"]:
            low, high = row["speedup_interval"]
            verdict = "Faster than" if low > 1 else "Slower than" if high < 1 else "Not clearly different from"
            verdicts.setdefault(verdict, []).append(name)
    notes = [f"{verdict} plain decoding on {', '.join(names)}." for verdict, names in verdicts.items()]
    if verdicts.keys() - {"Faster than"}:
        notes[-1] += " Another tree may do better: see drafthead tune. generate and serve size theirs as they go."
    return notes


def _groups(report: Row) -> Section | None:
    several = len(report["workloads"]) > 1
    rows = [
        (f"{name}: {group}" if several else group, figures)
        for name, row in report["workloads"].items()
        for group, figures in (row["groups"] or {}).items()
    ]
    column = report["settings"]["by"] or "category"
    return Section(f"By {column}", _headline(rows, column), in_terminal=True) if rows else None


def _chains(report: Row) -> Section | None:
    overall, rows = report["overall"], _workloads(report)
    if not overall["chains"]:
        return None
    lengths = [str(chain["length"]) for chain in overall["chains"]]
    series = [(name, [chain["acceptance_length"] for chain in row["chains"]]) for name, row in rows if row["chains"]]
    cells = {f"Chain of {length}": cell(length) for length in lengths}
    cells |= {"Best": cell("best", "{}"), "Its predicted speedup": cell("speedup", "{:.2f}x")}
    table_rows = []
    for name, row in rows:
        chains = {str(chain["length"]): chain for chain in row["chains"] or ()}
        best = {"best": row["best_chain"], "speedup": chains.get(str(row["best_chain"]), {}).get("predicted_speedup")}
        table_rows.append((name, {length: chain["acceptance_length"] for length, chain in chains.items()} | best))
    notes = ["Serving engines draft a chain, not a tree. These acceptance lengths are what one will get."]
    if "weights" not in report["settings"]["drafter"]:
        notes[0] = "Serving engines draft a chain, not a tree. Each has a text matcher of its own, so it will differ."
    if overall["best_chain"]:
        pays = overall["chains"][overall["best_chain"] - 1]["predicted_speedup"] > 1
        notes.append(
            f"At this device's costs a chain of {overall['best_chain']} is best{'' if pays else ', but does not pay'}. "
            "Where a wider pass costs less, a longer one gains more: measure your engine with eval --endpoint."
        )
    plot = Lines("Chain length", "Acceptance length", lengths, series[-_MOST_LINES:], reference=1)
    table = Table.of("Workload", table_rows, cells)
    return Section("In a serving engine", table, notes, [plot], report["serving"] or {}, in_terminal=True)


def _positions(rows: Rows) -> Section | None:
    rows = [(name, row) for name, row in rows if row["acceptance_by_position"] and row["rounds_by_accepted_drafts"]]
    if not rows:
        return None
    x = [str(position + 1) for position in range(len(rows[0][1]["acceptance_by_position"]))]
    keys = {"Rounds that accept it": "acceptance_by_position"}
    keys["Accepted, once reached"] = "conditional_acceptance_by_position"
    plots = [
        Lines("Draft position", axis, x, [(name, row[key]) for name, row in rows[-_MOST_LINES:]], percent=True)
        for axis, key in keys.items()
    ]
    cells = [
        [f"{name}, {kind}", *(shown(share, "{:.1%}") for share in row[key])]
        for kind, key in zip(("cumulative", "conditional"), keys.values(), strict=True)
        for name, row in rows
    ]
    note = "Cumulative: of all rounds. Conditional: of those that got as far and had a draft at that position."
    return Section("By draft position", Table(["Position", *x], cells), [note], plots)


def _lengths(rows: Rows) -> Section | None:
    counts = [(name, row["rounds_by_accepted_drafts"], row["rounds"]) for name, row in rows if row["rounds"]]
    if not counts or len(counts[0][1] or ()) < 2:
        return None
    series = [(name, [count / rounds for count in each]) for name, each, rounds in counts]
    x = [str(drafts) for drafts in range(len(counts[0][1]))]
    return _series_section("Accepted lengths", Lines("Drafts accepted", "Share of rounds", x, series, True), "{:.1%}")


def _contexts(rows: Rows) -> Section | None:
    ranges = [(each["from"], each["to"]) for each in rows[-1][1]["by_context"] or ()]
    if not ranges:
        return None
    series = []
    for name, row in rows:
        lengths = {each["from"]: each["acceptance_length"] for each in row["by_context"]}
        series.append((name, [lengths.get(start) for start, _ in ranges]))
    x = [f"{start:,}-{end:,}" for start, end in ranges]
    return _series_section("By context length", Lines("Context, in tokens", "Acceptance length", x, series), "{:.2f}")


def _series_section(title: str, lines: Lines, form: str) -> Section:
    rows = [[name, *(shown(value, form) for value in values)] for name, values in lines.series]
    plots = [replace(lines, series=lines.series[-_MOST_LINES:])] if len(lines.x) > 1 else []
    return Section(title, Table([lines.x_axis, *lines.x], rows), plots=plots)


def _replies(report: Row) -> Section:
    rows = [
        (name, {**row, **{part: each["acceptance_length"] for part, each in (row["by_part"] or {}).items()}})
        for name, row in _workloads(report)
    ]
    cells = {
        "In reasoning": cell("reasoning"),
        "In answers": cell("answer"),
        "In tool calls": cell("tool_call"),
        "Repetitive replies": cell("repetitive_share", "{:.1%}"),
        "Without them": cell("acceptance_length_not_repetitive"),
        "Draft vocabulary covers": cell("vocabulary_coverage", "{:.1%}"),
        "Prompts trained on": cell("trained_on_prompts", "{:,}"),
        "Differing replies": cell("differing_replies", "{:,}"),
        "Turns skipped": cell("skipped_turns", "{:,}"),
    }
    notes = [
        "Acceptance length by part of the reply, and without the replies in which half or more of the runs of four "
        "tokens are repeats. Those are easy to draft.",
        "A reply token outside the draft vocabulary can never be drafted by the head.",
    ]
    return Section("The replies", Table.of("Workload", rows, cells), notes)


def _time(rows: Rows) -> Section | None:
    if not rows[-1][1]["round_seconds"]:
        return None
    timed = []
    for name, row in rows:
        seconds = (row["round_seconds"] or {}) | {key: row[key] for key in row if key.endswith("first_token_seconds")}
        speeds = {"plain": row["plain_tokens_per_second"]}
        timed.append((name, {key: value and value * 1000 for key, value in seconds.items()} | speeds))
    cells = {title: cell(part) for part, title in _ROUND_PARTS.items()}
    cells["First token"] = cell("first_token_seconds", "{:,.0f}")
    cells["First token, plain"] = cell("plain_first_token_seconds", "{:,.0f}")
    cells["Plain tokens/s"] = cell("plain", "{:,.1f}")
    plot = Bars("Milliseconds of a round", list(_ROUND_PARTS.values()), [timed[-1][1][part] for part in _ROUND_PARTS])
    note = "Milliseconds: of a round, per sequence in it, and the median time to a reply's first token."
    return Section("Where the time goes", Table.of("Workload", timed, cells), [note], [plot])


def _samples(samples: Sequence[ExampleReply]) -> Section | None:
    note = "Tokens marked in blue were drafted and accepted. Each of the others took a pass of the target."
    return Section("Sample replies", notes=[note], samples=samples) if samples else None
