"""What each technique adds to a head, or what more data does. Both train on the first shards of a finished run.

    python benchmarks/training_techniques.py techniques runs/eagle3 --out variants --shards 2 [--set train.epochs=1]
    python benchmarks/training_techniques.py curve runs/eagle3 --out variants --shards 1 2 4

Acceptance length is that on the run's held-out prompts. The heads stay in --out, for acceptance.py to measure and plot.
The seconds are the steps' alone, and with another tap they include running the target, whose features were not kept.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from common import table

from drafthead.data.store import ReplyStore
from drafthead.training.checkpoint import Checkpoint

WITHOUT = {
    "with all of them": [],
    "without the copying start": ["head.copying=false"],
    "without the normed residual": ["head.norm_before_residual=false"],
    "with Muon's usual momentum": ["train.momentum=0.95"],
    "with the usual middle tap": ["head.middle_tap=0.5"],
    "with Muon on whole matrices": ["train.muon_rows=null"],
    "with the loss over the whole draft vocabulary": ["train.loss_tokens=null"],
    "with the target's MLP width": ["head.mlp_share=1"],
}


def first_shards(run: Path, count: int, folder: Path) -> Path:
    """A store of links to them."""
    store, smaller = ReplyStore(run.resolve() / "replies"), ReplyStore(folder)
    if not smaller.is_finished:
        shards = store.manifest()["shards"][:count]
        folder.mkdir(parents=True)
        for name in ("features", *(f"{shard}.safetensors" for shard in (*store.held_out_shards(), *shards))):
            (folder / name).symlink_to(store.folder / name)
        tokens = sum(len(store.reply_tokens(shard)) for shard in shards)
        smaller.finish(shards, store.held_out_prompts(), store.manifest() | {"reply_tokens": tokens})
    return folder


def train(recipe: str, replies: Path, output: Path, overrides: list[str]) -> list[object]:
    settings = [f"data.replies={replies}", f"output={output}", "stages=train", *overrides]
    subprocess.run([sys.executable, "-m", "drafthead", "run", recipe, *settings], check=True, stdout=sys.stderr)
    found = json.loads((output / "head" / "config.json").read_text())["drafthead"]["training"]
    seconds = Checkpoint(max((output / "train").glob("step-*"))).seconds
    return [f"{found['reply_tokens']:,}", f"{found['held_out_acceptance']:.2f}", round(seconds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["techniques", "curve"])
    parser.add_argument("run", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--shards", nargs="+", type=int, required=True)
    parser.add_argument("--recipe", default="eagle3")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for every arm")
    options = parser.parse_args()
    arms, rows = WITHOUT if options.what == "techniques" else {options.recipe: []}, []
    target = json.loads((options.run / "run.json").read_text())["target"]["name"]
    for count in options.shards:
        replies = first_shards(options.run, count, options.out / f"replies-{count}")
        for name, overrides in arms.items():
            output = options.out / "-".join([options.what, str(count), *overrides])
            rows.append([name, *train(options.recipe, replies, output, [f"target={target}", *options.set, *overrides])])
    table(["Head", "Reply tokens", "Held-out acceptance length", "Seconds of training"], rows)


if __name__ == "__main__":
    main()
