"""A stand-in for vLLM with its hidden-state connector. It computes with stock transformers.

tests/engines/test_training_through_vllm.py compares its answers and files with the real one's.
"""

import fcntl
import json
import secrets
import sys
import threading
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import save_file

from helpers.loopback import serving
from helpers.tiny import stock_model

_ONE_AT_A_TIME = threading.Lock()
_model = cache(stock_model)


@cache
def _continue(folder, prompt, length, stops, temperature, seed):
    """The reply, and the input of every layer and of the final norm for each token that the model has read."""
    with _ONE_AT_A_TIME:
        model, text, generator = _model(folder), list(prompt), torch.Generator().manual_seed(seed)
        before_norm, states, past = [], [], None
        hook = model.model.norm.register_forward_pre_hook(lambda _, inputs: before_norm.append(inputs[0]))
        while len(text) == len(prompt) or (len(text) < len(prompt) + length and text[-1] not in stops):
            output = model(torch.tensor([text[-1:] if past else text]), cache=past, output_hidden_states=True)
            states.append(torch.stack([*output.hidden_states[:-1], before_norm[-1]], dim=2)[0])
            logits, past = output.logits[0, -1], output.past_key_values
            sampled = temperature and torch.multinomial((logits / temperature).softmax(0), 1, generator=generator)
            text.append(int(sampled if temperature else logits.argmax()))
        hook.remove()
    return text[len(prompt) :], torch.cat(states)


class VllmStandIn:
    """With no `layers` it has no connector. `trouble(request)` may return an answer in place of the real one."""

    def __init__(self, model, layers=(), storage=None, trouble=lambda request: None):
        self.model, self.layers, self.storage, self.trouble = model, sorted(layers), storage, trouble
        self.requests, self.most_files = [], 0

    def __call__(self, request, body):
        if request.path == "/v1/models":
            return 200, {"object": "list", "data": [{"id": "target", "owned_by": "vllm"}]}, {}
        asked = json.loads(body)
        self.requests.append(asked)
        return self.trouble(asked) or (200, self.answer(asked), {})

    def answer(self, asked):
        prompt, stops = asked["prompt"], tuple(asked.get("stop_token_ids", ()))
        seed = secrets.randbits(31) if asked["temperature"] else 0
        tokens, states = _continue(self.model, tuple(prompt), asked["max_tokens"], stops, asked["temperature"], seed)
        choice = {"index": 0, "finish_reason": "stop" if tokens[-1] in stops else "length", "token_ids": tokens}
        name = f"cmpl-{asked.get('request_id') or secrets.token_hex(8)}"
        answer = {
            "id": name,
            "choices": [choice],
            "system_fingerprint": f"vllm-{self.layers}",
            "kv_transfer_params": None,
        }
        if self.layers:
            read = prompt + tokens[:-1] if asked.get("kv_transfer_params", {}).get("include_output_tokens") else prompt
            path = Path(self.storage, f"{name}-0-{secrets.token_hex(4)}.safetensors")
            self._write_later(path, torch.tensor(read), states[: len(read), self.layers].contiguous())
            answer["kv_transfer_params"] = {"hidden_states_path": str(path)}
        return answer

    def _write_later(self, path, tokens, states):
        """As in vLLM, the lock is held before the answer is sent, and the file comes after it."""
        if not path.parent.exists():  # the engine that this stands in for has been stopped
            return
        lock = Path(f"{path}.lock").open("w")  # noqa: SIM115
        fcntl.flock(lock, fcntl.LOCK_EX)
        self.most_files = max(self.most_files, len(list(path.parent.glob("*.lock"))))

        def write():
            with lock:
                if path.parent.exists():
                    save_file({"token_ids": tokens, "hidden_states": states}, path)

        threading.Timer(0.002, write).start()


# It starts at once, since it leaves the model to the test's process. Like vLLM, it has a worker that is slow to die.
_PROGRAM = """#!{python} -IS
import http.server, json, os, subprocess, sys, urllib.request
option = lambda name: sys.argv[sys.argv.index(name) + 1]
if "--break" in sys.argv:
    sys.exit("ValueError: No available memory for the cache blocks.")
worker = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"])
with open({starts!r}, "a") as log:
    start = dict(arguments=sys.argv[1:], environment=dict(os.environ), pids=[os.getpid(), worker.pid])
    log.write(json.dumps(start) + os.linesep)

class Handler(http.server.BaseHTTPRequestHandler):
    def respond(self):
        status, content = 200, b""
        if self.path == "/health":
            pass
        elif self.headers.get("Authorization") != "Bearer " + os.environ["VLLM_API_KEY"]:
            status = 401
        else:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            request = urllib.request.Request({url!r} + self.path, body, dict(arguments=json.dumps(sys.argv[1:])))
            content = urllib.request.build_opener(urllib.request.ProxyHandler(dict())).open(request).read()
        self.send_response(status)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content)
    do_GET = do_POST = respond

http.server.ThreadingHTTPServer.request_queue_size = 512
http.server.ThreadingHTTPServer((option("--host"), int(option("--port"))), Handler).serve_forever()
"""


class Installation:
    """A folder with a `vllm` program. `servers` has a stand-in for each command line that got a request."""

    def __init__(self, folder):
        self.folder, self.servers, self.trouble = folder, {}, lambda request: None

    def starts(self):
        return [json.loads(line) for line in (self.folder / "starts").read_text().splitlines()]

    def __call__(self, request, body):
        words = json.loads(arguments := request.headers["arguments"])
        layers, storage = (), None
        if "--kv-transfer-config" in words:
            speculative, transfer = (json.loads(words[words.index(f"--{name}-config") + 1]) for name in _CONFIGS)
            layers = speculative["draft_model_config"]["hf_config"]["eagle_aux_hidden_state_layer_ids"]
            storage = transfer["kv_connector_extra_config"]["shared_storage_path"]
        server = VllmStandIn(Path(words[1]), layers, storage, lambda asked: self.trouble(asked))
        return self.servers.setdefault(arguments, server)(request, body)


_CONFIGS = ("speculative", "kv-transfer")


@contextmanager
def installed(folder):
    with serving(installation := Installation(folder)) as url:
        folder.mkdir()
        (folder / "starts").touch()
        (folder / "vllm").write_text(_PROGRAM.format(python=sys.executable, starts=str(folder / "starts"), url=url))
        (folder / "vllm").chmod(0o755)
        yield installation
