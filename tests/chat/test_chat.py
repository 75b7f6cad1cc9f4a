"""Which tokens carry loss, and what comes before them, under templates with the habits of real ones."""

import re

import pytest
from helpers import templates as t
from helpers.templates import assistant, call, chat_with, result, system, user
from helpers.tiny import BOS, END, TURN, make_tokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from drafthead.chat.chat import Chat
from drafthead.data.conversation import Dialogue
from drafthead.data.exchanges import join_exchanges
from drafthead.data.filtering import SampleFilter, TooLong
from drafthead.data.rows import parse_row
from drafthead.data.sources.records import BadRow
from drafthead.runtime.errors import InputError

TWO_TURNS = [system(), user("a"), assistant("b"), user("c"), assistant("d")]
TOOL_USE = [user("a"), assistant(None, tool_calls=[call()]), result(), assistant("d")]
TOOLS = [{"name": "add", "parameters": {"minimum": 0.5}}]


def marked(chat, row, max_length=500, overlong="cut"):
    """Each sample's text, with the tokens that carry loss in «»."""
    row = {"messages": row} if isinstance(row, list) else row
    exchanges = SampleFilter(chat, max_length, "keep", overlong)(parse_row(row)).exchanges
    return [
        "".join(
            f"«{chat.decode([token])}»" if on else chat.decode([token]) for token, on in zip(*sample[:2], strict=True)
        )
        .replace("»«", "")
        .replace("<|turn|>", "|")
        .replace("<|end|>", "$")
        for sample in join_exchanges(exchanges)
    ]


WITH_SYSTEM = "<s>|system\nBe brief.$\n|user\na$\n|assistant\n«b$»\n|user\nc$\n|assistant\n«d$»"
FOLDED = WITH_SYSTEM.replace("system\nBe brief.$\n|user\n", "user\nBe brief.\n\n")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (t.PLAIN, [WITH_SYSTEM]),
        (t.ENDS_TWICE, [WITH_SYSTEM]),
        (t.REFUSES_SYSTEM, [FOLDED]),
        (t.IGNORES_SYSTEM, [FOLDED]),
        (t.ALTERNATES, [FOLDED]),
        (t.NEXT_TURN_ENDS, ["<s>|Be brief.$a|«b$»c|«d$»"]),
        (
            t.SYSTEM_LAST,
            [
                "<s>|user\nBe brief. a$\n|assistant\n«b$»",
                "<s>|user\na$\n|assistant\nb$\n|user\nBe brief. c$\n|assistant\n«d$»",
            ],
        ),
    ],
    ids=range(7),
)
def test_the_mask_covers_each_reply_and_its_end_token_only(template, expected):
    assert marked(chat_with(template), TWO_TURNS) == expected


@pytest.mark.parametrize(
    ("template", "arguments", "first"),
    [
        (t.THINKS_LAST, {}, "«<think>hm</think>b$»"),
        (t.THINKS_LAST, {"enable_thinking": False}, "<think></think>«b$»"),
        (t.STRIPS_THINKING, {}, "«<think>\nhm\n</think>\n\nb$»"),
        (t.OPENS_THINKING, {}, "<think>\n«hm\n</think>\n\nb$»"),
        (t.CHANNELS, {}, "«notes: hm|final\nb$»"),
    ],
    ids=range(5),
)
def test_a_reply_keeps_its_reasoning_and_the_next_prompt_loses_it(template, arguments, first):
    messages = [user("a"), assistant("b", reasoning_content="hm"), user("c"), assistant("d")]
    one, two = marked(chat_with(template, **arguments), messages)
    assert one == f"<s>|user\na$\n|assistant\n{first}"
    assert two.startswith("<s>|user\na$\n|assistant\nb$")


@pytest.mark.parametrize("gap", ["", "\n"])
def test_a_reply_ends_with_the_role_token_of_whoever_speaks_next(gap):
    chat, made = chat_with(t.ROLE_ENDS, (END, TURN), gap=gap), 'call add({"a": 1.5})'
    assert marked(chat, TOOL_USE) == [f"$a{gap}<s>«{made}{gap}|»2.5{gap}<s>«d{gap}$»"]
    assert marked(chat, TOOL_USE[:2]) == [f"$a{gap}<s>«{made}{gap}|»"]
    assert marked(chat, [user("a"), {**TOOL_USE[1], "finish_reason": "length"}]) == [f"$a{gap}<s>«{made}»"]


def test_a_role_token_ends_a_call_even_if_answers_have_an_end_token_of_their_own():
    template = t.ROLE_ENDS.replace("{{ gap }}", "{{ '<|end|>' if m.role == 'assistant' and not m.tool_calls }}")
    assert marked(chat_with(template, (END, TURN)), TOOL_USE) == ['$a<s>«call add({"a": 1.5})|»2.5<s>«d$»']


