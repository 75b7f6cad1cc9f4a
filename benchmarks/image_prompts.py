"""Acceptance length and speedup of heads on prompts with images, and whether the tokens are transformers'.

    python benchmarks/image_prompts.py pictures --draw 40     # writes pictures/train.jsonl and pictures/test.jsonl
    python benchmarks/image_prompts.py pictures --head runs/text/head --head runs/images/head

The pictures are drawn here: shapes, charts and signs. The test's pictures are not among those for training, but its
questions are. Speed counts the rounds after the first token, and so leaves out the vision tower, which no drafter
changes. The last column puts the time to the first token back in.
"""

import argparse
import json
import random
import statistics
import time
from pathlib import Path

import torch
from common import median_and_range, parser, start, table
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor

from drafthead.chat.messages import content_parts
from drafthead.data.conversation import Conversation
from drafthead.data.reader import read_conversations
from drafthead.inference.decoder import DecoderPlan
from drafthead.inference.engine import Engine
from drafthead.inference.options import TreeOptions
from drafthead.inference.sequence import Request
from drafthead.model.target import Target
from drafthead.model.vision import vision_of

COLOURS = ["red", "green", "blue", "orange", "purple", "black", "yellow", "brown"]
WORDS = ["Apples", "Bread", "Coffee", "Paris", "Tokyo", "Sales", "Open", "Monday", "Garden", "Music", "Water", "Books"]
QUESTIONS = [
    "Describe this image in detail.",
    "Can you describe this image?",
    "Explain what this picture shows, and what it could be used for.",
    "Write a detailed description for someone who cannot see this image.",
    "What do you see? Describe the colours and the layout in detail.",
    "Give a thorough analysis of this image.",
]
SIDE, TEST_PICTURES, NODES = 512, 6, 16


def shapes(luck: random.Random, path: Path) -> None:
    pen = ImageDraw.Draw(image := Image.new("RGB", (SIDE, SIDE), luck.choice(["white", "lightblue", "lightgray"])))
    for _ in range(luck.randint(1, 4)):
        circle = (luck.randint(90, 420), luck.randint(90, 420), luck.randint(40, 90))
        pen.regular_polygon(circle, luck.choice([3, 4, 6, 60]), fill=luck.choice(COLOURS))
    image.save(path)


def chart(luck: random.Random, path: Path) -> None:
    axes, labels = (figure := Figure((4, 4), SIDE / 4)).subplots(), luck.sample(WORDS, luck.randint(3, 5))
    values = [luck.randint(5, 100) for _ in labels]
    if luck.random() < 0.3:
        axes.pie(values, labels=labels)
    else:
        luck.choice([axes.bar, axes.plot])(labels, values, color=luck.choice(COLOURS))
    axes.set_title(f"{luck.choice(['Revenue', 'Visitors', 'Orders'])} in {luck.randint(2005, 2025)}")
    figure.savefig(path)


def sign(luck: random.Random, path: Path) -> None:
    ink, paper = luck.sample([*COLOURS, "white"], 2)
    image, text = Image.new("RGB", (SIDE, SIDE), paper), "\n".join(luck.sample(WORDS, luck.randint(1, 3)))
    ImageDraw.Draw(image).text((SIDE / 2, SIDE / 2), text, ink, ImageFont.load_default(80), anchor="mm", align="center")
    image.save(path)


def draw(folder: Path, count: int) -> None:
    """Each picture for training gets every question, so that the vision tower runs once for several replies."""
    folder.mkdir(parents=True, exist_ok=True)
    rows: dict[str, list[str]] = {"test": [], "train": []}
    for number in range(TEST_PICTURES + count):
        (shapes, chart, sign)[number % 3](random.Random(number), folder / f"{number}.png")
        is_test = number < TEST_PICTURES
        for question in QUESTIONS[number % 3 :: 3] if is_test else QUESTIONS:
            rows["test" if is_test else "train"].append(json.dumps({"image": f"{number}.png", "prompt": question}))
    for name, lines in rows.items():
        (folder / f"{name}.jsonl").write_text("\n".join(lines) + "\n")


def as_parts(row: Conversation) -> list[dict[str, object]]:
    def part(image: object) -> dict[str, object]:
        return {"type": "image", "path": image.location()}

    return [{"role": each["role"], "content": content_parts(each, part)} for each in row.turns[0].messages]


def decode(engine: Engine, request: Request) -> tuple[int, float, float]:
    """The tokens after the first, their seconds, and the seconds of prefill."""
    engine.kv.prefix_cache.clear()
    started, reply = time.perf_counter(), engine.add(request)
    times = [time.perf_counter() for advanced in engine.steps([reply]) if advanced]
    return len(reply.tokens) - 1, times[-1] - times[0], times[0] - started


