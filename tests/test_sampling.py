import hashlib
import math
from collections import Counter
from itertools import product

import pytest
import torch
from tiny import save_model, stock_model
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from drafthead.inference.drafters.ngram import NgramDrafter
from drafthead.inference.engine import Engine
from drafthead.inference.policy import FixedPolicy, fixed_budget
from drafthead.inference.request import Request
from drafthead.inference.sampling import Sampling, gumbel, perturb, truncate
from drafthead.model.loading import load_target
from drafthead.model.source import TargetSource


def warped(logits, temperature, top_k=0, top_p=1.0):
    logits = TemperatureLogitsWarper(temperature)(None, logits)
    logits = TopKLogitsWarper(top_k)(None, logits) if top_k else logits
    return TopPLogitsWarper(top_p)(None, logits) if top_p < 1 else logits


def p_value(counts, probabilities):
    """Pearson's chi-square test, with the rare outcomes pooled."""
    draws = sum(counts.values())
    assert counts.keys() <= probabilities.keys()
    common = {outcome: p * draws for outcome, p in probabilities.items() if p * draws >= 5}
    cells = [(counts[outcome], expected) for outcome, expected in common.items()]
    if (rest := draws - sum(common.values())) > 1e-3:
        cells.append((draws - sum(observed for observed, _ in cells), rest))
    statistic = sum((observed - expected) ** 2 / expected for observed, expected in cells)
    return float(torch.special.gammaincc(torch.tensor((len(cells) - 1) / 2), torch.tensor(statistic / 2)))


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), list(product([0.5, 2.0], [0, 1, 40], [1.0, 0.9, 0.01])))
def test_truncation_keeps_what_transformers_keeps(temperature, top_k, top_p):
    logits = torch.randn(6, 3000, generator=torch.Generator().manual_seed(0)) * 2
    ours = truncate(logits, Sampling(temperature, top_k, top_p))
    assert torch.equal(ours.isfinite(), warped(logits, temperature, top_k, top_p).isfinite())


def test_noise_depends_on_seed_position_and_token_alone():
    tokens = torch.arange(1000)
    noise = gumbel([(7, 3), (7, 4), (7 + 2**32, 3), (-7, 3)], tokens)
    assert torch.equal(gumbel([(7, 4)], tokens[[900, 5]])[0], noise[1, [900, 5]])
    assert (noise.corrcoef() - torch.eye(4)).abs().max() < 0.12


def test_noise_is_the_documented_hash():
    """Seeds that users stored must go on giving the same text, so this is the hash in plain integers."""

    def scramble(x):
        x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
        x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
        return x ^ x >> 16

    key = int.from_bytes(hashlib.blake2b(b"42:17", digest_size=8).digest(), "little")
    bits = [scramble(scramble((token + key) % 2**32) ^ key >> 32) % 2**31 for token in (0, 1, 151_935)]
    expected = [-math.log(-math.log1p(-(each + 0.5) / 2**31)) for each in bits]
    assert gumbel([(42, 17)], torch.tensor([0, 1, 151_935]))[0].tolist() == pytest.approx(expected, abs=1e-5)


def test_a_drafter_that_shares_the_noise_agrees_as_often_as_theory_says():
    draws = 20_000
    samplings, positions = [Sampling(1.0, seed=seed) for seed in range(draws)], [0] * draws
    target, drafter = (
        perturb(torch.tensor(p).log().expand(draws, 1, 4), samplings, positions, torch.arange(4)).argmax(-1)
        for p in ([0.5, 0.25, 0.15, 0.1], [0.2, 0.4, 0.3, 0.1])
    )
    assert float((target == drafter).float().mean()) == pytest.approx(0.668, abs=0.01)


def test_a_vanishing_temperature_is_greedy():
    logits = torch.randn(1, 1, 500)
    assert perturb(logits, [Sampling(1e-60, top_p=0.9)], [0], torch.arange(500)).argmax() == logits.argmax()


@pytest.fixture(scope="module")
def few_tokens(tmp_path_factory):
    """A model that all but always writes one of six tokens."""
    folder = save_model(tmp_path_factory.mktemp("few"), "phi", num_hidden_layers=2)
    model = stock_model(folder)
    model.lm_head.bias[:10] -= 40
    model.lm_head.bias[16:] -= 40
    model.save_pretrained(folder)
    return load_target(TargetSource(str(folder)), "float32", "cpu"), model


FEW = range(10, 16)
FEW_PROMPT = [10, 11, 12, 13, 14, 15, 10, 12, 14, 11, 13, 15, 12, 10]  # a match for every token


def joint_distribution(model, length, **settings):
    found = {(): 1.0}
    for _ in range(length):
        logits = model(torch.tensor([FEW_PROMPT + list(start) for start in found])).logits[:, -1]
        rows = zip(found.items(), warped(logits, **settings).softmax(-1).tolist(), strict=True)
        found = {(*start, token): p * row[token] for (start, p), row in rows for token in FEW if row[token]}
    return found


@pytest.mark.parametrize("settings", [{"temperature": 1.0}, {"temperature": 1.4, "top_k": 4, "top_p": 0.9}])
def test_drafted_samples_follow_the_targets_joint_distribution(settings, few_tokens):
    target, model = few_tokens
    engine = Engine(target, NgramDrafter(), FixedPolicy(fixed_budget(6)), batch_size=500)
    replies = engine.run(Request(FEW_PROMPT, 4, Sampling(**settings, seed=seed)) for seed in range(3000))
    counts = Counter(tuple(reply.tokens[:3]) for reply in replies)
    assert sum(sum(reply.accepted) for reply in replies) > 500
    assert p_value(counts, joint_distribution(model, 3, **settings)) > 0.001
    assert p_value(counts, joint_distribution(model, 3, temperature=settings["temperature"] * 1.3)) < 1e-6
