"""OpenAI's shape of a chat. Training's reader takes far more, and would guess where a server must refuse."""

from typing import Any

from drafthead.inference.server.fields import Fields

MOST_TOOL_CALLS = 1000
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_TEXT_FIELDS = ("name", "tool_call_id", "reasoning_content", "reasoning")


def read_conversation(fields: Fields, tool_choice: Any) -> dict[str, Any]:
    """The fields that make the prompt, as they were sent."""
    messages = fields.get("messages", list)
    if not messages:
        fields.refuse("messages", 'must list at least one message, such as {"role": "user", "content": "Hello"}.')
    if sum(_check_message(message, f"messages[{at}]", fields) for at, message in enumerate(messages)) > MOST_TOOL_CALLS:
        fields.refuse("messages", f"may hold {MOST_TOOL_CALLS:,} tool calls.")
    arguments, tools = fields.get("chat_template_kwargs", dict), fields.get("tools", list)
    if tools and tool_choice != "none":
        why = 'is supported only with tool_choice "none": this server does not turn a reply into tool calls.'
        fields.refuse("tools", why, "unsupported_parameter")
    asked = {"messages": messages, "chat_template_kwargs": arguments, "tools": tools}
    return {name: value for name, value in asked.items() if value}


def _check_message(message: Any, where: str, request: Fields) -> int:
    """Returns how many tool calls it holds."""
    if not isinstance(message, dict):
        request.refuse(where, "must be an object.")
    fields = Fields(message, f"{where}.")
    if (role := fields.get("role", str)) not in _ROLES:
        fields.refuse("role", f"must be one of {', '.join(_ROLES)}.")
    content, calls = fields.raw("content"), len(fields.get("tool_calls", list) or ())
    calls += bool(fields.get("function_call", dict))
    is_parts = isinstance(content, list) and all(isinstance(part, dict) for part in content)
    if not (isinstance(content, str) or is_parts or (content is None and role == "assistant")):
        fields.refuse("content", "must be a string or a list of text parts.")
    for name in _TEXT_FIELDS:
        fields.get(name, str)
    fields.finish({"annotations": [[]], "refusal": [""], "audio": []})  # as clients send an answer back
    return calls
