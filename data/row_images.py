"""The images of data rows: the columns that hold them, where they may be read from, and the copies that a run keeps."""

import re
import secrets
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from drafthead.chat.images import Image, ImageReader, is_image_source, names_image_file
from drafthead.chat.messages import with_images_added, with_images_read
from drafthead.data.columns import Cells, is_empty, parse_nested
from drafthead.data.conversation import Conversation
from drafthead.data.sources.spec import Source
from drafthead.runtime.errors import InputError, require
from drafthead.runtime.files import atomic, user_path

IMAGE_FOLDER = "images"  # beside a run's own files of rows and samples
URL_ADVICE = "allow that with --allow-image-host"
_IMAGE_COLUMN = re.compile(r"(decoded_)?(image|img|picture|photo)s?(_?(url|path|file|file_?name|base64|bytes)s?)?_?\d*")

_allowed_hosts: tuple[str, ...] = ()


def allow_hosts(hosts: Collection[str]) -> None:
    """Only a command's flag calls this. It is no setting of a source, so that no recipe can turn it on."""
    global _allowed_hosts
    for host in hosts:
        require(
            re.fullmatch(r"\*|[\w.-]+|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:]*", host),
            f"--allow-image-host takes a host's name, such as example.com, or * for any, not {host!r}.",
        )
    _allowed_hosts = tuple(sorted(hosts))


def allowed_hosts() -> tuple[str, ...]:
    return _allowed_hosts


def reader_for(source: Source, file: str, is_logged: bool) -> ImageReader:
    """Others wrote the rows of a Hub data set or a log, so those may name no file outside their own folders."""
    folder, named = Path(file).parent, [user_path(source.image_folder)] if source.image_folder else []
    if source.hub_id:
        from datasets import config

        folder, own = Path(), [Path(constants.HF_HUB_CACHE), Path(config.HF_DATASETS_CACHE)]
    else:
        own = [folder]
    roots = [*named, *own] if source.hub_id or is_logged else None
    return ImageReader(named[0] if named else folder, roots, _allowed_hosts, URL_ADVICE)


def with_column_images(conversation: Conversation, cells: Cells) -> Conversation:
    """Add the images in the row's columns. Beside a document or a completion, they are no part of a prompt."""
    has_own = any(image is not None for image in conversation.images)
    if (has_own or conversation.kind != "chat") and "image" not in cells.named:
        return conversation
    if not (sources := [source for name in _image_columns(cells) for source in _listed(cells.take(name))]):
        return conversation
    require(conversation.kind == "chat", "it has an image, but no prompt; name that with ::prompt=COLUMN")
    return conversation.with_prompts(with_images_added(conversation.prompts, sources))


def with_images_loaded(conversation: Conversation, reader: ImageReader, column_is_guessed: bool) -> Conversation:
    """A column that only looks like one of images, such as a thumbnail's URL, may be no part of the prompt."""
    try:
        return conversation.with_prompts(with_images_read(conversation.prompts, reader))
    except InputError as error:
        if column_is_guessed:
            raise InputError(f"{error}; if its column is no part of the prompt, add ::image=none") from None
        raise


def _image_columns(cells: Cells) -> list[str]:
    if cells.image_is_named:
        return ["image"]
    names = [
        name
        for name, value in cells.fields.items()
        if (_IMAGE_COLUMN.fullmatch(name) and any(map(is_image_source, _listed(value))))
        or (name == "file_name" and isinstance(value, str) and names_image_file(value))
    ]
    # Data sets often hold an image twice, as its content and as its name or URL. Numbered columns are all different.
    if numbered := [name for name in names if name[-1].isdigit()]:
        return sorted(numbered, key=lambda name: (len(name), name))
    return sorted(names, key=lambda name: (isinstance(_listed(cells.fields[name])[0], str), "url" in name))[:1]


def _listed(value: Any) -> list[Any]:
    value = parse_nested(value)
    return [each for each in (value if isinstance(value, list) else [value]) if not is_empty(each)]


def keep_copies(images: Sequence[Image], folder: Path) -> None:
    """Write the images that `folder` lacks. They are named by their hash, and are as private as prompts."""
    for image in images:
        if not (path := copy_of(image.sha256, folder)).exists():
            # Several ranks may write the same image at once.
            with atomic(own := path.with_name(f"{path.name}-{secrets.token_hex(4)}"), private=True) as scratch:
                scratch.write_bytes(image.read())
            own.replace(path)


def copy_of(sha256: str, folder: Path) -> Path:
    return folder / IMAGE_FOLDER / sha256