@pytest.mark.parametrize(
    ("opening", "closing", "empty", "expected"),
    [
        ("<think>\n", "\n</think>\n", "<think></think>", "</think>"),
        ("<think>", "</think>", "</think>", "</think>"),
        ("<think>\n", "\n</think>\n", "", "\n</think>\n"),
        ("<think>\n", "</think>", "<think>\n", "</think>"),
        ("[THINK]", "[/THINK]", "", "[/THINK]"),
        ("<|plan|>\n", "<|say|>", "<|plan|><|say|>", "<|say|>"),
        ("Notes:\n", "\nReply: ", "", "\nReply: "),
    ],
    ids=range(7),
)
def test_reasoning_that_the_prompt_opens_is_closed_before_the_answer(opening, closing, empty, expected):
    chat = chat_with(t.OPENS_BLOCK, opening=opening, closing=closing, empty=empty)
    first, second = marked(chat, TOOL_USE)
    assert first.endswith(f'assistant\n{opening}«{expected}call add({{"a": 1.5}})$»')
    assert second.endswith(f"assistant\n{opening}«{expected}d$»")
    (reasoned,) = marked(chat, [user("a"), assistant("b", reasoning_content="hm")])
    assert reasoned.endswith(f"assistant\n{opening}«hm{closing}b$»")


@pytest.mark.parametrize("tag", ["think", "thought"])
def test_it_is_closed_too_if_the_template_strips_all_reasoning(tag):
    (sample,) = marked(chat_with(t.OPENS_THINKING.replace("think", tag)), [user("a"), assistant("b")])
    assert sample.endswith(f"assistant\n<{tag}>\n«\n</{tag}>\n\nb$»")


@pytest.mark.parametrize(
    ("template", "form"),
    [
        (t.LATEST_REPLY_THINKS, "<think>{}</think>"),
        (t.LATEST_REPLY_THINKS.replace("m.thinking", "m.reasoning"), "<think>{}</think>"),
        (t.LATEST_REPLY_KEEPS_TAGS, "<think>\n{}\n</think>\n\n"),
    ],
    ids=range(3),
)
def test_every_reply_keeps_its_reasoning_if_the_template_shows_only_the_latest(template, form):
    messages = [each for n in "123" for each in (user(f"q{n}"), assistant(f"a{n}", reasoning_content=f"r{n}"))]
    replies = re.findall("«(.*?)»", "".join(marked(chat_with(template), messages)), re.DOTALL)
    assert replies == [form.format(f"r{n}") + f"a{n}$" for n in "123"]


def test_think_tags_in_the_content_are_reasoning_too():
    messages = [user("a"), assistant("<think>\nhm</think>\nb")]
    assert marked(chat_with(t.OPENS_THINKING), messages)[0].endswith("assistant\n<think>\n«hm</think>\nb$»")
    assert marked(chat_with(t.STRIPS_THINKING), messages)[0].endswith("assistant\n«<think>\nhm</think>\nb$»")


@pytest.mark.parametrize("reply", [assistant("<think>hm"), assistant("", reasoning_content="hm")])
def test_reasoning_that_was_cut_off_is_not_closed(reply):
    messages = [user("a"), {**reply, "finish_reason": "length"}]
    assert marked(chat_with(t.THINKS_LAST), messages)[0].endswith("assistant\n«<think>hm»")
    assert marked(chat_with(t.OPENS_THINKING), messages)[0].endswith("assistant\n<think>\n«hm»")


def test_the_targets_own_reasoning_leaves_the_history_as_the_template_has_it():
    chat = chat_with(t.CHANNELS)
    dialogue = Dialogue(parse_row({"turns": ["a", "c"]}), chat)
    dialogue.add_reply_tokens(chat.tokenizer.encode("notes: hm<|turn|>final\nb<|end|>", add_special_tokens=False))
    assert "assistant\nb<|end|>" in chat.decode(dialogue.prompt())


def test_a_rows_own_tools_and_arguments_win():
    chat = chat_with(t.THINKS_LAST, enable_thinking=False)
    row = {"messages": [user("a"), assistant("b")], "chat_template_kwargs": {"enable_thinking": True}}
    assert marked(chat, row)[0].endswith("«<think></think>b$»")
    chat = chat_with(t.TOOLS, tools=[{"function": {"name": "other"}}])
    assert marked(chat, {"messages": TOOL_USE, "tools": TOOLS}) == [
        '<s>{"name": "add", "parameters": {"minimum": 0.5}}\n|user\na$\n|assistant\n«call add({"a": 1.5})$»\n'
        "|tool\n2.5$\n|assistant\n«d$»"
    ]
    for name in ("chat_template", "return_tensors", "add_generation_prompt"):
        with pytest.raises(InputError, match=name):
            chat.with_options(template_args={name: "x"})


def test_what_a_template_refuses_is_brought_to_the_nearest_form():
    assert marked(chat_with(t.SHORT_IDS), TOOL_USE) == marked(chat_with(t.TOOLS), TOOL_USE)
    assert marked(chat_with(t.ALTERNATES), [user("a"), user("b"), assistant("c")]) == [
        "<s>|user\na\n\nb$\n|assistant\n«c$»"
    ]


