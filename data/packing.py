"""Samples into steps, and a step into the packed rows that each rank runs."""

import math
import random
from collections.abc import Collection, Iterator, Sequence

import torch
import torch.nn.functional as F

from drafthead.data.store import ReplyStore, SampleRef
from drafthead.model.packed import SHAPE_STEP, Packed
from drafthead.model.target import Features, Target
from drafthead.runtime.hashing import derive_seed

Batch = list[SampleRef]

_OPEN_BATCHES = 32  # more would pack tighter, but would gather the short samples in the same batches
_SHARDS_AT_ONCE = 64  # shuffled together, so that memory does not grow with the store


def padded_length(tokens: int) -> int:
    return math.ceil(tokens / SHAPE_STEP) * SHAPE_STEP


def pack(samples: Sequence[SampleRef], length: int, seed: int) -> list[Batch]:
    """Shuffle, then put each sample into the first recent batch that has room for it."""
    chance = random.Random(seed)
    batches: list[Batch] = []
    room: list[int] = []
    for sample in chance.sample(samples, len(samples)):
        recent = range(max(len(batches) - _OPEN_BATCHES, 0), len(batches))
        index = next((index for index in recent if room[index] >= sample.length), len(batches))
        if index == len(batches):
            batches.append([])
            room.append(length)
        batches[index].append(sample)
        room[index] -= sample.length
    chance.shuffle(batches)
    return batches


def epoch_batches(store: ReplyStore, shards: Sequence[str], length: int, seed: int) -> Iterator[Batch]:
    """Every sample once, in steps of up to `length` tokens. The order follows from the seed alone."""
    shuffled = random.Random(seed).sample(shards, len(shards))
    windows = math.ceil(len(shards) / _SHARDS_AT_ONCE)
    for window in range(windows):
        yield from pack(store.samples(sorted(shuffled[window::windows])), length, seed + window)


def split_step(step: Batch, ranks: int, limit: int) -> list[list[Batch]]:
    """By round, then by rank: parts of like size, none over `limit` tokens unless it is one sample.

    Every rank must run every round, so a part that is left empty gets an idle batch.
    """
    rounds = math.ceil(min(math.ceil(sum(sample.length for sample in step) / limit), len(step)) / ranks)
    while not (parts := _balance(step, rounds * ranks, limit)):
        rounds += 1
    filler = idle_batch(step)
    return [[part or filler for part in parts[first : first + ranks]] for first in range(0, len(parts), ranks)]


def idle_batch(step: Batch) -> Batch:
    """One token, which predicts nothing."""
    return [step[0]._replace(end=step[0].start + 1)]


def _balance(step: Batch, count: int, limit: int) -> list[Batch] | None:
    parts: list[Batch] = [[] for _ in range(count)]
    sizes = [0] * count
    for sample in sorted(step, key=lambda sample: -sample.length):
        lightest = sizes.index(min(sizes))
        if parts[lightest] and sizes[lightest] + sample.length > limit:
            return None
        parts[lightest].append(sample)
        sizes[lightest] += sample.length
    return parts


def load_batch(
    store: ReplyStore, samples: Sequence[SampleRef], target: Target, layers: Collection[int], seed: int = 0
) -> tuple[Packed, Features]:
    """With the target's features, [T, H]: those kept from writing the replies, or else computed now."""
    length = padded_length(sum(sample.length for sample in samples))
    seeds = [derive_seed(seed, sample) for sample in samples]
    packed = Packed.of([store.read(sample) for sample in samples], length, target.device, seeds)
    found = [store.read_features(sample, layers) for sample in samples]
    if not any(found):
        return packed, target.features(packed, layers)
    # Kept and recomputed features round differently, so no sample's depend on what shares its batch.
    whole = [
        kept or load_batch(store, [sample], target, layers)[1] for sample, kept in zip(samples, found, strict=True)
    ]

    def joined(layer: int) -> torch.Tensor:
        rows = [each[layer][: sample.length] for sample, each in zip(samples, whole, strict=True)]
        states = torch.cat([some.to(target.device, target.dtype) for some in rows])
        return F.pad(states, (0, 0, 0, length - len(states)))

    return packed, {layer: joined(layer) for layer in layers}