def count_equal(options: argparse.Namespace, rows: list[Conversation], replies: list[list[int]], target: Target) -> int:
    model = AutoModelForImageTextToText.from_pretrained(options.target, dtype=target.dtype).to(target.device)
    processor, equal = AutoProcessor.from_pretrained(options.target), 0
    for row, reply in zip(rows, replies, strict=True):
        inputs = processor.apply_chat_template(
            as_parts(row),
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=dict(options.processor_kwargs),
        ).to(target.device)
        tokens = model.generate(**inputs, max_new_tokens=options.max_new_tokens, do_sample=False)
        equal += tokens[0, inputs["input_ids"].shape[1] :].tolist() == reply
    return equal


def measure(options: argparse.Namespace) -> None:
    target, rows = start(options), read_conversations(options.folder / "test.jsonl", options.limit)

    def plan(drafters: list[str], nodes: int | None) -> DecoderPlan:
        arguments = {"processor_kwargs": options.processor_kwargs}
        tree = TreeOptions(nodes=nodes)
        return DecoderPlan(target.model_info, drafters, tree, template_args=arguments, adaptive=True)

    requests = [plan([], 0).request(as_parts(row), options.max_new_tokens, seed=0) for row in rows]
    vision, towers = vision_of(target), {}
    for request in requests:  # every arm then finds its images encoded
        started = time.perf_counter()
        vision.encode(request.images)
        towers.setdefault(request.images[0].key, time.perf_counter() - started)
    tower = statistics.median(towers.values())
    plain = [each.tokens for each in plan([], 0).engine(target, len(rows)).run(requests)]
    print(f"{len(rows)} prompts, {sum(map(len, plain))} reply tokens, {tower:.2f} s to encode an image.")
    if options.compare:
        some = slice(0, None, max(len(rows) // options.compare, 1))
        print(f"Equal to transformers: {count_equal(options, rows[some], plain[some], target)} of {len(rows[some])}.")
    acceptance = {}
    for head in options.head:
        replies = plan([head], NODES).engine(target, measuring=True).run(requests)
        assert target.dtype != torch.float32 or [each.tokens for each in replies] == plain
        acceptance[head] = sum(len(each.tokens) - 1 for each in replies) / sum(len(each.accepted) for each in replies)
        print(f"{head}: acceptance length {acceptance[head]:.2f} with {NODES} nodes.", flush=True)
    if not options.runs:
        return

    arms = {name: plan([], 0).engine(target) for name in ("plain", "control")}
    arms |= {head: plan([head], None).engine(target, measuring=True) for head in options.head}
    for engine in arms.values():
        decode(engine, requests[0])
    rounds, wholes = ({name: [] for name in arms} for _ in range(2))
    for _ in range(options.runs):
        timed = [{name: decode(engine, request) for name, engine in arms.items()} for request in requests]
        for name in arms:
            tokens, seconds, prefill = map(sum, zip(*(each[name] for each in timed), strict=True))
            rounds[name].append(tokens / seconds)
            wholes[name].append(tokens / (seconds + prefill + tower * len(requests)))

    def against_plain(speeds: dict[str, list[float]], name: str) -> str:
        return median_and_range([ours / theirs for ours, theirs in zip(speeds[name], speeds["plain"], strict=True)])

    table(
        ["Decoder", "Acceptance length", "Tokens/s", "Speedup", "With the image and the prompt"],
        [
            [name, f"{acceptance.get(name, 1):.2f}", f"{statistics.median(rounds[name]):.1f}"]
            + [against_plain(speeds, name) for speeds in (rounds, wholes)]
            for name in arms
        ],
    )


def main() -> None:
    made = parser(__doc__)
    made.set_defaults(target="HuggingFaceTB/SmolVLM-256M-Instruct")
    made.add_argument("folder", type=Path)
    made.add_argument("--draw", type=int, metavar="N", help="draw N pictures for training and six to test on, and stop")
    made.add_argument("--head", action="append", default=[])
    made.add_argument("--processor-kwargs", type=json.loads, default={"do_image_splitting": False}, metavar="JSON")
    made.add_argument("--compare", type=int, default=0, metavar="N", help="compare N replies with transformers'")
    made.add_argument("--max-new-tokens", type=int, default=128)
    made.add_argument("--limit", type=int, help="the first prompts to take")
    made.add_argument("--runs", type=int, default=5, help="timed runs; 0 counts acceptance only")
    options = made.parse_args()
    if options.draw:
        draw(options.folder, options.draw)
    else:
        measure(options)


if __name__ == "__main__":
    main()
