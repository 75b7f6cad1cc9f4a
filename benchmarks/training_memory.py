"""Peak memory of training: on a long sample against the dense reference, and on ten times the data.

    python benchmarks/training_memory.py long [--tokens 8192]       # also checks the formula behind `--plan`
    python benchmarks/training_memory.py data RUN [key=value ...]   # RUN has finished replies

Each arm has a process of its own. On a CPU the figure is its resident memory, which needs Linux.
"""

import argparse
import json
import multiprocessing
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from drafthead.data.store import ReplyStore
from drafthead.heads.families import family
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target
from drafthead.model.packed import PackedBatch
from drafthead.pipeline.plan import Plan
from drafthead.pipeline.recipe import load_recipe
from drafthead.runtime.distributed import Ranks
from drafthead.training.cost import HeadCost
from drafthead.training.loss import Objective
from drafthead.training.strategies import DDPStrategy

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from helpers.dense import dense_loss

ARMS = ("dense reference", "drafthead", "with activation checkpointing off")


def memory(device: torch.device, reset: bool = False) -> int:
    """The peak since the last reset."""
    if device.type == "cuda":
        if reset:
            torch.cuda.reset_peak_memory_stats()
        return torch.cuda.max_memory_allocated()
    if reset:
        Path("/proc/self/clear_refs").write_text("5")
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def one_step(arm: str, tokens: int, overrides: list[str]) -> tuple[int, int, float]:
    """Bytes above the loaded target, the plan's figure for them, and the loss. Every token but two is a reply's."""
    words = [*overrides, *["train.activation_checkpointing=false"] * (arm != ARMS[1])]
    recipe = Plan(load_recipe("eagle3", words)).recipe  # with the sizes that a run would choose
    target = load_target(ModelInfo(recipe.target), "float32", recipe.device)
    for parameter in (target.output.weight, target.embed(torch.arange(target.vocab_size, device=target.device))):
        parameter.sum()  # weights that are mapped from disk count once they are touched
    del parameter
    before = memory(target.device, reset=True)
    torch.manual_seed(0)
    shape = recipe.head.shape_for(target.model_info.config)
    head = family(recipe.head.type)(recipe.head, shape).to(target.device)
    sample = torch.randint(shape.vocab_size, (tokens,)), torch.arange(tokens) >= 2
    packed = PackedBatch.of([sample], tokens, target.device)
    # Memory does not depend on the features' values, and computing them would take most of the time.
    features = {
        layer: torch.randn(tokens, shape.hidden_size).to(target.device) for layer in {*head.taps, target.last_layer}
    }
    strategy = DDPStrategy(Objective(head, target, recipe.train.recomputes(tokens)), recipe.train, Ranks(target.device))
    if arm == ARMS[0]:
        loss = dense_loss(head, target, packed.tokens, packed.supervised.to(target.device), features) / tokens
        loss.backward()
    else:
        loss = strategy.accumulate(packed, features, 1 / tokens, last=True)
    strategy.step(1e-3)
    planned = sum(HeadCost(head, recipe.train, target.dtype).memory(tokens, 1, 0, target.device.type != "cpu"))
    return memory(target.device) - before, planned, float(loss.detach())


def long_sample(tokens: int, overrides: list[str]) -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        results = [pool.apply(one_step, (arm, tokens, overrides)) for arm in ARMS]
    print(f"| One step on {tokens:,} tokens | Loss | GB | Of the reference's | The plan's GB |\n|---|--:|--:|--:|--:|")
    for arm, (used, planned, loss) in zip(ARMS, results, strict=True):
        plan = "" if arm == ARMS[0] else f"{planned / 1e9:.2f}"
        print(f"| {arm} | {loss:.4f} | {used / 1e9:.2f} | {used / results[0][0]:.2f} | {plan} |")


def more_data(run: Path, overrides: list[str], copies: int) -> None:
    """The stores are links to the run's shards, so that they take no disk."""
    store, peaks = ReplyStore(run.resolve() / "replies"), []
    manifest = store.manifest()
    for times in (copies, 10 * copies):
        with tempfile.TemporaryDirectory() as folder:
            larger = ReplyStore(Path(folder, "replies"))
            larger.feature_folder.mkdir(parents=True)
            names = {f"{copy}-{shard}": shard for copy in range(times) for shard in manifest["shards"]}
            for name, shard in (names | {"held-out": "held-out"}).items():
                for link, original in ((larger.folder, store.folder), (larger.feature_folder, store.feature_folder)):
                    (link / f"{name}.safetensors").symlink_to(original / f"{shard}.safetensors")
            larger.finish(list(names), [], manifest | {"reply_tokens": times * manifest["reply_tokens"]})
            words = [f"data.replies={larger.folder}", f"output={folder}/run", "stages=train", "train.max_steps=5"]
            subprocess.run(
                [sys.executable, "-m", "drafthead", "run", "eagle3", *words, *overrides], check=True, stdout=sys.stderr
            )
            rows = map(json.loads, Path(folder, "run", "metrics.jsonl").read_text().splitlines())
            peaks.append(max(row.get("train/memory_gb", 0) for row in rows))
            print(f"{times * manifest['reply_tokens']:,} reply tokens: {peaks[-1]:.2f} GB")
    print(f"Ten times the data takes {peaks[1] / peaks[0]:.2f} times the memory.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("long", "data"))
    parser.add_argument("words", nargs="*", metavar="[RUN] key=value")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--copies", type=int, default=20, help="of the run's replies in the smaller store")
    options = parser.parse_intermixed_args()
    if options.what == "long":
        long_sample(options.tokens, options.words)
    else:
        more_data(Path(options.words[0]), options.words[1:], options.copies)


if __name__ == "__main__":
    main()
