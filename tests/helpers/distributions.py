"""transformers' sampling distribution, and a test of frequencies against it."""

import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from drafthead.inference.sampling import SamplingBatch


def warped(logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    logits = TemperatureLogitsWarper(temperature)(None, logits)
    logits = TopKLogitsWarper(top_k)(None, logits) if top_k else logits
    logits = TopPLogitsWarper(top_p)(None, logits) if top_p < 1 else logits
    return MinPLogitsWarper(min_p)(None, logits) if min_p else logits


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


def perturb(logits, sampling_params, positions, tokens):
    return SamplingBatch.of(sampling_params, positions, logits.device).perturb(logits, tokens.int())
