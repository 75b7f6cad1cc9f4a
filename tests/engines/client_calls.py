"""Runs in the clients' own environment: `python client_calls.py langchain|litellm URL MODEL`. Settings are defaults."""

import json
import sys
from typing import Literal

from pydantic import BaseModel

client, url, model = sys.argv[1:]
QUESTION, SHORT = "What is the weather in Paris?", {"max_tokens": 40}


class Weather(BaseModel):
    """Get the weather in a city."""

    city: Literal["Paris", "Rome"]
    celsius: bool


def with_langchain():
    from langchain_core.messages import HumanMessage, ToolMessage
    from langchain_openai import ChatOpenAI

    llm = ChatOpenAI(base_url=url, api_key="unused", model=model, **SHORT)
    assert llm.invoke(QUESTION).content and "".join(chunk.content for chunk in llm.stream(QUESTION))
    assert llm.bind_tools([Weather]).invoke(QUESTION).content
    for method in ("json_schema", "function_calling"):
        assert isinstance(llm.with_structured_output(Weather, method=method).invoke(QUESTION), Weather)
    first, *others = llm.bind_tools([Weather], tool_choice="any").stream(QUESTION)
    reply = sum(others, first)
    (call,) = reply.tool_calls
    Weather(**call["args"])
    history = [HumanMessage(QUESTION), reply, ToolMessage("21 degrees", tool_call_id=call["id"])]
    assert llm.bind_tools([Weather]).invoke(history).content
    assert llm.bind(logprobs=True).invoke(QUESTION).response_metadata["logprobs"]["content"]


def with_litellm():
    import litellm

    messages = [{"role": "user", "content": QUESTION}]
    tools = [{"type": "function", "function": {"name": "weather", "parameters": Weather.model_json_schema()}}]

    def ask(**options):
        return litellm.completion(f"openai/{model}", messages, api_base=url, api_key="unused", **SHORT, **options)

    assert ask(tools=tools).choices[0].message.content
    Weather.model_validate_json(ask(response_format=Weather).choices[0].message.content)
    streamed = litellm.stream_chunk_builder(list(ask(tools=tools, tool_choice="required", stream=True)))
    for answer in (streamed, ask(tools=tools, tool_choice="required")):
        (call,) = answer.choices[0].message.tool_calls
        Weather(**json.loads(call.function.arguments))
        messages += [answer.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "21 degrees"}]
    assert ask(tools=tools).choices[0].message.content


{"langchain": with_langchain, "litellm": with_litellm}[client]()
