"""The reply store: shards of training samples as token ids, and a cache of the target's features for them."""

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
from drafthead.model.info import ModelInfo
from drafthead.model.target import Features
from drafthead.runtime.errors import require
from drafthead.runtime.files import await_file, check_format, read_json, write_json
from drafthead.runtime.hashing import digest
from drafthead.runtime.progress import warn
from drafthead.runtime.tensor_files import has_checksum, is_intact, write_tensors

STORE_FORMAT = 1
HELD_OUT = "held-out"  # the first shard of held-out samples; a run that grows may add "held-out-1" and so on


def shard_name(index: int) -> str:
    return f"{index:05d}"


@dataclass
class Sample:
    tokens: list[int]
    supervised: list[bool]  # the loss mask
    cut_off: bool  # whether its last reply stopped at a length limit, and so has no end token
    features: Features | None = None  # [len(tokens), H] by layer


class SampleRef(NamedTuple):
    """Where a sample lies in the concatenated tokens of a shard."""

    shard: str
    start: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.start


class ReplyStore:
    def __init__(self, folder: Path, model_info: ModelInfo | None = None) -> None:
        self.folder = folder
        # In shards without a checksum, a reply may go on past an end token that generation_config.json lacks.
        # Those tokens are masked when they are read.
        self._missed_end_tokens = model_info.end_tokens - model_info.generation.end_tokens if model_info else set()
        self.feature_folder = folder / "features"
        self.features_match_target = True  # false for a target other than the one that computed them
        self._intact_features: dict[str, bool] = {}  # by shard; each file is checked on its first use
        self._manifest_path = folder / "store.json"
        self._held_out_path = folder / f"{HELD_OUT}.jsonl"

    @property
    def folders(self) -> list[Path]:
        return [self.folder]

    def write_shard(self, name: str, samples: Sequence[Sample]) -> None:
        """The tokens are written last, so a shard whose token file exists is complete."""
        captured = [sample.features for sample in samples if sample.features]
        if captured:
            features = {str(layer): torch.cat([each[layer] for each in captured]) for layer in captured[0]}
            write_tensors(self._feature_path(name), features, {"format": str(STORE_FORMAT)}, private=True)
        else:
            self._feature_path(name).unlink(missing_ok=True)
        tensors = {
            "tokens": torch.tensor([t for sample in samples for t in sample.tokens], dtype=torch.int32),
            "supervised": torch.tensor([s for sample in samples for s in sample.supervised], dtype=torch.bool),
            "offsets": torch.tensor([0, *accumulate(len(sample.tokens) for sample in samples)]),
            "cut_off": torch.tensor([sample.cut_off for sample in samples], dtype=torch.bool),
        }
        write_tensors(self._token_path(name), tensors, {"format": str(STORE_FORMAT)}, private=True)

    def shard_is_intact(self, name: str) -> bool:
        return is_intact(self._token_path(name))

    def await_shard(self, name: str) -> None:
        await_file(self._token_path(name))

    def reply_tokens(self, name: str) -> Tensor:
        tokens, supervised = self._read(name, slice(None))
        return tokens[supervised]

    def feature_bytes(self, name: str = "*") -> int:
        return sum(path.stat().st_size for path in self.feature_folder.glob(f"{name}.safetensors"))

    def drop_shard(self, name: str) -> None:
        for path in (self._token_path(name), self._feature_path(name)):
            path.unlink(missing_ok=True)

    def finish(self, shards: Sequence[str], held_out: Sequence[Conversation], metadata: dict[str, Any]) -> None:
        """A store that grows is finished again. It lists its earlier versions, so that runs that borrow it go on."""
        if held_out:
            write_conversations(self._held_out_path, held_out)
        if self.is_finished:
            metadata = metadata | {"grown_from": self.versions()}
        write_json(self._manifest_path, {"format": STORE_FORMAT, **metadata, "shards": list(shards)}, private=True)

    def versions(self) -> list[str]:
        """A hash of each manifest that the store has had, ending with the present one."""
        return [*self.manifest().get("grown_from", []), digest(self.manifest())]

    @property
    def fingerprint(self) -> str:
        return self.versions()[-1]

    def has_grown_from(self, fingerprint: str) -> bool:
        return fingerprint in self.versions()

    def held_out_shards(self) -> list[str]:
        return list(self.manifest().get("held_out_shards", [HELD_OUT]))

    def written_shards(self) -> list[str]:
        """The names of all intact shards, whether or not a manifest lists them yet."""
        return sorted(path.stem for path in self.folder.glob("[!.]*.safetensors") if is_intact(path))

    @property
    def is_finished(self) -> bool:
        return self._manifest_path.is_file()

    def all_shards_intact(self) -> bool:
        return all(map(self.shard_is_intact, [*self.held_out_shards(), *self.manifest()["shards"]]))

    def manifest(self) -> dict[str, Any]:
        manifest = read_json(self._manifest_path, "reply store's index")
        check_format(manifest.get("format"), STORE_FORMAT, self._manifest_path)
        return manifest

    def held_out_prompts(self) -> list[Conversation]:
        return read_conversations(self._held_out_path) if self._held_out_path.exists() else []

    def samples(self, shards: Sequence[str]) -> list[SampleRef]:
        refs = []
        for name in shards:
            require(
                self.shard_is_intact(name),
                f"{self._token_path(name)} is missing or damaged. Run the replies stage of its run again.",
            )
            with safe_open(self._token_path(name), "pt") as file:
                refs += [SampleRef(name, *span) for span in pairwise(file.get_tensor("offsets").tolist())]
        return refs

    def longest_sample(self) -> int:
        shards = [*self.held_out_shards(), *self.manifest()["shards"]]
        return max(
            (sample.length for shard in shards if self.shard_is_intact(shard) for sample in self.samples([shard])),
            default=0,
        )

    def read(self, ref: SampleRef) -> tuple[Tensor, Tensor]:
        """A sample's tokens, and which of them are supervised."""
        return self._read(ref.shard, slice(ref.start, ref.end))

    def _read(self, name: str, span: slice) -> tuple[Tensor, Tensor]:
        with safe_open(self._token_path(name), "pt") as file:
            tokens, supervised = file.get_slice("tokens")[span], file.get_slice("supervised")[span]
        if self._missed_end_tokens and not has_checksum(self._token_path(name)):
            supervised = _up_to_end_token(tokens, supervised, self._missed_end_tokens)
        return tokens, supervised

    def read_features(self, ref: SampleRef, layers: Collection[int]) -> Features | None:
        """[length, H] by layer. None if they were not stored for these layers or are damaged, and must be computed."""
        path = self._feature_path(ref.shard)
        if not self.features_match_target or not path.exists():
            return None
        if ref.shard not in self._intact_features:
            self._intact_features[ref.shard] = is_intact(path) and not self._has_zeroed_states(ref.shard)
            if not self._intact_features[ref.shard]:
                warn(f"{path} is damaged, so the target computes those features again.")
        if not self._intact_features[ref.shard]:
            return None
        try:
            with safe_open(path, "pt") as file:
                return {layer: file.get_slice(str(layer))[ref.start : ref.end] for layer in layers}
        except (OSError, SafetensorError):
            return None

    def has_features(self, ref: SampleRef, layers: Collection[int]) -> bool:
        return self.read_features(ref._replace(end=ref.start + 1), layers) is not None

    def _has_zeroed_states(self, name: str) -> bool:
        """Detect damage in a file without a checksum: only each sample's last token, which is never run, is zeros."""
        if has_checksum(path := self._feature_path(name)):
            return False
        samples = len(self.samples([name]))
        with safe_open(path, "pt") as file:
            return any((~file.get_tensor(layer).any(-1)).sum() > samples for layer in set(file.keys()) - {"0"})

    def _token_path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def _feature_path(self, name: str) -> Path:
        return self.feature_folder / f"{name}.safetensors"


def _up_to_end_token(tokens: Tensor, supervised: Tensor, end_tokens: Collection[int]) -> Tensor:
    """Take the loss off what follows the first of `end_tokens` in each reply."""
    is_end = supervised & torch.isin(tokens, torch.tensor(list(end_tokens)))
    ends_before = is_end.cumsum(0) - is_end.long()
    ends_before_reply = torch.where(supervised, 0, ends_before).cummax(0).values
    return supervised & (ends_before == ends_before_reply)
