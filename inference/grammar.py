"""Structured output: from a JSON schema or a Lark text to a grammar that llguidance has compiled."""

import re
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import product
from typing import TYPE_CHECKING, Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from drafthead.chat.chat import Chat
from drafthead.chat.reply_grammar import ReplyGrammar
from drafthead.chat.response_format import ANY_OBJECT, Schema
from drafthead.inference.json_schema import MAX_SCHEMA_BYTES, json_rule
from drafthead.runtime.errors import InputError, first_line, require

if TYPE_CHECKING:  # reading rows needs no PyTorch
    from drafthead.model.info import ModelInfo

MAX_GRAMMAR_BYTES = 4 * MAX_SCHEMA_BYTES  # of Lark text, with the schemas in it
_CACHED_GRAMMARS, _CACHED_TOKENIZERS = 64, 4
_SHOWN = 120  # characters from each end of a message that quotes a long pattern
_PROMPT_END_TOKENS = 32  # within which a chat template may open or close the reply's reasoning
# llguidance follows a chain of $ref by recursion, and a few hundred links would overflow a usual stack and end the
# process. This holds the longest chain that fits in a schema, and only the part that is used takes memory.
_COMPILER_STACK_BYTES = 2**28
_VOCABULARY_LOCK, _STACK_SIZE_LOCK = threading.Lock(), threading.Lock()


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
    def compile_and_try() -> LLMatcher:
        grammar, limits = LLMatcher.grammar_from_lark(lark), LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(vocabulary.tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # some faults show only now, and every copy is spared this work
        return matcher

    with ThreadPoolExecutor(1) as thread, _STACK_SIZE_LOCK:
        usual = threading.stack_size(_COMPILER_STACK_BYTES)
        try:
            compiled = thread.submit(compile_and_try)
        finally:
            threading.stack_size(usual)
    start = compiled.result()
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
    text = " ".join(lines).rstrip(". ")
    return text if len(text) <= 2 * _SHOWN else f"{text[:_SHOWN]} [...] {text[-_SHOWN:]}"
