"""The stages `prompts` and `replies`, and the data's part of `fetch`."""

from collections.abc import Collection
from dataclasses import asdict, fields, replace
from functools import cached_property
from itertools import chain, islice
from typing import Any

from drafthead.data.conversation import Conversation
from drafthead.data.endpoint.client import describe_counts, total_counts
from drafthead.data.endpoint.replies import open_endpoint
from drafthead.data.exchanges import for_evaluation
from drafthead.data.index import PromptIndex
from drafthead.data.overlap import TrainedPrompts, prompt_key, trained_prompts
from drafthead.data.reader import read_conversations
from drafthead.data.replies import PromptSource, ReplyGenerator, SampleBuilder
from drafthead.data.self_prompts import SelfPrompts
from drafthead.data.settings import DataSettings
from drafthead.data.sources.spec import Source
from drafthead.data.store import HELD_OUT, ReplyStore, borrow_store
from drafthead.eval.benchmarks import find_benchmark
from drafthead.eval.report import HELD_OUT_ROWS
from drafthead.eval.workloads import read_workloads
from drafthead.model.device import dtype_name
from drafthead.pipeline.setup import Setup, section
from drafthead.runtime.errors import require
from drafthead.runtime.files import check_format, make_folder, read_json, user_path, write_json
from drafthead.runtime.hashing import digest
from drafthead.runtime.progress import say

_SHORTEST_EXCHANGE = 32  # tokens that a self-written prompt and its reply need, besides the template's
_KEPT_OUT_FORMAT = 1
# These change no result, or are recorded by their content instead.
_NOT_RECORDED = ("sources", "replies", "chat_template", "batch_size", "feature_cache_gb", "max_unusable")
_ENDPOINT_KEYS = tuple(each.name for each in fields(DataSettings) if each.name.startswith("endpoint"))


