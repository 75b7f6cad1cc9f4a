"""The stages that make the training data: `fetch` indexes the sources, then come `prompts` and `replies`."""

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
from drafthead.data.store import HELD_OUT, ReplyStore, open_existing_store
from drafthead.eval.benchmarks import find_benchmark
from drafthead.eval.report import HELD_OUT_ROWS
from drafthead.eval.workloads import prompt_check, read_workloads
from drafthead.model.device import dtype_name
from drafthead.pipeline.context import RunContext, dotted_keys
from drafthead.runtime.errors import require
from drafthead.runtime.files import check_format, make_folder, read_json, user_path, write_json
from drafthead.runtime.hashing import digest
from drafthead.runtime.progress import say

_SHORTEST_EXCHANGE = 32  # tokens that a self-written prompt and its reply need, besides the template's
_KEPT_OUT_FORMAT = 1
# The run's manifest leaves these `data` settings out: they change no result, or it records their content instead.
_NOT_RECORDED = ("sources", "replies", "chat_template", "batch_size", "feature_cache_gb", "max_unusable")
_ENDPOINT_KEYS = tuple(each.name for each in fields(DataSettings) if each.name.startswith("endpoint"))


class DataStages:
    def __init__(self, context: RunContext) -> None:
        self._context, self._settings = context, context.recipe.data
        data, model_info = self._settings, context.model_info
        self.chat = model_info.chat(data.chat_arguments())
        greeting = self.chat.encode_prompt([{"role": "user", "content": "Hello"}])
        self._max_length = min(data.max_length, model_info.context)
        self._index: PromptIndex | None = None
        if data.borrows_replies:
            self.store = open_existing_store(user_path(data.replies), model_info)
            written_with = self.store.manifest()["template_args"]
            require(
                self.chat.template_args in ({}, written_with),
                f"The replies in {self.store.folder} were written with another template, or other arguments for it. "
                "Remove data.template_args and data.chat_template, or use data.replies=generate.",
            )
            self.chat = model_info.chat(written_with)
            say(f"Using all replies in {self.store.folder}, as they are: the other data keys have no effect.")
            return
        self.store = ReplyStore(context.output / "replies", model_info)
        if data.sources:
            self._index = PromptIndex(
                context.output / "data/index.sqlite", data, self.chat, self._max_length, context.recipe.seed
            )
        else:
            needed = len(greeting) + _SHORTEST_EXCHANGE
            require(
                self._max_length >= needed,
                f"A sample may hold {self._max_length} tokens, by data.max_length and the target's context, "
                f"but a prompt and its reply need {needed} or more. Raise data.max_length.",
            )

    def fetch(self) -> None:
        """Read the sources into the run's index, from which all ranks then take their prompts. Rank 0 only."""
        if not self._index:
            return
        has_replies = self.store.shard_is_intact(HELD_OUT)
        self._index.build(self._kept_out(has_replies), self._context.model_info.tokenizer_hash)
        say("\n".join(self._index.describe()))
        if not has_replies:
            self._index.check_usable()

    def dependencies(self) -> dict[str, dict[str, Any]]:
        """For `prompts` and `replies`, the settings that their results depend on. Call it after `fetch`."""
        context, data = self._context, self._settings
        prompts = {
            **context.model_info.output_hashes(),
            "dtype": dtype_name(context.dtype),
            "seed": context.recipe.seed,
            "data.sources": self._index.fingerprint if self._index else None,
            "data.chat_template": digest(self.chat.template_args.get("chat_template")) if data.chat_template else None,
            **dotted_keys("data", data, exclude=_NOT_RECORDED + _ENDPOINT_KEYS),
        }
        borrowed = digest(self.store.manifest()) if data.borrows_replies else None
        return {"prompts": prompts, "replies": {**prompts, "data.replies": borrowed or data.replies}}

    def write_prompts(self) -> None:
        if not self._context.ranks.on_main_process(lambda: self.store.is_finished):
            self._prompts.prepare()

    def write_replies(self, layers: Collection[int]) -> None:
        """Fill the reply store, and keep the target's features of `layers` too if they fit the disk budget."""
        context, data, store, ranks = self._context, self._settings, self.store, self._context.ranks
        if data.borrows_replies:
            if ranks.is_main_process and (borrowed := trained_prompts(store.folder)):
                borrowed.write(context.output)
            return
        if ranks.on_main_process(lambda: store.is_finished and store.all_shards_intact()):
            say(f"Replies are done: {store.manifest()['reply_tokens']:,} tokens in {store.folder}.")
            return
        endpoint = (
            open_endpoint(data, context.model_info, self.chat, lambda: context.target, ranks) if data.endpoint else None
        )
        make_folder(store.folder, "output")
        builder = SampleBuilder(data, self.chat, self._max_length, context.recipe.seed)
        token_bytes = len(layers) * context.model_info.config.hidden_size * context.dtype.itemsize
        generator = ReplyGenerator(
            store, self._prompts, builder, ranks, lambda: context.target, layers, token_bytes, endpoint
        )
        shards, tokens = generator.fill()
        # Reading self-written prompts is a collective, so every rank reads them, though only rank 0 writes.
        trained = TrainedPrompts.of(chain.from_iterable(islice(self._prompts.shards(), len(shards))))
        ranks.on_main_process(lambda: trained.write(context.output))
        held_out = self._prompts.held_out()
        ranks.on_main_process(lambda: self._finish_store(shards, tokens, held_out))

    def held_out(self) -> tuple[list[Conversation], str]:
        """Prompts that the head was not trained on, and the report's description of where they come from."""
        held_out = self.store.held_out_prompts()
        if self.store.manifest()["self_prompts"] or not held_out:
            return held_out or self._self_prompts.held_out(), "held-out self-prompts"
        return [for_evaluation(row, self.chat, self._max_length) for row in held_out], HELD_OUT_ROWS

    def _kept_out(self, has_replies: bool) -> set[int]:
        """Hashes of the evaluation's prompts, to keep out of training. They are fixed once replies exist."""
        path, evaluation = self._context.output / "data/kept-out.json", self._context.recipe.eval
        if has_replies and path.exists():
            stored = read_json(path, "list of prompts kept out")
            check_format(stored.get("format"), _KEPT_OUT_FORMAT, path)
            return set(stored["keys"])
        trained_on, keys = {Source.of(spec).path for spec in self._settings.sources}, set[int]()
        for spec in evaluation.data:
            source = Source.of(spec)
            if source.path in trained_on or source.streaming or find_benchmark(source.path):
                check = prompt_check(self.chat, self._context.model_info.context)
                (rows,) = read_workloads(replace(evaluation, data=(spec,), by=None), check).values()  # those measured
            else:
                rows = read_conversations(source, quietly=True)
            keys.update(map(prompt_key, rows))
        write_json(path, {"format": _KEPT_OUT_FORMAT, "keys": sorted(keys)}, private=True)
        return keys

    def _finish_store(self, shards: list[str], tokens: int, held_out: list[Conversation]) -> None:
        metadata = {
            "target": asdict(self._context.model_info.identity),
            "target_fingerprint": self._context.model_info.fingerprint,
            "replies": self._settings.replies,
            "self_prompts": not self._index,
            "template_args": self.chat.template_args,
            "reply_tokens": tokens,
            "settings": digest(self.dependencies()["replies"]),
        }
        if self._index:
            metadata["rows"] = {
                key: self._index.summary[key] for key in ("read", "kept", "removed", "training", "held_out")
            }
        if counts := total_counts(self.store.folder, [HELD_OUT, *shards]):
            metadata["endpoint"] = counts
            say(describe_counts(counts))
        self.store.finish(shards, held_out, metadata)

    @property
    def _prompts(self) -> PromptSource:
        return self._index or self._self_prompts

    @cached_property
    def _self_prompts(self) -> SelfPrompts:
        context = self._context
        folder, seed = context.output / "prompts", context.recipe.seed
        return SelfPrompts(folder, self._settings, self.chat, lambda: context.target, seed, context.ranks)
