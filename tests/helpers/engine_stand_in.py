"""A quick stand-in for `vllm` and `llama-server`. tests/engines compares the form of its answers with theirs.

`StandIn` writes the program into a folder, beside the settings that steer it and the record of what it was asked.
"""

import json
import os
import sys
import time
from pathlib import Path

SETTINGS = {
    "version": "0.32.0",  # with +cpu, it is a CPU build
    "seconds": {},  # of a request, by chain length; "0" is without a drafter
    "dies_at": None,  # [chain, number of the request]
    "transcripts": {},  # by the prompt's ids in JSON: the reply's ids, and each round's drafted and accepted counts
}
TOKENS, ROUNDS, ACCEPTED = 11, 5, 6  # of any other reply. Its last round accepts a draft past its end.


class StandIn:
    def __init__(self, folder, name="vllm", **settings):
        self.folder = folder
        folder.mkdir()
        program = folder / name
        program.write_text(f'#!/bin/sh\nexec {sys.executable} -S {__file__} "$0" "$@"\n')
        program.chmod(0o755)
        self.set(**settings)

    def set(self, **settings):
        """This also forgets what it was asked."""
        (self.folder / "settings.json").write_text(json.dumps(SETTINGS | settings))
        (self.folder / "record.jsonl").write_text("")

    def record(self, kind):
        events = map(json.loads, (self.folder / "record.jsonl").read_text().splitlines())
        return [event for event in events if kind in event]


def is_alive(pid):
    try:
        return "\nState:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


class _Engine:
    def __init__(self, program, arguments):
        self.folder, self.is_vllm, self.requests = program.parent, program.name == "vllm", []
        self.settings = json.loads((self.folder / "settings.json").read_text())
        self.flags = dict(zip(arguments, [*arguments[1:], None], strict=True))
        config = json.loads(self.flags.get("--speculative-config", "{}"))
        self.chain = config.get("num_speculative_tokens", int(self.flags.get("--spec-draft-n-max", 0)))
        self.files = [config.get("model"), self.flags.get("-m"), self.flags.get("-md")]

    def note(self, **event):
        with (self.folder / "record.jsonl").open("a") as file:
            file.write(json.dumps({"chain": self.chain, **event}) + "\n")

    def __call__(self, request, body):
        key = os.environ["VLLM_API_KEY" if self.is_vllm else "LLAMA_API_KEY"]
        if request.path == "/health":
            return 200, b"", {}
        if request.headers["Authorization"] != f"Bearer {key}":
            return 401, {"error": "Unauthorized"}, {}
        if request.path == "/v1/models":
            return 200, {"data": [{"id": "/models/target", "owned_by": "vllm" if self.is_vllm else "llamacpp"}]}, {}
        return 200, self.metrics() if request.path == "/metrics" else self.complete(json.loads(body)), {}

    def metrics(self):
        counts = {"drafts": ROUNDS, "draft_tokens": ROUNDS * self.chain, "accepted_tokens": ACCEPTED}
        prefix = "vllm" if self.is_vllm else "llamacpp"
        lines = [
            f"{prefix}:spec_decode_num_{name}_total {each * len(self.requests)}\n" for name, each in counts.items()
        ]
        return "".join(lines).encode() * bool(self.chain)

    def complete(self, body):
        if self.settings["dies_at"] == [self.chain, len(self.requests)]:
            print("torch.OutOfMemoryError: CUDA out of memory.", flush=True)
            os._exit(1)
        self.requests.append(body)
        self.note(request=body)
        if body.get("return_token_ids"):
            tokens, drafted, accepted = self.settings["transcripts"][json.dumps(body["prompt"])]
            rounds = {"per_step_drafted": drafted, "per_step_accepted": accepted}
            is_detailed = self.flags.get("--per-request-spec-decode-metrics") == "detailed"
            metrics = {"speculative_decoding": rounds} if is_detailed else None
            return {"choices": [{"token_ids": tokens}], "metrics": metrics}
        time.sleep(self.settings["seconds"].get(str(self.chain), 0))
        text = f"chain {self.chain}"
        choice = {"message": {"role": "assistant", "content": text}} if "messages" in body else {"text": text}
        return {"choices": [choice], "usage": {"completion_tokens": TOKENS}}


def main(program, *arguments):
    from loopback import serving

    engine = _Engine(Path(program), arguments)
    if arguments == ("--version",):
        version = engine.settings["version"]
        return print(version if engine.is_vllm else f"version: {version} (build 1, commit 0)")
    if arguments == ("--list-devices",):
        return print("Available devices:\n  (none)")
    earlier = [event["pid"] for event in map(json.loads, (engine.folder / "record.jsonl").open()) if "pid" in event]
    engine.note(arguments=arguments, pid=os.getpid(), others=sum(map(is_alive, earlier)))
    if missing := [file for file in engine.files if file and not Path(file).exists()]:
        sys.exit(f"OSError: {missing} do not exist")
    with serving(engine, int(engine.flags["--port"])):
        return time.sleep(600)


if __name__ == "__main__":
    main(*sys.argv[1:])
