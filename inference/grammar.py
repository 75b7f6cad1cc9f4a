"""Structured output: from a JSON schema or a Lark text to a grammar that llguidance has compiled."""

import json
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import product
from typing import TYPE_CHECKING, Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from drafthead.chat.chat import Chat
from drafthead.chat.reply_grammar import ReplyGrammar
from drafthead.chat.response_format import ANY_OBJECT, Schema
from drafthead.runtime.errors import InputError, first_line, require

if TYPE_CHECKING:  # reading rows needs no PyTorch
    from drafthead.model.info import ModelInfo

MAX_SCHEMA_BYTES, MAX_SCHEMA_DEPTH = 128 * 1024, 64  # as compact JSON, and in levels of its objects and arrays
MAX_GRAMMAR_BYTES = 4 * MAX_SCHEMA_BYTES  # of Lark text, with the schemas in it
_CACHED_GRAMMARS, _CACHED_TOKENIZERS = 64, 4
_PROMPT_END_TOKENS = 32  # within which a chat template may open or close the reply's reasoning
_VOCABULARY_LOCK = threading.Lock()

# JSON is written on one line, spaced as `json.dumps` does it. A model cannot then loop on whitespace, and all that lies
# between two values is forced. The options that would let an invalid reply through stay off, whatever a schema says.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SUBSCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf", "oneOf")


class Vocabulary:
    """A target's tokens as llguidance reads them. It may have fewer than the target has logits."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self.tokenizer, self.end_tokens = tokenizer, frozenset(tokenizer.eos_tokens)
        endings = ('"' + "".join(marks) for length in (1, 2, 3) for marks in product(",:]}", repeat=length))
        # The tokens that end a JSON string together with the punctuation after it.
        self.string_closers = [tokens[0] for tokens in map(tokenizer.greedy_tokenize, endings) if len(tokens) == 1]

    def text(self, token: int) -> bytes:
        return self.tokenizer.decode_bytes([token])


@dataclass(frozen=True)
class Grammar:
    """A compiled grammar, which any number of requests to one target may share."""

    lark: str
    start: LLMatcher = field(compare=False, repr=False)  # it is only ever copied
    vocabulary: Vocabulary = field(compare=False, repr=False)
    schema: Schema | None = field(default=None, compare=False, repr=False)  # for a server that compiles it itself


class Grammars:
    """Compiles grammars for one target. It may be called from any thread, and the latest grammars are cached."""

    def __init__(self, target: "ModelInfo | Chat") -> None:
        self._target = target

    @property
    def vocabulary(self) -> Vocabulary:
        """Building it takes about a second, so that waits for the first grammar."""
        with _VOCABULARY_LOCK:
            return _vocabulary(self._target.tokenizer, self._target.end_tokens)

    @property
    def tokenizer(self) -> LLTokenizer:
        return self.vocabulary.tokenizer

    def is_special(self, token: int) -> bool:
        """Whether Lark must name this token as `<[id]>`, because no text in a grammar matches it."""
        return self.tokenizer.is_special_token(token)

    def json_schema(self, schema: Schema) -> Grammar:
        return replace(self.lark(f"start: {json_rule(schema)}"), schema=schema)

    def json_object(self) -> Grammar:
        return self.json_schema(ANY_OBJECT)

    def lark(self, text: str) -> Grammar:
        """Compile llguidance's variant of Lark. An end token follows the text that it describes."""
        require(
            (size := len(text.encode(errors="replace"))) <= MAX_GRAMMAR_BYTES,
            f"The grammar takes {size:,} bytes, and the limit is {MAX_GRAMMAR_BYTES:,}. Use fewer or smaller schemas.",
        )
        return _compile(self.vocabulary, text)


def reply_grammar(chat: Chat, prompt: Sequence[int], schema: Schema | None) -> Grammar | None:
    """The grammar of a reply that fits the schema, if there is one. A target that reasons may do so first."""
    if schema is None:
        return None
    rule, grammars = json_rule(schema), Grammars(chat)
    lark = ReplyGrammar(chat, chat.decode(prompt[-_PROMPT_END_TOKENS:]), grammars.is_special).lark(rule)
    return replace(grammars.lark(lark), schema=schema)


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


@lru_cache(_CACHED_TOKENIZERS)
def _vocabulary(tokenizer: Any, end_tokens: frozenset[int]) -> Vocabulary:
    from llguidance.hf import from_tokenizer

    require(end_tokens, "The target has no end token, so a grammar cannot end its reply. Leave response_format out.")
    try:
        return Vocabulary(from_tokenizer(tokenizer, max(len(tokenizer), 1 + max(end_tokens)), sorted(end_tokens)))
    except ValueError as error:
        raise InputError(f"llguidance cannot read the target's tokenizer: {first_line(error)}.") from error


@lru_cache(_CACHED_GRAMMARS)
def _compile(vocabulary: Vocabulary, lark: str) -> Grammar:
    limits = LLParserLimits(verbose_errors=False)
    start = LLMatcher(vocabulary.tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)
    start.compute_bitmask()  # some faults show only now, and every copy is spared this work
    require(not start.is_error(), f"The schema or grammar cannot be used: {failure_of(start)}. Change that part.")
    return Grammar(lark, start, vocabulary)


def failure_of(matcher: LLMatcher) -> str:
    """llguidance's message, without its excerpt of the grammar and its advice about options that are not offered."""
    error = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", matcher.get_error())
    if error.startswith("NoExtension"):
        return "no text can satisfy it"
    if error.startswith("oneOf"):
        return "the branches of a oneOf may overlap, which only anyOf allows"
    lines = [line.strip() for line in error.splitlines() if not re.match(r"\s*(\d*\s*\||\^|<non-verbose)", line)]
    return " ".join(lines).rstrip(". ")[:300]
