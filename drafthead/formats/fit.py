"""Does a head belong to this target?"""

from drafthead.model.identity import TargetIdentity
from drafthead.model.info import ModelInfo
from drafthead.runtime.errors import require
from drafthead.runtime.progress import warn


def check_fits(head: str, trained_on: TargetIdentity, model_info: ModelInfo) -> None:
    """Refuse a head that cannot read this target's hidden states or name its tokens."""
    fix = f"Use the target that it was trained on, {trained_on.name}, or train a new head for {model_info.name}."
    check_sizes(head, model_info, trained_on.hidden_size, trained_on.layers, trained_on.vocab_size, fix)
    require(
        trained_on.tokenizer == model_info.tokenizer_hash,
        f"The head {head} was trained with another tokenizer than that of {model_info.name}. {fix}",
    )


def check_sizes(
    head: str, model_info: ModelInfo, hidden: int, layers: int | None, tokens: int | None, fix: str
) -> None:
    """All that a head from elsewhere tells of its target. None is what it leaves unsaid."""
    for what, expected, found in (
        ("hidden size", hidden, model_info.config.hidden_size),
        ("layer count", layers, model_info.config.num_hidden_layers),
        ("vocabulary size", tokens, model_info.config.vocab_size),
    ):
        require(
            expected in (None, found),
            f"The head {head} needs a target with a {what} of {expected}, but {model_info.name} has {found}. {fix}",
        )


def warn_of_other_weights(head: str, trained_on: TargetIdentity | None, model_info: ModelInfo) -> None:
    """Apart from `check_fits`, because this downloads the target's weights."""
    if trained_on and not trained_on.has_weights_of(model_info.identity):
        warn(
            f"The head {head} was trained on {trained_on.name}, and {model_info.name} has other weights. The output "
            "stays exact, but fewer drafts may be accepted: measure with `drafthead eval`."
        )