class DataStage:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._settings = setup, setup.recipe.data
        data, model_info = self._settings, setup.model_info
        self.chat = model_info.chat(data.chat_arguments())
        greeting = self.chat.encode_prompt([{"role": "user", "content": "Hello"}])
        self._max_length = min(data.max_length, model_info.context)
        self._folder = setup.output / "data"
        self._corpus: PromptIndex | None = None
        if data.borrows_replies:
            self.store = borrow_store(user_path(data.replies), model_info)
            written_with = self.store.manifest()["template_args"]
            require(
                self.chat.template_args in ({}, written_with),
                f"The replies in {self.store.folder} were written with another template, or other arguments for it. "
                "Remove data.template_args and data.chat_template, or use data.replies=generate.",
            )
            self.chat = model_info.chat(written_with)
            say(f"Using all replies in {self.store.folder}, as they are: the other data keys have no effect.")
            return
        self.store = ReplyStore(setup.output / "replies")
        if data.sources:
            self._corpus = PromptIndex(
                self._folder / "index.sqlite", data, self.chat, self._max_length, setup.recipe.seed
            )
        else:
            needed = len(greeting) + _SHORTEST_EXCHANGE
            require(
                self._max_length >= needed,
                f"A sample may hold {self._max_length} tokens, by data.max_length and the target's context, "
                f"but a prompt and its reply need {needed} or more. Raise data.max_length.",
            )

    def fetch(self) -> None:
        """Read the sources into the run's index, from which all ranks then take their prompts. For the leader."""
        if not self._corpus:
            return
        has_begun = self.store.has_shard(HELD_OUT)
        self._corpus.build(self._kept_out(has_begun), self._setup.model_info.tokenizer_hash)
        say("\n".join(self._corpus.describe()))
        if not has_begun:
            self._corpus.check_usable()

    def dependencies(self) -> dict[str, dict[str, Any]]:
        """After `fetch`. Only settings that change a stage's results: a batch size can be lowered mid-run."""
        setup, data = self._setup, self._settings
        prompts = {
            **setup.model_info.behaviour(),
            "dtype": dtype_name(setup.dtype),
            "seed": setup.recipe.seed,
            "data.sources": self._corpus.fingerprint if self._corpus else None,
            "data.chat_template": digest(self.chat.template_args.get("chat_template")) if data.chat_template else None,
            **section("data", data, leaving_out=_NOT_RECORDED + _ENDPOINT_KEYS),
        }
        borrowed = digest(self.store.manifest()) if data.borrows_replies else None
        return {"prompts": prompts, "replies": {**prompts, "data.replies": borrowed or data.replies}}

    def write_prompts(self) -> None:
        if not self._setup.ranks.on_main_process(lambda: self.store.is_finished):
            self._prompts.prepare()

    def write_replies(self, layers: Collection[int]) -> None:
        """With the features of `layers`, if they fit."""
        setup, data, store = self._setup, self._settings, self.store
        if data.borrows_replies:
            setup.ranks.on_main_process(self._borrow_trained_prompts)
            return
        if setup.ranks.on_main_process(lambda: store.is_finished and store.is_whole()):
            say(f"Replies are done: {store.manifest()['reply_tokens']:,} tokens in {store.folder}.")
            return
        server = (
            open_endpoint(data, setup.model_info, self.chat, lambda: setup.target, setup.ranks)
            if data.endpoint
            else None
        )
        make_folder(store.folder, "output")
        writer = SampleBuilder(data, self.chat, self._max_length, setup.recipe.seed)
        token_bytes = len(layers) * setup.model_info.config.hidden_size * setup.dtype.itemsize
        filling = ReplyGenerator(
            store, self._prompts, writer, setup.ranks, lambda: setup.target, layers, token_bytes, server
        )
        shards, tokens = filling.fill()
        self._record_trained_prompts(len(shards))
        held_out = self._prompts.held_out()
        setup.ranks.on_main_process(lambda: self._finish(shards, tokens, held_out))

    def held_out(self) -> tuple[list[Conversation], str]:
        """Prompts that the head was not trained on, and what they are."""
        held_out = self.store.held_out_prompts()
        if self.store.manifest()["self_prompts"] or not held_out:
            return held_out or self._self_prompts.held_out(), "held-out self-prompts"
        return [for_evaluation(row, self.chat, self._max_length) for row in held_out], HELD_OUT_ROWS

    def _kept_out(self, has_begun: bool) -> set[int]:
        """The keys of the evaluation's prompts. They are fixed with the first reply, so eval.data can change later."""
        path, evaluation = self._folder / "kept-out.json", self._setup.recipe.eval
        if has_begun:
            if not path.exists():
                return set()
            stored = read_json(path, "list of prompts kept out")
            check_format(stored.get("format"), _KEPT_OUT_FORMAT, path)
            return set(stored["keys"])
        trained_on, keys = {Source.of(spec).path for spec in self._settings.sources}, set[int]()
        for spec in evaluation.data:
            source = Source.of(spec)
            if source.path in trained_on or source.streaming or find_benchmark(source.path):
                (rows,) = read_workloads(replace(evaluation, data=(spec,), by=None)).values()  # those measured
            else:
                rows = read_conversations(source, quietly=True)
            keys.update(map(prompt_key, rows))
        write_json(path, {"format": _KEPT_OUT_FORMAT, "keys": sorted(keys)}, private=True)
        return keys

    def _finish(self, shards: list[str], tokens: int, held_out: list[Conversation]) -> None:
        about = {
            "target": asdict(self._setup.model_info.identity),
            "target_fingerprint": self._setup.model_info.fingerprint,
            "replies": self._settings.replies,
            "self_prompts": not self._corpus,
            "template_args": self.chat.template_args,
            "reply_tokens": tokens,
            "settings": digest(self.dependencies()["replies"]),
        }
        if self._corpus:
            about["rows"] = {
                key: self._corpus.summary[key] for key in ("read", "kept", "removed", "training", "held_out")
            }
        if counts := total_counts(self.store.folder, [HELD_OUT, *shards]):
            about["endpoint"] = counts
            say(describe_counts(counts))
        self.store.finish(shards, held_out, about)

    def _record_trained_prompts(self, shards: int) -> None:
        """Self-written prompts are read by all workers together, so every one comes here."""
        setup = self._setup
        trained = TrainedPrompts.of(chain.from_iterable(islice(self._prompts.shards(), shards)))
        setup.ranks.on_main_process(lambda: trained.write(setup.output))

    def _borrow_trained_prompts(self) -> None:
        if trained := trained_prompts(self.store.folder):
            trained.write(self._setup.output)

    @property
    def _prompts(self) -> PromptSource:
        return self._corpus or self._self_prompts

    @cached_property
    def _self_prompts(self) -> SelfPrompts:
        setup = self._setup
        folder, seed = setup.output / "prompts", setup.recipe.seed
        return SelfPrompts(folder, self._settings, self.chat, lambda: setup.target, seed, setup.ranks)
