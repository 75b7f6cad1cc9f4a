"""The report of `drafthead eval` as a document. Each section has a function, which gives None if it has no data."""

from collections.abc import Sequence
from dataclasses import replace

from drafthead.eval.output.document import (
    Bars,
    Document,
    ExampleReply,
    Lines,
    Row,
    Rows,
    Section,
    Table,
    cell,
    csv_fields,
    describe_environment,
    describe_replies,
    describe_tree,
    format_value,
    settings_section,
    skipped_notes,
    workload_rows,
)

_CSV_COLUMNS = ["prompts", "replies", "skipped_turns", "tokens", "rounds", "acceptance_length", "acceptance_rate"]
_CSV_COLUMNS += ["tokens_per_second", "plain_tokens_per_second", "speedup", "first_token_seconds"]
_CSV_COLUMNS += ["plain_first_token_seconds", "differing_replies", "vocabulary_coverage", "repetitive_share"]
_CSV_COLUMNS += ["acceptance_length_not_repetitive", "trained_on_prompts", "acceptance_length_not_trained_on"]
_CSV_COLUMNS += ["best_chain", "end_to_end_speedup", "prefill_share", "skipped_rows"]
_MAX_SERIES, _USUAL_CHAIN = 8, 3
_PHASES = {"draft": "Drafting", "target": "Target pass", "verify": "Verifying", "observe": "Drafter's update"}
_PHASES |= {"other": "Between rounds"}
_WHY_REPLIES_DIFFER = {  # by whether the target ran in float32
    False: "In 16 bits, rounding depends on how many tokens share a pass and flips near-ties; float32 is exact.",
    True: "In float32 that takes two logits within about 1e-4 of each other, so it should be very rare.",
}


def acceptance_document(report: Row, examples: Sequence[ExampleReply] = ()) -> Document:
    rows = workload_rows(report)
    sections = [_summary(report), _own_module(report), _groups(report), _chains(report), _positions(rows)]
    sections += [_lengths(rows), _contexts(rows), _replies(report), _time(rows), _examples(examples)]
    sections.append(settings_section(report))
    records = [
        {"workload": name, "group": group, **_csv_record(metrics)}
        for name, row in [*report["workloads"].items(), ("overall", report["overall"])]
        for group, metrics in [("", row), *(row["groups"] or {}).items()]
    ]
    title = f"Acceptance of {report['settings']['drafter']['type']} on {report['settings']['target']['name']}"
    return Document(title, [section for section in sections if section], records)


def acceptance_bars(report: Row) -> Bars:
    """The acceptance length of each workload and group. Model cards show this plot too."""
    rows = []
    for name, row in report["workloads"].items():
        prefix = f"{name}: " if len(report["workloads"]) > 1 else ""
        rows += [(prefix + group, metrics) for group, metrics in (row["groups"] or {}).items()]
        rows += [(f"{name}, all" if row["groups"] else name, row)]
    return Bars.of("Acceptance length: tokens per target pass, with 95% intervals", rows, "acceptance_length", 1)


def _csv_record(row: Row) -> Row:
    positions = enumerate(row["acceptance_by_position"] or (), start=1)
    return csv_fields(row, _CSV_COLUMNS) | {
        f"acceptance_at_position_{position}": share for position, share in positions
    }


def _summary_table(rows: Rows, first: str) -> Table:
    cells = {
        "Prompts": cell("prompts", "{:,}"),
        "Acceptance length": cell("acceptance_length"),
        "Acceptance rate": cell("acceptance_rate", "{:.1%}"),
        "Tokens/s": cell("tokens_per_second", "{:,.1f}"),
        "Speedup": cell("speedup", "{:.2f}x"),
        "With prefill": cell("end_to_end_speedup", "{:.2f}x"),
    }
    return Table.of(first, rows, cells)


