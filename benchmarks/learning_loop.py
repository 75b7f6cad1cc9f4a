"""Serve one workload with a log, train on that log, reload, and count the acceptance on the workload's later requests.

The later requests are sent before and after the reload, and only once the run has read the log. Trees have a fixed
size, so no figure depends on timing. Further arguments go to `drafthead run`.

    python benchmarks/learning_loop.py --drafter runs/eagle3/head --data prompts.jsonl
"""

import argparse
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from serving import serving

from drafthead.data.reader import read_conversations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--drafter", required=True, help="a head")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--logged", type=int, default=320, help="requests before the training")
    parser.add_argument("--later", type=int, default=48, help="requests after it")
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--nodes", type=int, default=16)
    options, overrides = parser.parse_known_args()
    rows = [list(row.turns[0].messages) for row in read_conversations(options.data)]
    earlier, later = rows[: options.logged], rows[options.logged :][: options.later]
    drafthead = [sys.executable, "-m", "drafthead"]

    with tempfile.TemporaryDirectory() as folder:
        log, run = Path(folder) / "served.jsonl", Path(folder) / "run"
        server = ["serve", "--drafter", options.drafter, "--nodes", options.nodes, "--cache-gb", 1]
        with serving([*drafthead, *server, "--log-requests", log, "--reload-from", run]) as port:
            client = httpx.Client(base_url=f"http://127.0.0.1:{port}/v1", timeout=None, trust_env=False)

            def ask(messages: list[object]) -> dict:
                body = {"messages": messages, "temperature": 0, "max_tokens": options.new_tokens}
                return client.post("/chat/completions", json=body).raise_for_status().json()

            def send(conversations: list) -> tuple[list[object], float]:
                """The replies and their acceptance length. A reply's first token comes from its prompt."""
                with ThreadPoolExecutor(16) as pool:
                    answers = list(pool.map(ask, conversations))
                tokens = sum(each["usage"]["completion_tokens"] - 1 for each in answers)
                details = (each["usage"]["completion_tokens_details"] for each in answers)
                rounds = tokens - sum(each["accepted_prediction_tokens"] for each in details)
                return [each["choices"] for each in answers], tokens / rounds

            send(earlier)
            target = client.get("/models").json()["data"][0]["id"]
            settings = [f"target={target}", f"head.init={options.drafter}", f"data.sources=[{log}]", f"output={run}"]
            settings += ["data.replies=keep", "stages=replies,train", *overrides]
            subprocess.run([*drafthead, "run", "eagle3", *settings], check=True)
            replies, before = send(later)
            print("The reload:", json.dumps(client.post("/drafter/reload").raise_for_status().json()))
            new_replies, after = send(later)
    print(f"Acceptance length on {len(later)} later requests: {before:.2f} before, {after:.2f} after.")
    print("The replies are", "the same." if replies == new_replies else "NOT the same.")
    sys.exit(replies != new_replies)


if __name__ == "__main__":
    main()
