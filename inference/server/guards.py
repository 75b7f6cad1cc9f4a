"""What a request must pass before any work is done for it."""

import asyncio
import hashlib
import hmac

from fastapi import Request
from starlette.requests import ClientDisconnect

from drafthead.inference.server.errors import ApiError, ClientLeft

BODY_SECONDS = 60.0


def check_key(request: Request, key: str | None) -> None:
    if key is None:
        return
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    # Hashes are equally long, so the comparison's time shows neither the key's length nor a prefix of it.
    ours = hashlib.sha256(key.encode(errors="surrogateescape")).digest()
    theirs = hashlib.sha256(given.strip().encode("latin-1")).digest()
    if not hmac.compare_digest(ours, theirs) or scheme.lower() != "bearer":
        raise ApiError(401, "The API key is missing or wrong. Send Authorization: Bearer KEY.", code="invalid_api_key")


async def read_body(request: Request, most: int) -> bytes:
    """Refuses as soon as the size is known to be too large, stated or not."""
    too_large = ApiError(413, f"The body is larger than this server's limit of {most:,} bytes.", code="body_too_large")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > most:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {BODY_SECONDS:.0f} seconds.") from None
    except ClientDisconnect:
        raise ClientLeft from None
    return bytes(body)
