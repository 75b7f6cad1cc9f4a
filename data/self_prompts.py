"""Prompts that the target writes itself, for a run with no data set.

Left alone it would write small talk, so it continues a user turn from first words that are drawn for it.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from drafthead.chat.chat import Chat
from drafthead.data.conversation import Conversation, Turn
from drafthead.data.endpoint.vllm import VllmEndpoint
from drafthead.data.prompt_openings import FOLLOW_UP_SHARE, draw_opening
from drafthead.data.reader import read_conversations, write_conversations
from drafthead.data.settings import DataSettings
from drafthead.data.store import HELD_OUT, shard_name
from drafthead.inference.engine import Engine
from drafthead.inference.options import SamplingParams
from drafthead.inference.sequence import Request
from drafthead.model.target import Target
from drafthead.runtime.distributed import SINGLE_PROCESS, Ranks
from drafthead.runtime.files import await_file
from drafthead.runtime.hashing import derive_seed
from drafthead.runtime.progress import Progress

_PROMPT_TOKENS = 80  # the most that the target adds to the first words
_WHOLE_SENTENCES = re.compile(r".*(?:[.?!](?=\s)|[\n。])", re.DOTALL)


@dataclass
class SelfPrompts:
    """A held-out set and numbered shards of prompts. Each is written to a file once, when it is first needed."""

    folder: Path
    settings: DataSettings
    chat: Chat
    load_writer: Callable[[], Target | VllmEndpoint]  # all ranks call it together
    seed: int
    ranks: Ranks = SINGLE_PROCESS

    def prepare(self) -> None:
        """Write the held-out set and the shards that the token budget needs even if every reply reaches the limit."""
        shards = math.ceil(self.settings.fewest_prompts / (1 + FOLLOW_UP_SHARE) / self.settings.prompts_per_shard)
        names = [HELD_OUT, *map(shard_name, range(shards))]
        if missing := self._missing(names):
            self.load_writer()  # so that loading does not count in the progress bar's rate
        total = sum(map(self._size, names))
        with Progress("Writing prompts", total, "prompts", total - sum(map(self._size, missing))) as progress:
            self._write_all(missing, progress.advance)
            progress.advance(total - progress.done)  # the prompts that the other ranks wrote

    def held_out(self) -> list[Conversation]:
        self._write_all(self._missing([HELD_OUT]))
        return self._read(HELD_OUT, set())

    def held_out_shards(self) -> dict[str, list[Conversation]]:
        return {HELD_OUT: self.held_out()}

    def shards(self) -> Iterator[list[Conversation]]:
        """Training prompts, none repeated or held out. All ranks must iterate together, as they share the writing."""
        seen, at_once = {conversation.id for conversation in self.held_out()}, self.ranks.dp_size
        for first in count(step=at_once):
            names = [shard_name(index) for index in range(first, first + at_once)]
            self._write_all(self._missing(names))
            for name in names:
                if not (shard := self._read(name, seen)):  # the target has nothing new to ask
                    return
                yield shard

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.jsonl"

    def _size(self, name: str) -> int:
        return self.settings.held_out_prompts if name == HELD_OUT else self.settings.prompts_per_shard

    def _missing(self, names: Sequence[str]) -> list[str]:
        return self.ranks.on_main_process(lambda: [name for name in names if not self._path(name).exists()])

    def _read(self, name: str, seen: set[str]) -> list[Conversation]:
        """The prompts of a file whose ids are not in `seen`, which then gains them."""
        new = {row.id: row for row in read_conversations(self._path(name)) if row.id not in seen}
        seen.update(new)
        return list(new.values())

    def _write_all(self, names: Sequence[str], advance: Callable[[int], None] = lambda _: None) -> None:
        writer = self.load_writer() if names else None
        for name in self.ranks.partition(names):
            assert writer
            conversations = self._generate(name, writer, advance)
            if self.ranks.is_group_main:
                write_conversations(self._path(name), conversations)
        self.ranks.barrier()
        for name in names:
            await_file(self._path(name))

    def _generate(self, name: str, writer: Target | VllmEndpoint, advance: Callable[[int], None]) -> list[Conversation]:
        size, chat = self._size(name), self.chat
        seeds = [derive_seed(self.seed, "prompt", name, index) for index in range(size)]
        first = 0 if name == HELD_OUT else int(name) * size
        openings = [
            draw_opening(first + index, seed, writer.model_info.config.vocab_size) for index, seed in enumerate(seeds)
        ]
        room = min(self.settings.max_length, writer.model_info.context)
        requests = []
        for opening, seed in zip(openings, seeds, strict=True):
            start = chat.encode_user_prefix(opening.text)
            length = max(min(_PROMPT_TOKENS, (room - len(start)) // 3), 1)  # the reply needs the rest
            sampling_params = SamplingParams(temperature=1.0, top_k=50, seed=seed)
            requests.append(Request(start, length, sampling_params, chat.control_tokens))
        conversations, continuations = [], self._continue(requests, writer, advance)
        for opening, request, tokens in zip(openings, requests, continuations, strict=False):
            text = _continuation(chat, request.prompt, tokens)
            if tokens[-1] not in chat.control_tokens and (sentences := _WHOLE_SENTENCES.match(text)):
                text = sentences.group()
            prompts = [(opening.text + text).strip()]
            has_room = 2 * (len(request.prompt) + len(tokens) + self.settings.max_new_tokens) <= room
            # The held-out prompts are also decoded and timed, which a second turn would only make longer.
            prompts += [opening.follow_up] if opening.follow_up and has_room and name != HELD_OUT else []
            turns = tuple(Turn(({"role": "user", "content": prompt},)) for prompt in prompts)
            conversations.append(Conversation(turns, opening.workload))
        return conversations

    def _continue(
        self, requests: Sequence[Request], writer: Target | VllmEndpoint, advance: Callable[[int], None]
    ) -> list[list[int]]:
        if isinstance(writer, VllmEndpoint):
            # The other ranks of a tensor-parallel group are needed only to run the target.
            answers = writer.complete_all(requests if self.ranks.is_group_main else [], ())
            advance(len(answers))
            return [tokens for tokens, _ in answers]
        engine = Engine(writer, batch_size=self.settings.batch_size)
        sequences = [engine.add(request) for request in requests]
        for advanced in engine.steps(sequences):
            advance(sum(sequence.finish_reason is not None for sequence in advanced))
        return [sequence.tokens for sequence in sequences]


def _continuation(chat: Chat, start: Sequence[int], tokens: Sequence[int]) -> str:
    """Decode the tokens after `start`. Decoded alone, they would lose their leading space under SentencePiece."""
    return chat.decode_text([*start, *tokens])[len(chat.decode_text(start)) :]
