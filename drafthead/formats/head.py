"""A head on disk: config.json and model.safetensors, under its family's own tensor names."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from drafthead.formats.fit import check_fits
from drafthead.heads.base import Head, HeadSettings
from drafthead.heads.families import family
from drafthead.heads.shape import HeadShape
from drafthead.model import hub
from drafthead.model.source import TargetIdentity, TargetSource
from drafthead.runtime.errors import InputError, first_line, require
from drafthead.runtime.files import is_whole_tensor_file, write_json, write_tensors
from drafthead.runtime.hashing import digest, file_digest

HEAD_FORMAT = 1
CONFIG, WEIGHTS = "config.json", "model.safetensors"


def about_head(
    head: Head, source: TargetSource, template_args: Mapping[str, Any], training: Mapping[str, Any]
) -> dict[str, Any]:
    """The `drafthead` entry of config.json."""
    return {
        "format": HEAD_FORMAT,
        "type": head.settings.type,
        "target": asdict(source.identity),
        "template_args": dict(template_args),
        "sharpness": list(head.sharpness),
        "training": dict(training),
    }


def read_sharpness(about: Mapping[str, Any], name: str) -> list[float]:
    factors = about.get("sharpness", [1.0])
    require(
        isinstance(factors, list) and factors and all(isinstance(f, int | float) and 0.01 <= f <= 100 for f in factors),
        f"The sharpness of {name} must list numbers from 0.01 to 100, not {factors}. Copy the drafter again.",
    )
    return list(factors)


def save_head(
    head: Head, folder: Path, source: TargetSource, template_args: Mapping[str, Any], training: Mapping[str, Any]
) -> None:
    head.fold_scales()
    tensors = {name: tensor.to(torch.bfloat16) for name, tensor in head.state_dict().items()}
    write_tensors(folder / WEIGHTS, tensors | _vocabulary_maps(head.vocabulary, head.shape), {"format": "pt"})
    config = {
        **head.config(),
        **head.shape.to_config(),
        "dtype": "bfloat16",
        "torch_dtype": "bfloat16",
        **{key: getattr(source.config, key, None) for key in ("bos_token_id", "eos_token_id")},
        "drafthead": about_head(head, source, template_args, training),
    }
    write_json(folder / CONFIG, config)


def _vocabulary_maps(vocabulary: Tensor, shape: HeadShape) -> dict[str, Tensor]:
    """`d2t` holds offsets, not ids. With a whole vocabulary both are left out: vLLM would refuse them."""
    if shape.draft_vocab_size == shape.vocab_size:
        return {}
    vocabulary = vocabulary.cpu()
    kept = torch.zeros(shape.vocab_size, dtype=torch.bool).index_fill(0, vocabulary, True)
    return {"d2t": vocabulary - torch.arange(len(vocabulary)), "t2d": kept}


class StoredHead:
    """A head in a folder or on the Hub. Its weights are read only by `load`."""

    def __init__(self, name: str, folder: Path, revision: str | None, config: dict[str, Any]) -> None:
        self.name, self.folder, self._revision, self.config = name, folder, revision, config
        with self._reading_config():
            about = config["drafthead"]
            self.kind: str = about["type"]
            self.target = TargetIdentity(**about["target"])
            self.template_args = dict(about["template_args"])
            self._sharpness = read_sharpness(about, name)
            self._family = family(self.kind)
            self.shape = HeadShape.from_config(self.config, self.target.layers)
            self.settings = self.settings_within(self._family.Settings(type=self.kind))

    def settings_within(self, recipe: HeadSettings) -> HeadSettings:
        """`recipe`, except for what the stored weights fix."""
        stored = self._family.stored_settings(self.config)
        return replace(recipe, draft_vocab_size=self.shape.draft_vocab_size, **stored)

    def check_fits(self, source: TargetSource) -> None:
        check_fits(self.name, self.target, source)

    @cached_property
    def _weights(self) -> Path:
        if self._revision:
            hub.download_weights(self.name, "head", self._revision)
        path = self.folder / WEIGHTS
        require(is_whole_tensor_file(path), f"The weights {path} are missing or damaged. Copy or train the head again.")
        return path

    def fingerprint(self) -> str:
        return digest(self.config, file_digest(self._weights))

    def load(self, source: TargetSource, settings: HeadSettings | None = None) -> Head:
        """In float32 on the CPU. Every tensor must be there, and no other."""
        self.check_fits(source)
        settings = settings or self.settings
        self._check_tensors(self._weights, settings)
        tensors = load_file(self._weights)
        head = self._family(settings, self.shape)
        head.vocabulary = head.vocabulary + tensors.pop("d2t", 0)
        tensors.pop("t2d", None)
        require(
            head.vocabulary[0] >= 0
            and head.vocabulary[-1] < source.config.vocab_size
            and head.vocabulary.diff().gt(0).all()
            and not head.vocabulary.is_floating_point(),
            f"The draft vocabulary (d2t) of {self.name} does not name ascending tokens of the target's "
            f"{source.config.vocab_size:,}. Copy or train the head again.",
        )
        head.load_state_dict(tensors)
        head.sharpness = self._sharpness
        return head

    def _check_tensors(self, path: Path, settings: HeadSettings) -> None:
        with self._reading_config(), torch.device("meta"):  # sizes are believed only once the file agrees
            expected = {name: list(t.shape) for name, t in self._family(settings, self.shape).state_dict().items()}
        if self.shape.draft_vocab_size != self.shape.vocab_size:
            expected |= {"d2t": [self.shape.draft_vocab_size], "t2d": [self.shape.vocab_size]}
        with safe_open(path, "pt") as file:
            found = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        for name in sorted(expected.keys() | found.keys()):
            require(
                expected.get(name) == found.get(name),
                f"The head {self.name} does not match its config.json: {name} should be "
                f"{expected.get(name, 'absent')} but is {found.get(name, 'missing')}. Copy or train it again.",
            )

    @contextmanager
    def _reading_config(self) -> Iterator[None]:
        try:
            yield
        except KeyError as error:
            raise InputError(f"{self.folder / CONFIG} lacks the key {error}. Copy the head again.") from error
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{self.folder / CONFIG} has a bad value: {first_line(error)}.") from error
