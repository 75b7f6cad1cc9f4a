"""What each engine needs in a request, beyond OpenAI's fields, to sample as drafthead does and to count its drafts."""

from collections.abc import Mapping
from typing import Any

# An option that a request leaves out is not off: vLLM and SGLang take it from the model's generation_config.json, and
# llama.cpp has filters of its own. The repetition penalty is the exception, as drafthead too uses the model's.
_OFF = {"top_p": 1.0, "min_p": 0.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "vllm": {**_OFF, "top_k": -1},
    "sglang": {**_OFF, "top_k": -1, "return_spec_tokens_details": True},
    "llamacpp": {**_OFF, "top_k": 0},
}


def in_dialect(body: Mapping[str, Any], engine: str | None) -> dict[str, Any]:
    """`engine` is the `owned_by` of the served model. An unknown server may refuse other fields, so it gets none."""
    renamed = {"repeat_penalty": body.get("repetition_penalty", 1.0)} if engine == "llamacpp" else {}
    return {**_DEFAULTS.get(engine or "", {}), **body, **renamed}
