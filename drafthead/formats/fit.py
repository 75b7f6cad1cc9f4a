"""Does a head belong to this target?"""

from drafthead.model.identity import TargetIdentity
from drafthead.model.info import TargetSource
from drafthead.runtime.errors import require
from drafthead.runtime.progress import warn


def check_fits(head: str, trained_on: TargetIdentity, source: TargetSource) -> None:
    """Refuse a head that cannot read this target's hidden states or name its tokens."""
    fix = f"Use the target that it was trained on, {trained_on.name}, or train a new head for {source.name}."
    check_sizes(head, source, trained_on.hidden_size, trained_on.layers, trained_on.vocab_size, fix)
    require(
        trained_on.tokenizer == source.tokenizer_hash,
        f"The head {head} was trained with another tokenizer than that of {source.name}. {fix}",
    )


def check_sizes(head: str, source: TargetSource, hidden: int, layers: int | None, tokens: int | None, fix: str) -> None:
    """All that a head from elsewhere tells of its target. None is what it leaves unsaid."""
    for what, expected, found in (
        ("hidden size", hidden, source.config.hidden_size),
        ("layer count", layers, source.config.num_hidden_layers),
        ("vocabulary size", tokens, source.config.vocab_size),
    ):
        require(
            expected in (None, found),
            f"The head {head} needs a target with a {what} of {expected}, but {source.name} has {found}. {fix}",
        )


def warn_of_other_weights(head: str, trained_on: TargetIdentity | None, source: TargetSource) -> None:
    """Apart from `check_fits`, because this downloads the target's weights."""
    if trained_on and not trained_on.has_weights_of(source.identity):
        warn(
            f"The head {head} was trained on {trained_on.name}, and {source.name} has other weights. The output "
            "stays exact, but fewer drafts may be accepted: measure with `drafthead eval`."
        )
