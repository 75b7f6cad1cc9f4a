"""The reply store: token ids for good, and the target's features for as long as there is room for them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from drafthead.data.conversation import Conversation
from drafthead.data.reader import read_conversations, write_conversations
from drafthead.model.identity import TargetIdentity
from drafthead.model.info import ModelInfo
from drafthead.model.target import Features
from drafthead.runtime.errors import require
from drafthead.runtime.files import await_file, check_format, read_json, write_json
from drafthead.runtime.progress import say, warn
from drafthead.runtime.tensor_files import has_checksum, is_intact, write_tensors

STORE_FORMAT = 1
HELD_OUT = "held-out"


def shard_name(index: int) -> str:
    return f"{index:05d}"


@dataclass
class Sample:
    tokens: list[int]
    supervised: list[bool]
    cut_off: bool  # its last reply met a length limit, so no end token follows it
    features: Features | None = None  # [len(tokens), H] by layer


class SampleRef(NamedTuple):
    shard: str
    start: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.start


class ReplyStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.feature_folder = folder / "features"
        self.features_apply = True  # false for a target other than the one that computed them
        self._intact_features: dict[str, bool] = {}  # by shard, once it has been read
        self._manifest = folder / "store.json"
        self._held_out_prompts = folder / f"{HELD_OUT}.jsonl"

    def write_shard(self, name: str, samples: Sequence[Sample]) -> None:
        """The tokens go last, so a shard that has them is whole."""
        captured = [sample.features for sample in samples if sample.features]
        if captured:
            features = {str(layer): torch.cat([each[layer] for each in captured]) for layer in captured[0]}
            write_tensors(self._features(name), features, {"format": str(STORE_FORMAT)}, private=True)
        else:
            self._features(name).unlink(missing_ok=True)
        tensors = {
            "tokens": torch.tensor([t for sample in samples for t in sample.tokens], dtype=torch.int32),
            "supervised": torch.tensor([s for sample in samples for s in sample.supervised], dtype=torch.bool),
            "offsets": torch.tensor([0, *accumulate(len(sample.tokens) for sample in samples)]),
            "cut_off": torch.tensor([sample.cut_off for sample in samples], dtype=torch.bool),
        }
        write_tensors(self._tokens(name), tensors, {"format": str(STORE_FORMAT)}, private=True)

    def has_shard(self, name: str) -> bool:
        return is_intact(self._tokens(name))

    def await_shard(self, name: str) -> None:
        await_file(self._tokens(name))

    def reply_tokens(self, name: str) -> Tensor:
        with safe_open(self._tokens(name), "pt") as file:
            tokens: Tensor = file.get_tensor("tokens")[file.get_tensor("supervised")]
        return tokens

    def feature_bytes(self, name: str = "*") -> int:
        return sum(path.stat().st_size for path in self.feature_folder.glob(f"{name}.safetensors"))

    def drop_shard(self, name: str) -> None:
        for path in (self._tokens(name), self._features(name)):
            path.unlink(missing_ok=True)

    def finish(self, shards: Sequence[str], held_out: Sequence[Conversation], about: dict[str, Any]) -> None:
        if held_out:
            write_conversations(self._held_out_prompts, held_out)
        write_json(self._manifest, {"format": STORE_FORMAT, **about, "shards": list(shards)}, private=True)

    @property
    def is_finished(self) -> bool:
        return self._manifest.is_file()

    def is_whole(self) -> bool:
        return all(map(self.has_shard, [HELD_OUT, *self.manifest()["shards"]]))

    def manifest(self) -> dict[str, Any]:
        manifest = read_json(self._manifest, "reply store's index")
        check_format(manifest.get("format"), STORE_FORMAT, self._manifest)
        return manifest

    def held_out_prompts(self) -> list[Conversation]:
        return read_conversations(self._held_out_prompts) if self._held_out_prompts.exists() else []

    def samples(self, shards: Sequence[str]) -> list[SampleRef]:
        refs = []
        for name in shards:
            require(
                self.has_shard(name),
                f"{self._tokens(name)} is missing or damaged. Run the replies stage of its run again.",
            )
            with safe_open(self._tokens(name), "pt") as file:
                refs += [SampleRef(name, *span) for span in pairwise(file.get_tensor("offsets").tolist())]
        return refs

    def read(self, ref: SampleRef) -> tuple[Tensor, Tensor]:
        """A sample's tokens, and which of them are supervised."""
        with safe_open(self._tokens(ref.shard), "pt") as file:
            span = slice(ref.start, ref.end)
            return file.get_slice("tokens")[span], file.get_slice("supervised")[span]

    def read_features(self, ref: SampleRef, layers: Collection[int]) -> Features | None:
        """None if they were not kept, were kept for other layers or are damaged: the target then computes them."""
        path = self._features(ref.shard)
        if not self.features_apply or not path.exists():
            return None
        if ref.shard not in self._intact_features:
            self._intact_features[ref.shard] = is_intact(path) and not _has_zeroed_states(path)
            if not self._intact_features[ref.shard]:
                warn(f"{path} is damaged, so the target computes those features again.")
        if not self._intact_features[ref.shard]:
            return None
        try:
            with safe_open(path, "pt") as file:
                return {layer: file.get_slice(str(layer))[ref.start : ref.end] for layer in layers}
        except (OSError, SafetensorError):
            return None

    def _tokens(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def _features(self, name: str) -> Path:
        return self.feature_folder / f"{name}.safetensors"


def _has_zeroed_states(path: Path) -> bool:
    """Not every file has a checksum, but no hidden state past the embedding is ever all zeros."""
    with safe_open(path, "pt") as file:
        layers = [] if has_checksum(path) else set(file.keys()) - {"0"}
        return not all(file.get_tensor(layer).any(-1).all() for layer in layers)


def borrow_store(folder: Path, model_info: ModelInfo) -> ReplyStore:
    """Another run's store, named by its own folder or by the run's."""
    stores = [store for store in map(ReplyStore, (folder, folder / "replies")) if store.is_finished]
    require(stores, f"data.replies must be generate, keep or a run with finished replies, and {folder} is none.")
    store = stores[0]
    manifest = store.manifest()
    written_by = TargetIdentity(**manifest["target"])
    require(
        written_by.tokenizer == model_info.tokenizer_hash,
        f"The replies in {folder} are in the tokens of {written_by.name}, which {model_info.name} does not share. "
        "Use data.replies=generate.",
    )
    store.features_apply = manifest.get("target_fingerprint") == model_info.fingerprint
    if not written_by.has_weights_of(model_info.identity):
        warn(f"The replies in {folder} are those of {written_by.name}. A head learns best from its own target's.")
    elif not store.features_apply and store.feature_bytes():
        say(f"The features in {folder} may be those of another version of the target, so training computes them anew.")
    return store
