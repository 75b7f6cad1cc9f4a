"""Small chat templates, each with one habit of a real family's."""

from drafthead.chat.chat import Chat
from helpers.tiny import CHAT_TEMPLATE, END, make_tokenizer

PLAIN = CHAT_TEMPLATE
ENDS_TWICE = PLAIN + "{% if not add_generation_prompt %}<|end|>{% endif %}"
REFUSES_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}" + PLAIN
IGNORES_SYSTEM = PLAIN.replace("in messages", "in messages if m.role != 'system'")
ALTERNATES = (
    "{% for m in messages %}{% if (m.role == 'user') != loop.index is odd %}{{ raise_exception('must alternate') }}"
    "{% endif %}{% endfor %}" + PLAIN
)
SYSTEM_LAST = PLAIN.replace("in messages", "in messages if m.role != 'system'").replace(
    "{{ m.content }}", "{% if loop.last and m.role == 'user' %}{{ messages[0].content }} {% endif %}{{ m.content }}"
)
STRIPS_THINKING = PLAIN.replace("m.content", "m.content.split('</think>')[-1]")
OPENS_THINKING = STRIPS_THINKING.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
THINKS_LAST = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
CHANNELS = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n"
    "{% if m.thinking and loop.last %}notes: {{ m.thinking }}<|turn|>final\n{% endif %}"
    "{{ m.content }}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
NEXT_TURN_ENDS = (
    "{{ bos_token }}{% for m in messages %}{{ '<|end|>' if m.role == 'user' else '<|turn|>' }}{{ m.content }}"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>{% endif %}"
)
_CALLS = "{% for c in m.tool_calls %}call {{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}"
TOOLS = PLAIN.replace("{{ m.content }}", "{{ m.content }}" + _CALLS).replace(
    "{% for m", "{% for t in tools or [] %}{{ t.function | tojson }}\n{% endfor %}{% for m", 1
)
FIRST_CALL_ONLY = TOOLS.replace("in m.tool_calls", "in (m.tool_calls or [])[:1]")
CALL_OR_TEXT = TOOLS.replace("{{ m.content }}", "{% if not m.tool_calls %}{{ m.content }}{% endif %}")
SHORT_IDS = TOOLS.replace("call {{", "{% if c.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}call {{")

# The role tokens end the turns: <|end|> opens the user's, and <|turn|> a tool's result.
ROLE_ENDS = (
    "{% for m in messages %}{{ {'user': '<|end|>', 'tool': '<|turn|>', 'assistant': '<s>'}[m.role] }}{{ m.content }}"
    + _CALLS
    + "{{ gap }}{% endfor %}{% if add_generation_prompt %}<s>{% endif %}"
)
# The prompt opens the reasoning, and `empty` is what a finished reply with no reasoning starts with.
OPENS_BLOCK = TOOLS.replace(
    "{{ m.content }}",
    "{% if m.reasoning_content %}{{ opening }}{{ m.reasoning_content }}{{ closing }}"
    "{% elif m.role == 'assistant' %}{{ empty }}{% endif %}{{ m.content }}",
).replace("assistant\n{% endif", "assistant\n{{ opening }}{% endif")
_LATEST = (
    "{% set ns = namespace(reply=-1, question=-1) %}{% for m in messages %}"
    "{% if m.role == 'assistant' %}{% set ns.reply = loop.index %}{% endif %}"
    "{% if m.role == 'user' %}{% set ns.question = loop.index %}{% endif %}{% endfor %}"
)
LATEST_REPLY_THINKS = _LATEST + TOOLS.replace(
    "{{ m.content }}",
    "{% if m.thinking and loop.index == ns.reply %}<think>{{ m.thinking }}</think>{% endif %}{{ m.content }}",
)
LATEST_REPLY_KEEPS_TAGS = _LATEST + PLAIN.replace(
    "m.content", "m.content if loop.index == ns.reply else m.content.split('</think>')[-1]"
)
THINKS_SINCE_QUESTION = LATEST_REPLY_THINKS.replace("== ns.reply", "> ns.question")

_TOKENIZER = make_tokenizer()


def chat_with(template, ends=(END,), **arguments):
    return Chat(_TOKENIZER, frozenset(ends), {"chat_template": template, **arguments})


def system(text="Be brief."):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(name="add", arguments='{"a": 1.5}', identifier="call_1"):
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(text="2.5"):
    return {"role": "tool", "content": text}
