"""The stages that make the training data: `fetch` indexes the sources, then come `prompts` and `replies`."""

import copy
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import chain, groupby, islice
from typing import Any

from drafthead.chat.chat import Chat
from drafthead.data.borrowed_replies import borrow_replies
from drafthead.data.conversation import Conversation
from drafthead.data.endpoint.counts import describe_counts, total_counts
from drafthead.data.exchanges import for_evaluation
from drafthead.data.index import PromptIndex
from drafthead.data.overlap import TrainedPrompts, prompt_key, trained_prompts
from drafthead.data.reader import read_conversations
from drafthead.data.replies import PromptSource, ReplyGenerator, Revise, SampleBuilder
from drafthead.data.self_prompts import SelfPrompts
from drafthead.data.settings import SERVER_KEYS, DataSettings
from drafthead.data.shard_rows import ShardRows
from drafthead.data.sources.spec import Source
from drafthead.data.store import HELD_OUT, ReplyStore, shard_name
from drafthead.eval.benchmarks import find_benchmark
from drafthead.eval.records import REASONING, token_parts
from drafthead.eval.report import HELD_OUT_ROWS
from drafthead.eval.workloads import PromptCheck, read_workloads
from drafthead.inference.replay import NO_IMAGES_IN_SERVERS
from drafthead.model.device import dtype_name
from drafthead.pipeline.context import RunContext, dotted_keys
from drafthead.pipeline.job import PROFILED_ROWS, DataProfile
from drafthead.pipeline.manifest import MayChange
from drafthead.runtime.errors import InputError, require
from drafthead.runtime.files import check_format, make_folder, read_json, write_json
from drafthead.runtime.hashing import digest
from drafthead.runtime.progress import say

_SHORTEST_EXCHANGE = 32  # tokens that a self-written prompt and its reply need, besides the template's
_KEPT_OUT_FORMAT = 1
# The run's manifest leaves these `data` settings out: they change no result, or it records their content instead.
_NOT_RECORDED = ("sources", "replies", "chat_template", "batch_size", "cache_gb", "feature_cache_gb", "max_unusable")
_NOT_OF_PROMPTS = ("data.token_budget", "data.max_new_tokens")  # they decide only how many prompts are written
_PROMPT_END_TOKENS = 16  # within which a chat template may open the reply's reasoning


