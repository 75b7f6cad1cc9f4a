"""Pack samples into optimizer steps, split each step into micro-batches for the ranks, and load their tensors."""

import math
import random
from collections.abc import Collection, Iterator, Sequence

import torch
import torch.nn.functional as F

from drafthead.data.store import ReplyStore, SampleRef
from drafthead.model.packed import PAD_MULTIPLE, PackedBatch, to_device
from drafthead.model.target import Features, Target
from drafthead.model.vision import features_with_images
from drafthead.runtime.hashing import derive_seed

Batch = list[SampleRef]

_OPEN_BATCHES = 32  # more would pack tighter, but would gather the short samples in the same batches
_SHARDS_AT_ONCE = 64  # shards that are shuffled together; the bound keeps memory from growing with the store
# A step fills its micro-batches almost to the last token, and whole samples rarely split that evenly. So a micro-batch
# may exceed its limit by this share, where the alternative is another pass on every rank.
_OVERSHOOT = 1 / 32


def padded_length(tokens: int) -> int:
    return math.ceil(tokens / PAD_MULTIPLE) * PAD_MULTIPLE


def largest_micro_batch(limit: int) -> int:
    """The most tokens that `split_step` puts into a batch of several samples."""
    return int(limit * (1 + _OVERSHOOT))


def pack(samples: Sequence[SampleRef], length: int, seed: int) -> list[Batch]:
    """Shuffle, then put each sample into the first recent batch that has room for it."""
    rng = random.Random(seed)
    batches: list[Batch] = []
    room: list[int] = []
    for sample in rng.sample(samples, len(samples)):
        recent = range(max(len(batches) - _OPEN_BATCHES, 0), len(batches))
        index = next((index for index in recent if room[index] >= sample.length), len(batches))
        if index == len(batches):
            batches.append([])
            room.append(length)
        batches[index].append(sample)
        room[index] -= sample.length
    rng.shuffle(batches)
    return batches


def epoch_batches(store: ReplyStore, shards: Sequence[str], length: int, seed: int) -> Iterator[Batch]:
    """Yield every sample once, in steps of up to `length` tokens. The order depends on the seed alone."""
    shuffled = random.Random(seed).sample(shards, len(shards))
    windows = math.ceil(len(shards) / _SHARDS_AT_ONCE)
    for window in range(windows):
        yield from pack(store.samples(sorted(shuffled[window::windows])), length, seed + window)


def split_step(step: Batch, ranks: int, limit: int) -> list[list[Batch]]:
    """Split a step into batches of similar size, indexed by micro-batch and then by rank.

    No batch exceeds `largest_micro_batch(limit)` unless it is a single sample. Every rank must run every micro-batch,
    so one that has no samples gets an idle batch.
    """
    micro_batches = math.ceil(min(math.ceil(_tokens(step) / limit), len(step)) / ranks)
    while not (parts := _balance(step, micro_batches * ranks, largest_micro_batch(limit))):
        micro_batches += 1
    filler = idle_batch(step)
    return [[part or filler for part in parts[first : first + ranks]] for first in range(0, len(parts), ranks)]


def idle_batch(step: Batch) -> Batch:
    """A batch of one token, which has nothing to predict and so adds no loss."""
    return [step[0]._replace(end=step[0].start + 1)]


def _tokens(samples: Sequence[SampleRef]) -> int:
    return sum(sample.length for sample in samples)


def _balance(step: Batch, count: int, limit: int) -> list[Batch] | None:
    """Divide the samples into `count` batches of similar size. None if one of several samples would exceed `limit`."""
    parts: list[Batch] = [[] for _ in range(count)]
    sizes = [0] * count
    for sample in sorted(step, key=lambda sample: -sample.length):
        lightest = sizes.index(min(sizes))
        parts[lightest].append(sample)
        sizes[lightest] += sample.length
    # All ranks wait for the heaviest batch, so it trades samples for shorter ones for as long as that helps.
    while divisible := [index for index in range(count) if len(parts[index]) > 1]:
        heaviest = max(divisible, key=sizes.__getitem__)
        for other in sorted(range(count), key=sizes.__getitem__):
            if moved := _trade(parts[heaviest], parts[other], sizes[heaviest] - sizes[other]):
                sizes[heaviest] -= moved
                sizes[other] += moved
                break
        else:
            return parts if sizes[heaviest] <= limit else None
    return parts


def _trade(heavy: Batch, light: Batch, gap: int) -> int:
    """Swap the two samples that best close the `gap` between two batches. Returns the tokens moved, or 0 if none do."""
    if gap <= PAD_MULTIPLE:  # padding takes up a gap this small
        return 0
    moves = ((a.length - b.length, i, j) for i, a in enumerate(heavy) for j, b in enumerate(light))
    moved, i, j = min(moves, key=lambda move: abs(2 * move[0] - gap), default=(0, 0, 0))
    if not 0 < moved < gap:
        return 0
    heavy[i], light[j] = light[j], heavy[i]
    return moved


def _with_images(store: ReplyStore, sample: SampleRef, target: Target, layers: Collection[int]) -> Features | None:
    """The features of a sample that has images, which a packed pass does not take. None for any other."""
    images = store.read_images(sample)
    return features_with_images(target, store.read(sample)[0].tolist(), images, layers) if images else None


def load_batch(
    store: ReplyStore, samples: Sequence[SampleRef], target: Target, layers: Collection[int], seed: int = 0
) -> tuple[PackedBatch, Features]:
    """Pack the samples into a row of T tokens. Also return the target's features, [T, H] by layer."""
    length = padded_length(_tokens(samples))
    seeds = [derive_seed(seed, sample) for sample in samples]
    packed = PackedBatch.of([store.read(sample) for sample in samples], length, target.device, seeds)
    stored = [store.read_features(sample, layers) or _with_images(store, sample, target, layers) for sample in samples]
    if not any(stored):
        return packed, target.features(packed, layers)
    # Stored and recomputed features round differently. Only the missing ones are computed, a sample at a time, so that
    # no sample's features depend on what shares its batch.
    by_sample = [
        kept or load_batch(store, [sample], target, layers)[1] for sample, kept in zip(samples, stored, strict=True)
    ]

    def joined(layer: int) -> torch.Tensor:
        parts = [each[layer][: sample.length] for sample, each in zip(samples, by_sample, strict=True)]
        states = torch.cat([to_device(part, target.device).to(target.dtype) for part in parts])
        return F.pad(states, (0, 0, 0, length - len(states)))

    return packed, {layer: joined(layer) for layer in layers}
