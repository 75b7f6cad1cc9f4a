"""Under either rule and any drafter, samples follow the target's own joint distribution."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from helpers.common import by_default
from helpers.distributions import p_value, perturb, warped
from helpers.tiny import save_model, stock_model
from transformers import RepetitionPenaltyLogitsProcessor

from drafthead.inference.drafters.draft_model import ModelDrafter
from drafthead.inference.drafters.merged import MergedDrafter
from drafthead.inference.drafters.ngram import NgramDrafter
from drafthead.inference.engine import Engine
from drafthead.inference.options import SamplingParams
from drafthead.inference.policy import FixedPolicy, fixed_tree
from drafthead.inference.sampler import RuleInput, Sampler, keyed, rejection
from drafthead.inference.sampling import warp
from drafthead.inference.sequence import Request
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target
from drafthead.model.tree import SampledDraft

FEW = range(10, 16)
PROMPT = [10, 11, 12, 13, 10, 12, 11, 13, 12, 10]
SETTINGS = {
    "plain": {"temperature": 1.0},
    "filtered": {"temperature": 1.4, "top_k": 5, "top_p": 0.95, "min_p": 0.1, "repetition_penalty": 1.5},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A target and a draft model that disagree, and that all but always write one of six tokens."""
    found = []
    for seed in (0, 1):
        folder = save_model(tmp_path_factory.mktemp("few"), "phi", seed, num_hidden_layers=2)
        model = stock_model(folder)
        model.lm_head.bias[: FEW.start] -= 80
        model.lm_head.bias[FEW.stop :] -= 80
        model.save_pretrained(folder)
        found.append((load_target(ModelInfo(str(folder)), "float32", "cpu"), model))
    (target, reference), (draft, _) = found
    return target, draft, reference


def joint_distribution(model, length, repetition_penalty=1.0, **settings):
    found = {(): 1.0}
    for _ in range(length):
        ids = torch.tensor([PROMPT + list(start) for start in found])
        logits = RepetitionPenaltyLogitsProcessor(repetition_penalty)(ids, model(ids).logits[:, -1])
        rows = zip(found.items(), warped(logits, **settings).softmax(-1).tolist(), strict=True)
        found = {(*start, token): p * row[token] for (start, p), row in rows for token in FEW if row[token]}
    return found


def fit(models, kind, rule, tree_config, settings):
    """The p-value of the first three tokens of 3,000 replies."""
    target, draft, reference = models
    members = {"ngram": NgramDrafter(), "model": ModelDrafter(draft, target)}
    drafter = members.get(kind) or MergedDrafter(*members.values())
    engine = Engine(target, drafter, FixedPolicy(tree_config), 500, Sampler(target.model_info, rule))
    replies = engine.run(Request(PROMPT, 4, SamplingParams(**settings, seed=seed)) for seed in range(3000))
    assert sum(sum(reply.accepted) for reply in replies) > 200 and sum(sum(reply.rejected) for reply in replies) > 100
    return p_value(Counter(tuple(reply.tokens[:3]) for reply in replies), joint_distribution(reference, 3, **settings))


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("kind", by_default(["ngram", "model", "merged"], "ngram", "model"))
@pytest.mark.parametrize(("rule", "tree_config"), [(keyed, fixed_tree(3)), (rejection, fixed_tree(rule="rejection"))])
def test_samples_follow_the_targets_joint_distribution(rule, tree_config, kind, settings, models):
    assert fit(models, kind, rule, tree_config, SETTINGS[settings]) > 0.001


def forgets_the_residual(sites):
    """The ratio test, but after a rejection it draws from all of p."""
    draws = rejection(replace(sites, drafts=[None] * len(sites.drafts)))
    tested = zip(sites.drafts, rejection(sites), draws, strict=True)
    return [token if draft and token == draft.token else draw for draft, token, draw in tested]


def accepts_near_misses(sites):
    """Keyed noise, but a draft also passes if it is merely plausible."""
    probabilities = [warp(*row).softmax(-1) for row in zip(sites.logits, sites.sampling_params, strict=True)]
    tested = zip(sites.drafts, probabilities, keyed(sites), strict=True)
    return [draft.token if draft and p[draft.token] > 0.15 else token for draft, p, token in tested]


@pytest.mark.parametrize("wrong_rule", [forgets_the_residual, accepts_near_misses])
def test_that_test_fails_on_a_wrong_rule(wrong_rule, models):
    assert fit(models, "model", wrong_rule, fixed_tree(rule="rejection"), SETTINGS["plain"]) < 1e-6


def test_the_rejection_rule_passes_drafts_as_often_as_the_distributions_overlap():
    p, q, draws = torch.tensor([0.5, 0.25, 0.15, 0.1]), torch.tensor([0.2, 0.4, 0.3, 0.1]), 10_000
    sampling_params, positions = [SamplingParams(temperature=1.0, seed=seed) for seed in range(draws)], [0] * draws
    drafts = perturb(q.log().expand(draws, 1, 4), sampling_params, positions, torch.arange(4)).argmax(-1)[:, 0]
    sites = RuleInput(
        p.log().expand(draws, 4), sampling_params, positions, [SampledDraft(int(token), q) for token in drafts]
    )
    tokens = torch.tensor(rejection(sites))
    assert float((tokens == drafts).float().mean()) == pytest.approx(0.7, abs=0.015)
    assert (tokens.bincount() / draws).tolist() == pytest.approx(p.tolist(), abs=0.015)
