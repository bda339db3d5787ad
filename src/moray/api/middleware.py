"""The plumbing around the routes: keys, bodies, errors, and sending a reply for as long as its client stays."""

import asyncio
import hashlib
import hmac
from collections.abc import Callable
from typing import Any

from pydantic import SecretStr
from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from moray.api.errors import error_body, error_response
from moray.api.openai.replies import Reply, event
from moray.client.request_state import Job
from moray.config.serve import ServeConfig
from moray.errors import ErrorCode, RequestError
from moray.frontend.detokenizer import collect, decode

OPEN_PATHS = ("/health", "/health/live", "/metrics")
KEEP_ALIVE_SECONDS = 10.0
FIRST_WAVE = 8
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def changes_deployment(method: str, path: str) -> bool:
    return method not in ("GET", "HEAD") and path.startswith(("/moray/", "/scale_elastic_ep"))


class DrainMiddleware:
    """Counts the requests for work, lets a burst of them in by waves, and turns new ones away once it is closed."""

    def __init__(self) -> None:
        self.closed = False
        self.open_requests = 0
        self._entering = 0

    def around(self, app: ASGIApp) -> ASGIApp:
        async def enter(scope: Scope, receive: Receive, send: Send) -> None:
            if scope.get("method") != "POST":
                await app(scope, receive, send)
            elif self.closed:
                refusal = error_response(None, RequestError("the server is shutting down", code=ErrorCode.DRAINING))
                await refusal(scope, receive, send)
            else:
                self.open_requests += 1
                try:
                    await self._wait_for_wave()
                    await app(scope, receive, send)
                finally:
                    self.open_requests -= 1

        return enter

    async def _wait_for_wave(self) -> None:
        """If a whole burst began in one turn of the loop, its first request would reach a rank only with its last.

        Each wave is twice the one before, since a turn gets longer with every stream that has begun.
        """
        wave = (self._entering // FIRST_WAVE).bit_length()
        self._entering += 1
        try:
            for _ in range(1 + 2 * wave):
                await asyncio.sleep(0)
        finally:
            self._entering -= 1


class AuthMiddleware:
    """Asks for a key on every path but the open ones, so a new route is guarded from the start."""

    def __init__(self, app: ASGIApp, config: ServeConfig) -> None:
        def digests(keys: list[SecretStr]) -> list[bytes]:
            return [hashlib.sha256(key.get_secret_value().encode()).digest() for key in keys]

        self._app = app
        self._keys = digests(config.api_key)
        self._admin_keys = digests([config.admin_key] if config.admin_key else [])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (error_response(None, refusal) if refusal else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> RequestError | None:
        path = scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))
        for_admin = bool(self._admin_keys) and changes_deployment(scope["method"], path)
        if path in OPEN_PATHS or not (self._keys or for_admin):
            return None
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        # Digests all have one length and every key is tried, so the time says nothing about any of them.
        digest = hashlib.sha256(key.strip().encode("latin-1") if scheme.lower() == "bearer" else b"").digest()
        client = sum(hmac.compare_digest(digest, known) for known in self._keys)
        admin = sum(hmac.compare_digest(digest, known) for known in self._admin_keys)
        if admin or (client and not for_admin):
            return None
        if client:
            return RequestError("this route takes the admin key", code=ErrorCode.ADMIN_KEY_REQUIRED)
        return RequestError("send a valid key, as `Authorization: Bearer KEY`", code=ErrorCode.INVALID_API_KEY)


async def read_body(request: Request, limit: int) -> bytes:
    too_large = RequestError(f"the body is larger than the limit of {limit} bytes", code=ErrorCode.BODY_TOO_LARGE)
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
    except ClientDisconnect:
        raise RequestError("the body broke off") from None
    return bytes(body)


def json_response(value: Any) -> Response:
    return Response(to_json(value), media_type="application/json")


class Generated(Response):
    """Runs a job and sends its reply. The job lasts no longer than this call, and the call ends with the client."""

    def __init__(self, start: Callable[[], Job], reply: Reply) -> None:
        self._start = start
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def until_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        with self._start() as job:
            sending = self._stream(job, send) if self._reply.options.stream else self._whole(job, scope, receive, send)
            work, watch = asyncio.create_task(sending), asyncio.create_task(until_disconnect())
            try:
                await asyncio.wait([work, watch], return_when=asyncio.FIRST_COMPLETED)
                if work.done():
                    work.result()
            finally:
                work.cancel()
                watch.cancel()

    async def _whole(self, job: Job, scope: Scope, receive: Receive, send: Send) -> None:
        deltas = await collect(job, self._reply.plan.decoders)
        response = await asyncio.to_thread(lambda: json_response(self._reply.whole(deltas)))
        await response(scope, receive, send)

    async def _stream(self, job: Job, send: Send) -> None:
        reply, loop = self._reply, asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def tick() -> None:
            nonlocal timer
            job.wake.set()
            timer = loop.call_later(KEEP_ALIVE_SECONDS, tick)

        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        timer = loop.call_later(KEEP_ALIVE_SECONDS, tick)
        last = None
        try:
            async for deltas in decode(job, reply.plan.decoders):
                chunks = [] if deltas else [b": keep-alive\n\n"]
                for delta in deltas:
                    if delta.decoder.finish != "error":
                        chunks.append(reply.chunk(delta))
                    elif delta.sequence.error:
                        last = last or error_body(delta.sequence.error)
                if data := b"".join(chunks):
                    await send({"type": "http.response.body", "body": data, "more_body": True})
                if last:
                    break
        finally:
            timer.cancel()
        if last is None and reply.options.stream_options.include_usage:
            last = reply.usage_chunk()
        await send({"type": "http.response.body", "body": (event(last) if last else b"") + b"data: [DONE]\n\n"})
