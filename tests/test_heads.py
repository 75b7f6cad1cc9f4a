"""The verifier hides a bad head, so these tests look at logits, never at text."""

import pytest
import torch
from doubles import random_head
from tiny import random_tokens
from torch.testing import assert_close

from drafthead.heads.taps import default_taps
from drafthead.inference.drafters.base import Commit, Stem
from drafthead.inference.drafters.growing import Frontier, TreeGrower
from drafthead.inference.drafters.stepwise import StepwiseDrafter
from drafthead.inference.policy import Budget
from drafthead.inference.sampling import Sampling
from drafthead.model.packed import Packed

CPU = torch.device("cpu")
CLOSE = {"atol": 2e-4, "rtol": 1e-4}


def sample(length, prompt, seed=0):
    return torch.tensor(random_tokens(length, seed)), torch.arange(length) >= prompt


@pytest.fixture
def forced_logits(monkeypatch):
    """A drafter's logits down a given path. The path runs beside a decoy, to test the mask as well."""

    def draft(drafter, slot, root, position, path):
        found = []

        def follow(_self, _stems, logits, expand):
            found.append(logits[0, 0])
            for depth, token in enumerate(path, start=1):
                origins = torch.tensor([[0, 0 if depth == 1 else 1]])
                found.append(expand(Frontier(depth, torch.tensor([[7, token]]), origins))[0, -1])

        monkeypatch.setattr(TreeGrower, "grow", follow)
        drafter.propose([Stem(slot, root, position, Sampling(), Budget(16, 16))])
        return found

    return draft


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma2"])
@torch.no_grad()
def test_training_logits_equal_drafting_logits_at_every_step(name, target_of, forced_logits):
    target, steps = target_of(name), 4
    head = random_head(target, steps=steps)
    packed = Packed.of([sample(150, 9), sample(30, 6, seed=1), sample(12, 5, seed=2)], 256, CPU)
    features = target.features(packed, range(target.last_layer + 1))
    predictions = head(packed, features, target.embed)
    trained = {
        (step, int(at)): logits
        for step, counted in enumerate(predictions.counted)
        for at, logits in zip(
            predictions.predicted[step, counted], head.lm_head(predictions.hidden[step, counted]), strict=True
        )
    }

    drafter, tokens, compared = StepwiseDrafter(head, target), packed.tokens.tolist(), 0
    for slot, (start, end) in enumerate(packed.spans):
        seen = start
        for root in range(start + 8, end - 1, 3):  # a prompt, then accepted paths, with drafting in between
            committed = {layer: states[None, seen:root] for layer, states in features.items()}
            drafter.observe(Commit([slot], [tokens[seen : root + 1]], committed))
            seen, path = root, tokens[root + 1 : end - 1][: steps - 1]
            for step, logits in enumerate(forced_logits(drafter, slot, tokens[root], root - start, path)):
                assert_close(logits, trained[step, root + 1 + step], **CLOSE)
                compared += 1
    assert compared > 200


def test_the_rows_that_count_are_those_that_predict_a_reply_token_of_their_own_sample(target):
    packed = Packed.of([sample(6, 3), sample(4, 1)], 64, CPU)  # replies at 3, 4, 5 and at 7, 8, 9
    head = random_head(target, steps=3)
    predictions = head(packed, target.features(packed, head.layers), target.embed)
    predicted = [row[counted].tolist() for row, counted in zip(predictions.predicted, predictions.counted, strict=True)]
    assert predicted == [[3, 4, 5, 8, 9], [3, 4, 5, 9], [4, 5]]


@pytest.mark.parametrize(("layers", "taps"), [(30, (2, 15, 27)), (7, (2, 3, 4)), (4, (1, 2, 3)), (2, (1, 1, 2))])
def test_default_taps_stay_inside_a_shallow_target(layers, taps):
    assert default_taps(layers) == taps
