import hashlib
import math
from itertools import product

import pytest
import torch
from helpers.distributions import perturb, warped

from drafthead.inference.options import SamplingParams
from drafthead.inference.sampling import warp


def gumbel(seeds_and_positions, tokens):
    seeds, positions = zip(*seeds_and_positions, strict=True)
    params = [SamplingParams(temperature=1.0, seed=seed) for seed in seeds]
    return perturb(torch.zeros(len(seeds), 1, len(tokens)), params, positions, tokens)[:, 0]


@pytest.mark.parametrize("settings", list(product([0.5, 2.0], [0, 1, 40], [1.0, 0.9, 0.01], [0.0, 0.1])))
def test_truncation_keeps_what_transformers_keeps(settings):
    logits = torch.randn(6, 3000, generator=torch.Generator().manual_seed(0)) * 2
    options = dict(zip(("temperature", "top_k", "top_p", "min_p"), settings, strict=False))
    found = torch.stack([warp(row, SamplingParams(**options)) for row in logits])
    assert torch.equal(found.isfinite(), warped(logits, **options).isfinite())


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
    sampling_params, positions = [SamplingParams(temperature=1.0, seed=seed) for seed in range(draws)], [0] * draws
    target, drafter = (
        perturb(torch.tensor(p).log().expand(draws, 1, 4), sampling_params, positions, torch.arange(4)).argmax(-1)
        for p in ([0.5, 0.25, 0.15, 0.1], [0.2, 0.4, 0.3, 0.1])
    )
    assert float((target == drafter).float().mean()) == pytest.approx(0.668, abs=0.01)


def test_a_vanishing_temperature_is_greedy():
    logits = torch.randn(1, 1, 500)
    assert (
        perturb(logits, [SamplingParams(temperature=1e-60, top_p=0.9)], [0], torch.arange(500)).argmax()
        == logits.argmax()
    )
