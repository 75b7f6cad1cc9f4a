"""The sentence that opens a report and a model card: deploy the drafter or not, with which settings, for what gain.

The speedup with prefill decides. It is what a user waits for, and with short prompts it is that of decoding anyway.
"""

from collections.abc import Sequence
from typing import Literal

from drafthead.eval.endpoint.chains import best_chain
from drafthead.eval.output.document import Row, cell, describe_replies, format_value, tree_flags

# With fewer, every prompt could be faster by chance more often than a 95% interval allows: 2 / 2**5 is over 5%.
MIN_PROMPTS = 6
_WORTHWHILE = 1.05  # a smaller speedup does not repay another part to deploy
_LONG_PREFILL = 1 / 3  # of plain decoding's time
_MOSTLY_REASONING = 0.9  # of the replies' tokens
_MODULE = "the target's own MTP module"

Outcome = Literal["faster", "barely", "unclear", "slower", "too few"]
_request_gain = cell("request_speedup", "{:.2f}x")


def verdict(report: Row) -> str:
    """Reports of any version will do, so a field that may be missing is read with `get`."""
    return _of_endpoints(report) if "concurrency" in report["settings"] else _of_our_decoder(report)


def distinct_prompts(row: Row) -> int:
    return int(row.get("distinct_prompts") or row["prompts"])


def _outcome(row: Row, key: str, prompts: int) -> Outcome:
    if prompts < MIN_PROMPTS or not row.get(f"{key}_interval"):
        return "too few"
    low, high = (round(end, 2) for end in row[f"{key}_interval"])  # as they are shown
    if low > 1:
        return "faster" if row[key] >= _WORTHWHILE else "barely"
    return "slower" if high < 1 else "unclear"


def _advice(outcome: Outcome, where: str) -> str:
    return {
        "faster": f"Deploy it {where}",
        "barely": f"It gains too little to deploy {where}",
        "unclear": f"Do not deploy it yet, as it shows no clear gain {where}",
        "slower": f"Do not deploy it {where}",
        "too few": f"Measure {MIN_PROMPTS} or more different prompts before you deploy it {where}",
    }[outcome]


def _of_our_decoder(report: Row) -> str:
    settings, overall, where = report["settings"], report["overall"], report["environment"]
    if settings["drafter"]["type"] == "none":
        return "There is nothing to deploy, since this is plain decoding: give --drafter to measure a drafter."
    if not overall["rounds"]:
        return "There is no verdict, since every reply ended at its first token and nothing was drafted."
    if not overall["speedup"]:
        timed = (
            "eval --engine vllm" if where.get("backend") == "vllm" else "an evaluation with timing and without replay"
        )
        return (
            f"There is no verdict, since speed was not compared with plain decoding: on {_prompts(overall)} the "
            f"acceptance length is {cell('acceptance_length')(overall)}, and {timed} would show whether that pays"
            f"{''.join(f'; {clause}' for clause in _against_module(report))}."
        )
    key = "end_to_end_speedup" if overall.get("end_to_end_speedup") else "speedup"
    outcome, is_adaptive = _outcome(overall, key, distinct_prompts(overall)), report.get("adaptive")
    depth = f" and --depth {settings['depth']}" if settings["depth"] < settings["nodes"] else ""
    flags = f"default trees{depth}" if is_adaptive else tree_flags(settings)
    device = "a CPU" if where["device"] == "cpu" else where["hardware"]
    conditions = f"{describe_replies(settings)}, batch {settings['batch_size']}, on {device}"
    caveats = _caveats(report, key, outcome)
    if outcome != "faster" and not is_adaptive:
        caveats.append("the default trees, which are sized at run time, were not timed")
    advice = _advice(outcome, f"in drafthead generate or serve with {flags}")
    if outcome == "faster" and report.get("own_module"):
        advice = _advice_beside_module(report["own_module"], key) or advice
    opening = f"{advice}: on {_prompts(overall)} ({conditions}) {_gain(overall)}"
    return "; ".join([opening, *_against_module(report), *caveats]) + "."


def _advice_beside_module(module: Row, key: str) -> str | None:
    """What replaces the advice to deploy a drafter, unless it clearly beats the module that its target ships with."""
    if not module["overall"]:
        return f"Compare it with {_MODULE} in your engine before you deploy it"
    # A tuned module costs what the shipped one does, and acceptance is counted with no noise from timing.
    difference = module["difference"]["acceptance_length" if module["same_cost"] else key]
    low, high = difference["difference_interval"] or (0, 0)
    if low > 0:
        return None
    return f"Keep {_MODULE} (--drafter mtp), since this drafter is {'worse' if high < 0 else 'not clearly better'}"


def _against_module(report: Row) -> list[str]:
    if not (module := report.get("own_module")):
        return []
    if not (theirs := module["overall"]):
        return [f"drafthead cannot compute {_MODULE}, which may do better"]
    ours, number = report["overall"], "{:.2f}"
    lengths = [format_value(row["acceptance_length"], number) for row in (ours, theirs)]
    clause = f"its acceptance length is {lengths[0]}, against {lengths[1]} for {_MODULE}"
    if theirs["speedup"]:
        clause += f", which decodes at {theirs['speedup']:.2f}x"
    is_behind = (ours["acceptance_length"] or 0) < (theirs["acceptance_length"] or 0)
    if is_behind and not module["same_cost"] and (ours["speedup"] or 0) > (theirs["speedup"] or 0):
        clause += " here, but may well be the faster one in another engine"
    return [clause]


