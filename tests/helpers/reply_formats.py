"""Small chat templates, each with one real family's way to write reasoning and tool calls, and tokenizers for them."""

import re

from helpers.tiny import CHAT_TEMPLATE, make_tokenizer

_TOOLS = "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|stop|>\n{% endif %}"
_THINKING = "{% if m.role == 'assistant' and loop.last %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"


def _turns(calls, before_content="", prompt=""):
    return (
        f"{_TOOLS}{{% for m in messages %}}<|turn|>{{{{ m.role }}}}\n{before_content}{{{{ m.content }}}}"
        f"{{% for call in m.tool_calls or [] %}}{{% set f = call.function %}}{calls}{{% endfor %}}<|stop|>\n"
        f"{{% endfor %}}{{% if add_generation_prompt %}}<|turn|>assistant\n{prompt}{{% endif %}}"
    )


_NEW_LINE = "{{ '\\n' if m.content or not loop.first }}"
_EACH_ARGUMENT = "{% for key, value in f.arguments.items() %}"
_VALUE = "{{ value if value is string else value | tojson }}"

REPLY_TEMPLATES = {
    "no_tools": CHAT_TEMPLATE,
    "tagged_json": _turns(
        _NEW_LINE + '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>',
        _THINKING,
        "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
    ),
    "bare_json": _turns(
        "{% if not loop.first %}{{ raise_exception('one call') }}{% endif %}"
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    ).replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}"),
    "list_with_ids": _turns(
        "{% if call.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
        "{{ '[CALLS][' if loop.first else ', ' }}{{ (f | tojson)[:-1] }}"
        ', "id": "{{ call.id }}"}{{ "]" if loop.last }}'
    ),
    "parameters_in_tags": _turns(
        _NEW_LINE + "<tool_call>\n<function={{ f.name }}>\n" + _EACH_ARGUMENT + "<parameter={{ key }}>\n"
        f"{_VALUE}\n</parameter>\n{{% endfor %}}</function>\n</tool_call>",
        _THINKING,
        "<think>\n",
    ),
    "keys_and_values": _turns(
        "<tool_call>{{ f.name }}" + _EACH_ARGUMENT + "<arg_key>{{ key }}</arg_key>"
        f"<arg_value>{_VALUE}</arg_value>{{% endfor %}}</tool_call>"
    ),
    "channels": (
        "{% for t in tools or [] %}{{ t.function.name + ': ' + t.function.description }}\n{% endfor %}"
        "{% for m in messages %}"
        "{% if m.thinking and loop.last %}<|turn|>assistant<|channel|>notes<|text|>{{ m.thinking }}<|break|>{% endif %}"
        "<|turn|>{{ m.role }}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %} to=tools.{{ f.name }}"
        "<|channel|>work json<|text|>{{ f.arguments | tojson }}<|call|>"
        "{% elif m.role == 'assistant' %}<|channel|>final<|text|>{{ m.content }}<|stop|>"
        "{% else %}<|text|>{{ m.content }}<|break|>{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant{% endif %}"
    ),
}

# drafthead cannot read these calls from the template. The tokenizer may bring a description of them for transformers.
PYTHON_CALLS = _turns(
    "{{ '<|calls|>[' if loop.first else ', ' }}{{ f.name }}(" + _EACH_ARGUMENT + "{{ key }}={{ value | tojson }}"
    "{{ ', ' if not loop.last }}{% endfor %}){{ ']<|calls_end|>' if loop.last }}"
)
PYTHON_CALLS_RESPONSE = {
    "start_anchor": "<|turn|>assistant\n",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>"},
        "tool_calls": {
            "open": "<|calls|>",
            "close": "<|calls_end|>",
            "content": "python-call-list",
            "transform_each": True,
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
        },
        "content": {},
    },
}

_SPECIAL = re.compile(r"<[|\uff5c][^<>\s]+[|\uff5c]>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]")
_ENDS = (
    "<|stop|>",
    "<|call|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|return|>",
    "<end_of_turn>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)


def tokenizer_for(template):
    """Also returns its end tokens. As in real ones, some tags are special tokens, some added, and some plain text."""
    tokenizer = make_tokenizer(template)
    tokenizer.add_tokens(sorted(set(_SPECIAL.findall(template))), special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"] * ("<tool_call>" in template) + ["<tool_call>"])
    ends = [text for text in _ENDS if text in template]
    if "<|return|>" in ends:  # there, <|end|> ends a channel and not the reply
        tokenizer.eos_token = "<|return|>"
    return tokenizer, tokenizer.convert_tokens_to_ids([*ends, tokenizer.eos_token])
