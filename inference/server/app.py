"""The FastAPI application: the routes, the API key, and the limits on a request's body."""

import asyncio
import hashlib
import hmac
import json
import time
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.sse import EventSourceResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from drafthead.inference.server.completions import Completion, event
from drafthead.inference.server.metrics import ServerMetrics
from drafthead.inference.server.preprocessor import Preprocessor
from drafthead.inference.server.protocol import ApiError, Json
from drafthead.inference.server.reload import HeadReloader
from drafthead.inference.server.request_log import RequestLog
from drafthead.inference.server.settings import ServerSettings
from drafthead.inference.server.worker import EngineWorker

BODY_SECONDS = 60.0
_PREPROCESSING_THREADS = 4  # each one competes with the engine's thread for the GIL
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # proxies must not hold events back
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_CLIENT_LEFT = 499, "The client closed the connection."  # nginx's status; only the metrics ever see it


def make_app(
    worker: EngineWorker,
    preprocessor: Preprocessor,
    settings: ServerSettings,
    log: RequestLog | None,
    reloader: HeadReloader | None,
) -> ASGIApp:
    model = {"id": settings.served_model_name, "object": "model", "created": int(time.time()), "owned_by": "drafthead"}
    preprocessing, reloading = asyncio.Semaphore(_PREPROCESSING_THREADS), asyncio.Lock()

    def described_model() -> Json:
        return model | {"max_model_len": preprocessor.max_length}

    async def authorize(request: Request) -> None:
        if settings.api_key is not None:
            _check_key(request, settings.api_key)

    async def submit(request: Request) -> AsyncIterator[Completion]:
        """Hand the request to the engine, and cancel whatever is left of it once the response has ended."""
        worker.check_capacity()
        # FastAPI would parse a body parameter in the event loop, and before it has checked the key.
        body, is_chat = await _read_body(request), request.url.path.endswith("/chat/completions")
        with worker.reserve():
            async with preprocessing:
                completion = await run_in_threadpool(preprocessor.prepare, body, is_chat, request.headers.keys())
        worker.submit(completion)
        watcher = asyncio.create_task(_cancel_on_disconnect(request, completion))
        try:
            yield completion
        finally:
            completion.cancelled = True
            watcher.cancel()

    app = FastAPI(openapi_url=None, max_body_size=settings.max_body_bytes)
    private = APIRouter(dependencies=[Depends(authorize)])

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        worker.check_health()
        return _json({"status": "ok"})

    @private.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(worker.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @private.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [described_model()]})

    @private.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        preprocessor.check_model(name)
        return _json(described_model())

    @private.post("/v1/drafter/reload")
    async def reload(request: Request) -> Response:
        if not reloader:
            raise ApiError(404, "Reloading is off. Start the server with --reload-from RUN.", code="reload_disabled")
        if (await _read_body(request)).strip() not in (b"", b"{}") or request.query_params:
            raise ApiError(400, "A reload takes no parameters. Only --reload-from says where the head is.")
        async with reloading:
            return _json(await asyncio.wrap_future(reloader.reload(worker)))

    @private.post("/v1/chat/completions")
    @private.post("/v1/completions")
    async def completions(request: Request, completion: Annotated[Completion, Depends(submit)]) -> Response:
        def write_log() -> None:
            if log:
                log.add(completion.log_rows(request.url.path), on_loss=worker.metrics.unlogged_replies.inc)

        async def events() -> AsyncIterator[bytes]:
            try:
                async for chunks in completion.stream():
                    yield chunks
                write_log()
            except ApiError as error:  # the status has been sent, so the error becomes an event
                yield event(error.body)
            yield b"data: [DONE]\n\n"

        if completion.request.stream:
            return EventSourceResponse(events(), headers=_STREAM_HEADERS)
        body = await completion.response()
        write_log()
        return Response(body, media_type="application/json")

    app.include_router(private)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _handle_error)
    return _outer_middleware(app, worker.metrics, settings.max_body_bytes)


def _outer_middleware(app: ASGIApp, metrics: ServerMetrics, max_body_bytes: int) -> ASGIApp:
    """Count every response by its status, and give a 413 OpenAI's shape.

    FastAPI's body limit answers in plain text, which no exception handler can change.
    """
    problem = f"The body is larger than this server's limit of {max_body_bytes:,} bytes."
    too_large = _json(ApiError(413, problem, code="body_too_large").body, 413)

    async def middleware(scope: Scope, receive: Receive, send: Send) -> None:
        status = None

        async def intercept(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                metrics.http_responses.labels(status).inc()
            if status != 413:
                await send(message)

        await app(scope, receive, intercept)
        if status == 413:
            await too_large(scope, receive, send)

    return middleware


def _check_key(request: Request, key: str) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    # Hashes are equally long, so the time that the comparison takes reveals neither the key's length nor a prefix.
    ours = hashlib.sha256(key.encode(errors="surrogateescape")).digest()
    theirs = hashlib.sha256(given.strip().encode("latin-1")).digest()
    if not hmac.compare_digest(ours, theirs) or scheme.lower() != "bearer":
        raise ApiError(401, "The API key is missing or wrong. Send Authorization: Bearer KEY.", code="invalid_api_key")


async def _read_body(request: Request) -> bytes:
    try:
        async with asyncio.timeout(BODY_SECONDS):
            return await request.body()
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {BODY_SECONDS:.0f} seconds.") from None
    except ClientDisconnect:
        raise ApiError(*_CLIENT_LEFT) from None


async def _cancel_on_disconnect(request: Request, completion: Completion) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    completion.cancelled = True
    completion.events.put_nowait(ApiError(*_CLIENT_LEFT))


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}.")
    if not isinstance(error, ApiError):
        error = ApiError(500, "The server has failed. Its log says why.")
    return _json(error.body, error.status)


def _json(body: Json, status: int = 200) -> Response:
    return Response(json.dumps(body), status, _ERROR_HEADERS.get(status), "application/json")