def _gain(row: Row) -> str:
    decoding, whole = (cell(key, "{:.2f}x")(row) for key in ("speedup", "end_to_end_speedup"))
    if not row.get("end_to_end_speedup"):
        return f"it decodes at {decoding} the speed of plain decoding, not counting prefill"
    if row["prefill_share"] < _LONG_PREFILL:
        return f"it decodes at {decoding} the speed of plain decoding, or {whole} with prefill"
    return (
        f"whole requests run at {whole} the speed of plain decoding, since prefill takes {row['prefill_share']:.0%} "
        f"of the time, and decoding alone at {decoding}"
    )


def _caveats(report: Row, key: str, outcome: Outcome) -> list[str]:
    """What the pooled figure hides: workloads that go the other way, and measurements that flatter."""
    overall, caveats = report["overall"], []
    rows = report["workloads"].items()
    slower = [name for name, row in rows if row.get(f"{key}_interval") and row[f"{key}_interval"][1] < 1]
    faster = [name for name, row in rows if _outcome(row, key, distinct_prompts(row)) == "faster"]
    if outcome == "faster" and slower:
        caveats.append(f"but it is slower on {_listed(slower)}")
    if outcome != "faster" and faster:
        caveats.append(f"but it does pay on {_listed(faster)}")
    if overall.get("trained_on_prompts"):
        caveats.append(f"it was trained on {overall['trained_on_prompts']:,} of these prompts, which flatters it")
    if "by_part" in overall and overall["by_part"]["reasoning"]["tokens"] >= _MOSTLY_REASONING * overall["tokens"]:
        caveats.append("nearly all of these tokens are reasoning, so this says little about answers")
    return caveats


def advice_on_command(report: Row) -> str:
    """What introduces the command of `eval --engine`. It names the concurrencies at which that chain paid."""
    overall = report["overall"]
    paying = [
        f"{level['concurrency']:,}"
        for level in overall["by_concurrency"]
        if level["head"]["drafted_tokens"] and _outcome(level, "request_speedup", distinct_prompts(overall)) == "faster"
    ]
    if paying:
        return f"It paid at a concurrency of {_listed(paying)}. Deploy it with:"
    return f"A chain of {overall['best_chain']} showed no gain to deploy. For reference, its command is:"


def _of_endpoints(report: Row) -> str:
    overall, engine = report["overall"], report["settings"].get("engine")
    first, *others = overall["by_concurrency"]
    if not first["baseline"]:
        return "There is no verdict, since no server without the drafter was timed: give --baseline-endpoint."
    if not first["request_speedup"] or (engine and not first["head"]["drafted_tokens"]):
        return "There is no verdict, since the engine reported no drafts: it must run the drafter with its metrics on."
    outcome = _outcome(first, "request_speedup", distinct_prompts(overall))
    where, conditions = engine["title"] if engine else "this engine", describe_replies(report["settings"])
    if engine and outcome != "faster" and len(overall["by_chain"]) > 1:
        conditions += f", a chain of {overall['best_chain']} as the fastest of those tried"
    elif engine:
        where += f" with a chain of {overall['best_chain']}"
    advice = _advice(outcome, f"in {where} at a concurrency of {first['concurrency']:,}")
    if outcome == "faster" and engine and engine.get("has_rival_module"):
        advice = f"Measure {_MODULE} too (--drafter mtp) before you deploy it in {where}"
    clauses = [
        f"{advice}: on {_prompts(overall)} ({conditions}) whole requests run at "
        f"{_request_gain(first)} the speed that they have without it",
        *_caveats(report, "end_to_end_speedup", outcome),
        *(_under_load(overall, index, outcome) for index, _ in enumerate(others, start=1)),
    ]
    return "; ".join(clauses) + "."


def _under_load(overall: Row, index: int, outcome_at_first: Outcome) -> str:
    """What holds at a higher concurrency, where the advice may turn, and another chain length may be the one to use."""
    level, prompts = overall["by_concurrency"][index], distinct_prompts(overall)
    clause = f"at a concurrency of {level['concurrency']:,} that is {_request_gain(level)}"
    pays = _outcome(level, "request_speedup", prompts) == "faster"
    if pays != (outcome_at_first == "faster"):
        clause += ", which does pay" if pays else ", which does not pay"
    trials = {each["chain"]: each["by_concurrency"] for each in overall.get("by_chain", ())}
    if trials and (chain := best_chain(trials, index)) != overall["best_chain"]:
        rival = trials[chain][index]
        if _outcome(rival, "request_speedup", prompts) == "faster":
            clause += f", and {_request_gain(rival)} with a chain of {chain}"
    return clause


def _prompts(row: Row) -> str:
    count, skipped = distinct_prompts(row), row.get("skipped_rows")
    prompts = f"{count:,} prompt{'s' * (count != 1)}"
    return f"{prompts} that {'were' if count != 1 else 'was'} left after skipping {skipped:,}" if skipped else prompts


def _listed(names: Sequence[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]
