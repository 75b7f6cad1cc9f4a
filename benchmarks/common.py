"""What the speed benchmarks share. It needs neither a network nor pydantic, which a GPU node may lack."""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
import yaml

import drafthead.recipes
from drafthead.data.conversation import Dialogue
from drafthead.data.reader import read_conversations
from drafthead.eval.report import environment
from drafthead.heads.base import HeadSettings
from drafthead.heads.families import family
from drafthead.model.device import synchronize
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target
from drafthead.model.target import Target
from drafthead.pipeline.job import Hardware, TargetSize
from drafthead.pipeline.sizing import head_sizes, train_sizes, usual_budget
from drafthead.runtime import process
from drafthead.training.settings import TrainSettings

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    made.add_argument("--target", default=DEFAULT_TARGET)
    made.add_argument("--dtype", default="auto")
    made.add_argument("--device", default="auto")
    return made


def start(options: argparse.Namespace) -> Target:
    process.start(sys.stderr)
    target = load_target(ModelInfo(options.target), options.dtype, options.device)
    print(json.dumps(environment(target)), end="\n\n")
    return target


def bundled_recipe(name: str, target: Target) -> tuple[HeadSettings, TrainSettings]:
    """A bundled recipe's head and train sections, with the sizes that a run would choose for this target."""
    recipe = yaml.safe_load((Path(drafthead.recipes.__file__).parent / f"{name}.yaml").read_text())
    head = family(recipe["head"]["type"]).Settings(**recipe["head"])
    size, hardware = TargetSize.of(target.model_info), Hardware.of(target.device, 1)
    tokens = recipe["data"].get("token_budget") or usual_budget(head, size, hardware)
    train = train_sizes(head, size, hardware, tokens, reply_share=0.6, sample=220) | recipe.get("train", {})
    return replace(head, **head_sizes(head, size, tokens)), TrainSettings(**train)


def prompts(path: Path, target: Target, count: int) -> list[list[int]]:
    """First turns from all over the file, since files are sorted by category."""
    rows, chat = read_conversations(path), target.model_info.chat()
    return [Dialogue(rows[index * len(rows) // count], chat).prompt() for index in range(count)]


def seconds(work: Callable[[], object], device: torch.device) -> float:
    synchronize(device)
    started = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - started


def in_turns(arms: Mapping[str, Callable[[], object]], device: torch.device, turns: int) -> dict[str, list[float]]:
    """Each arm's seconds in each turn, so that a machine's slow moments hit them alike. The first turns warm up."""
    warming = 1 if device.type == "cpu" else 5
    timed = [{name: seconds(work, device) for name, work in arms.items()} for _ in range(warming + turns)]
    return {name: [turn[name] for turn in timed[warming:]] for name in arms}


def median_and_range(ratios: Sequence[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    print(lines[0], "|---|" + "--:|" * (len(header) - 1), *lines[1:], "", sep="\n", flush=True)