def _summary(report: Row) -> Section:
    overall, rows = report["overall"], list(report["workloads"].items())
    notes = [_setup_line(report), f"{describe_figures(report)} In brackets: 95% intervals over prompts."]
    notes += skipped_notes(report)
    if report["prompts_from"] != "files":
        notes.append(f"Measured on {report['prompts_from']}. To measure on your own traffic, set eval.data.")
    notes += [
        f"The drafter was trained on {row['trained_on_prompts']:,} of the {row['prompts']:,} prompts of {name}, which "
        f"flatters it. Acceptance length on the others: {cell('acceptance_length_not_trained_on')(row)}."
        for name, row in rows
        if row["trained_on_prompts"]
    ]
    if overall["differing_replies"]:
        notes.append(
            f"{overall['differing_replies']:,} of {overall['replies']:,} replies differ from plain decoding. "
            + _WHY_REPLIES_DIFFER[report["environment"]["dtype"] == "float32"]
        )
    plots = [acceptance_bars(report)]
    if overall["speedup"]:
        plots.append(Bars.of("Speedup over plain decoding, with 95% intervals", rows, "speedup", 1))
    if overall.get("end_to_end_speedup"):
        plots.append(Bars.of("Speedup with prefill, with 95% intervals", rows, "end_to_end_speedup", 1))
    return Section("Summary", _summary_table(workload_rows(report), "Workload"), notes, plots, in_terminal=True)


def _setup_line(report: Row) -> str:
    settings = report["settings"]
    how = "by replay" if settings["replay"] else f"batch {settings['batch_size']}"
    return (
        f"Drafter {settings['drafter']['type']}, {describe_replies(settings)}, {how}; "
        f"{describe_environment(report['environment'])}."
    )


def describe_figures(report: Row) -> str:
    """What acceptance and speed were measured with. Model cards say this too."""
    tree = describe_tree(report["settings"])
    text = f"Acceptance length is tokens per target pass with {tree}; plain decoding scores 1."
    if not report["overall"]["speedup"]:
        return text
    trees = "trees sized at run time, as generate and serve do" if report.get("adaptive") else "the same drafts"
    return f"{text} Speedups are over plain decoding, in drafthead's own decoder, with {trees}."


def _own_module(report: Row) -> Section | None:
    if not (module := report.get("own_module")) or not module["overall"]:
        return None

    def beside(ours: Row, theirs: Row) -> Row:
        return {**ours, **{f"module_{key}": value for key, value in theirs.items()}}

    workloads = dict(
        zip(report["workloads"], map(beside, report["workloads"].values(), module["workloads"]), strict=True)
    )
    rows = workload_rows({"overall": beside(report["overall"], module["overall"]), "workloads": workloads})
    cells = {
        "Acceptance length": cell("acceptance_length"),
        "The module's": cell("module_acceptance_length"),
        "Speedup": cell("speedup", "{:.2f}x"),
        "The module's speedup": cell("module_speedup", "{:.2f}x"),
    }
    notes = ["The module needs no training: use it with --drafter mtp. It had the same prompts and the same trees."]
    if report["overall"]["chains"] and module["overall"]["chains"]:
        ours, theirs = (row["chains"][:_USUAL_CHAIN][-1] for row in (report["overall"], module["overall"]))
        lengths = [format_value(chain["acceptance_length"], "{:.2f}") for chain in (ours, theirs)]
        notes.append(f"With a chain of {ours['length']}, as in an engine: {lengths[0]}, and the module {lengths[1]}.")
    return Section("Against the target's own MTP module", Table.of("Workload", rows, cells), notes, in_terminal=True)


def _groups(report: Row) -> Section | None:
    several = len(report["workloads"]) > 1
    rows = [
        (f"{name}: {group}" if several else group, metrics)
        for name, row in report["workloads"].items()
        for group, metrics in (row["groups"] or {}).items()
    ]
    column = report["settings"]["by"] or "category"
    return Section(f"By {column}", _summary_table(rows, column), in_terminal=True) if rows else None


def _chains(report: Row) -> Section | None:
    overall, rows = report["overall"], workload_rows(report)
    if not overall["chains"]:
        return None
    lengths = [str(chain["length"]) for chain in overall["chains"]]
    series = [(name, [chain["acceptance_length"] for chain in row["chains"]]) for name, row in rows if row["chains"]]
    cells = {f"Chain of {length}": cell(length) for length in lengths}
    table_rows = [
        (name, {str(chain["length"]): chain["acceptance_length"] for chain in row["chains"] or ()})
        for name, row in rows
    ]
    notes = ["Serving engines draft a chain, not a tree. These acceptance lengths are what one will get."]
    if "weights" not in report["settings"]["drafter"]:
        notes[0] = "Serving engines draft a chain, not a tree. Each has a text matcher of its own, so it will differ."
    start = f"Start with a chain of {overall['best_chain']}, the best in drafthead's own decoder on this device. "
    notes.append(
        f"{start if overall['best_chain'] else ''}An engine's speed was not measured, and a drafter can even slow "
        "one down: measure yours with eval --engine or --endpoint."
    )
    plot = Lines("Chain length", "Acceptance length", lengths, series[-_MAX_SERIES:], reference=1)
    table = Table.of("Workload", table_rows, cells)
    return Section("In a serving engine", table, notes, [plot], report["serving"] or {}, in_terminal=True)


