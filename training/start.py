"""A head's state before its first step. It is the same on every rank, and on any number of them."""

from itertools import chain

import torch

from drafthead.data.packing import Batch
from drafthead.data.vocabulary import commonest_tokens
from drafthead.heads.base import Head
from drafthead.runtime.hashing import derive_seed
from drafthead.training.feed import Feed
from drafthead.training.schedule import Schedule

_TYPICAL_TOKENS = 2048


def start_head(head: Head, feed: Feed, schedule: Schedule) -> None:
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
    replies = map(feed.store.reply_tokens, schedule.shards)
    vocabulary = commonest_tokens(replies, head.shape.draft_vocab_size, head.shape.vocab_size)
    torch.manual_seed(derive_seed(feed.seed, "weights"))
    head.initialise(vocabulary.to(target.device), target.output, typical)


def _first_samples(schedule: Schedule) -> Batch:
    samples: Batch = []
    room = min(_TYPICAL_TOKENS, 2 * schedule.step_tokens)
    for sample in chain.from_iterable(schedule.batches()):
        room -= sample.length
        if samples and room < 0:
            break
        samples.append(sample)
    return samples
