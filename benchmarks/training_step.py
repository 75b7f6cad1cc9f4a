"""A training step's useful FLOP rate, against a large matrix product on the same device and in the same type.

Useful are the products of the head's layers and of the loss, for reply tokens alone. The time is the whole step's,
with the optimizer, attention, prompts and padding. The target's features are given, as they are where a run kept them.

    python benchmarks/training_step.py [--recipe qwen3-8b/eagle3 --batch-tokens 8192]
"""

import statistics

import torch
from common import bundled_recipe, in_turns, median_and_range, parser, start, table

from drafthead.data.packing import padded_length
from drafthead.heads.families import family
from drafthead.model.device import head_dtype
from drafthead.model.linear import library_product
from drafthead.model.packed import PackedBatch
from drafthead.runtime.distributed import Ranks
from drafthead.training.cost import HeadCost
from drafthead.training.loss import Objective, SampledSoftmax
from drafthead.training.strategies import DDPStrategy

PROMPT, REPLY = 78, 132  # tokens in the default run's average sample


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--recipe", default="eagle3", help="a bundled one, for its head and train sections")
    arguments.add_argument("--batch-tokens", type=int, help="instead of the recipe's")
    arguments.add_argument("--turns", type=int, default=15)
    options = arguments.parse_args()
    target = start(options)
    (settings, train), device = bundled_recipe(options.recipe, target), target.device
    head = family(settings.type)(settings, settings.shape_for(target.model_info.config)).to(device)

    count, length = (options.batch_tokens or train.batch_tokens) // (PROMPT + REPLY), PROMPT + REPLY
    samples = [(torch.randint(head.shape.draft_vocab_size, [length]), torch.arange(length) >= PROMPT)] * count
    packed = PackedBatch.of(samples, padded_length(count * length), device)
    features = target.features(packed, {*head.taps, target.last_layer})
    calibration = {layer: states[packed.supervised] for layer, states in features.items()}
    head.initialise(head.vocabulary, target.output, calibration | {0: target.embed(packed.tokens)})
    sampled_softmax = SampledSoftmax(head.vocabulary.cpu(), torch.ones(target.vocab_size), train.loss_tokens)
    strategy = DDPStrategy(Objective(head, target), train, Ranks(device))

    def step() -> None:
        candidates = sampled_softmax.candidates(samples[0][0], seed=0)
        strategy.accumulate(packed, features, 1 / (count * REPLY), True, candidates)
        strategy.step(1e-4)

    side = 2048 if device.type == "cpu" else 8192
    square = torch.randn(side, side).to(device, head_dtype(target.dtype))
    prepacked = library_product(square)
    times = in_turns(
        {"step": step, "a": lambda: square @ square, "b": lambda: prepacked(square)}, device, options.turns
    )
    peaks = [2 * side**3 / each for each in min(times["a"], times["b"], key=statistics.median)]
    cost, rows = HeadCost(head, train, target.dtype), []
    for name, steps in (("Useful", 0), ("With Muon's products", 1)):
        rates = [cost.flops(count * REPLY, steps) / each for each in times["step"]]
        shares = median_and_range([rate / peak for rate, peak in zip(rates, peaks, strict=True)])
        rows.append([name, *(f"{statistics.median(each) / 1e9:,.0f}" for each in (rates, peaks)), shares])
    step_time = f"A step of {count * length:,} tokens takes {statistics.median(times['step']):.3f} s"
    table([step_time, "GFLOP/s", f"A product of side {side:,}", "Share"], rows)


if __name__ == "__main__":
    main()
