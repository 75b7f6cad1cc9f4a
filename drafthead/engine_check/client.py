"""Single requests to an engine that we started."""

import json
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from drafthead.runtime.engine_process import EngineProcess
from drafthead.runtime.errors import RunError
from drafthead.runtime.http_client import HttpClient, RequestFailed

_REPLY_SECONDS = 1800


def post(process: EngineProcess, route: str, body: Mapping[str, Any]) -> dict[str, Any]:
    """Each request has a connection of its own, because llama.cpp drops idle ones without notice."""
    with closing(HttpClient(process.url, key=process.key)) as client:
        try:
            status, text, _ = client.run(client.request(process.url + route, body, timeout=_REPLY_SECONDS))
        except RequestFailed as error:
            raise process.failure(f"broke off ({error})") from error
        if status != 200:
            raise RunError(f"{process.title} answered with status {status} ({client.excerpt(text)}).")
    answer: dict[str, Any] = json.loads(text)
    return answer
