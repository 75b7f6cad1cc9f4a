"""A ranking of drafters as a section of a document."""

from drafthead.eval.output.document import Row, Section, Table, cell

_FIGURES = {
    "end_to_end_speedup": ("speedup with prefill in drafthead's own decoder", "{:.2f}x"),
    "speedup": ("speedup in drafthead's own decoder", "{:.2f}x"),
    "acceptance_length": ("acceptance length", "{:.2f}"),
}


def ranking_section(ranking: Row) -> Section:
    """The table leaves out the intervals, for which a terminal has no room. The last note names the best."""
    rows = [(row["name"], {key: row[key] for key in row if not key.endswith("_interval")}) for row in ranking["rows"]]
    cells = {
        "Rank by tree": cell("rank_by_tree", "{}"),
        "Acceptance length": cell("acceptance_length"),
        "Speedup": cell("speedup", "{:.2f}x"),
        "With prefill": cell("end_to_end_speedup", "{:.2f}x"),
        "Rank by chain": cell("rank_by_chain", "{}"),
        f"Chain of {ranking['chain']}": cell("chain_acceptance_length"),
    }
    how = f"The rank by tree follows the {_FIGURES[ranking['by']][0]}."
    if ranking["chain"]:
        how += (
            f" The rank by chain follows the acceptance length with a chain of {ranking['chain']}, as serving engines "
            "draft. Their speed was not measured."
        )
    return Section("Ranking", Table.of("Drafter", rows, cells), [how, _best(ranking)], in_terminal=True)


def _best(ranking: Row) -> str:
    (best, *others), figure = ranking["rows"], ranking["by"]
    if best[figure] is None:
        return "None is the best, since no acceptance length was measured."
    title, template = _FIGURES[figure]
    text = f"The best by tree is {best['name']}, whose {title} is {cell(figure, template)(best)}"
    if others and not ranking["clear_lead"]:
        text += f", with no clear lead over {others[0]['name']}"
    interval = best[f"{figure}_interval"]
    if figure != "acceptance_length" and (interval[0] if interval else best[figure]) <= 1:
        text += ", and no clear gain over plain decoding"
    if by_chain := [row for row in ranking["rows"] if row["rank_by_chain"] == 1]:
        names, length = " or ".join(row["name"] for row in by_chain), cell("chain_acceptance_length")(by_chain[0])
        text += f"; the best by chain is {names}, with an acceptance length of {length}"
    if not ranking["same_replies"]:
        text += "; but they may have been measured on different prompts or replies"
    return f"{text}."
