"""Structured output: grammars that llguidance compiles, and the matcher that follows one reply through its grammar."""

import json
import re
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from drafthead.model.info import ModelInfo
from drafthead.runtime.errors import InputError, require
from drafthead.runtime.sequences import common_prefix_length

MAX_SCHEMA_BYTES, MAX_SCHEMA_DEPTH = 128 * 1024, 64  # as compact JSON, and in levels of its objects and arrays
MAX_GRAMMAR_BYTES = 4 * MAX_SCHEMA_BYTES  # of Lark text, with the schemas in it
_CACHED_GRAMMARS = 64

Schema = Mapping[str, Any]
Path = tuple[int, ...]  # the tokens from a tree's root to one of its nodes, without the root

# JSON is written on one line, spaced as `json.dumps` does it. A model cannot then loop on whitespace, and all that lies
# between two values is forced. The options that would let an invalid reply through stay off, whatever a schema says.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SUBSCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf", "oneOf")


@dataclass(frozen=True)
class Grammar:
    """A compiled grammar, which any number of requests to one target may share."""

    lark: str
    start: LLMatcher = field(compare=False, repr=False)  # it is only ever copied
    vocab_size: int = field(compare=False, repr=False)
    end_tokens: frozenset[int] = field(compare=False, repr=False)


class Grammars:
    """Compiles grammars for one target, and remembers the latest. It may be called from any thread."""

    def __init__(self, model_info: ModelInfo) -> None:
        self._model_info, self._lock = model_info, threading.Lock()

    @property
    def tokenizer(self) -> LLTokenizer:
        with self._lock:
            return self._tokenizer

    def is_special(self, token: int) -> bool:
        """Whether Lark must name this token as `<[id]>`, because no text in a grammar matches it."""
        return self.tokenizer.is_special_token(token)

    def json_schema(self, schema: Schema) -> Grammar:
        return self.lark(f"start: {json_rule(schema)}")

    def json_object(self) -> Grammar:
        return self.json_schema({"type": "object"})

    def lark(self, text: str) -> Grammar:
        """Compile llguidance's variant of Lark. An end token follows the text that it describes."""
        require(
            (size := len(text.encode(errors="replace"))) <= MAX_GRAMMAR_BYTES,
            f"The grammar takes {size:,} bytes, and the limit is {MAX_GRAMMAR_BYTES:,}. Use fewer or smaller schemas.",
        )
        return self._compile(text)

    @cached_property
    def _compile(self) -> Any:
        info = self._model_info
        return lru_cache(_CACHED_GRAMMARS)(partial(_compile, self.tokenizer, info.config.vocab_size, info.end_tokens))

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        """Building it takes about a second, so that waits for the first grammar."""
        from llguidance.hf import from_tokenizer

        info = self._model_info
        require(info.end_tokens, f"The target {info.name} has no end token, so a grammar cannot end its reply.")
        with info.reading("tokenizer"):
            size = max(info.config.vocab_size, len(info.tokenizer))
            return from_tokenizer(info.tokenizer, size, sorted(info.end_tokens))


def json_rule(schema: Schema) -> str:
    """The Lark expression for a value that fits a user's JSON schema. One that is too large is refused here."""
    require(isinstance(schema, Mapping), 'A JSON schema must be an object, such as {"type": "object"}.')
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        values = (value for each in level for value in (each.values() if isinstance(each, Mapping) else each))
        level = [value for value in values if isinstance(value, Mapping | list | tuple)]
        require(len(level) <= MAX_SCHEMA_BYTES, f"The JSON schema is over {MAX_SCHEMA_BYTES:,} bytes. Shorten it.")
    require(not level, f"The JSON schema is nested more than {MAX_SCHEMA_DEPTH} levels deep. Flatten it with $ref.")
    try:
        encoded = json.dumps(schema, separators=(",", ":"), ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError) as error:
        raise InputError(f"The JSON schema is not valid JSON: {error}.") from None
    require(
        len(encoded) <= MAX_SCHEMA_BYTES,
        f"The JSON schema takes {len(encoded):,} bytes, and the limit is {MAX_SCHEMA_BYTES:,}. Shorten it.",
    )
    copy = json.loads(encoded)
    for each in _subschemas(copy):
        if each.get("format") not in _FORMATS:  # JSON Schema takes an unknown format as a mere annotation
            each.pop("format", None)
    return f"%json {json.dumps(copy | {'x-guidance': _JSON_OPTIONS}, separators=(',', ':'), ensure_ascii=False)}"


