"""The stages `prompts` and `replies`."""

from collections.abc import Collection
from dataclasses import asdict
from functools import cached_property
from typing import Any

from drafthead.data.conversation import Conversation
from drafthead.data.filling import Filling
from drafthead.data.prompts import FilePrompts, PromptSource
from drafthead.data.replies import ReplyWriter
from drafthead.data.self_prompts import SelfPrompts
from drafthead.data.store import ReplyStore, borrow_store
from drafthead.model.device import dtype_name
from drafthead.pipeline.setup import Setup, section
from drafthead.runtime.errors import require
from drafthead.runtime.files import make_folder, user_path
from drafthead.runtime.hashing import digest
from drafthead.runtime.progress import say

_SHORTEST_EXCHANGE = 32  # tokens that a self-written prompt and its reply need, besides the template's


class DataStage:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._settings = setup, setup.recipe.data
        data, source = self._settings, setup.source
        self.chat = source.chat(data.template_args)
        self._max_length = min(data.max_length, source.context)
        self._files = None
        if data.borrows_replies:
            self.store = borrow_store(user_path(data.replies), source)
            written_with = self.store.manifest()["template_args"]
            require(
                data.template_args in ({}, written_with),
                f"The replies in {self.store.folder} were written with the template arguments {written_with}. "
                "Remove data.template_args, or use data.replies=generate.",
            )
            self.chat = source.chat(written_with)
            say(f"Using all replies in {self.store.folder}, as they are: the other data keys have no effect.")
            return
        self.store = ReplyStore(setup.output / "replies")
        if data.sources:
            self._files = FilePrompts(data, self.chat, self._max_length, setup.recipe.seed)
        else:
            needed = len(self.chat.prompt([{"role": "user", "content": "Hello"}])) + _SHORTEST_EXCHANGE
            require(
                self._max_length >= needed,
                f"A sample may hold {self._max_length} tokens, by data.max_length and the target's context, "
                f"but a prompt and its reply need {needed} or more. Raise data.max_length.",
            )

    def dependencies(self) -> dict[str, dict[str, Any]]:
        """Only settings that change a stage's results: a batch size can be lowered in the middle of a run."""
        setup, data = self._setup, self._settings
        prompts = {
            **setup.source.behaviour(),
            "dtype": dtype_name(setup.dtype),
            "seed": setup.recipe.seed,
            "data.sources": self._files.fingerprint if self._files else None,
            **section("data", data, leaving_out=("sources", "replies", "batch_size", "feature_cache_gb")),
        }
        borrowed = digest(self.store.manifest()) if data.borrows_replies else None
        return {"prompts": prompts, "replies": {**prompts, "data.replies": borrowed or data.replies}}

    def write_prompts(self) -> None:
        if not self._setup.ranks.by_leader(lambda: self.store.is_finished):
            self._prompts.prepare()

    def write_replies(self, layers: Collection[int]) -> None:
        """With the features of `layers`, if they fit."""
        setup, data, store = self._setup, self._settings, self.store
        if data.borrows_replies:
            return
        if setup.ranks.by_leader(lambda: store.is_finished and store.is_whole()):
            say(f"Replies are done: {store.manifest()['reply_tokens']:,} tokens in {store.folder}.")
            return
        make_folder(store.folder, "output")
        writer = ReplyWriter(data, self.chat, self._max_length, setup.recipe.seed)
        token_bytes = len(layers) * setup.source.config.hidden_size * setup.dtype.itemsize
        filling = Filling(store, self._prompts, writer, setup.ranks, lambda: setup.target, layers, token_bytes)
        shards, tokens = filling.fill()
        about = {
            "target": asdict(setup.source.identity),
            "replies": data.replies,
            "self_prompts": not self._files,
            "template_args": self.chat.template_args,
            "reply_tokens": tokens,
            "settings": digest(self.dependencies()["replies"]),
        }
        held_out = self._prompts.held_out()
        setup.ranks.by_leader(lambda: store.finish(shards, held_out, about))

    def held_out(self) -> tuple[list[Conversation], str]:
        """Prompts that the head was not trained on, and what they are."""
        held_out = self.store.held_out_prompts()
        if self.store.manifest()["self_prompts"] or not held_out:
            return held_out or self._self_prompts.held_out(), "held-out self-prompts"
        return held_out, "held-out rows of data.sources"

    @property
    def _prompts(self) -> PromptSource:
        return self._files or self._self_prompts

    @cached_property
    def _self_prompts(self) -> SelfPrompts:
        setup = self._setup
        folder, seed = setup.output / "prompts", setup.recipe.seed
        return SelfPrompts(folder, self._settings, self.chat, lambda: setup.target, seed, setup.ranks)
