"""Long conversations and odd token streams cost work in proportion to their length. Work is counted, never timed."""

import unicodedata
from collections import Counter

import pytest
from helpers import templates as t
from helpers.templates import assistant, call, chat_with, result, system, user
from helpers.tiny import BOS, END, TURN, VOCAB
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from drafthead.chat.chat import Chat
from drafthead.data.exchanges import for_evaluation, join_exchanges, kept_exchanges, rendered_prompt
from drafthead.data.filtering import SampleFilter
from drafthead.data.overlap import prompt_key
from drafthead.data.rows import parse_row
from drafthead.data.sources.records import BadRow
from drafthead.inference.detokenizer import Detokenizer

NO_LIMIT = 10**7
CHAT = chat_with(t.PLAIN)
NUMBERED = t.TOOLS.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}")
# The calls are numbered and far apart, so that no window of recent messages holds two of them.
NUMBERED_CALLS = "{% set ns = namespace(calls=0) %}" + t.TOOLS.replace(
    "call {{", "{% set ns.calls = ns.calls + 1 %}call {{ ns.calls }} {{"
)
# One message changes every prompt until another one undoes it, and leaves no trace in the last.
SWITCHED = (
    t.TOOLS + "{% set ns = namespace(on=false) %}{% for m in messages %}{% if m.content in ('q20', 'q30') %}"
    "{% set ns.on = not ns.on %}{% endif %}{% endfor %}{% if ns.on and add_generation_prompt %}Briefly: {% endif %}"
)
NO_CONTROL_TOKENS = "{% for m in messages %}{{ m.content }}{% endfor %}"


@pytest.fixture
def work(monkeypatch):
    """The characters that are rendered and tokenised, and the tokens that are decoded."""
    counts = Counter()

    def count(name, size):
        method = getattr(PreTrainedTokenizerFast, name)

        def counted(tokenizer, given, *arguments, **options):
            made = method(tokenizer, given, *arguments, **options)
            counts[name] += size(given, made)
            return made

        monkeypatch.setattr(PreTrainedTokenizerFast, name, counted)

    count("apply_chat_template", lambda _, text: len(text))
    count("encode", lambda text, _: len(text))
    count("decode", lambda tokens, _: len(tokens))
    return counts


def growth(work, job, size):
    """The most that any kind of work grows when the input grows fourfold: 4 if linear, and 16 if quadratic."""
    job(size)
    small = work.copy()
    work.clear()
    job(4 * size)
    return max(work[kind] / small[kind] for kind in small if small[kind])


def conversation(turns, question_every=1):
    """Between the user's questions, each reply is a tool call."""
    messages = [system()]
    for n in range(turns):
        messages.append(result(f"r{n}") if n % question_every else user(f"q{n}"))
        calls = {"tool_calls": [call()]} if (n + 1) % question_every else {}
        messages.append(assistant(f"the answer {n}", reasoning_content=f"hm {n}", **calls))
    return messages


def assert_equal_to_whole_prompts(chat, messages, max_length=NO_LIMIT):
    """The reference renders and tokenises the whole history for every turn."""
    expected, samples = [], []
    for at in (at for at, message in enumerate(messages) if message["role"] == "assistant"):
        if len(prompt := chat.encode_prompt(messages[:at])) + 2 > max_length:
            break
        tokens = (prompt + chat.encode_reply(messages[:at], messages[at]))[:max_length]
        loss = list(range(len(prompt), len(tokens)))
        if samples and prompt[: len(samples[-1][0])] == samples[-1][0]:
            loss = samples.pop()[1] + loss
        samples.append((tokens, loss))
        expected.append(chat.render_prompt(messages[:at]))
    exchanges = list(kept_exchanges(parse_row({"messages": messages}), chat, max_length))
    assert [rendered_prompt(exchanges[: n + 1]) for n in range(len(exchanges))] == expected
    found = [(tokens, [at for at, on in enumerate(mask) if on]) for tokens, mask, _ in join_exchanges(exchanges)]
    assert found == samples


def as_read(messages):
    return [each for turn in parse_row({"messages": messages}).turns for each in (*turn.messages, turn.reply)]


LOCAL = {
    "plain": (t.PLAIN, 1),
    "system_last": (t.SYSTEM_LAST, 1),
    "no_system": (t.ALTERNATES, 1),
    "strips_reasoning": (t.THINKS_LAST, 1),
    "opens_reasoning": (t.OPENS_THINKING, 1),
    "latest_reply": (t.LATEST_REPLY_THINKS, 3),
    "tool_loops": (t.THINKS_SINCE_QUESTION, 13),
    "one_tool_loop": (t.THINKS_SINCE_QUESTION, 10_000),
    "no_control_tokens": (NO_CONTROL_TOKENS, 1),
}
NOT_LOCAL = {"numbered": (NUMBERED, 1), "switched": (SWITCHED, 1)}


@pytest.mark.parametrize("name", LOCAL)
def test_filtering_a_conversation_is_linear_in_its_turns(name, work):
    template, question_every = LOCAL[name]

    def filter_row(turns):
        row = parse_row({"messages": conversation(turns, question_every)})
        assert len(SampleFilter(chat_with(template), NO_LIMIT, "keep")(row).exchanges) == turns

    assert growth(work, filter_row, 40) < 6


def test_a_repeated_question_moves_the_tools_as_in_the_whole_rendering():
    last = "{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}"
    template = last + t.PLAIN.replace("<|turn|>{{ m.role }}", "{{ tools if m == last }}<|turn|>{{ m.role }}")
    messages = conversation(40)
    messages[61] = messages[3]
    chat = chat_with(template).with_options(tools=[{"type": "function", "function": {"name": "f"}}])
    assert_equal_to_whole_prompts(chat, as_read(messages))


