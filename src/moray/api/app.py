"""The routes of the HTTP API, as an ASGI application that knows nothing of Ray Serve."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from moray.api.errors import error_response
from moray.api.middleware import AuthMiddleware, DrainMiddleware, Generated, json_response, read_body
from moray.api.openai.replies import ChatReply, CompletionReply, Reply
from moray.api.openai.schema import (
    Addressed,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    ScaleBody,
    TokenizeChat,
    TokenizeText,
)
from moray.api.openapi import Operation, document
from moray.client.dispatcher import Dispatcher
from moray.client.request_state import Job
from moray.errors import ErrorCode, MorayError, RequestError
from moray.frontend.frontend import Frontend, is_light
from moray.frontend.jsontext import read_object
from moray.frontend.validation import check_ids
from moray.messages.status import ModelInfo

T = TypeVar("T")
B = TypeVar("B", bound=Addressed)
RANK_HEADER = "X-data-parallel-rank"
SMALL_BYTES, BULKY_BYTES = 2**10, 2**16
CONTROLLER_SECONDS = 10
METRICS_TYPE = "text/plain; version=0.0.4"


class ControllerCalls(Protocol):
    """What the routes ask of the controller. A refusal is a MorayError."""

    async def status(self) -> dict[str, Any]: ...

    async def metrics(self) -> str: ...

    async def rebalance(self) -> dict[str, Any]: ...

    async def scale(self, replicas: int) -> None: ...


class Api:
    def __init__(self, frontend: Frontend, dispatcher: Dispatcher, controller: ControllerCalls) -> None:
        self.door = DrainMiddleware()
        self._frontend = frontend
        self._config = frontend.config
        self._dispatcher = dispatcher
        self._controller = controller
        self._created = int(time.time())
        # Large bodies have threads of their own, so that however many arrive, small ones do not queue behind them.
        self._bulk_threads = ThreadPoolExecutor(2, thread_name_prefix="bulk")
        self._operations = [
            Operation("POST", "/v1/completions", self.completions, (CompletionBody,)),
            Operation("POST", "/v1/chat/completions", self.chat, (ChatBody,)),
            Operation("POST", "/tokenize", self.tokenize, (TokenizeText, TokenizeChat)),
            Operation("POST", "/detokenize", self.detokenize, (DetokenizeBody,)),
            Operation("GET", "/v1/models", self.models),
            Operation("GET", "/v1/models/{name:path}", self.model),
            Operation("GET", "/health", self.health),
            Operation("GET", "/health/live", self.live),
            Operation("GET", "/moray/status", self.status),
            Operation("POST", "/moray/rebalance", self.rebalance),
            Operation("POST", "/scale_elastic_ep", self.scale, (ScaleBody,)),
            Operation("GET", "/metrics", self.metrics),
            Operation("GET", "/openapi.json", self.openapi),
        ]

    def asgi(self) -> Starlette:
        middleware = [Middleware(AuthMiddleware, self._config), Middleware(self.door.around)]
        if origins := self._config.allowed_origins:
            middleware.insert(0, Middleware(CORSMiddleware, origins, allow_methods=["*"], allow_headers=["*"]))
        return Starlette(
            routes=[Route(item.path, item.handler, methods=[item.method]) for item in self._operations],
            middleware=middleware,
            exception_handlers=dict.fromkeys([RequestError, HTTPException, Exception], error_response),
        )

    async def completions(self, request: Request) -> Response:
        """Continue one or more prompts."""

        def prepare(values: dict[str, Any], model: ModelInfo) -> Reply:
            body = self._read(CompletionBody, values)
            plan = self._frontend.completion(body, model)
            return CompletionReply(body, plan, self._frontend.tokenizer, self._config.model_names[0])

        return await self._generate(request, prepare)

    async def chat(self, request: Request) -> Response:
        """Write the next turn of a conversation."""

        def prepare(values: dict[str, Any], model: ModelInfo) -> Reply:
            body = self._read(ChatBody, values)
            plan = self._frontend.chat(body, model)
            return ChatReply(body, plan, self._frontend.tokenizer, self._config.model_names[0])

        return await self._generate(request, prepare)

    async def tokenize(self, request: Request) -> Response:
        """The token ids of a text or of a conversation."""

        def work(values: dict[str, Any], model: ModelInfo) -> Response:
            body = self._read(TokenizeChat, values) if "messages" in values else self._read(TokenizeText, values)
            text = body.prompt if isinstance(body, TokenizeText) else self._frontend.render(body, body.tools)
            tokens = self._frontend.tokenizer.encode(text, add_special_tokens=body.add_special_tokens)
            names = list(map(self._frontend.tokenizer.name, tokens)) if body.return_token_strs else None
            return json_response(
                {"count": len(tokens), "max_model_len": model.max_model_len, "tokens": tokens, "token_strs": names}
            )

        return await self._process(request, work)

    async def detokenize(self, request: Request) -> Response:
        """The text of token ids."""

        def work(values: dict[str, Any], model: ModelInfo) -> Response:
            tokens = self._read(DetokenizeBody, values).tokens
            check_ids(tokens, model, "tokens")
            if sum(len(self._frontend.tokenizer.piece(token)) for token in tokens) > self._config.max_request_bytes:
                raise RequestError(
                    f"their text is larger than the limit of {self._config.max_request_bytes} bytes", "tokens"
                )
            return json_response({"prompt": self._frontend.tokenizer.decode(tokens)})

        return await self._process(request, work)

    async def models(self, request: Request) -> Response:
        """The names that the model is served under."""
        return json_response({"object": "list", "data": [self._card(name) for name in self._config.model_names]})

    async def model(self, request: Request) -> Response:
        """One entry of /v1/models."""
        self._check_name(request.path_params["name"])
        return json_response(self._card(request.path_params["name"]))

    async def health(self, request: Request) -> Response:
        """200 while some expert group serves, and 503 otherwise."""
        state = "draining" if self.door.closed else self._dispatcher.topology.state
        return JSONResponse({"state": state}, 200 if state == "serving" else 503)

    async def live(self, request: Request) -> Response:
        """503 when waiting will not help: the start has failed, or no group has served for longer than one takes."""
        state, since = self._dispatcher.topology.state, self._dispatcher.down_since
        allowed = self._config.placement_timeout + self._config.startup_timeout
        overdue = since is not None and time.monotonic() - since > allowed
        return JSONResponse({"state": "wedged" if overdue else state}, 503 if overdue or state == "failed" else 200)

    async def status(self, request: Request) -> Response:
        """The state of every expert group and rank."""
        return json_response(await self._ask(self._controller.status()))

    async def metrics(self, request: Request) -> Response:
        """Prometheus text for the whole deployment."""
        return Response(await self._ask(self._controller.metrics()), media_type=METRICS_TYPE)

    async def rebalance(self, request: Request) -> Response:
        """Plan a placement from the present load and apply it. Answers when that is done."""
        return json_response(await self._ask(self._controller.rebalance(), seconds=None))

    async def scale(self, request: Request) -> Response:
        """Change the number of attention replicas while serving. Answers when that is done."""
        size = ScaleBody.read(read_object(await read_body(request, BULKY_BYTES))).new_data_parallel_size
        await self._ask(self._controller.scale(size), seconds=None)
        return json_response({"message": f"Scaled to {size} data parallel engines", "data_parallel_size": size})

    async def openapi(self, request: Request) -> Response:
        """This document."""
        return json_response(document(self._operations))

    async def _ask(self, call: Awaitable[T], seconds: float | None = CONTROLLER_SECONDS) -> T:
        try:
            async with asyncio.timeout(seconds):
                return await call
        except MorayError as error:
            raise RequestError(str(error), code=ErrorCode.CONTROLLER_REFUSED) from None
        except Exception as error:  # whatever Ray raises while the controller restarts
            raise RequestError(
                f"the controller does not answer ({type(error).__name__})", code=ErrorCode.CONTROLLER_UNREACHABLE
            ) from None

    async def _generate(self, request: Request, prepare: Callable[[dict[str, Any], ModelInfo], Reply]) -> Response:
        arrived, header = time.monotonic(), request.headers.get(RANK_HEADER)
        if header is not None and not (header.isascii() and header.isdecimal() and len(header) < 10):
            raise RequestError("must be the number of a rank", RANK_HEADER)
        self._check_room(1)  # before the work of tokenising, so that turning a flood away is cheap
        reply = await self._process(request, prepare)

        def start() -> Job:
            self._check_room(len(reply.plan.requests))
            job = self._dispatcher.start(reply.plan.requests, None if header is None else int(header), RANK_HEADER)
            job.arrived = arrived
            return job

        await self._dispatcher.serving()
        return Generated(start, reply)

    async def _process(self, request: Request, work: Callable[[dict[str, Any], ModelInfo], T]) -> T:
        """`work` runs in a thread, so that no stream waits for it, unless it costs less than the way there and back."""
        data = await read_body(request, self._config.max_request_bytes)
        model = self._dispatcher.topology.model or await self._dispatcher.serving()
        if len(data) <= SMALL_BYTES and is_light(values := read_object(data)):
            return work(values, model)
        threads = self._bulk_threads if len(data) > BULKY_BYTES else None
        return await asyncio.get_running_loop().run_in_executor(threads, lambda: work(read_object(data), model))

    def _check_room(self, sequences: int) -> None:
        """An idle server takes any request, or else one larger than the queue could never run."""
        config, load = self._config, self._dispatcher.load
        room = len(self._dispatcher.topology.ranks) * config.max_num_seqs + config.max_queued_requests
        if load and load + sequences > room:
            raise RequestError("the queue is full; try again shortly", code=ErrorCode.QUEUE_FULL)

    def _read(self, kind: type[B], values: dict[str, Any]) -> B:
        body = kind.read(values)
        if body.model:
            self._check_name(body.model)
        return body

    def _check_name(self, name: str) -> None:
        if name not in self._config.model_names:
            message = f"{name[:200]} is not served here; use {' or '.join(self._config.model_names)}"
            raise RequestError(message, "model", code=ErrorCode.MODEL_NOT_FOUND)

    def _card(self, name: str) -> dict[str, Any]:
        model = self._dispatcher.topology.model
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "moray"}
        return card | {"root": self._config.model, "max_model_len": model and model.max_model_len}
