"""Hashes that tell when two rows ask the same: for the split, and to keep evaluation prompts out of training."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from drafthead.chat.messages import Message
from drafthead.data.conversation import Conversation
from drafthead.runtime.errors import InputError, first_line, require
from drafthead.runtime.files import check_format
from drafthead.runtime.tensor_files import is_intact, write_tensors

TRAINED_PROMPTS = "trained-prompts.safetensors"
_FORMAT = 1
# Pieces of up to 1,000 characters, which end before an ASCII character if they can, so as not to split an accent off.
_PIECES = re.compile(r".{1,1000}(?![^\x00-\x7f])|.{1,1000}", re.DOTALL)


def prompt_key(conversation: Conversation) -> int:
    """A hash of all that the user says before the first reply, ignoring letter case, spacing and the system prompt."""
    *_, key = _running_keys(_user_texts(conversation.turns[0].messages))
    return key


def all_prompt_keys(conversation: Conversation) -> set[int]:
    """The keys of all prompts that this conversation holds: each user message, alone and with those before it."""
    texts = _user_texts(message for turn in conversation.turns for message in turn.messages)
    return {*_running_keys(texts), *(key for text in texts[1:] for key in _running_keys([text]))}


def history_keys(conversation: Conversation) -> list[int]:
    """A hash of each shorter request that the first turn extends, and last a hash of the first turn itself.

    Replies are left out, because clients send them back trimmed or without their reasoning.
    """
    messages = [message for message in conversation.turns[0].messages if message["role"] != "assistant"]
    keys = _running_keys(f"{message['role']}:{message['content']}{_image_hashes(message)}" for message in messages)
    return [key for message, key in zip(messages, keys, strict=True) if message["role"] != "system"]


def _user_texts(messages: Iterable[Message]) -> list[str]:
    texts = (message["content"] + _image_hashes(message) for message in messages if message["role"] == "user")
    return [" ".join(_normalised(text).casefold().split()) for text in texts]


def _image_hashes(message: Message) -> str:
    return "".join(image.sha256 for image in message.get("images", ()))


def _normalised(text: str) -> str:
    """Normalise in pieces, because Unicode normalisation is quadratic in a run of combining marks."""
    return "".join(unicodedata.normalize("NFKC", piece) for piece in _PIECES.findall(text))


def _running_keys(texts: Iterable[str]) -> Iterator[int]:
    """A 64-bit hash of each prefix of `texts`."""
    state = hashlib.blake2b(digest_size=8)
    for text in texts:
        state.update(text.encode() + b"\xff")
        yield int.from_bytes(state.digest(), signed=True)


class TrainedPrompts:
    """Hashes of the prompts that a head was trained on, to be queried with `conversation in trained`."""

    def __init__(self, keys: np.ndarray) -> None:
        self._keys = np.unique(keys)

    @classmethod
    def of(cls, conversations: Iterable[Conversation]) -> "TrainedPrompts":
        return cls(np.fromiter((key for each in conversations for key in all_prompt_keys(each)), np.int64))

    @classmethod
    def union(cls, several: Iterable["TrainedPrompts"]) -> "TrainedPrompts":
        return cls(np.concatenate([each._keys for each in several]))

    def __contains__(self, conversation: Conversation) -> bool:
        key = prompt_key(conversation)
        index = self._keys.searchsorted(key)
        return bool(index < len(self._keys) and self._keys[index] == key)

    def write(self, folder: Path) -> None:
        tensors = {"keys": torch.from_numpy(self._keys)}
        write_tensors(folder / TRAINED_PROMPTS, tensors, {"format": str(_FORMAT)}, private=True)


def trained_prompts(head: Path) -> TrainedPrompts | None:
    """Read the hashes from the head's folder or its run's. They could reveal a prompt, so a run keeps them itself."""
    folders = [head, head.resolve().parent] if head.resolve().name in ("head", "replies") else [head]
    for path in (folder / TRAINED_PROMPTS for folder in folders):
        if os.access(path, os.R_OK):  # anyone may measure the head, but only its owner may read this
            require(is_intact(path), f"{path} is damaged. Delete it.")
            try:
                with safe_open(path, "np") as file:
                    check_format(int(file.metadata()["format"]), _FORMAT, path)
                    return TrainedPrompts(file.get_tensor("keys"))
            except (SafetensorError, KeyError, TypeError, ValueError) as error:
                raise InputError(f"{path} is damaged ({first_line(error)}). Delete it.") from error
    return None
