"""Record the target's replies with their features, and keep them on disk so that replay needs no target pass."""

import secrets
import shutil
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import torch
from safetensors.torch import load_file

from drafthead.heads.families import default_taps_of_all_families
from drafthead.inference.replay import Recording, record
from drafthead.inference.sequence import Request
from drafthead.model.device import dtype_name
from drafthead.model.target import Target
from drafthead.runtime.errors import require
from drafthead.runtime.files import make_folder
from drafthead.runtime.hashing import digest
from drafthead.runtime.progress import say
from drafthead.runtime.tensor_files import is_intact, write_tensors

RECORDING_FORMAT = 1
_TOKENS = "tokens"


class Recorder:
    """Given a folder, it caches one file per reply there, named by a hash of everything that determines the reply."""

    def __init__(self, target: Target, layers: Collection[int], batch_size: int, folder: Path | None = None) -> None:
        self._target, self._batch_size, self._folder = target, batch_size, folder
        self._layers = {*layers, target.last_layer}
        if folder:
            make_folder(folder, "--replay")
            self._layers |= default_taps_of_all_families(target.last_layer)  # so that one recording serves most heads
        self._target_hash = digest(RECORDING_FORMAT, target.model_info.fingerprint, dtype_name(target.dtype))

    def check_disk_space(self, requests: Sequence[Request]) -> None:
        """Print how much space the missing recordings can take, and refuse to go on if the disk has less."""
        missing = [request for request in requests if self._folder and not self._path(request).exists()]
        if not (self._folder and missing):
            return
        tokens = sum(len(request.prompt) + request.max_new_tokens for request in missing)
        size = tokens * len(self._layers) * self._target.model_info.config.hidden_size * self._target.dtype.itemsize
        free = shutil.disk_usage(self._folder).free
        require(
            size < free,
            f"The recordings can take {size / 1e9:.1f} GB, and {self._folder} has {free / 1e9:.1f} GB free. "
            "Lower --limit, or name a folder on another disk.",
        )
        say(f"Recording {len(missing):,} prompts into {self._folder}: up to {size / 1e6:,.0f} MB for first turns.")

    def recordings(self, requests: Sequence[Request]) -> list[Recording]:
        """Load each request's recording, or make it."""
        loaded = [self._load(request) for request in requests]
        missing = [request for request, cached in zip(requests, loaded, strict=True) if not cached]
        fresh = iter(record(self._target, missing, self._layers, self._batch_size))
        return [cached or self._save(next(fresh)) for cached in loaded]

    def _load(self, request: Request) -> Recording | None:
        if not self._folder or not is_intact(path := self._path(request)):
            return None
        tensors = load_file(path)
        tokens = tensors.pop(_TOKENS).tolist()
        features = {int(layer): states for layer, states in tensors.items()}
        if unrecorded := self._layers - features.keys():  # one pass over the known text gives them
            whole = Request([*request.prompt, *tokens[:-1]], 1, images=request.images)
            (again,) = record(self._target, [whole], unrecorded, 1)
            return self._save(Recording(request, tokens, again.features | features))
        return Recording(request, tokens, features)

    def _save(self, recording: Recording) -> Recording:
        if self._folder:
            tensors = {str(layer): states for layer, states in recording.features.items()}
            tensors[_TOKENS] = torch.tensor(recording.tokens)
            temporary = self._folder / secrets.token_hex(8)  # another process may be recording the same prompt
            write_tensors(temporary, tensors, {"drafthead_format": str(RECORDING_FORMAT)}, private=True)
            temporary.replace(self._path(recording.request))
        return recording

    def _path(self, request: Request) -> Path:
        assert self._folder
        sampling_params = request.sampling_params
        if not sampling_params.temperature:  # a greedy reply does not depend on the seed
            sampling_params = replace(sampling_params, seed=0)
        request_key = [request.prompt, request.max_new_tokens, asdict(sampling_params), request.stop]
        if request.images:
            request_key += [self._target.model_info.processor.fingerprint, [each.key for each in request.images]]
        if request.grammar:
            request_key.append(request.grammar.lark)
        return self._folder / f"{digest(self._target_hash, *request_key)}.safetensors"
