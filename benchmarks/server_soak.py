"""Send a server of its own thousands of mixed requests: schemas, tools, reloads, disconnects and malformed bodies.

It fails unless every valid one is answered, none gets a 500, every cache slot comes back and memory stays flat.
Each reload first copies one of `--heads` over the served one, while other reloads may be reading it.
Options that it does not know go to `drafthead serve`. A tiny model will do.

    python benchmarks/server_soak.py --heads HEAD OTHER_HEAD --drafter suffix
"""

import argparse
import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
import jsonschema
import psutil

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
KINDS = {"whole": 20, "streamed": 20, "schema": 12, "tool": 12, "reload": 3}
KINDS |= {"leaves a stream": 8, "leaves unanswered": 5, "malformed": 10, "mutated": 10}
MUTATED = ["stream", "stream_options", "model", "chat_template_kwargs", "logit_bias", "logprobs", "echo"]
MUTATED += ["tools", "tool_choice", "response_format"]
ODD_VALUES = [-1, 0, 1.5, 10**30, True, "", "x", "\ud800", [], [None], [[]], {}, {"a": {}}, [{"role": 1}]]
MALFORMED = [b"", b"{", b"[]", b"null", b"\xff\xfe{", b'{"messages": NaN}', b"[" * 5000, b'{"messages": [{}]}']
WORDS = ["the", "cat", "sum", "river", "naïve", "日本", "🙂", "\n"]
CLIENTS = 16
FLAT = 1.02  # memory at the end, over memory once the first quarter has warmed it up


def valid_request(luck: random.Random) -> tuple[str, dict[str, Any]]:
    text = "Say " + " ".join(luck.choices(WORDS, k=luck.randrange(1, 20)))
    body = {"max_tokens": luck.randrange(1, 24), "n": luck.choice([1, 1, 1, 3]), "seed": luck.randrange(100)}
    body |= luck.choice([{"temperature": 0}, {"temperature": 0.8, "top_p": 0.9}, {"top_k": 5, "stop": ["a", "é"]}])
    body |= luck.choice([{}, {}, {"frequency_penalty": 0.5, "logit_bias": {"70": 2}}])
    if luck.random() < 0.7:
        return CHAT, body | {"messages": [{"role": "user", "content": text}], "logprobs": luck.random() < 0.2}
    return TEXT, body | {"prompt": text} | luck.choice([{}, {}, {"echo": True, "logprobs": 2}])


def random_schema(luck: random.Random) -> dict[str, Any]:
    """Few of them are alike, so the server has to compile most, and its cache of grammars turns over."""
    values = [
        {"type": "integer", "minimum": 0, "maximum": luck.randrange(1, 999)},
        {"type": "string", "maxLength": luck.randrange(1, 6)},
        {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
        {"enum": luck.sample(WORDS, 2)},
    ]
    properties = {name: luck.choice(values) for name in luck.sample(WORDS[:4], 2)}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def gives_valid_json(client: httpx.Client, luck: random.Random, as_call: bool) -> bool:
    """A call's result is then sent back, for a reply to it."""
    schema, messages = random_schema(luck), [{"role": "user", "content": " ".join(luck.choices(WORDS, k=3))}]
    tools = {"tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}]}
    wanted = {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}
    wanted = tools | {"tool_choice": "required", "parallel_tool_calls": False} if as_call else wanted
    answer = client.post(CHAT, json={"messages": messages, "max_tokens": 100, "seed": luck.randrange(100), **wanted})
    if answer.status_code != 200:
        return False
    message = answer.json()["choices"][0]["message"]
    text = message["tool_calls"][0]["function"]["arguments"] if as_call else message["content"]
    if as_call:
        messages += [message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "7"}]
        answer = client.post(CHAT, json={"messages": messages, "max_tokens": 4, **tools})
    return answer.status_code == 200 and jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))


