"""An engine's own account of its drafts: its Prometheus counters, or else what each answer says."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from drafthead.eval.intervals import ratio

Counts = dict[str, float]

# vLLM, llama.cpp and `drafthead serve` use the same names, each after a prefix of its own.
_NAMES = {
    "spec_decode_num_drafts_total": "rounds",
    "spec_decode_num_draft_tokens_total": "drafted",
    "spec_decode_num_accepted_tokens_total": "accepted",
    "spec_decode_num_accepted_tokens_per_pos_total": "position",
    "spec_accept_length": "gauge",  # SGLang's, over its last few batches
}
_SAMPLE = re.compile(rf"^[\w:]*?({'|'.join(_NAMES)})(\{{.*\}})?[ \t]+(\S+)", re.MULTILINE)
_POSITION = re.compile(r'\bposition="(\d{1,3})"')


def read_metrics(text: str) -> Counts:
    """Counters are added up over their labels, such as one per replica."""
    counts: Counts = {}
    for name, labels, number in _SAMPLE.findall(text):
        key, position = _NAMES[name], _POSITION.search(labels)
        try:
            value = float(number)
        except ValueError:
            continue
        if math.isfinite(value) and (position or key != "position"):
            key = f"position {int(position[1])}" if position and key == "position" else key
            counts[key] = value if key == "gauge" else counts.get(key, 0) + value
    return counts


def counted_between(before: Counts, after: Counts) -> Counts:
    """With no reading from before, as when it failed, the counters would be those of the server's whole life."""
    counts = {key: value - before.get(key, 0) for key, value in after.items() if before}
    if "gauge" in after:
        counts |= {"gauge": after["gauge"], "gauge readings": 1}
    return counts


def read_answer(answer: Mapping[str, Any]) -> Counts:
    """From llama.cpp's timings, or from OpenAI's fields for predicted output."""
    timings, details = answer.get("timings") or {}, answer["usage"].get("completion_tokens_details") or {}
    if "draft_n" in timings:
        return {"drafted": int(timings["draft_n"]), "accepted": int(timings["draft_n_accepted"])}
    accepted, rejected = (int(details.get(f"{kind}_prediction_tokens") or 0) for kind in ("accepted", "rejected"))
    return {"drafted": accepted + rejected, "accepted": accepted} if accepted + rejected else {}


def acceptance(counts: Counter[str], tokens: int) -> dict[str, Any]:
    """`tokens` leaves out each reply's first, as in any report, so that those not drafted are one for each round."""
    drafted, accepted = int(counts["drafted"]), int(counts["accepted"])
    rounds = max(tokens - accepted, int(counts["rounds"])) if drafted else None  # other clients' rounds count too
    positions = sorted(int(key.split()[1]) for key in counts if key.startswith("position"))
    shares = [counts[f"position {position}"] / rounds for position in positions] if rounds else []
    while shares and not shares[-1]:
        shares.pop()
    gauge = ratio(counts["gauge"], counts["gauge readings"])
    return {
        "rounds": rounds,
        "acceptance_length": (rounds + accepted) / rounds if rounds else gauge,
        "acceptance_by_position": shares or None,
        "drafted_tokens": drafted or None,
        "accepted_tokens": accepted if drafted else None,
        "drafting_rounds": int(counts["rounds"]) or None,
        "engine_acceptance_length": 1 + accepted / counts["rounds"] if counts["rounds"] else gauge,
        "engine_acceptance_rate": ratio(accepted, drafted),
    }