class DataStages:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        data, model_info = self._settings, context.model_info
        self.chat = model_info.chat(data.chat_arguments())
        greeting = self.chat.encode_prompt([{"role": "user", "content": "Hello"}])
        self._max_length = min(data.max_length, model_info.context)
        self._index: PromptIndex | None = None
        if data.borrows_replies:
            self.store = borrow_replies(data.borrowed_runs, model_info)
            written_with = self.store.manifest()["template_args"]
            require(
                self.chat.template_args in ({}, written_with),
                f"The replies in {self.store.folder} were written with another template, or other arguments for it. "
                "Remove data.template_args and data.chat_template, or use data.replies=generate.",
            )
            require(not (data.serves_features and self.store.has_images()), NO_IMAGES_IN_SERVERS)
            self.chat = model_info.chat(written_with)
            return
        self.store = ReplyStore(context.output / "replies", model_info)
        self._rows = ShardRows(self.store.folder / "rows", context.ranks.is_main_process)
        if data.sources:
            path = context.output / "data/index.sqlite"
            self._index = PromptIndex(path, data, self.chat, self._max_length, context.recipe.seed, self._rows)
        else:
            needed = len(greeting) + _SHORTEST_EXCHANGE
            require(
                self._max_length >= needed,
                f"A sample may hold {self._max_length} tokens, by data.max_length and the target's context, "
                f"but a prompt and its reply need {needed} or more. Raise data.max_length.",
            )

    def fetch(self, made_with: Mapping[str, Any]) -> DataProfile:
        """Read the sources into the run's index, from which all ranks then take their prompts. Rank 0 only.

        `made_with` has the settings of the replies that the run has already.
        """
        if self._settings.borrows_replies:
            folders = ", ".join(map(str, self.store.folders))
            say(f"Using all replies in {folders}, as they are: the other data keys have no effect.")
            return DataProfile.of_store(self.store)
        if not (index := self._index):
            return DataProfile.without_reading(has_sources=False)
        written = self.store.written_shards()
        self._rows.keep_only(written)
        self._record_missing_rows(written, made_with)  # from the index that the replies were written with
        index.build(self._kept_out(HELD_OUT in written), self._context.model_info.tokenizer_hash)
        self._record_missing_rows(written, made_with)  # or, if that is gone, from a new one of the same sources
        say("\n".join(index.describe()))
        require(not (self._settings.has_server and "images" in index.summary), NO_IMAGES_IN_SERVERS)
        if not written or made_with.get("data.sources") != index.fingerprint:
            index.check_usable()
            context = self._context
            if "data.max_length" not in context.recipe.given and self._max_length == context.model_info.context:
                index.check_most_rows_fit()
        return profile_of(index, self.chat.tokenizer)

    def _record_missing_rows(self, written: Collection[str], made_with: Mapping[str, Any]) -> None:
        """The first release did not record which rows a shard answers."""
        if self._index and written and not self._rows.read() and made_with.get("data.sources"):
            fewest = math.ceil(made_with["data.token_budget"] / made_with["data.max_new_tokens"])
            size = min(made_with["data.shard_size"], fewest)
            self._index.record_rows_by_position(written, size, made_with["data.sources"])

    def dependencies(self) -> dict[str, dict[str, Any]]:
        """For `prompts` and `replies`, the settings that their results depend on. Call it after `fetch`."""
        context, data = self._context, self._settings
        common = {**context.model_info.output_hashes(), "dtype": dtype_name(context.dtype), "seed": context.recipe.seed}
        if data.borrows_replies:
            return {"prompts": common, "replies": common | {"data.replies": self.store.fingerprint}}
        replies = common | {
            "data.sources": self._index.fingerprint if self._index else None,
            "data.chat_template": digest(self.chat.template_args.get("chat_template")) if data.chat_template else None,
            **dotted_keys("data", data, exclude=_NOT_RECORDED + SERVER_KEYS),
        }
        if self._index and "images" in self._index.summary:
            replies["the target's processor"] = context.model_info.processor.fingerprint
        prompts = {key: value for key, value in replies.items() if key not in _NOT_OF_PROMPTS}
        return {"prompts": prompts, "replies": replies | {"data.replies": data.replies}}

    def may_change(self) -> MayChange:
        """Sources may gain rows, and borrowed replies may grow."""
        if self._settings.borrows_replies:
            return {"data.replies": lambda before, _: self.store.has_grown_from(before)}
        index = self._index
        if index and HELD_OUT in self._rows.read():
            return {"data.sources": lambda before, _: bool(before) and index.holds_answered_rows()}
        return {}

    @property
    def written(self) -> int:
        """The reply tokens of the store, once it has been finished."""
        return int(self.store.manifest()["reply_tokens"]) if self.store.is_finished else 0

    def count_written(self) -> int:
        """The reply tokens in all training shards so far, also those of a store that is not finished."""
        if self._settings.borrows_replies:
            return 0
        shards = (name for name in self.store.written_shards() if not name.startswith(HELD_OUT))
        return sum(len(self.store.reply_tokens(name)) for name in shards)

    def training_rows(self) -> tuple[int, int]:
        """How many the sources had when the store was finished, and have now. A stream's count follows the budget."""
        if not (self._index and self.written) or any(Source.of(spec).streaming for spec in self._settings.sources):
            return 0, 0
        return self.store.manifest().get("rows", {}).get("training", 0), self._index.summary["training"]

    @property
    def is_whole(self) -> bool:
        return self._settings.borrows_replies or (self.store.is_finished and self.store.all_shards_intact())

    @property
    def can_grow(self) -> bool:
        """Whether a larger budget would give more replies."""
        return not self._settings.borrows_replies and (not self._index or self._index.has_unanswered_rows())

    def write_prompts(self) -> None:
        if not self._context.ranks.on_main_process(lambda: self.store.is_finished):
            self._prompts.prepare()

    def copy_trained_prompts(self) -> None:
        """A run that borrows replies keeps the hashes of their prompts, so that its reports can count those."""
        if found := [prompts for prompts in map(trained_prompts, self.store.folders) if prompts]:
            TrainedPrompts.union(found).write(self._context.output)

    def generator(self, layers: Collection[int], feature_bytes: float) -> ReplyGenerator:
        """It keeps the target's features of `layers` too, if `feature_bytes` fit the disk budget."""
        context, data, ranks = self._context, self._settings, self._context.ranks
        endpoint, chat, max_length = None, self.chat, self._max_length
        if data.has_server and data.replies == "generate":
            endpoint = context.servers.for_replies()
            max_length = int(min(max_length, endpoint.max_length))
            # The pool's thread tokenises later turns, and a tokenizer has settings that each call may change.
            chat = Chat(copy.deepcopy(chat.tokenizer), chat.end_tokens, chat.template_args)
        make_folder(self.store.folder, "output")
        builder = SampleBuilder(data, chat, max_length, context.recipe.seed)
        return ReplyGenerator(
            self.store, self._prompts, builder, ranks, lambda: context.target, layers, feature_bytes, endpoint
        )

    def held_out_reply_lengths(self) -> list[int]:
        """The length of each of the target's first replies. It refuses to go on if most end inside their reasoning."""
        store, data, lengths, unfinished = self.store, self._settings, [], 0
        for tokens, supervised in map(store.read, store.samples([HELD_OUT])):
            for start, end in _reply_spans(supervised.tolist()):
                prompt_end = self.chat.decode(tokens[:start][-_PROMPT_END_TOKENS:].tolist())
                reply = tokens[start:end].tolist()
                # Any further text belongs to the part in which the reply stands at its end.
                *_, part = token_parts(prompt_end, [self.chat.decode(reply), " "])
                lengths.append(len(reply))
                unfinished += part == REASONING and reply[-1] not in self.chat.end_tokens
        is_open = not {"data.max_new_tokens", "data.max_length"} & set(self._context.recipe.given)
        is_new = data.replies == "generate" and not store.shard_is_intact(shard_name(0))
        if is_open and is_new and 2 * unfinished > len(lengths):
            store.drop_shard(HELD_OUT)  # so that the run can go on with another length
            longer = f"data.max_new_tokens={4 * data.max_new_tokens}, or " * (max(lengths) >= data.max_new_tokens)
            raise InputError(
                f"{unfinished} of the target's first {len(lengths)} replies end inside their reasoning, at "
                f"{max(lengths):,} tokens, so a head would learn no answers. Add {longer}"
                f"data.max_new_tokens={data.max_new_tokens} to train on them as they are."
            )
        return lengths

    def write_replies(
        self, generator: ReplyGenerator, held_out_shards: list[str], expected: int, revise: Revise | None
    ) -> None:
        """Fill the store up to the token budget. Shards that it has already are kept."""
        context, ranks = self._context, self._context.ranks
        shards, tokens = generator.fill(self._settings.token_budget, expected, revise)
        ranks.on_main_process(lambda: self._rows.keep_only(self.store.written_shards()))  # it may have read ahead
        # Reading self-written prompts is a collective, so every rank reads them, though only rank 0 writes.
        trained = TrainedPrompts.of(chain.from_iterable(islice(self._prompts.shards(), len(shards))))
        ranks.on_main_process(lambda: trained.write(context.output))
        held_out = self._prompts.held_out()
        ranks.on_main_process(lambda: self._finish_store(shards, tokens, held_out, held_out_shards))

    def held_out(self) -> tuple[list[Conversation], str]:
        """Prompts that the head was not trained on, and the report's description of where they come from."""
        held_out = self.store.held_out_prompts()
        if self.store.manifest()["self_prompts"] or not held_out:
            return held_out or self._self_prompts(self._settings.serves_features).held_out(), "held-out self-prompts"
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
                check = PromptCheck(self.chat, self._context.model_info.context)
                (rows,) = read_workloads(replace(evaluation, data=(spec,), by=None), check).values()  # those measured
            else:
                rows = read_conversations(source.for_target(self.chat.takes_images), quietly=True)
            keys.update(map(prompt_key, rows))
        write_json(path, {"format": _KEPT_OUT_FORMAT, "keys": sorted(keys)}, private=True)
        return keys

    def _finish_store(
        self, shards: list[str], tokens: int, held_out: list[Conversation], held_out_shards: list[str]
    ) -> None:
        if self.store.is_finished and self.store.manifest()["shards"] == shards:  # only damaged shards were written
            return
        metadata = {
            "held_out_shards": held_out_shards,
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
        if counts := total_counts(self.store.folder, [*held_out_shards, *shards]):
            metadata["endpoint"] = counts
            say(describe_counts(counts))
        self.store.finish(shards, held_out, metadata)

    @property
    def _settings(self) -> DataSettings:
        return self._context.recipe.data

    @property
    def _prompts(self) -> PromptSource:
        if self._index:  # the index was made before its data had sized the shards
            self._index.shard_size = self._settings.prompts_per_shard
        return self._index or self._self_prompts(self._settings.runs_in_vllm)

    def _self_prompts(self, in_vllm: bool) -> SelfPrompts:
        context = self._context
        folder, seed = context.output / "prompts", context.recipe.seed
        writer = context.servers.for_prompts if in_vllm else lambda: context.target
        return SelfPrompts(folder, self._settings, self.chat, writer, seed, context.ranks)


def profile_of(index: PromptIndex, tokenizer: Any) -> DataProfile:
    summary = index.summary
    longest = summary["lengths"]["prompt"]["max"]
    profile = DataProfile.of_rows(index.sample(PROFILED_ROWS), summary["training"], tokenizer, longest)
    image_tokens = summary.get("images", {}).get("tokens", 0) / summary["kept"] / profile.turns
    return replace(profile, prompt=profile.prompt + image_tokens)


def _reply_spans(supervised: Sequence[bool]) -> Iterator[tuple[int, int]]:
    start = 0
    for is_reply, run in groupby(supervised):
        end = start + len(list(run))
        if is_reply:
            yield start, end
        start = end
