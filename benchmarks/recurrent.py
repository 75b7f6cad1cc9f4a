"""Writing 32 replies at once on a random model of Qwen3.5's shape, against another checkout of drafthead.

The model has about 100M parameters, stored in bfloat16 as real checkpoints are. Each arm is a process that runs the
engine as a run's reply writer does, with features kept and prefill included. The arms take turns.

    git worktree add ../release RELEASE
    python benchmarks/recurrent.py ../release [--experts] [--cpu-time]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

# Qwen3.5-0.8B's head sizes and its three recurrent layers to one of attention, at a smaller width and depth.
SHAPE = {"vocab_size": 32768, "hidden_size": 640, "num_hidden_layers": 12, "tie_word_embeddings": True}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256, "linear_conv_kernel_dim": 4}
SHAPE |= {"linear_num_key_heads": 8, "linear_num_value_heads": 8}
SHAPE |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
DENSE = {"model_type": "qwen3_5_text", "intermediate_size": 1920}
MIXTURE = {"model_type": "qwen3_5_moe_text", "num_experts": 16, "num_experts_per_tok": 2}
MIXTURE |= {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}


def save_model(folder: str, has_experts: bool) -> int:
    torch.manual_seed(0)
    config = AutoConfig.for_model(**SHAPE, **MIXTURE if has_experts else DENSE)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return model.num_parameters()


def write_replies(options: argparse.Namespace) -> None:
    """This runs in either checkout, so it imports drafthead itself."""
    from drafthead.heads.base import default_taps
    from drafthead.inference.engine import Engine
    from drafthead.inference.policy import NO_DRAFTS, FixedPolicy
    from drafthead.inference.replay import FeatureRecorder
    from drafthead.inference.sequence import Request
    from drafthead.model.info import ModelInfo
    from drafthead.model.loading import load_target
    from drafthead.runtime import process

    process.start(sys.stderr)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"any": 0}, "any")))
    target = load_target(ModelInfo(options.model, tokenizer=tokenizer), options.dtype, options.device, options.backend)
    recorder = FeatureRecorder({*default_taps(target.last_layer), target.last_layer})
    engine, random = Engine(target, recorder, FixedPolicy(NO_DRAFTS), options.replies), torch.Generator().manual_seed(0)
    lengths = torch.randint(options.prompt // 2, options.prompt * 3 // 2, [options.replies], generator=random)
    prompts = [torch.randint(target.vocab_size, [length], generator=random).tolist() for length in lengths]
    engine.run([Request(prompts[0][:4], 2, end_tokens=frozenset())])
    clock = time.process_time if options.cpu_time else time.perf_counter
    started = clock()
    replies = engine.run(Request(prompt, options.tokens, end_tokens=frozenset()) for prompt in prompts)
    speed = options.replies * options.tokens / (clock() - started)
    print(json.dumps({"speed": speed, "tokens": [reply.tokens for reply in replies]}))


def arm(checkout: Path, backend: str, folder: str) -> dict:
    line = [sys.executable, __file__, *sys.argv[1:], "--model", folder, "--backend", backend]
    done = subprocess.run(line, env=os.environ | {"PYTHONPATH": str(checkout)}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"In {checkout}: {done.stderr}")
    result = json.loads(done.stdout.splitlines()[-1])
    print(f"{checkout}, backend {backend}: {result['speed']:.1f} tokens/s", file=sys.stderr)
    return result


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    arguments.add_argument("checkout", type=Path)
    arguments.add_argument("--experts", action="store_true", help="a mixture of experts in place of each MLP")
    arguments.add_argument("--replies", type=int, default=32)
    arguments.add_argument("--prompt", type=int, default=16, help="the mean tokens of a prompt")
    arguments.add_argument("--tokens", type=int, default=32, help="of each reply")
    arguments.add_argument("--runs", type=int, default=3)
    arguments.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    arguments.add_argument("--dtype", default="float32")
    arguments.add_argument("--device", default="auto")
    for name in ("--model", "--backend"):
        arguments.add_argument(name, help=argparse.SUPPRESS)
    options = arguments.parse_args()
    if options.model:
        return write_replies(options)
    from common import median_and_range, table

    here = Path(__file__).resolve().parents[1]
    arms = {
        "The other checkout": (options.checkout.resolve(), "auto"),
        "This one, `transformers` backend": (here, "transformers"),
        "This one": (here, "auto"),
    }
    with tempfile.TemporaryDirectory() as folder:
        print(f"{save_model(folder, options.experts) / 1e6:.0f}M parameters\n")
        runs = [[arm(*each, folder) for each in arms.values()] for _ in range(options.runs)]
    rows = []
    for index, name in enumerate(arms):
        speed = statistics.median(run[index]["speed"] for run in runs)
        ratio = median_and_range([run[index]["speed"] / run[0]["speed"] for run in runs])
        same = sum(ours == theirs for ours, theirs in zip(runs[0][index]["tokens"], runs[0][0]["tokens"], strict=True))
        rows.append([name, f"{speed:.0f}", ratio, f"{same} of {options.replies}"])
    return table(["", "Tokens/s", "Ratio", "Replies that equal the other's"], rows)


if __name__ == "__main__":
    main()
