"""One drafter of every kind, and an engine to run it in."""

from drafthead.inference.drafters.heads import head_drafter
from drafthead.inference.drafters.lookahead import LookaheadDrafter
from drafthead.inference.drafters.merged import MergedDrafter
from drafthead.inference.drafters.ngram import NgramDrafter
from drafthead.inference.drafters.suffix import SuffixDrafter
from drafthead.inference.engine import Engine
from drafthead.inference.policy import FixedPolicy, fixed_tree
from helpers.doubles import HEADS, random_head

DRAFTERS = {
    "none": lambda target: None,
    "ngram": lambda target: NgramDrafter(),
    "suffix": lambda target: SuffixDrafter(measuring=True),
    "lookahead": lambda target: LookaheadDrafter(),
    **{name: lambda target, name=name: head_drafter(random_head(target, name), target) for name in HEADS},
    "merged": lambda target: MergedDrafter(*[DRAFTERS[kind](target) for kind in ("eagle3", "lookahead", "ngram")]),
}


def engine_for(target, drafter, batch_size=1, **budget):
    return Engine(target, drafter, FixedPolicy(fixed_tree(**budget)), batch_size)
