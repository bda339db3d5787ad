"""Running a request's sequences and sending its reply, streamed or whole, for as long as its client stays."""

import asyncio

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from moray.api.limits import check_queue
from moray.api.reply import Reply
from moray.client.dispatcher import Dispatcher
from moray.client.request_state import Job
from moray.config.serve import ServeConfig
from moray.errors import RequestError
from moray.frontend.deltas import join_deltas, stream_deltas

RANK_HEADER = "X-data-parallel-rank"
KEEP_ALIVE_SECONDS = 10.0
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class GenerationResponse(Response):
    """The job starts when Starlette calls this and lasts no longer than the call, which ends if the client leaves."""

    def __init__(
        self, reply: Reply, dispatcher: Dispatcher, config: ServeConfig, rank: int | None, arrived: float
    ) -> None:
        """`rank` is the one that the client asked for. TTFT counts from `arrived`."""
        self._reply = reply
        self._dispatcher = dispatcher
        self._config = config
        self._rank = rank
        self._arrived = arrived

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply, requests = self._reply, self._reply.prepared.requests
        hashes = await self._dispatcher.hash_prompts(requests)
        check_queue(self._dispatcher, self._config, len(requests))
        with self._dispatcher.start(requests, hashes, self._rank, RANK_HEADER) as job:
            job.arrived = self._arrived
            if reply.streamed:
                sending = asyncio.create_task(_send_stream(job, reply, send))
            else:
                sending = asyncio.create_task(_send_whole(job, reply, scope, receive, send))
            leaving = asyncio.create_task(_wait_for_disconnect(receive))
            try:
                await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
                if sending.done():
                    sending.result()  # raises what it raised
            finally:
                sending.cancel()
                leaving.cancel()


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _send_whole(job: Job, reply: Reply, scope: Scope, receive: Receive, send: Send) -> None:
    deltas = await join_deltas(job, reply.prepared.detokenizers)
    body = await asyncio.to_thread(reply.whole, deltas)  # with logprobs, it can be many megabytes
    await Response(body, media_type="application/json")(scope, receive, send)


async def _send_stream(job: Job, reply: Reply, send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
    if data := reply.start():
        await send({"type": "http.response.body", "body": data, "more_body": True})
    error: RequestError | None = None
    keep_alive = _KeepAliveTimer(job)
    try:
        async for deltas in stream_deltas(job, reply.prepared.detokenizers):
            chunks = [] if deltas else [b": keep-alive\n\n"]
            for delta in deltas:
                if delta.detokenizer.finish != "error":
                    chunks.append(reply.chunk(delta))
                elif error is None:
                    error = delta.sequence.error
            if data := b"".join(chunks):
                await send({"type": "http.response.body", "body": data, "more_body": True})
            if error:
                break
    finally:
        keep_alive.cancel()
    await send({"type": "http.response.body", "body": reply.error(error) if error else reply.end()})


class _KeepAliveTimer:
    """Wakes the job's reader now and then, so that a stream that waits still sends something, and no proxy cuts it."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, self._wake)

    def cancel(self) -> None:
        self._timer.cancel()

    def _wake(self) -> None:
        self._job.wake.set()
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, self._wake)
