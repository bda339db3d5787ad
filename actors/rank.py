"""The actor of one rank: an event loop for Ray's calls, and a thread for the engine.

torch is imported on the engine thread, so the controller and the ingress can import this module without it.
"""

import asyncio
import gc
import logging
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import ray

from moray.actors.cluster import cores
from moray.actors.interface import use_ray_interface
from moray.actors.mailboxes import Mailboxes
from moray.actors.reaper import PRIVATE_FOLDER
from moray.config.engine import EngineConfig
from moray.eplb.placement import Placement
from moray.errors import MorayError
from moray.messages.requests import Request
from moray.messages.status import Pulse, RankInfo, Report

if TYPE_CHECKING:
    from moray.engine.loop import Engine

logger = logging.getLogger(__name__)
Result = TypeVar("Result")


class Whereabouts(NamedTuple):
    pid: int
    node: str  # its address
    node_id: str
    device: str


@dataclass(frozen=True)
class Assignment:
    rank: int
    """Within the group."""
    peers: list[Any]
    """The handles of the group's other ranks."""
    store: str
    node_ranks: int
    placement: Placement | None = None


class Rank:
    def __init__(self, config: EngineConfig) -> None:
        sys.setswitchinterval(0.0005)  # at Python's 5 ms, each Ray call would wait several times for the engine
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # it warns of every peer without a host name
        self.config = config
        self._mailboxes = Mailboxes()
        self._engine: Engine | None = None
        self._starting = ("starting", 0.0, time.monotonic())
        self._failure: str | None = None
        self._failed = asyncio.Event()

    @property
    def engine(self) -> "Engine":
        assert self._engine is not None, "the rank has not started"
        return self._engine

    async def whereabouts(self) -> Whereabouts:
        node_id = ray.get_runtime_context().get_node_id()
        return Whereabouts(os.getpid(), ray.util.get_node_ip_address(), node_id, self._device())

    async def host_store(self) -> str:
        """Open a new meeting point for the group, and say where it is."""
        if private := os.environ.get(PRIVATE_FOLDER):  # torch's TCP store would ask DNS for the names of its peers
            return f"{private}/store-{uuid.uuid4().hex}"

        def host() -> tuple[Any, str]:
            from moray.comm.group import host_store

            return host_store(ray.util.get_node_ip_address())

        self._store, location = await asyncio.to_thread(host)
        return location

    async def start(self, assignment: Assignment) -> RankInfo | None:
        """Answers once the rank serves; with None if it failed, and then `pulse` says why."""
        loop = asyncio.get_running_loop()
        started: asyncio.Future[RankInfo | None] = loop.create_future()
        threading.Thread(target=self._run, args=(assignment, loop, started), name="engine", daemon=True).start()
        return await started

    async def submit(self, client: str, requests: list[Request]) -> None:
        self._mailboxes.expect(client, [request.id for request in requests])
        self.engine.submit(requests)

    async def abort(self, ids: list[str]) -> None:
        self._mailboxes.forget(ids)
        self.engine.abort(ids)

    async def poll(self, client: str) -> Report:
        return await self._mailboxes.poll(client)

    async def wake(self, step: int) -> None:
        self.engine.inbox.wake(step)

    async def on_engine(self, function: Callable[["Engine"], Result]) -> Result:
        """Run `function` on the engine thread between two steps. It must issue no collective."""
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[Result] = loop.create_future()

        def run() -> None:
            try:
                loop.call_soon_threadsafe(answer.set_result, function(self.engine))
            except Exception as error:
                loop.call_soon_threadsafe(answer.set_exception, error)

        self.engine.inbox.post(run)
        return await asyncio.shield(answer)

    async def pulse(self, wait: float = 0) -> Pulse | str:
        """What the rank is doing in `wait` seconds' time, or why it has failed as soon as it has."""
        if wait:
            failed = asyncio.ensure_future(self._failed.wait())
            await asyncio.wait([failed], timeout=wait)
            failed.cancel()
        if self._failure:
            return self._failure
        if self._engine is None:
            phase, done, since = self._starting
            return Pulse(phase, time.monotonic() - since, done=done)
        if abandoned := self._mailboxes.drop_abandoned():
            self._engine.abort(abandoned)
        step, phase, since = self._engine.phase
        return Pulse(phase, time.monotonic() - since, step, load=self._mailboxes.load, totals=self._engine.totals)

    def _run(self, assignment: Assignment, loop: asyncio.AbstractEventLoop, started: asyncio.Future[Any]) -> None:
        def wake_peers(step: int) -> None:
            for peer in assignment.peers:
                peer.wake.remote(step)

        def publish(report: Report) -> None:
            if report.outputs:
                loop.call_soon_threadsafe(self._mailboxes.deliver, report)
            else:
                self._mailboxes.load = report.load

        def fail(reason: str) -> None:
            self._failure = reason
            self._failed.set()
            if not started.done():
                started.set_result(None)

        try:
            from moray.engine.loop import Hooks

            self._engine, info = self._start_engine(assignment)
            gc.collect()
            gc.freeze()  # a full collection over torch's modules would stall a step
            loop.call_soon_threadsafe(started.set_result, info)
            self._engine.run(Hooks(publish, wake_peers))
        except BaseException as error:
            loop.call_soon_threadsafe(fail, self._explain(error))

    def _start_engine(self, assignment: Assignment) -> tuple["Engine", RankInfo]:
        self._configure_network()
        import torch

        from moray.comm.group import find_store
        from moray.engine.startup import Seat, start_engine

        def progress(phase: str, done: float) -> None:
            self._starting = (phase, done, time.monotonic())

        torch.set_num_threads(max(cores() // assignment.node_ranks, 1))
        store = find_store(assignment.store, self.config.startup_timeout)
        seat = Seat(assignment.rank, torch.device(self._device()), store, assignment.node_ranks, assignment.placement)
        return start_engine(self.config, seat, progress)

    def _explain(self, error: BaseException) -> str:
        if isinstance(error, MorayError):
            return str(error)
        if type(error).__name__ == "OutOfMemoryError" and self._engine is None:
            return f"the GPU ran out of memory while {self._starting[0]}: use more GPUs, or --quantization"
        logger.error("the engine failed", exc_info=error)
        where = (
            f"step {self._engine.phase.step}, phase {self._engine.phase.name}" if self._engine else self._starting[0]
        )
        return f"{type(error).__name__} ({where}): {str(error).strip().partition(chr(10))[0]}"

    def _device(self) -> str:
        """The rank sees every GPU of its node, since peer access needs that, and uses the one that Ray gave it."""
        if self.config.device == "cpu":
            return "cpu"
        given, visible = str(ray.get_gpu_ids()[0]), os.environ.get("CUDA_VISIBLE_DEVICES")
        return f"cuda:{visible.split(',').index(given) if visible else given}"

    def _configure_network(self) -> None:
        use_ray_interface()
        if self.config.gpus_per_rank < 1:  # NCCL refuses two ranks on one card of one host
            os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{os.getpid()}"
