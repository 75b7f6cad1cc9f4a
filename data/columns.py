"""What a column's name says that it holds. Each tuple is in the order of preference."""

import re
from collections.abc import Mapping
from functools import lru_cache

from drafthead.chat.messages import field_name
from drafthead.data.sources.records import KnownColumns

MESSAGES = ("messages", "conversations", "conversation", "dialogue", "dialog", "chat")
QUESTIONS = ("question", "query", "problem", "user_prompt", "user_message")
INPUTS = ("input", "inputs")
PROMPTS = ("instruction", "prompt", *QUESTIONS, *INPUTS)
CONTEXTS = ("context", "contexts", "passage", "passages", "paragraph", "article")
CHOICES = ("choices", "options", "answer_choices", "answer_options")
REPLIES = ("reply", "completion", "response", "output", "answer", "solution", "assistant", "chosen", "targets")
PAIRS = (("user", "assistant"), ("request", "response"))  # each first one is a prompt only beside the second
SYSTEMS = ("system", "system_prompt", "system_message")
TEXTS = ("text", "content", "document")
REQUESTS = ("body", "request", "request_body")
GROUPS = ("workload", "category")  # the report is broken down by these

LEADING = frozenset((*MESSAGES, "turns", *PROMPTS, *TEXTS, *REQUESTS, "user"))  # a row needs one of them
LEADING_OPTIONS = ("messages", "turns", "prompt", "text")
CHOICE = re.compile(r"(?:option|choice)_?([a-j]|\d\d?)")  # a column for each choice

# These may end a longer name, as in retrieved_context or question_text, but question_id and context_length are no text.
_PROMPT_WORDS = (
    "instruction|prompt|question|query|queries|problem|input|context|passage|paragraph|article|document|doc|choice|"
    "option|history|sentence|premise|hypothesis|story|schema|evidence|background|transcript|snippet|excerpt|constraint"
)
_MAY_BE_PROMPT = re.compile(
    rf"(?!(?:has|is|n|num|use)_)(?:\w+_)?(?:{_PROMPT_WORDS})s?(?:_(?:text|body|content|title|[a-j])|_?\d+)?"
    r"|(?:source_|src_|user_)?(?:text|content|body|message|code)s?|starter_code|table|ctx|human"
    r"|endings?\d?|(?:op|answer_?)?[a-d]"
)


@lru_cache(maxsize=1024)
def may_be_prompt(name: str) -> bool:
    """Whether leaving this column out could change what a row asks."""
    return name in MESSAGES or name in SYSTEMS or (len(name) < 100 and bool(_MAY_BE_PROMPT.fullmatch(name)))


def named_paths(options: Mapping[str, str]) -> list[tuple[str, str]]:
    """Each option with the column or dotted path that it names. `input` may name several, as in a+b."""
    return [
        (ours, path) for ours, given in options.items() for path in (given.split("+") if ours == "input" else [given])
    ]


def roots(path: str) -> set[str]:
    """The columns in which a path may start, since a column's own name may have a dot."""
    return {field_name(path), field_name(path.partition(".")[0])}


def known_columns(options: Mapping[str, str]) -> KnownColumns:
    named = tuple(options[ours] for ours in LEADING_OPTIONS if ours in options)
    leading = {root for path in named for root in roots(path)} or LEADING
    read = {*leading, *REPLIES, *(root for _, path in named_paths(options) for root in roots(path))}
    return KnownColumns(leading, named, lambda name: name in read or (not named and may_be_prompt(name)))
