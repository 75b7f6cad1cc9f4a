"""Writing a shard of replies, against transformers' batched `generate` and its `generate_batch`.

All arms answer the same one-turn prompts, prefill included. Ours is a run's own writer, which also keeps features.
Replies are greedy unless --temperature is given, so that all arms write the same tokens.

    python benchmarks/reply_writing.py --data runs/eagle3/prompts/00000.jsonl [--batch-sizes 32 128]
"""

import statistics
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from common import median_and_range, parser, seconds, start, table

from drafthead.data.conversation import Dialogue
from drafthead.data.reader import read_conversations
from drafthead.data.replies import SampleBuilder
from drafthead.data.settings import DataSettings
from drafthead.heads.base import default_taps
from drafthead.model.loading import load_hf_model
from drafthead.runtime.progress import say

PAGE = 32  # tokens in a block of `generate_batch`'s cache


def batched(model: Any, prompts: list[list[int]], config: Any, size: int) -> int:
    """Prompts of like length share a batch. Returns the reply tokens."""
    by_length, total = sorted(prompts, key=len), 0
    ends = torch.tensor(config.eos_token_id, device=model.device)
    for first in range(0, len(prompts), size):
        batch = by_length[first : first + size]
        width = len(batch[-1])
        ids = torch.tensor([[config.pad_token_id] * (width - len(row)) + row for row in batch], device=model.device)
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in batch], device=model.device)
        ended = torch.isin(model.generate(ids, config, attention_mask=mask)[:, width:], ends).long()
        total += int((ended.cumsum(1) == ended).sum())
    return total


def continuous(model: Any, prompts: list[list[int]], config: Any, size: int) -> int:
    pages = sum((len(prompt) + config.max_new_tokens) // PAGE + 2 for prompt in prompts)
    page = "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
    batching = transformers.ContinuousBatchingConfig(
        num_blocks=2 * pages, max_batch_tokens=512, max_requests_per_batch=size, **{page: PAGE}
    )
    replies = model.generate_batch(prompts, config, batching)
    assert len(replies) == len(prompts) and not any(reply.error for reply in replies.values())
    return sum(len(reply.generated_tokens) for reply in replies.values())


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--data", type=Path, required=True)
    arguments.add_argument("--prompts", type=int, default=DataSettings.shard_size)
    arguments.add_argument("--batch-sizes", nargs="+", type=int, default=[32, 64, 128], help="of `generate`")
    arguments.add_argument("--continuous-sizes", nargs="*", type=int, default=[8, 32], help="of `generate_batch`")
    arguments.add_argument("--max-new-tokens", type=int, default=DataSettings.max_new_tokens)
    arguments.add_argument("--temperature", type=float, default=0.0)
    arguments.add_argument("--runs", type=int, default=3, help="after the first, only the fastest baseline runs")
    options = arguments.parse_args()
    target = start(options)
    chat, rows = target.model_info.chat(), read_conversations(options.data)[: options.prompts]
    prompts = [Dialogue(row, chat).prompt() for row in rows]
    model, ends = load_hf_model(target.model_info, target.dtype, target.device), sorted(target.model_info.end_tokens)
    sampling = {"do_sample": True, "temperature": options.temperature, "top_k": 0} if options.temperature else {}
    config = transformers.GenerationConfig(
        max_new_tokens=options.max_new_tokens, eos_token_id=ends, pad_token_id=ends[0], **sampling
    )
    settings = DataSettings(max_new_tokens=options.max_new_tokens, temperatures=(options.temperature,))

    def ours() -> int:
        layers = {*default_taps(target.last_layer), target.last_layer}
        samples = SampleBuilder(settings, chat, settings.max_length, seed=0).generate(
            rows, target, layers, lambda _: None
        )
        return sum(sum(sample.supervised) for sample in samples)

    arms: dict[str, Callable[[], int]] = {"drafthead": ours}
    arms |= {f"`generate`, batch {n}": partial(batched, model, prompts, config, n) for n in options.batch_sizes}
    arms |= {
        f"`generate_batch`, batch {n}": partial(continuous, model, prompts, config, n) for n in options.continuous_sizes
    }
    speeds, tokens, names = defaultdict(list), {}, list(arms)
    for _ in range(options.runs):
        for name in names:
            spent = seconds(lambda name=name: tokens.update({name: arms[name]()}), target.device)
            speeds[name].append(tokens[name] / spent)
            say(f"{name}: {speeds[name][-1]:.0f} tokens/s")
        names = [names[0], max(names[1:], key=lambda name: speeds[name][0])]
    lines = []
    for name, each in speeds.items():
        ratio = median_and_range([own / other for own, other in zip(speeds["drafthead"], each, strict=False)])
        lines.append([name, tokens[name], f"{statistics.median(each):.0f}", ratio])
    table(["Writer", "Reply tokens", "Tokens/s", "drafthead is faster by"], lines)


if __name__ == "__main__":
    main()