def _positions(rows: Rows) -> Section | None:
    rows = [(name, row) for name, row in rows if row["acceptance_by_position"]]
    if not rows:
        return None
    x = [str(position + 1) for position in range(len(rows[0][1]["acceptance_by_position"]))]
    keys = {"Rounds that accept it": "acceptance_by_position"}
    keys["Accepted, once reached"] = "conditional_acceptance_by_position"
    plots = [
        Lines("Draft position", axis, x, [(name, row[key]) for name, row in rows[-_MAX_SERIES:]], percent=True)
        for axis, key in keys.items()
    ]
    cells = [
        [f"{name}, {kind}", *(format_value(share, "{:.1%}") for share in row[key])]
        for kind, key in zip(("cumulative", "conditional"), keys.values(), strict=True)
        for name, row in rows
    ]
    note = "Cumulative: of all rounds. Conditional: of those that got as far and had a draft at that position."
    return Section("By draft position", Table(["Position", *x], cells), [note], plots)


def _lengths(rows: Rows) -> Section | None:
    counts = [(name, row["rounds_by_accepted_drafts"], row["rounds"]) for name, row in rows if row["rounds"]]
    if not counts or len(counts[0][1]) < 2:
        return None
    series = [(name, [count / rounds for count in each]) for name, each, rounds in counts]
    x = [str(drafts) for drafts in range(len(counts[0][1]))]
    return _series_section("Accepted lengths", Lines("Drafts accepted", "Share of rounds", x, series, True), "{:.1%}")


def _contexts(rows: Rows) -> Section | None:
    ranges = [(each["from"], each["to"]) for each in rows[-1][1]["by_context"]]
    if not ranges:
        return None
    series = []
    for name, row in rows:
        lengths = {each["from"]: each["acceptance_length"] for each in row["by_context"]}
        series.append((name, [lengths.get(start) for start, _ in ranges]))
    x = [f"{start:,}-{end:,}" for start, end in ranges]
    return _series_section("By context length", Lines("Context, in tokens", "Acceptance length", x, series), "{:.2f}")


def _series_section(title: str, lines: Lines, template: str) -> Section:
    rows = [[name, *(format_value(value, template) for value in values)] for name, values in lines.series]
    plots = [replace(lines, series=lines.series[-_MAX_SERIES:])] if len(lines.x) > 1 else []
    return Section(title, Table([lines.x_axis, *lines.x], rows), plots=plots)


def _replies(report: Row) -> Section:
    rows = [
        (name, {**row, **{part: each["acceptance_length"] for part, each in row["by_part"].items()}})
        for name, row in workload_rows(report)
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
        speeds = {key: row.get(key) for key in ("plain_tokens_per_second", "prefill_share", "timed_acceptance_length")}
        timed.append((name, {key: value and value * 1000 for key, value in seconds.items()} | speeds))
    cells = {title: cell(phase) for phase, title in _PHASES.items()}
    cells["First token"] = cell("first_token_seconds", "{:,.0f}")
    cells["First token, plain"] = cell("plain_first_token_seconds", "{:,.0f}")
    cells["Tokens per round"] = cell("timed_acceptance_length")
    cells["Plain tokens/s"] = cell("plain_tokens_per_second", "{:,.1f}")
    cells["Prefill's share, plain"] = cell("prefill_share", "{:.0%}")
    plot = Bars("Milliseconds of a round", list(_PHASES.values()), [timed[-1][1].get(phase) for phase in _PHASES])
    note = "Milliseconds: of a round, per sequence in it, and the median time to a reply's first token."
    return Section("Where the time goes", Table.of("Workload", timed, cells), [note], [plot])


def _examples(examples: Sequence[ExampleReply]) -> Section | None:
    note = "Tokens marked in blue were drafted and accepted. Each of the others took a pass of the target."
    return Section("Sample replies", notes=[note], examples=examples) if examples else None
