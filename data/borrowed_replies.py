"""The replies of other runs, which `data.replies` names."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from drafthead.data.conversation import Conversation
from drafthead.data.store import ReplyStore, SampleRef
from drafthead.model.identity import TargetIdentity
from drafthead.model.info import ModelInfo
from drafthead.model.target import Features
from drafthead.runtime.errors import require
from drafthead.runtime.progress import say, warn


def borrow_replies(folders: Sequence[Path], model_info: ModelInfo) -> ReplyStore:
    """Open finished stores as one. Each is given by its own folder or by its run's."""
    opened = (_open(folder, model_info) for folder in folders)
    first, *others = {store.folder.resolve(): store for store in opened}.values()
    for other in others:
        require(
            other.manifest()["template_args"] == first.manifest()["template_args"],
            f"The replies in {first.folder} and {other.folder} were written with different template arguments, "
            "and a head is trained for one set of them. Name only one of the two in data.replies.",
        )
    return JoinedStores([first, *others]) if others else first


def _open(folder: Path, model_info: ModelInfo) -> ReplyStore:
    stores = [store for each in (folder, folder / "replies") if (store := ReplyStore(each, model_info)).is_finished]
    require(stores, f"data.replies must be generate, keep or runs with finished replies, which {folder} is not.")
    store = stores[0]
    manifest = store.manifest()
    written_by = TargetIdentity(**manifest["target"])
    require(
        written_by.tokenizer == model_info.tokenizer_hash,
        f"The replies in {folder} are in the tokens of {written_by.name}, which {model_info.name} does not share. "
        "Use data.replies=generate.",
    )
    store.features_match_target = manifest.get("target_fingerprint") == model_info.fingerprint
    if not written_by.has_weights_of(model_info.identity):
        warn(f"The replies in {folder} are those of {written_by.name}. A head learns best from its own target's.")
    elif not store.features_match_target and store.feature_bytes():
        say(f"The features in {folder} may be those of another version of the target, so training computes them anew.")
    return store


class JoinedStores(ReplyStore):
    """Several finished stores, for reading. A shard's name starts with the number of its store, as in `1/00003`."""

    def __init__(self, stores: Sequence[ReplyStore]) -> None:
        super().__init__(stores[0].folder)
        self._stores = stores

    @property
    def folders(self) -> list[Path]:
        return [store.folder for store in self._stores]

    @property
    def fingerprint(self) -> str:
        return "+".join(store.fingerprint for store in self._stores)

    def has_grown_from(self, fingerprint: str) -> bool:
        """True also if more runs have been added at the end of the list."""
        earlier = fingerprint.split("+")
        return len(earlier) <= len(self._stores) and all(map(ReplyStore.has_grown_from, self._stores, earlier))

    def manifest(self) -> dict[str, Any]:
        manifests = [store.manifest() for store in self._stores]
        return manifests[0] | {
            "shards": [f"{number}/{name}" for number, each in enumerate(manifests) for name in each["shards"]],
            "reply_tokens": sum(each["reply_tokens"] for each in manifests),
            "replies": "keep" if any(each["replies"] == "keep" for each in manifests) else "generate",
            "self_prompts": all(each["self_prompts"] for each in manifests),
        }

    def held_out_shards(self) -> list[str]:
        return [f"{number}/{name}" for number, store in enumerate(self._stores) for name in store.held_out_shards()]

    def held_out_prompts(self) -> list[Conversation]:
        return list({row.id: row for store in self._stores for row in store.held_out_prompts()}.values())

    def longest_sample(self) -> int:
        return max(store.longest_sample() for store in self._stores)

    def samples(self, shards: Sequence[str]) -> list[SampleRef]:
        located = ((name, *self._locate(name)) for name in shards)
        return [ref._replace(shard=name) for name, store, own in located for ref in store.samples([own])]

    def read_features(self, ref: SampleRef, layers: Collection[int]) -> Features | None:
        store, name = self._locate(ref.shard)
        return store.read_features(ref._replace(shard=name), layers)

    def _read(self, name: str, span: slice) -> tuple[Tensor, Tensor]:
        store, own = self._locate(name)
        return store._read(own, span)

    def _locate(self, name: str) -> tuple[ReplyStore, str]:
        number, _, own = name.partition("/")
        return self._stores[int(number)], own