def _subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        for each in schema:
            yield from _subschemas(each)
    elif isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key in _SUBSCHEMAS or (key in _SCHEMA_MAPS and isinstance(value, dict)):
                yield from _subschemas(list(value.values()) if key in _SCHEMA_MAPS else value)


def _compile(tokenizer: LLTokenizer, vocab_size: int, end_tokens: frozenset[int], lark: str) -> Grammar:
    limits = LLParserLimits(verbose_errors=False)
    start = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)
    start.compute_bitmask()  # some faults show only now, and every copy is spared this work
    require(
        not start.is_error(), f"The schema or grammar cannot be used: {_reason(start)}. Change that part."
    )
    return Grammar(lark, start, vocab_size, end_tokens)


def _reason(matcher: LLMatcher) -> str:
    """llguidance's message, without its excerpt of the grammar and its advice about options that are not offered."""
    error = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", matcher.get_error())
    if error.startswith("NoExtension"):
        return "no text can satisfy it"
    if error.startswith("oneOf"):
        return "the branches of a oneOf may overlap, which only anyOf allows"
    lines = [line.strip() for line in error.splitlines() if not re.match(r"\s*(\d*\s*\||\^|<non-verbose)", line)]
    return " ".join(lines).rstrip(". ")[:300]


class TokenMask:
    """The tokens that a grammar allows at one place."""

    def __init__(self, allowed: np.ndarray, error: str | None = None) -> None:
        self.allowed, self.error = allowed, error  # [V] bool; why nothing is allowed
        self.count = int(np.count_nonzero(allowed))
        self.forced = int(allowed.argmax()) if self.count == 1 else None


class GrammarMatcher:
    """One reply's place in its grammar. It gives the mask after any path below the reply's last token.

    llguidance's matcher is rolled back and forth between the paths, since a copy costs more the longer the reply is.
    """

    def __init__(self, grammar: Grammar, reply: Sequence[int]) -> None:
        """`reply` is the sequence's own list, and the matcher follows it as it grows."""
        self._grammar, self._reply, self._ends = grammar, reply, sorted(grammar.end_tokens)
        self._matcher = grammar.start.deep_copy()
        self._committed = 0  # how much of the reply has been read
        self._path: Path = ()  # what the matcher has consumed after that
        self._ended = False
        self._masks: dict[Path, TokenMask] = {}

    def mask(self, path: Path = ()) -> TokenMask:
        """Each token of `path` must be allowed where it stands."""
        if self._committed < len(self._reply):
            self._commit(tuple(self._reply[self._committed :]))
        if path not in self._masks:
            self._masks[path] = self._compute_mask(path)
        return self._masks[path]

    def _commit(self, tokens: Path) -> None:
        self._ended = self._ended or _any_of(tokens, self._grammar.end_tokens)
        if not self._ended:
            self._move_to(tokens)
        count = len(tokens)
        self._committed, self._path = self._committed + count, ()
        self._masks = {path[count:]: mask for path, mask in self._masks.items() if path[:count] == tokens}

    def _compute_mask(self, path: Path) -> TokenMask:
        size = self._grammar.vocab_size
        if self._ended or _any_of(path, self._grammar.end_tokens):  # a request that ignores end tokens gets more
            allowed = np.zeros(size, bool)
            allowed[self._ends] = True
            return TokenMask(allowed)
        self._move_to(path)
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            return self._recover()
        allowed = np.unpackbits(bits, count=size, bitorder="little").view(bool)
        if allowed[self._ends].any():  # an end token that is ordinary text would otherwise fit inside a string
            allowed[self._ends] = self._matcher.is_accepting()
        return TokenMask(allowed)

    def _move_to(self, path: Path) -> None:
        common = common_prefix_length(self._path, path)
        if common < len(self._path):
            self._matcher.rollback(len(self._path) - common)
        if common < len(path):
            self._matcher.consume_tokens(list(path[common:]))
        self._path = path

    def _recover(self) -> TokenMask:
        """An error is final for llguidance's matcher, but a draft that the target never takes must do no harm."""
        mask = TokenMask(np.zeros(self._grammar.vocab_size, bool), _reason(self._matcher))
        self._matcher, self._path = self._grammar.start.deep_copy(), ()
        self._matcher.consume_tokens(list(self._reply[: self._committed]))
        return mask


def _any_of(tokens: Path, wanted: Collection[int]) -> bool:
    return any(token in wanted for token in tokens)