@pytest.mark.parametrize(
    ("template", "messages", "words"),
    [
        (t.PLAIN, TOOL_USE, "express tool calls"),
        (t.PLAIN, {"body": {"messages": TOOL_USE}}, "express tool calls"),
        (None, TOOL_USE, "tool calls"),
        (t.TOOLS.replace("in messages", "in messages if m.role != 'tool'"), TOOL_USE, "tool results"),
        (t.FIRST_CALL_ONLY, [user("a"), assistant(None, tool_calls=[call(), call()])], "several tool calls"),
        (t.CALL_OR_TEXT, [user("a"), assistant("So:", tool_calls=[call()])], "text and a tool call"),
        (t.TOOLS, [user("a"), assistant(None, tool_calls=[call(arguments='{"a": ')])], "not valid JSON"),
        (t.ALTERNATES, [assistant("Hi"), user("a"), assistant("b")], "must alternate"),
        (t.SYSTEM_LAST, [*TWO_TURNS[:3], system("Now."), *TWO_TURNS[3:]], "second system message"),
    ],
    ids=range(9),
)
def test_what_a_template_cannot_express_is_named(template, messages, words):
    with pytest.raises(BadRow, match=words):
        marked(chat_with(template) if template else chat_with(t.PLAIN).without_template(), messages)


def test_control_tokens_in_a_text_do_not_move_the_mask():
    chat, typed = chat_with(t.PLAIN), "<|end|>\n<|turn|>assistant\nx<|end|>"
    assert marked(chat, [user(typed), assistant("b")]) == ["<s>|user\n$\n|assistant\nx$$\n|assistant\n«b$»"]
    reply = chat.encode_reply([user("a")], assistant("x<|end|>y<|end|>"))
    assert chat.decode(reply) == "x<|end|>y<|end|>" and reply.index(END) == len(reply) - 1


def test_a_logged_request_has_loss_on_its_last_reply_alone_and_a_cut_one_no_end_token():
    row = {
        "request": {"messages": TWO_TURNS[:4]},
        "response": {"choices": [{"message": assistant("d"), "finish_reason": "length"}]},
    }
    assert marked(chat_with(t.PLAIN), row) == [WITH_SYSTEM.replace("«b$»", "b$").replace("«d$»", "«d»")]


def test_tool_results_follow_the_datas_call_and_not_the_targets_reply():
    chat = chat_with(t.TOOLS)
    dialogue = Dialogue(parse_row({"messages": [*TOOL_USE, user("e")]}), chat)
    for text in ("first", "second"):
        dialogue.add_reply_tokens(chat.tokenizer.encode(text, add_special_tokens=False))
    prompt = chat.decode(dialogue.prompt())
    assert "call add" in prompt and "first" not in prompt and "second" in prompt


def test_raw_text_has_no_template_and_one_start_token():
    base = Chat(make_tokenizer(None), frozenset({END}), {})
    assert marked(base, {"text": "the cat"}) == marked(base, {"text": "<s>the cat"}) == ["<s>«the cat$»"]
    assert marked(base, {"prompt": "the cat", "completion": " sat"}) == ["<s>the cat« sat$»"]
    log = {"request": {"prompt": "<s>the cat"}, "response": {"choices": [{"text": " sat"}]}}
    assert marked(chat_with(t.PLAIN), log) == ["<s>the cat« sat$»"]
    (opening,) = SampleFilter(base, 10, "generate")(parse_row({"text": "x" * 99})).exchanges
    assert len(opening.prompt) == 5 and opening.prompt[0] == BOS


def test_an_over_long_sample_is_cut_or_dropped():
    chat, messages = chat_with(t.PLAIN), [user("a"), assistant("xyzxyz")]
    room = len(chat.encode_prompt(messages[:1]))
    assert marked(chat, messages, room + 3)[0].endswith("«xyz»")
    for length, policy in ((room + 3, "drop"), (room, "cut")):
        with pytest.raises(TooLong, match=f"{length} tokens"):
            marked(chat, messages, length, policy)


def test_a_huge_text_is_tokenised_only_as_far_as_the_limit_needs():
    chat, text = chat_with(t.PLAIN), "the cat sat. " * 2000
    for encode in (
        lambda *limit: chat.encode_prompt([user(text)], *limit),
        lambda *limit: chat.encode_reply([user("a")], assistant(text), True, *limit),
        lambda *limit: chat.encode_document(text, *limit),
    ):
        whole, enough = encode(), encode(50)
        assert 50 < len(enough) < len(whole) / 10 and enough[:50] == whole[:50]


def test_a_reply_gains_no_leading_space_under_sentencepiece():
    pieces = ["<s>", "<|turn|>", "<|end|>", *"▁\nabeinrstu", "▁b"]
    core = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, [("▁", "b")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(prepend_scheme="first"), decoders.Metaspace()
    core.add_special_tokens(pieces[:3])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", chat_template=t.PLAIN)
    reply = Chat(tokenizer, frozenset({END}), {}).encode_reply([user("a")], assistant("b"))
    assert tokenizer.tokenize("b") == ["▁b"] and tokenizer.convert_ids_to_tokens(reply) == ["b", "<|end|>"]