def send_one(client: httpx.Client, seed: int, replace_head: Callable[[random.Random], object]) -> tuple[str, bool]:
    """The kind of request, and whether it went as it should."""
    luck = random.Random(seed)
    (kind,), (path, body) = luck.choices(list(KINDS), list(KINDS.values())), valid_request(luck)
    if kind == "whole":
        answer = client.post(path, json=body)
        return kind, answer.status_code == 200 and len(answer.json()["choices"]) == body["n"]
    if kind == "streamed":
        *events, last = client.post(path, json=body | {"stream": True}).text.removesuffix("\n\n").split("\n\n")
        choices = [choice for event in events for choice in json.loads(event[6:]).get("choices", ())]
        return kind, last == "data: [DONE]" and sum(bool(choice["finish_reason"]) for choice in choices) == body["n"]
    if kind in ("schema", "tool"):
        return kind, gives_valid_json(client, luck, as_call=kind == "tool")
    if kind == "reload":
        replace_head(luck)
        return kind, client.post("/v1/drafter/reload").status_code in (200, 409)
    if kind == "leaves a stream":
        with client.stream("POST", path, json=body | {"stream": True, "max_tokens": 100}) as answer:
            return kind, next(answer.iter_lines()).startswith("data: ")
    if kind == "leaves unanswered":
        with suppress(httpx.ReadTimeout):
            impatient = httpx.Timeout(900, read=0.005)
            return kind, client.post(path, json=body | {"max_tokens": 100}, timeout=impatient).status_code == 200
        return kind, True
    if kind == "malformed":
        answer = client.post(path, content=luck.choice(MALFORMED))
        return kind, answer.status_code == 400 and bool(answer.json()["error"]["message"])
    field = luck.choice([*body, *MUTATED])
    answer = client.post(path, content=json.dumps(body | {field: luck.choice(ODD_VALUES)}))
    return kind, answer.status_code in (200, 400, 404)


def send_many(client: httpx.Client, seeds: range, heads: Sequence[Path], run: Path) -> Counter[tuple[str, bool]]:
    def replace_head(luck: random.Random) -> None:
        """As in a run, each file is moved into place, and for a moment the two belong to different heads."""
        with tempfile.TemporaryDirectory(dir=run) as staged:
            for path in sorted(luck.choice(heads).iterdir()):
                Path(shutil.copy(path, staged)).replace(run / "head" / path.name)

    with ThreadPoolExecutor(CLIENTS) as pool:
        return Counter(pool.map(lambda seed: send_one(client, seed, replace_head), seeds))


def metrics(client: httpx.Client) -> dict[str, float]:
    lines = [line.rpartition(" ") for line in client.get("/metrics").text.splitlines() if not line.startswith("#")]
    return {name.removeprefix("drafthead:"): float(value) for name, _, value in lines}


def slots_come_back(client: httpx.Client) -> bool:
    for _ in range(600):
        now = metrics(client)
        if not now["cache_slots"] + now["num_requests_running"] + now["num_requests_waiting"]:
            return True
        time.sleep(0.05)
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--heads", nargs="+", type=Path, required=True, help="two or more for one target")
    options, for_the_server = parser.parse_known_args()
    run = tempfile.TemporaryDirectory()
    shutil.copytree(options.heads[0], Path(run.name) / "head")
    for_the_server += ["--reload-from", run.name]
    command = [sys.executable, "-m", "drafthead", "serve", *for_the_server, "--host", "127.0.0.1", "--port", "0"]
    with run, subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            for line in server.stderr:
                print(line, end="", file=sys.stderr)
                if found := re.search(r" at (http://\S+)/v1", line):
                    break
            else:
                sys.exit("The server did not start.")
            threading.Thread(target=sys.stderr.writelines, args=(server.stderr,), daemon=True).start()
            client, quarter = httpx.Client(base_url=found[1], timeout=900, trust_env=False), options.requests // 4
            outcomes, memory, emptied = Counter[tuple[str, bool]](), [], []
            for start in range(0, 4 * quarter, quarter):
                outcomes += send_many(client, range(start, start + quarter), options.heads, Path(run.name))
                emptied.append(slots_come_back(client))
                memory.append(psutil.Process(server.pid).memory_info().rss / 2**20)
            counts = {
                name: value
                for name, value in metrics(client).items()
                if re.match(r"(http|repl|num_p|drafter).*_total", name)
            }
        finally:
            server.terminate()
    for kind in KINDS:
        print(f"{kind}: {outcomes[kind, True]} as expected, {outcomes[kind, False]} not")
    print(json.dumps(counts, indent=1))
    print("Memory after each quarter, MiB:", ", ".join(f"{each:.1f}" for each in memory))
    checks = {
        "every request went as it should": all(fine for _, fine in outcomes),
        "none failed": not any('status="5' in name or "error" in name for name in counts),
        "heads were swapped": counts["drafter_reloads_total"] > 0,
        "every cache slot came back": all(emptied),
        "memory stayed flat": memory[-1] <= FLAT * memory[0],
        "the server drained": server.returncode == 0,
    }
    for claim, holds in checks.items():
        print(f"{claim}: {'yes' if holds else 'NO'}")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
