"""The routes."""

import asyncio
import json
import time
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from drafthead.inference.server.answers import CompletionResponse
from drafthead.inference.server.errors import ApiError, ClientLeft
from drafthead.inference.server.fields import parse_body
from drafthead.inference.server.guards import check_key, read_body
from drafthead.inference.server.job import Job
from drafthead.inference.server.protocol import OrderReader
from drafthead.inference.server.request_log import RequestLog
from drafthead.inference.server.settings import ServerSettings
from drafthead.inference.server.worker import Worker

_PARSERS = 4  # threads that read bodies; each takes turns from the engine
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_STREAM_HEADERS += [(b"x-accel-buffering", b"no")]


def make_app(worker: Worker, orders: OrderReader, settings: ServerSettings, log: RequestLog | None) -> ASGIApp:
    model = {"id": settings.model_name, "object": "model", "created": int(time.time()), "owned_by": "drafthead"}
    model["max_model_len"] = orders.max_length

    parsers = asyncio.Semaphore(_PARSERS)

    async def authorised(request: Request) -> None:
        check_key(request, settings.api_key)

    async def complete(request: Request, is_chat: bool) -> Response:
        worker.check_room()
        raw = await read_body(request, settings.max_body_bytes)
        with worker.holding_a_place():
            async with parsers:
                job = Job(await run_in_threadpool(lambda: orders.read(parse_body(raw), is_chat)))
        answer = CompletionResponse(job, settings.model_name)

        def keep_in_log() -> None:
            if log:
                for index, asked in enumerate(job.order.asked):
                    row = {"url": request.url.path, "request": asked, "response": {"choices": [answer.choice(index)]}}
                    log.add(answer.heading | row, if_lost=worker.metrics.unlogged.inc)

        worker.submit(job)
        return _JobResponse(job, answer, when_done=keep_in_log)

    app = FastAPI(openapi_url=None)
    private = APIRouter(dependencies=[Depends(authorised)])

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if trouble := worker.trouble:
            raise ApiError(503, trouble)
        return _json({"status": "ok"})

    @private.get("/metrics")
    async def metrics() -> Response:
        return Response(worker.metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    @private.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [model]})

    @private.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        orders.check_model(name)
        return _json(model)

    @private.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await complete(request, is_chat=True)

    @private.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await complete(request, is_chat=False)

    app.include_router(private)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _answer_error)

    async def counting(scope: Scope, receive: Receive, send: Send) -> None:
        async def count_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                worker.metrics.responses.labels(message["status"]).inc()
            await send(message)

        await app(scope, receive, count_and_send)

    return counting


class _JobResponse(Response):
    """Waits for a job, and cancels it however the waiting ends: most often because the client has left."""

    def __init__(self, job: Job, answer: CompletionResponse, when_done: Callable[[], None]) -> None:
        super().__init__()
        self._job, self._answer, self._when_done = job, answer, when_done

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            await (self._stream(send) if self._job.order.stream else (await self._whole())(scope, receive, send))
        finally:
            self._job.cancelled = True
            watcher.cancel()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._job.cancelled = True
        self._job.events.put_nowait(ClientLeft())

    async def _whole(self) -> Response:
        try:
            async for _ in self._job.pieces():
                pass
        except ApiError as error:
            return _error(error)
        self._when_done()
        return _json(self._answer.whole())

    async def _stream(self, send: Send) -> None:
        async def emit(chunks: list[Any], last: bool = False) -> None:
            events = [*map(json.dumps, chunks), *["[DONE]"] * last]
            if body := "".join(f"data: {event}\n\n" for event in events).encode():
                await send({"type": "http.response.body", "body": body, "more_body": not last})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await emit(self._answer.opening_chunks())
        try:
            async for piece in self._job.pieces():
                await emit(self._answer.chunks(piece))
        except ApiError as error:
            await emit([error.body], last=True)
        else:
            self._when_done()
            await emit(self._answer.closing_chunks(), last=True)


async def _answer_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _error(ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}."))
    return _error(error if isinstance(error, ApiError) else ApiError(500, "The server has failed. Its log says why."))


def _error(error: ApiError) -> Response:
    return Response(json.dumps(error.body), error.status, error.headers, "application/json")


def _json(body: dict[str, Any]) -> Response:
    return Response(json.dumps(body), media_type="application/json")
