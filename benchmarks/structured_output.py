"""Structured output with speculation, against plain decoding under the same grammar.

The arms decode each request one after the other, so that a machine's slow moments hit them alike. Decoding is timed
whole, with the masks, and without prefill. Every finished reply is validated by the `jsonschema` package, and the
script fails if one is invalid or if an arm's tokens differ from plain decoding's.

    python benchmarks/structured_output.py --drafter HEAD HEAD+ngram [--grammar-alone] [--control]
"""

import json
import sys
import time
from collections import Counter, defaultdict

import jsonschema
from common import parser, start, table
from structured_workload import TASKS, workload

from drafthead.inference.adaptive import AdaptivePolicy
from drafthead.inference.decoder import DecoderPlan
from drafthead.inference.drafters.base import Drafter
from drafthead.inference.engine import Engine
from drafthead.inference.options import TreeOptions
from drafthead.inference.policy import fixed_tree
from drafthead.inference.sequence import Request, SequenceState
from drafthead.runtime.progress import Progress

PLAIN, WARM_UP_REQUESTS = "plain", 5
SHARES = (("finished", "requests"), ("valid", "finished"), ("equal", "requests"))


class GrammarAlone(Drafter):
    """It proposes nothing, so all its drafts come from the grammar."""


def decode(engine: Engine, request: Request) -> tuple[SequenceState, float]:
    sequence = engine.add(request)
    while not sequence.tokens:
        engine.step()
    started = time.perf_counter()
    engine.finish([sequence])
    return sequence, time.perf_counter() - started


def is_valid(text: str, schema: dict[str, object]) -> bool:
    try:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--drafter", nargs="+", required=True, help="one arm each; + merges drafters")
    arguments.add_argument("--grammar-alone", action="store_true", help="an arm with the grammar's drafts and no other")
    arguments.add_argument("--control", action="store_true", help="plain decoding again, which shows the noise")
    arguments.add_argument("--requests", type=int, default=200)
    arguments.add_argument("--max-new-tokens", type=int, default=160)
    arguments.add_argument("--temperature", type=float, default=0.0)
    arguments.add_argument("--nodes", type=int, help="a fixed tree; by default it is sized at run time")
    arguments.add_argument("--seed", type=int, default=0)
    arguments.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    options = arguments.parse_args()
    if options.cpu_time:
        time.perf_counter = time.process_time  # the adaptive policy must read the same clock
    target = start(options)

    plan, engines = DecoderPlan(target.model_info), {PLAIN: Engine(target)}
    if options.control:
        engines["control"] = Engine(target)
    if options.grammar_alone:
        engines["grammar alone"] = Engine(target, GrammarAlone(), AdaptivePolicy(fixed_tree()))
    for name in options.drafter:
        own = DecoderPlan(target.model_info, name.split("+"), TreeOptions(nodes=options.nodes), adaptive=True)
        engines[own.drafter.description["type"]] = own.engine(target, measuring=True)

    def request(index: int, prompt: str, schema: dict[str, object]) -> Request:
        limit, temperature = options.max_new_tokens, options.temperature
        return plan.request(prompt, limit, index, response_format=schema, temperature=temperature)

    for index, (_, prompt, schema) in enumerate(workload(WARM_UP_REQUESTS, options.seed - 1)):
        for engine in engines.values():
            engine.run([request(index, prompt, schema)])

    totals: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)  # by arm and by part of the workload
    with Progress("Decoding", options.requests, "requests") as progress:
        for index, (task, prompt, schema) in enumerate(workload(options.requests, options.seed)):
            order = list(engines)[:: 1 if index % 2 else -1]
            replies = {name: decode(engines[name], request(index, prompt, schema)) for name in order}
            for name, (reply, seconds) in replies.items():
                finished = reply.finish_reason == "stop"
                counts = {"requests": 1, "tokens": len(reply.tokens) - 1, "rounds": len(reply.accepted)}
                counts |= {"finished": finished, "equal": reply.tokens == replies[PLAIN][0].tokens}
                counts |= {"valid": finished and is_valid(plan.chat.decode_text(reply.tokens), schema)}
                for part in ("all", task, *["finished"] * finished):
                    totals[name, part].update(counts, nodes=reply.drafted, seconds=seconds)
            progress.advance()

    def speedup(name: str, part: str) -> str:
        return f"{totals[PLAIN, part]['seconds'] / totals[name, part]['seconds']:.2f}" if totals[name, part] else ""

    def per_round(name: str, part: str, key: str = "tokens") -> str:
        return f"{totals[name, part][key] / totals[name, part]['rounds']:.2f}"

    others = [name for name in engines if name != PLAIN]
    table(
        ["Task", *(f"{name}: {figure}" for name in others for figure in ("tokens per round", "speedup"))],
        [
            [task, *(cell for name in others for cell in (per_round(name, task), speedup(name, task)))]
            for task in list(TASKS)[: options.requests]
        ],
    )
    header = ["Finished", "Valid", "Equal to plain", "Tokens per round", "Nodes", "Tokens/s", "Speedup"]
    table(
        ["Decoder", *header, "On finished replies"],
        [
            [
                name,
                *(f"{own[key]} of {own[out_of]}" for key, out_of in SHARES),
                *(per_round(name, "all", key) for key in ("tokens", "nodes")),
                f"{own['tokens'] / own['seconds']:.0f}",
                *(speedup(name, part) for part in ("all", "finished")),
            ]
            for name in engines
            for own in [totals[name, "all"]]
        ],
    )
    if any(totals[name, "all"][key] < totals[name, "all"][out_of] for name in engines for key, out_of in SHARES[1:]):
        sys.exit("A finished reply is invalid, or a reply differs from plain decoding's.")


if __name__ == "__main__":
    main()