def test_normalising_a_prompt_is_bounded_and_joins_each_accent_to_its_letter(monkeypatch):
    def key(text):
        return prompt_key(parse_row({"prompt": text}))

    assert key("x" + "e\u0301" * 2000) == key("x" + "\u00e9" * 2000)
    lengths, normalize = [], unicodedata.normalize
    monkeypatch.setattr(unicodedata, "normalize", lambda form, text: lengths.append(len(text)) or normalize(form, text))
    key("e" + "\u0301\u0316" * 5000)
    assert max(lengths) <= 1000


def test_exchanges_hold_a_long_history_once():
    def size(turns):
        exchanges = kept_exchanges(parse_row({"messages": conversation(turns)}), chat_with(t.THINKS_LAST), NO_LIMIT)
        return sum(len(exchange.prompt) + len(exchange.text) for exchange in exchanges)

    assert size(160) < 6 * size(40)


def test_finding_the_turns_that_an_evaluation_can_ask_is_linear(work):
    def ask(turns):
        row = parse_row({"messages": [*conversation(turns), *conversation(3, question_every=3)[1:]]})
        assert len(for_evaluation(row, CHAT, 50).turns) == turns + 1  # the template cannot express the first tool call

    assert growth(work, ask, 40) < 6


@pytest.mark.parametrize("max_length", [NO_LIMIT, 700])
@pytest.mark.parametrize("name", LOCAL | NOT_LOCAL)
def test_a_long_conversation_gives_the_samples_of_whole_prompts(name, max_length):
    template, question_every = (LOCAL | NOT_LOCAL)[name]
    assert_equal_to_whole_prompts(chat_with(template), as_read(conversation(36, question_every)), max_length)


def test_samples_are_exact_if_the_template_counts_what_lies_outside_the_window():
    loop = conversation(2, question_every=2)
    messages = [*loop, *conversation(25)[1:], *loop[1:], *conversation(9)[1:]]
    assert_equal_to_whole_prompts(chat_with(NUMBERED_CALLS), as_read(messages))


@settings(max_examples=8, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(["t", "he", " ", "th", "é", "<|end|>"]), st.integers(1, 90)), min_size=2))
def test_samples_are_exact_if_tokens_merge_across_messages(runs):
    texts = ["t" + text * count for text, count in runs]
    messages = [(assistant if n % 2 else user)(texts[n % len(texts)]) for n in range(40)]
    assert_equal_to_whole_prompts(chat_with(NO_CONTROL_TOKENS), messages)
    assert_equal_to_whole_prompts(CHAT.without_template(), messages)


def test_what_the_template_leaves_out_late_in_a_conversation_is_still_named():
    messages = [*conversation(30), system("Now."), *conversation(30)[1:]]
    with pytest.raises(BadRow, match="second system message"):
        SampleFilter(chat_with(t.SYSTEM_LAST), NO_LIMIT, "keep")(parse_row({"messages": messages}))


def chat_of(pieces, decoder):
    core = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    core.decoder = decoder
    return Chat(PreTrainedTokenizerFast(tokenizer_object=core), frozenset(), {})


def encoded(text):
    return CHAT.tokenizer.encode(text, add_special_tokens=False)


BYTE_FALLBACK = chat_of(
    [*(f"<0x{byte:02X}>" for byte in range(256)), "▁"],
    decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]),
)
FIRST, SECOND, THIRD = CHAT.tokenizer.convert_ids_to_tokens(encoded("日"))
STRADDLING = chat_of([FIRST, SECOND + THIRD + FIRST, SECOND + THIRD], decoders.ByteLevel())
# name: (chat, the tokens before the run, those that repeat, and those after it)
RUNS = {
    "replacement_characters": (CHAT, encoded("a"), encoded("\ufffd"), encoded("日")),
    "stray_bytes": (CHAT, [], encoded("é")[1:], encoded("é")),
    "control_tokens": (CHAT, encoded("é")[:1], [BOS, TURN, END], encoded("é")[1:]),
    "ids_past_the_vocabulary": (CHAT, encoded("a"), [VOCAB + 5], encoded("b")),
    "byte_fallback": (BYTE_FALLBACK, [256], list("\ufffd".encode()), [*"日".encode(), 256]),
    "tokens_that_end_inside_a_character": (STRADDLING, [0], [1], [2]),
}


def streamed(chat, tokens, stop=()):
    stream, pieces = Detokenizer(chat, stop), []
    for token in tokens:
        if not stream.stopped:
            pieces.append(stream.add(token))
    return "".join(pieces) + stream.flush()


@pytest.mark.parametrize("stop", [(), ("\ufffdx", "日日x")])
@pytest.mark.parametrize("name", RUNS)
def test_streaming_a_run_of_tokens_that_show_no_whole_character_is_linear(name, stop, work):
    chat, before, repeated, after = RUNS[name]

    def stream(count):
        tokens = before + repeated * count + after
        assert streamed(chat, tokens, stop) == chat.decode_text(tokens)

    assert growth(work, stream, 100) < 5


def test_a_stop_string_is_found_inside_such_a_run():
    assert streamed(CHAT, encoded("a" + "\ufffd" * 100 + "bc"), ["\ufffd" * 40 + "b"]) == "a" + "\ufffd" * 60


@given(st.lists(st.tuples(st.sampled_from([*encoded("a日😀\ufffd"), BOS]), st.integers(1, 40)), max_size=30))
def test_a_stream_of_any_bytes_gives_the_text_of_one_decoding(runs):
    tokens = [token for token, count in runs for _ in range(count if count > 25 else 1)]
    assert streamed(CHAT, tokens) == CHAT.decode_text(tokens)
