"""The result of `drafthead tune` as a document."""

from drafthead.eval.output.document import (
    Document,
    Lines,
    Row,
    Rows,
    Section,
    Table,
    cell,
    csv_fields,
    describe_environment,
    describe_replies,
    settings_section,
    tree_flags,
    workload_rows,
)

_CSV_COLUMNS = [
    "nodes",
    "depth",
    "chain",
    "acceptance_length",
    "verified_nodes",
    "draft_cost",
    "verify_cost",
    "speedup",
]
_FORMULA = "speedup = E[tokens per round] / (T_draft / T_decode + 1 + alpha x N)"


def tuning_document(tuning: Row) -> Document:
    rows = workload_rows(tuning)
    records = [
        {"workload": name, **csv_fields(row, ["batch_size", "decode_seconds", "alpha"])}
        | csv_fields(tree, [*_CSV_COLUMNS, "fitted_speedup"])
        | {"best": tree == row["best"]}
        for name, workload in rows
        for row in workload["batch_sizes"]
        for tree in row["trees"]
    ]
    sections = [_summary(tuning, rows), _fit(rows), *(_trees(name, workload) for name, workload in rows)]
    title = f"Tuning of {tuning['settings']['drafter']['type']} on {tuning['settings']['target']['name']}"
    return Document(title, [*sections, settings_section(tuning)], records)


def _flags(tree: Row) -> str:
    return tree_flags(tree) if tree["nodes"] else "no drafter"


def _summary(tuning: Row, rows: Rows) -> Section:
    best = [(name, row | row["best"]) for name, workload in rows for row in workload["batch_sizes"]]
    cells = {
        "Batch": cell("batch_size", "{}"),
        "Best settings": _flags,
        "Acceptance length": cell("acceptance_length"),
        "Predicted speedup": cell("speedup", "{:.2f}x"),
    }
    sizes = [row["batch_size"] for row in tuning["overall"]["batch_sizes"]]
    notes = [f"{name}: speculation {_verdict(workload['stops_paying_at'], sizes)}." for name, workload in rows]
    notes.append(
        f"For full batches, {describe_replies(tuning['settings'])}; {describe_environment(tuning['environment'])}. "
        "In brackets: 95% intervals over prompts, which leave out the noise of the timing."
    )
    series = [(name, [row["best"]["speedup"] for row in workload["batch_sizes"]]) for name, workload in rows]
    plot = Lines("Batch size", "Speedup with the best tree", list(map(str, sizes)), series, reference=1)
    return Section("Best settings", Table.of("Workload", best, cells), notes, [plot], in_terminal=True)


def _verdict(stop: int | None, sizes: list[int]) -> str:
    if stop is None:
        return f"still pays at batch size {sizes[-1]}, the largest tried"
    return "does not pay at any batch size tried" if stop == sizes[0] else f"stops paying at batch size {stop}"


def _fit(rows: Rows) -> Section:
    """The speedup formula over all workloads for each batch size's fastest tree, whether that tree pays or not."""
    fits = []
    for row in rows[-1][1]["batch_sizes"]:
        tree = max(row["trees"], key=lambda tree: tree["speedup"])
        fits.append((str(row["batch_size"]), row | tree | {"milliseconds": row["decode_seconds"] * 1000}))
    cells = {
        "T_decode, ms": cell("milliseconds", "{:,.1f}"),
        "Fastest tree": lambda row: f"{row['nodes']} x {row['depth']}",
        "Fitted speedup": lambda row: (
            f"{row['acceptance_length']:.2f} / ({row['draft_cost']:.2f} + 1 + {row['alpha']:.4f} x "
            f"{row['verified_nodes']:.1f}) = {row['fitted_speedup']:.2f}"
        ),
    }
    notes = [
        f"The fit is {_FORMULA}, for a tree of nodes x depth of which N are verified on average. A pass's cost is "
        "not quite linear in N, so the choices above use the timed costs themselves."
    ]
    return Section("The fitted form", Table.of("Batch", fits, cells), notes, in_terminal=True)


def _trees(name: str, workload: Row) -> Section:
    rows = workload["batch_sizes"]
    columns = ["Settings", "Acceptance length", *(f"Batch {row['batch_size']}" for row in rows)]
    cells = [
        [_flags(tree), f"{tree['acceptance_length']:.2f}", *(f"{row['trees'][at]['speedup']:.2f}x" for row in rows)]
        for at, tree in enumerate(rows[0]["trees"])
    ]
    sizes = sorted({tree["nodes"] for tree in rows[0]["trees"]})
    series = [
        (column, [max(tree["speedup"] for tree in row["trees"] if tree["nodes"] == size) for size in sizes])
        for column, row in zip(columns[2:], rows, strict=True)
    ]
    plot = Lines("Nodes", "Speedup at the best depth", list(map(str, sizes)), series, reference=1)
    return Section(f"Every tree on {name}", Table(columns, cells), plots=[plot])
