"""A server's URL and key. The key comes from the environment alone, so that no recipe, record or message holds it."""

import os
import re
from urllib.parse import urlsplit

from drafthead.runtime.errors import InputError, require

KEY_VARIABLE = "DRAFTHEAD_ENDPOINT_KEY"  # for an endpoint that the command line names

_ROUTE = re.compile(r"(/(chat/)?completions|/models)?/*$")


def check_address(url: str, key_variable: str | None, option: str = "data.endpoint") -> None:
    """No message repeats either value, since a key may have been put there."""
    require(
        key_variable is None or re.fullmatch(r"[A-Z_][A-Z0-9_]*", key_variable),
        f"{option}_key_env takes the name of an environment variable, in capitals, and not the key itself.",
    )
    example = "such as http://localhost:8000/v1"
    try:
        parts = urlsplit(url)
        is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        raise InputError(f"{option} is not a valid URL. Give one {example}.") from None
    require(is_url and url.isprintable() and " " not in url, f"{option} must be a URL with http or https, {example}.")
    require(
        "@" not in parts.netloc and not parts.query and not parts.fragment,
        f"{option} must hold no password and no query. {key_advice(key_variable)}",
    )


def api_root(url: str) -> str:
    """The URL that `/completions` follows. People also give the bare host, or a whole route."""
    root = _ROUTE.sub("", url, count=1)
    return root if urlsplit(root).path else f"{root}/v1"


def is_local(url: str) -> bool:
    """A proxy that the environment names could not reach such a server."""
    host = urlsplit(url).hostname or ""
    return host in ("localhost", "::1", "0.0.0.0") or bool(re.fullmatch(r"127(\.\d+){3}", host))


def key_advice(variable: str | None) -> str:
    if variable:
        return f"Put its key in the environment variable {variable}."
    return f"Put its key in {KEY_VARIABLE}, and add data.endpoint_key_env={KEY_VARIABLE} to the command line."


def read_key(variable: str | None) -> str:
    key = os.environ.get(variable, "").strip() if variable else ""
    require(key.isascii() and key.isprintable(), f"{variable} holds characters that no key has. Set it again.")
    return key
