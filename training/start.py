"""A head's state before its first step. It is the same on every rank, and on any number of them."""

from itertools import chain

import torch
from torch import Tensor

from drafthead.data.packing import Batch, split_step
from drafthead.data.vocabulary import most_frequent_tokens
from drafthead.heads.base import Head
from drafthead.runtime.hashing import derive_seed
from drafthead.training.loader import BatchLoader
from drafthead.training.schedule import BatchSampler

_TYPICAL_TOKENS = 2048


def start_head(head: Head, feed: BatchLoader, schedule: BatchSampler, counts: Tensor, resuming: bool) -> None:
    samples, target = _first_samples(schedule), feed.target
    packed, features = feed.whole(samples)
    # Reply tokens only: the first token of a text carries activations thousands of times the usual size.
    typical = {layer: states[packed.supervised.roll(-1)] for layer, states in features.items()}
    if not all(states.isfinite().all() for states in typical.values()):
        feed.check_features(samples)
    typical[0] = target.embed(packed.tokens[packed.supervised])
    if head.settings.init:  # it keeps its draft vocabulary, or its output rows would change meaning
        head.fit_scales(typical)
        return
    vocabulary = most_frequent_tokens(counts, head.shape.draft_vocab_size)
    torch.manual_seed(derive_seed(feed.seed, "weights"))
    head.initialise(vocabulary.to(target.device), target.output, typical)
    if not resuming:  # a checkpoint replaces all trained weights
        pieces = (piece for step in schedule.batches(epochs=1) for (piece,) in split_step(step, 1, _TYPICAL_TOKENS))
        head.init_induction_heads(map(feed.whole, pieces), target.embed)


def _first_samples(schedule: BatchSampler) -> Batch:
    samples: Batch = []
    room = min(_TYPICAL_TOKENS, 2 * schedule.step_tokens)
    for sample in chain.from_iterable(schedule.batches()):
        room -= sample.length
        if samples and room < 0:
            break
        samples.append(sample)
    return samples
