"""How far our logits and llama.cpp's are, on the same GGUF file, from those of the exactly widened model.

    python benchmarks/gguf_accuracy.py --gguf q8_0.gguf q4_k_m.gguf --data a.jsonl b.jsonl --llama-cpp DIR

llama-server writes a greedy reply to each prompt, and gives the log-probabilities of its likeliest tokens at every
step. We and transformers, in float32, then read the same reply. All are compared on those tokens. Nothing is timed.
"""

import argparse
import sys
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from common import environment, prompts, table
from torch import Tensor

from drafthead.engine_check.client import post
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_hf_model, load_target
from drafthead.model.target import Target
from drafthead.model.tree import ForwardBatch
from drafthead.runtime import process
from drafthead.runtime.engine_process import LLAMA_CPP, EngineProcess

MODES = {"its defaults": [], "a float32 cache": ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gguf", nargs="+", type=Path, required=True)
    parser.add_argument("--data", nargs="+", type=Path, required=True)
    parser.add_argument("--llama-cpp", help="the folder of llama-server, if it is not on PATH")
    parser.add_argument("--prompts", type=int, default=4, help="from each file")
    parser.add_argument("--max-new-tokens", type=int, default=48)
    parser.add_argument("--top", type=int, default=20, help="tokens compared at each step")
    return parser.parse_args()


def their_steps(
    server: EngineProcess, prompt: list[int], options: argparse.Namespace
) -> tuple[list[int], Tensor, Tensor]:
    """The reply, and the [N, top] ids and log-probabilities at its steps."""
    request = {"prompt": prompt, "n_predict": options.max_new_tokens, "n_probs": options.top, "temperature": 0}
    answer = post(server, "/completion", request | {"cache_prompt": False, "return_tokens": True})
    # The server reports no step for a token that ends inside a character, so a reply is used only up to there.
    pairs = zip(answer["tokens"], answer["completion_probabilities"], strict=False)
    steps = [step for _, step in takewhile(lambda pair: pair[0] == pair[1]["id"], pairs)]
    ids, logprobs = ([[each[key] for each in step["top_logprobs"]] for step in steps] for key in ("id", "logprob"))
    return answer["tokens"][: len(steps)], torch.tensor(ids), torch.tensor(logprobs)


def our_logits(target: Target, tokens: list[int], count: int) -> Tensor:
    batch, last = ForwardBatch.of_spans([0], [tokens], target.device), target.last_layer
    return target.logits(target.extend(batch, target.new_cache(), [last])[last][0, -count:])


def distances(found: Tensor, exact: Tensor) -> list[float]:
    """The mean and largest error of a log-probability, the mean KL divergence, and the share of other best tokens."""
    errors, (ours, theirs) = (found - exact).abs(), (each.double().log_softmax(1) for each in (found, exact))
    divergence, flipped = (theirs.exp() * (theirs - ours)).sum(1), found.argmax(1) != exact.argmax(1)
    return [float(each) for each in (errors.mean(), errors.max(), divergence.mean(), flipped.float().mean())]


@torch.no_grad()
def compare(file: Path, options: argparse.Namespace, logs: Path) -> list[list[Any]]:
    target = load_target(model_info := ModelInfo(str(file)), "float32", "cpu")
    widened, rows = load_hf_model(model_info, torch.float32, target.device), []
    asked = [prompt for path in options.data for prompt in prompts(path, target, options.prompts)]
    command = [LLAMA_CPP.find(options.llama_cpp, "--llama-cpp"), "-m", str(file), "-c", "2048", "-np", "1"]
    for mode, flags in MODES.items():
        with EngineProcess(LLAMA_CPP, [*command, "-t", str(torch.get_num_threads()), *flags], logs / "log") as server:
            replies = [their_steps(server, prompt, options) for prompt in asked]
            split = [post(server, "/tokenize", {"content": model_info.chat().decode(each)}) for each in asked]
        if [each["tokens"] for each in split] != asked:
            sys.exit(f"llama.cpp splits a prompt into other tokens than we do for {file}.")
        steps = []
        for prompt, (reply, ids, theirs) in zip(asked, replies, strict=True):
            tokens = prompt + reply[:-1]
            exact = widened(torch.tensor([tokens]), logits_to_keep=len(reply)).logits[0]
            ours = our_logits(target, tokens, len(reply))
            steps.append(torch.stack([*(each.log_softmax(1).gather(1, ids) for each in (exact, ours)), theirs]))
        exact, ours, theirs = torch.cat(steps, 1)
        for name, found in (("ours", ours), (f"llama.cpp with {mode}", theirs)):
            mean, largest, divergence, flipped = distances(found, exact)
            ratio = mean / distances(theirs, exact)[0]
            figures = f"{mean:.2g}", f"{ratio:.2f}", f"{largest:.2g}", f"{divergence:.2g}", f"{flipped:.1%}"
            rows.append([file.stem, name, len(exact), *figures])
    print(environment(target), file=sys.stderr)
    return rows


def main() -> None:
    options = parse()
    process.start(sys.stderr)
    with TemporaryDirectory() as logs:
        rows = [row for file in options.gguf for row in compare(file, options, Path(logs))]
    header = "File", "Decoder", "Steps", "Mean error", "Over llama.cpp's", "Largest", "KL", "Other best token"
    table(header, rows)


if __name__ == "__main__":
    main()
