"""The controller and the dispatcher in the calling process, on an event loop in a thread of their own."""

import asyncio
import atexit
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import CancelledError, Future, wait
from contextlib import ExitStack, asynccontextmanager
from typing import Any, Self, TypeVar

from moray.actors.cluster.connection import connect
from moray.actors.controller import Controller
from moray.client.dispatcher import Dispatcher
from moray.client.request_state import Job
from moray.errors import MorayError, RequestError
from moray.frontend.frontend import Frontend, PreparedRequest
from moray.llm.progress import TICK_SECONDS, ProgressMeter, UseTqdm
from moray.messages.status import ModelInfo

T = TypeVar("T")
CLOSED = "this LLM has been closed"


class Driver:
    """`start` and `dispatcher` belong to its loop. Other threads get there by `submit`, `run` and `call`."""

    def __init__(self, frontend: Frontend, use_tqdm: UseTqdm) -> None:
        """Returns once the ranks serve."""
        self.frontend = frontend
        self._closed = False
        self._closing = threading.Lock()
        self._open_calls: set[Future[Any]] = set()
        self._loading = 0, "starting ranks"
        with ExitStack() as cleanup:
            cleanup.callback(frontend.grammar_checker.close)
            with ProgressMeter(use_tqdm, "Loading the model", 100, leave=False) as meter:
                cleanup.enter_context(connect(frontend.config))
                self._loop = asyncio.new_event_loop()
                thread = threading.Thread(target=self._loop.run_forever, name="moray-llm", daemon=True)
                thread.start()
                cleanup.callback(self._loop.close)
                cleanup.callback(thread.join)
                cleanup.callback(self._loop.call_soon_threadsafe, self._loop.stop)
                self.model = self.run(self._load(cleanup), lambda: meter.show(*self._loading))
                meter.show(100)
            self._cleanup = cleanup.pop_all()
        atexit.register(self.close)  # after Ray's own hook, so it runs before it

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the calls that are still open, then the ranks, and the Ray that was started for them."""
        atexit.unregister(self.close)
        with self._closing:
            self._closed = True
        for future in self._open_calls.copy():
            future.cancel()
        self._cleanup.close()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._closing:
            if self._closed:
                work.close()
                raise MorayError(CLOSED)
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
            self._open_calls.add(future)
        future.add_done_callback(self._open_calls.discard)
        return future

    def run(self, work: Coroutine[Any, Any, T], tick: Callable[[], None] = lambda: None) -> T:
        """Calls `tick` in this thread, several times a second and at the end."""
        future = self.submit(work)
        try:
            while not future.done():
                wait([future], TICK_SECONDS)
                tick()
            tick()
            return future.result()
        except CancelledError:
            raise MorayError(CLOSED) from None
        finally:
            future.cancel()  # after Ctrl-C, this frees the sequences

    async def call(self, work: Coroutine[Any, Any, T]) -> T:
        """From another event loop."""
        try:
            return await asyncio.wrap_future(self.submit(work))
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if self._closed and task and not task.cancelling():
                raise MorayError(CLOSED) from None
            raise

    @asynccontextmanager
    async def start(
        self,
        batch: list[PreparedRequest],
        rank: int | None = None,
        blame: Callable[[RequestError, int], MorayError] | None = None,
    ) -> AsyncIterator[Job]:
        """As one job. If a prompt's grammar is refused, `blame` gets the error and that prompt's place."""
        for index, prepared in enumerate(batch):
            try:
                await self.frontend.grammar_checker.check(prepared.requests, self.model)
            except RequestError as error:
                raise (blame(error, index) if blame else error) from None
        requests = [request for prepared in batch for request in prepared.requests]
        await self.dispatcher.serving()
        hashes = await self.dispatcher.hash_prompts(requests)
        with self.dispatcher.start(requests, hashes, rank) as job:
            yield job

    async def _load(self, cleanup: ExitStack) -> ModelInfo:
        config = self.frontend.config
        self.controller = controller = Controller(config, pin=self.frontend.pin)
        cleanup.callback(self._finish, controller.stop)
        await controller.start()
        self.dispatcher = Dispatcher(controller.topology, config, config.recovery_timeout)
        cleanup.callback(self._finish, self.dispatcher.close)
        self.dispatcher.open()
        watching = asyncio.create_task(self._watch_loading(controller))
        try:
            return await self.dispatcher.serving(through_loading=True)
        finally:
            watching.cancel()

    async def _watch_loading(self, controller: Controller) -> None:
        """Notes the percentage and the phase of the rank that is furthest behind."""
        while True:
            ranks = [rank for group in (await controller.status())["groups"] for rank in group["ranks"]]
            if ranks:
                last = min(ranks, key=lambda rank: rank["progress"])
                self._loading = round(100 * last["progress"]), f"rank {last['rank']}: {last['phase']}"
            await asyncio.sleep(TICK_SECONDS)

    def _finish(self, step: Callable[[], Coroutine[Any, Any, None]]) -> None:
        asyncio.run_coroutine_threadsafe(step(), self._loop).result()
