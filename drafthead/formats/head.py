"""A head on disk: config.json and model.safetensors, in the layout that serving engines read."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from drafthead.formats.fit import check_fits
from drafthead.heads.base import Head, HeadSettings
from drafthead.heads.families import family
from drafthead.heads.shape import HeadShape
from drafthead.model import hub
from drafthead.model.source import TargetIdentity, TargetSource
from drafthead.runtime.errors import InputError, first_line, require
from drafthead.runtime.files import check_format, read_json, write_json, write_tensors
from drafthead.runtime.hashing import digest, file_digest

HEAD_FORMAT = 1
CONFIG, WEIGHTS = "config.json", "model.safetensors"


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
        "drafthead": {
            "format": HEAD_FORMAT,
            "type": head.settings.type,
            "target": asdict(source.identity),
            "template_args": dict(template_args),
            "sharpness": list(head.sharpness),
            "training": dict(training),
        },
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

    def __init__(self, name: str) -> None:
        self.name = name
        self.folder, self._revision = hub.locate(name, "head")
        if not (self.folder / CONFIG).exists() and (self.folder / "head" / CONFIG).exists():
            self.folder /= "head"  # a run's folder
        self.config = read_json(self.folder / CONFIG, "head's configuration")
        about: Any = self.config.get("drafthead")
        require(
            isinstance(about, dict),
            f"{name} is not a head that drafthead wrote: its config.json has no `drafthead` entry.",
        )
        check_format(about.get("format"), HEAD_FORMAT, self.folder / CONFIG)
        with self._reading_config():
            self.target = TargetIdentity(**about["target"])
            self.template_args = dict(about["template_args"])
            self.training = dict(about["training"])
            self._sharpness = [float(factor) for factor in about["sharpness"]] or [1.0]
            self._family = family(about["type"])
            self.shape = HeadShape.from_config(self.config, self.target.layers)
            self.settings = self.settings_within(self._family.Settings(type=about["type"]))

    def settings_within(self, recipe: HeadSettings) -> HeadSettings:
        """`recipe`, except for what the stored weights fix."""
        kind = self.config["drafthead"]["type"]
        require(recipe.type == kind, f"head.init names a head of type {kind}, but head.type is {recipe.type}.")
        stored = self._family.stored_settings(self.config)
        return replace(recipe, draft_vocab_size=self.shape.draft_vocab_size, **stored)

    def fingerprint(self) -> str:
        """Of a head that has been loaded."""
        return digest(self.config, file_digest(self.folder / WEIGHTS))

    def load(self, source: TargetSource, settings: HeadSettings | None = None) -> Head:
        """In float32 on the CPU. Every tensor must be there, and no other."""
        check_fits(self.name, self.target, source)
        if self._revision:
            hub.download_weights(self.name, "head", self._revision)
        path = self.folder / WEIGHTS
        settings = settings or self.settings
        try:
            self._check_tensors(path, settings)
            tensors = load_file(path)
        except (OSError, SafetensorError) as error:
            raise InputError(
                f"The weights {path} are missing or damaged ({first_line(error)}). Copy or train the head again."
            ) from error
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
