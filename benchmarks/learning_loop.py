"""Serve one workload with a log, train on that log, reload, and count the acceptance on the workload's later requests.

The later requests go to a second server, before and after its reload. That one has trees of a fixed size, so the
figures do not depend on timing. Further arguments go to `drafthead run`.

    python benchmarks/learning_loop.py --drafter runs/eagle3/head --data prompts.jsonl
"""

import argparse
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
from serving import serving

from drafthead.data.reader import read_conversations


def send(url: str, conversations: list[object], new_tokens: int) -> tuple[list[object], float]:
    """The greedy replies and their acceptance length. A reply's first token comes from its prompt, not a round."""

    def ask(messages: object) -> Any:
        body = {"messages": messages, "temperature": 0, "max_tokens": new_tokens}
        return client.post("/chat/completions", json=body).raise_for_status().json()

    with httpx.Client(base_url=url, timeout=None, trust_env=False) as client, ThreadPoolExecutor(32) as pool:
        answers = list(pool.map(ask, conversations))
    tokens = sum(each["usage"]["completion_tokens"] - 1 for each in answers)
    accepted = sum(each["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] for each in answers)
    return [each["choices"] for each in answers], tokens / (tokens - accepted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--drafter", required=True, help="a head")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--logged", type=int, default=128, help="requests before the training")
    parser.add_argument("--later", type=int, default=16, help="requests after it")
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--nodes", type=int, default=16)
    options, overrides = parser.parse_known_args()
    rows = [list(row.turns[0].messages) for row in read_conversations(options.data)]
    earlier, later = rows[: options.logged], rows[options.logged :][: options.later]
    drafthead = [sys.executable, "-m", "drafthead"]

    with tempfile.TemporaryDirectory() as folder:
        log, run = Path(folder) / "served.jsonl", Path(folder) / "run"
        server = [*drafthead, "serve", "--drafter", options.drafter, "--cache-gb", 1]
        with serving([*server, "--log-requests", log]) as port:
            send(url := f"http://127.0.0.1:{port}/v1", earlier, options.new_tokens)
            target = httpx.get(f"{url}/models", trust_env=False).json()["data"][0]["id"]
        settings = [f"target={target}", f"head.init={options.drafter}", f"data.sources=[{log}]", f"output={run}"]
        settings += ["data.replies=keep", "stages=replies,train", *overrides]
        subprocess.run([*drafthead, "run", "eagle3", *settings], check=True)
        with serving([*server, "--nodes", options.nodes, "--reload-from", run]) as port:
            replies, before = send(url := f"http://127.0.0.1:{port}/v1", later, options.new_tokens)
            print(
                "The reload:",
                httpx.post(f"{url}/drafter/reload", timeout=None, trust_env=False).raise_for_status().text,
            )
            new_replies, after = send(url, later, options.new_tokens)
    print(f"Acceptance length on {len(later)} later requests: {before:.2f} before, {after:.2f} after.")
    print("The replies are", "the same." if replies == new_replies else "NOT the same.")
    sys.exit(replies != new_replies)


if __name__ == "__main__":
    main()
