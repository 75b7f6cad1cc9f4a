"""Fill a reply store up to the token budget, going on from the last whole shard."""

import shutil
from collections.abc import Callable, Collection, Sequence

from drafthead.data.conversation import Conversation, Dialogue
from drafthead.data.prompts import HELD_OUT, PromptSource, shard_name
from drafthead.data.replies import ReplyWriter
from drafthead.data.store import ReplyStore
from drafthead.model.target import Target
from drafthead.runtime.errors import require
from drafthead.runtime.progress import Progress, say, warn

_GB = 10**9


def fill_store(
    store: ReplyStore,
    prompts: PromptSource,
    writer: ReplyWriter,
    load_target: Callable[[], Target],
    layers: Collection[int],
) -> tuple[list[str], int]:
    """Returns the training shards and their reply tokens. Features of `layers` are kept if they fit."""
    settings = writer.settings
    planned: Collection[int] | None = None

    def write(name: str, shard: Sequence[Conversation], advance: Callable[[int], None]) -> None:
        nonlocal planned
        if settings.replies == "keep" or not shard:
            store.write_shard(name, writer.keep(shard, advance))
            return
        if planned is None:
            planned = layers if _features_fit(store, shard, writer, load_target(), len(layers)) else ()
        has_room = store.feature_bytes() < settings.feature_cache_gb * _GB
        store.write_shard(name, writer.generate(shard, load_target(), planned if has_room else (), advance))

    if not store.has_shard(HELD_OUT):
        held_out = prompts.held_out()
        with Progress("Writing held-out replies", len(held_out) * settings.max_new_tokens, "tokens") as progress:
            write(HELD_OUT, held_out, progress.advance)

    names: list[str] = []
    with Progress("Writing replies", settings.token_budget, "tokens") as progress:
        for index, shard in enumerate(prompts.shards()):
            names.append(shard_name(index))
            if store.has_shard(names[-1]):
                progress.skip(len(store.reply_tokens(names[-1])))
            else:
                write(names[-1], shard, progress.advance)
            require(
                progress.done,
                f"No prompt leaves room for a reply within {writer.max_length:,} tokens. Raise data.max_length.",
            )
            if progress.done >= settings.token_budget:
                break
    if writer.cut_short:
        warn(
            f"{len(writer.cut_short):,} conversations lost their later turns, the first at {writer.cut_short[0]}. "
            "A turn is lost if it does not fit data.max_length, has no reply to keep, or the chat template refuses it."
        )
    if progress.done < settings.token_budget:
        say(f"The prompts ran out at {progress.done:,} of {settings.token_budget:,} reply tokens.")
    return names, progress.done


def _features_fit(
    store: ReplyStore, shard: Sequence[Conversation], writer: ReplyWriter, target: Target, layers: int
) -> bool:
    settings = writer.settings
    prompt_length = sum(len(Dialogue(row, writer.chat).prompt()) for row in shard) / len(shard)
    usual_reply = settings.max_new_tokens * 0.75
    tokens = settings.token_budget * (1 + prompt_length / usual_reply)
    size: float = tokens * layers * target.source.config.hidden_size * target.dtype.itemsize
    free = shutil.disk_usage(store.folder).free + store.feature_bytes()
    fits = size <= min(settings.feature_cache_gb * _GB, free / 2)
    if fits:
        say(f"Keeping the target's features for training: about {size / _GB:.1f} GB in {store.feature_folder}.")
    else:
        say(
            f"The target's features would take about {size / _GB:.1f} GB, more than data.feature_cache_gb or "
            "half of the free disk. Training will compute them as it goes."
        )
    return fits
