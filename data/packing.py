"""Samples into batches of one fixed length."""

import math
import random
from collections.abc import Collection, Sequence

import torch
import torch.nn.functional as F

from drafthead.data.store import ReplyStore, SampleRef
from drafthead.model.packed import SHAPE_STEP, Packed
from drafthead.model.target import Features, Target

_OPEN_BATCHES = 32  # more would pack tighter, but would gather the short samples in the same batches


def batch_length(samples: Sequence[SampleRef], wanted: int) -> int:
    """No sample is ever split, so a batch is at least as long as the longest."""
    longest = max(sample.length for sample in samples)
    return max(wanted, math.ceil(longest / SHAPE_STEP) * SHAPE_STEP)


def pack(samples: Sequence[SampleRef], length: int, seed: int) -> list[list[SampleRef]]:
    """Shuffle, then put each sample into the first recent batch that has room for it."""
    chance = random.Random(seed)
    batches: list[list[SampleRef]] = []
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


def load_batch(
    store: ReplyStore, samples: Sequence[SampleRef], length: int, target: Target, layers: Collection[int]
) -> tuple[Packed, Features]:
    """With the target's features, [T, H]: those kept from writing the replies, or else computed now."""
    packed = Packed.of([store.read(sample) for sample in samples], length, target.device)
    kept = [found for sample in samples if (found := store.read_features(sample, layers))]
    if len(kept) < len(samples):
        return packed, target.features(packed, layers)
    padding = (0, 0, 0, length - packed.spans[-1][1])
    return packed, {
        layer: F.pad(torch.cat([each[layer] for each in kept]), padding).to(target.device, target.dtype)
        for layer in layers
    }
