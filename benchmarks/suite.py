"""One command for a machine, above all one with a GPU: its device tests and the speed benchmarks, into one file.

    python benchmarks/suite.py --out figures.md [--drafter HEAD --data mt_bench.jsonl humaneval.jsonl ...]

It needs no network: by default the targets have random weights, in the shapes of a 135M model and, on a GPU, of
Llama 3.1 8B. Those show what passes, drafts and training steps cost. Decoding with a head needs --drafter and --data.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]  # so that a bare checkout will do
from common import DEFAULT_TARGET  # noqa: E402
from helpers.tiny import END, make_tokenizer  # noqa: E402

DEVICE_TESTS = ("model/test_graphs.py", "model/test_devices.py", "kernels/test_kernels.py")
SMALL = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
SMALL |= {"num_attention_heads": 9, "num_key_value_heads": 3, "max_position_embeddings": 8192}
Job = tuple[str, list[str]]


def save_random_target(shape: str, folder: Path) -> None:
    if shape == "8b":
        config = AutoConfig.from_pretrained(ROOT / "recipes" / "llama-3.1-8b")
    else:
        config = AutoConfig.for_model("llama", **SMALL, tie_word_embeddings=True)
    config.bos_token_id, config.eos_token_id = 0, END
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()
    make_tokenizer().save_pretrained(folder)


def jobs(options: argparse.Namespace, scratch: Path) -> Iterator[Job]:
    def script(name: str, target: object, *more: object) -> list[str]:
        return [str(ROOT / "benchmarks" / f"{name}.py"), "--target", *map(str, (target, *more))]

    tests = [str(ROOT / "tests" / name) for name in DEVICE_TESTS]
    yield "Device tests", ["-m", "pytest", "-q", "-ra", "-o", "addopts=", "-m", "not thorough", *tests]
    prompts = scratch / "prompts.jsonl"
    rows = [{"prompt": f"What is the sum of {n} and the numbers? " * (1 + n % 5)} for n in range(128)]
    prompts.write_text("".join(json.dumps(row) + "\n" for row in rows))
    for shape in options.shapes:
        target, recipe = scratch / shape, ["--recipe", "llama-3.1-8b/eagle3" if shape == "8b" else "eagle3"]
        yield f"Passes, {shape} shapes", script("passes", target, *recipe)
        one_gpus_share = ["--batch-tokens", 8192] if shape == "8b" else []
        yield f"A training step, {shape} shapes", script("training_step", target, *recipe, *one_gpus_share)
        replies = ["--data", prompts, "--max-new-tokens", 64, "--batch-sizes", 128, "--continuous-sizes", 128]
        yield f"Writing replies, {shape} shapes", script("reply_writing", target, *replies, "--runs", 2)
        decoding = ["--data", prompts, "--drafter", "suffix", "--prompts", 1, "--max-new-tokens", 64]
        yield f"Plain decoding, {shape} shapes", script("decode_speed", target, *decoding)
    if options.drafter:
        standard = ["--drafter", options.drafter, f"{options.drafter}+suffix", "--data", *options.data]
        yield "Acceptance length", script("acceptance", options.target, *standard)
        yield "Decode speed", script("decode_speed", options.target, *standard, "--nodes", "adaptive", 16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="a Markdown file; it grows after each part")
    shapes = ["135m", "8b"]
    parser.add_argument("--shapes", nargs="*", choices=shapes, default=shapes[: 1 + torch.cuda.is_available()])
    parser.add_argument("--only", default="", metavar="WORD", help="the parts whose title has this word")
    parser.add_argument("--target", default=DEFAULT_TARGET, help="the one that --drafter is for")
    parser.add_argument("--drafter")
    parser.add_argument("--data", nargs="+")
    options = parser.parse_args()
    if bool(options.drafter) != bool(options.data):
        parser.error("--drafter and --data go together")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    failed = []
    with tempfile.TemporaryDirectory() as scratch, options.out.open("w") as figures:
        for title, arguments in jobs(options, Path(scratch)):
            if options.only.lower() not in title.lower():
                continue
            for folder in (Path(scratch, shape) for shape in options.shapes):
                if str(folder) in arguments and not folder.exists():
                    save_random_target(folder.name, folder)
            started = time.monotonic()
            done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment)
            failed += [title] if done.returncode else []
            ending = f"Failed:\n\n```\n{done.stderr[-4000:]}\n```" if done.returncode else ""
            section = f"## {title} ({time.monotonic() - started:.0f} s)\n\n{done.stdout}{ending}\n"
            for stream in (figures, sys.stdout):
                print(section, file=stream, flush=True)
    sys.exit(f"These failed: {'; '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
