"""Send a server of its own thousands of mixed requests, with disconnects and malformed bodies among them.

It fails unless every valid one is answered, none gets a 500, every cache slot comes back and memory stays flat.
Options that it does not know go to `drafthead serve`. A tiny model will do.

    python benchmarks/server_soak.py --target MODEL --drafter HEAD --drafter suffix
"""

import argparse
import json
import random
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import httpx
import psutil

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
KINDS = {"whole": 30, "streamed": 30, "leaves a stream": 10, "leaves unanswered": 5, "malformed": 15, "mutated": 10}
ODD_VALUES = [-1, 0, 1.5, 10**30, True, "", "x", "\ud800", [], [None], [[]], {}, {"a": {}}, [{"role": 1}]]
MALFORMED = [b"", b"{", b"[]", b"null", b"\xff\xfe{", b'{"messages": NaN}', b"[" * 5000, b'{"messages": [{}]}']
WORDS = ["the", "cat", "sum", "river", "naïve", "日本", "🙂", "\n"]
FLAT = 1.02  # memory at the end, over memory once the first quarter has warmed it up


def valid_request(luck: random.Random) -> tuple[str, dict[str, Any]]:
    text = "Say " + " ".join(luck.choices(WORDS, k=luck.randrange(1, 20)))
    body = {"max_tokens": luck.randrange(1, 24), "n": luck.choice([1, 1, 1, 3]), "seed": luck.randrange(100)}
    body |= luck.choice([{"temperature": 0}, {"temperature": 0.8, "top_p": 0.9}, {"top_k": 5, "stop": ["a", "é"]}])
    if luck.random() < 0.7:
        return CHAT, body | {"messages": [{"role": "user", "content": text}]}
    return TEXT, body | {"prompt": text}


def send_one(client: httpx.Client, seed: int) -> tuple[str, bool]:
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
    if kind == "leaves a stream":
        with client.stream("POST", path, json=body | {"stream": True, "max_tokens": 100}) as answer:
            return kind, next(answer.iter_lines()).startswith("data: ")
    if kind == "leaves unanswered":
        with suppress(httpx.ReadTimeout):
            impatient = httpx.Timeout(60, read=0.005)
            return kind, client.post(path, json=body | {"max_tokens": 100}, timeout=impatient).status_code == 200
        return kind, True
    if kind == "malformed":
        answer = client.post(path, content=luck.choice(MALFORMED))
        return kind, answer.status_code == 400 and bool(answer.json()["error"]["message"])
    field = luck.choice([*body, "stream", "stream_options", "model", "tools", "chat_template_kwargs", "logit_bias"])
    answer = client.post(path, content=json.dumps(body | {field: luck.choice(ODD_VALUES)}))
    return kind, answer.status_code in (200, 400, 404)


def send_many(client: httpx.Client, seeds: range, clients: int = 16) -> Counter[tuple[str, bool]]:
    with ThreadPoolExecutor(clients) as pool:
        return Counter(pool.map(lambda seed: send_one(client, seed), seeds))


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
    options, for_the_server = parser.parse_known_args()
    command = [sys.executable, "-m", "drafthead", "serve", *for_the_server, "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            for line in server.stderr:
                print(line, end="", file=sys.stderr)
                if found := re.search(r" at (http://\S+)/v1", line):
                    break
            else:
                sys.exit("The server did not start.")
            threading.Thread(target=sys.stderr.writelines, args=(server.stderr,), daemon=True).start()
            client, quarter = httpx.Client(base_url=found[1], timeout=120, trust_env=False), options.requests // 4
            outcomes, memory, emptied = Counter[tuple[str, bool]](), [], []
            for start in range(0, 4 * quarter, quarter):
                outcomes += send_many(client, range(start, start + quarter))
                emptied.append(slots_come_back(client))
                memory.append(psutil.Process(server.pid).memory_info().rss / 2**20)
            counts = {
                name: value for name, value in metrics(client).items() if re.match(r"(http|repl|num_p).*_total", name)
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
        "every cache slot came back": all(emptied),
        "memory stayed flat": memory[-1] <= FLAT * memory[0],
        "the server drained": server.returncode == 0,
    }
    for claim, holds in checks.items():
        print(f"{claim}: {'yes' if holds else 'NO'}")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
