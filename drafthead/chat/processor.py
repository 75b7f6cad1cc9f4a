"""The target's own processor, which decides the tokens that stand for an image and the tensors that its encoder reads.

Each image is processed alone, so that it is encoded once however many turns follow it. A trial prompt shows that this
gives the tokens of the processor's own way, which takes the whole prompt at once.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import PIL.Image

from drafthead.chat.images import Image, ImageReader
from drafthead.runtime.errors import InputError, first_line, require
from drafthead.runtime.hashing import digest

PROCESSOR_KWARGS = "processor_kwargs"  # the template argument that holds the processor's options, as in transformers
_TRIAL_SIZES = ((112, 56), (56, 168))


class Expansion(NamedTuple):
    """What takes the place of an image's placeholder."""

    text: str
    tokens: list[int]  # from its first special token to its last; the text around them may merge with its neighbours


@dataclass(frozen=True)
class PlacedImage:
    """An image in a prompt, which has its `Expansion.tokens` from `start` to `end`."""

    image: Image
    start: int
    end: int
    options: str = "{}"  # the processor's, as JSON

    @cached_property
    def key(self) -> int:
        """Stands for the image where tokens are compared. It is negative, so that it equals no token."""
        return -int(self.image.sha256 + digest(self.options), 16)


class Processor:
    def __init__(self, load: Callable[[], Any], is_expected: bool) -> None:
        """Nothing is loaded until an image comes. One `is_expected` if the model has more than a language model."""
        self._load, self.is_expected = load, is_expected
        self._agreed: set[tuple[str, int]] = set()

    @cached_property
    def _processor(self) -> Any:
        return self._load()

    def load(self) -> None:
        """Raise InputError now if the target has no usable processor."""
        _ = self._processor

    @property
    def chat_template(self) -> str | None:
        template = self._processor.chat_template
        return template.get("default") if isinstance(template, Mapping) else template

    @cached_property
    def fingerprint(self) -> str:
        return digest(self._processor.image_processor.to_json_string())

    def expand(self, text: str, images: Sequence[Image], options: str) -> str:
        """Replace each placeholder in a rendered prompt with its image's tokens."""
        self._check_agreement(options, min(len(images), len(_TRIAL_SIZES)))
        return self._expand(text, images, options)

    def place(self, tokens: Sequence[int], images: Sequence[Image], options: str) -> tuple[PlacedImage, ...]:
        """Find the images in the tokens of an expanded prompt."""
        text, placed, end = "".join(map(chr, tokens)), [], 0  # searching a string takes linear time
        for image in images:
            wanted = "".join(map(chr, self._expansion(image, options).tokens))
            start = text.find(wanted, end)
            require(start >= 0, "The target's tokenizer and its processor disagree on an image. Use its own files.")
            placed.append(PlacedImage(image, start, end := start + len(wanted), options))
        return tuple(placed)

    def inputs(self, images: Sequence[Image], options: str, text: str | None = None) -> tuple[dict[str, Any], Any]:
        """The model's keyword arguments for a text with placeholders, by default for the placeholders alone.

        The second result is the processor's record of what it replaced them with.
        """
        processor, pixels = self._processor, [image.pixels() for image in images]
        fixed = {"return_tensors": "pt", "add_special_tokens": False, "return_text_replacement_offsets": True}
        try:
            text = text or processor.image_token * len(images)
            inputs = dict(processor(text=[text], images=[pixels], **(self._checked(options) | fixed)))
        except (InputError, MemoryError):
            raise
        except Exception as error:  # processors raise errors of any type
            raise InputError(f"The target's processor cannot read an image: {first_line(error)}.") from error
        return inputs, inputs.pop("text_replacement_offsets", None)

    def trial(self, count: int) -> tuple[str, list[Image]]:
        """A prompt with placeholders, and that many small images of different shapes."""
        images = [ImageReader().read(PIL.Image.new("RGB", size, "orange")) for size in _TRIAL_SIZES[:count]]
        return "One" + "".join(f" {self._processor.image_token}\nand more" for _ in images), images

    def special_span(self, tokens: Sequence[int]) -> slice:
        added = self._processor.tokenizer.added_tokens_decoder
        special = [index for index, token in enumerate(tokens) if token in added]
        require(special, _unsupported("marks an image with no special token"))
        return slice(special[0], special[-1] + 1)

    def _expand(self, text: str, images: Sequence[Image], options: str) -> str:
        first, *pieces = text.split(placeholder := self._processor.image_token)
        require(len(pieces) >= len(images), "The target's chat template leaves out an image of these messages.")
        require(len(pieces) == len(images), f"The prompt's text holds {placeholder}, which marks an image. Remove it.")
        expansions = (self._expansion(image, options).text for image in images)
        return str(first + "".join(chain.from_iterable(zip(expansions, pieces, strict=True))))

    def _expansion(self, image: Image, options: str) -> Expansion:
        if (key := self.fingerprint + options) not in image.expansions:
            inputs, replaced = self.inputs([image], options)
            require(replaced and replaced[0], _unsupported("does not tell which tokens stand for an image"))
            tokens = inputs["input_ids"][0].tolist()
            image.expansions[key] = Expansion(replaced[0][0]["replacement"], tokens[self.special_span(tokens)])
        expansion: Expansion = image.expansions[key]
        return expansion

    def _check_agreement(self, options: str, count: int) -> None:
        if (options, count) not in self._agreed:
            text, images = self.trial(count)
            ours = self._processor.tokenizer.encode(self._expand(text, images, options), add_special_tokens=False)
            whole, alone = (self.inputs(images, options, each)[0] for each in (text, None))
            require(
                ours == whole["input_ids"][0].tolist(),
                _unsupported("changes the prompt's text too")
                if count == 1
                else "The target's processor treats an image differently beside others. Give one image in a prompt.",
            )
            shapes = [[getattr(value, "shape", None) for value in each.values()] for each in (whole, alone)]
            require(
                all(one in (other, whole["input_ids"].shape) for one, other in zip(*shapes, strict=False)),
                _unsupported("gives the vision tower the prompt's text too"),
            )
            self._agreed.add((options, count))

    def _checked(self, options: str) -> dict[str, Any]:
        """transformers passes over an option that it does not know."""
        given: dict[str, Any] = json.loads(options)
        known = sorted(self._processor.image_processor.valid_kwargs.__annotations__)
        unknown = ", ".join(sorted(given.keys() - set(known)))
        require(not unknown, f"{PROCESSOR_KWARGS} has {unknown}, but the target's takes only {', '.join(known)}.")
        return given


def _unsupported(problem: str) -> str:
    return f"The target's processor {problem}, so drafthead cannot give it images. Use it with text alone."


def load_processor(folder: Path, config: Any) -> Any:
    """A processor's part for videos needs torchvision, so without that package it is built from the other parts."""
    from transformers import PROCESSOR_MAPPING, AutoProcessor, AutoTokenizer
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    try:
        return AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    except (ImportError, ValueError) as error:
        if "torchvision" not in str(error).lower():
            raise
    kind = PROCESSOR_MAPPING[type(config)]
    loaders = {"image_processor": AutoImageProcessor, "tokenizer": AutoTokenizer}
    parts = {
        name: loaders[name].from_pretrained(folder, trust_remote_code=False) if name in loaders else None
        for name in kind.get_attributes()
    }
    lenient: Any = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    return lenient.from_dict(kind.get_processor_dict(folder)[0] | parts)
