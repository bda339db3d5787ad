"""The actor of one rank: an event loop for Ray's calls, and a thread for the engine.

torch is imported on the engine thread, so the controller and the ingress can import this module without it.
"""

import asyncio
import logging
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Callable
from functools import cached_property, partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import ray

from moray.actors.cluster.connection import cores
from moray.actors.cluster.network import use_ray_interface
from moray.actors.cluster.reaper import PRIVATE_FOLDER
from moray.actors.mailboxes import Mailboxes
from moray.actors.waiting import wait_at_most
from moray.config.engine import EngineConfig
from moray.errors import MorayError
from moray.messages.groups import BackendNames, RankAssignment, RankInventory
from moray.messages.hardware import GroupHardware, RankHardware
from moray.messages.requests import Request
from moray.messages.status import Heartbeat, Load, RankInfo, Report, Totals

if TYPE_CHECKING:
    import torch

    from moray.engine.engine import Engine
    from moray.engine.worker import Worker
    from moray.moe.transports.base import Transport

logger = logging.getLogger(__name__)
Result = TypeVar("Result")
TRIAL_SECONDS = 5.0


class RankLocation(NamedTuple):
    pid: int
    node: str  # its address
    node_id: str
    card: int | None  # None on CPUs
    machine: str  # several of Ray's nodes may share one

    @property
    def device(self) -> str:
        return "cpu" if self.card is None else f"cuda:{self.card}"


class RankActor:
    """A method that the controller calls returns a MorayError rather than raise it, which Ray would log."""

    def __init__(self, config: EngineConfig) -> None:
        sys.setswitchinterval(0.0005)  # at Python's 5 ms, each Ray call would wait several times for the engine
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # it warns of every peer without a host name
        if sys.platform == "linux":  # with small pages, most of the time of loading experts goes into page faults
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        if config.device == "cuda":  # or its idle threads would spin on cores that the machine's other processes need
            os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        self.config = config
        self._transport: Transport | None = None
        self._mailboxes = Mailboxes()
        self._worker: Worker
        self._doing: tuple[str, float, float] | None = ("starting", 0.0, time.monotonic())  # None in the step loop
        self._failure: MorayError | None = None
        self._failed = asyncio.Event()
        self._trial: tuple[str, float] | None = None  # the one request that may run, and until when
        self._held: dict[str, Request] = {}
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        threading.Thread(target=self._work, name="engine", daemon=True).start()

    @property
    def engine(self) -> "Engine":
        assert self._worker.engine is not None, "the rank has not joined a group"
        return self._worker.engine

    @cached_property
    def _where(self) -> RankLocation:
        node_id, address = ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()
        return RankLocation(os.getpid(), address, node_id, self._card(), socket.gethostname())

    async def location(self) -> RankLocation:
        return self._where

    async def host_store(self) -> str:
        """Open a new meeting point for the group, and say where it is."""
        if private := os.environ.get(PRIVATE_FOLDER):  # torch's TCP store would ask DNS for the names of its peers
            return f"{private}/store-{uuid.uuid4().hex}"

        def host() -> tuple[Any, str]:
            from moray.comm.group import host_store

            return host_store(self._where.node)

        self._store, location = await asyncio.to_thread(host)
        return location

    async def survey(self) -> RankHardware | MorayError:
        return await self._later(self._survey)

    async def choose_backends(self, config: EngineConfig, hardware: GroupHardware) -> BackendNames | MorayError:
        """For the whole group. The controller would do it itself, but it imports no torch."""

        def choose() -> BackendNames:
            from moray.doctor.checks import check_nodes
            from moray.engine.setup.preflight import choose_backends

            backends = choose_backends(config, hardware)
            check_nodes(hardware, backends)
            return backends

        return await self._later(choose)

    async def accept_backends(self, assignment: RankAssignment, hardware: GroupHardware) -> bool | MorayError:
        """Those of a group that this rank is about to join."""

        def accept() -> bool:
            from moray.doctor.checks import check_nodes
            from moray.engine.setup.preflight import check_newcomers

            check_newcomers(assignment.backends, hardware)
            check_nodes(hardware, assignment.backends, only=self._where.node_id)
            return True

        return await self._later(accept)

    async def read_model(self, assignment: RankAssignment) -> bool | MorayError:
        """Its small files, and whether the placement suits it."""

        def read() -> bool:
            from moray.engine.setup.library_checks import without_weights

            without_weights(assignment).placement(assignment.placement)
            return True

        return await self._later(read)

    async def check_library(self, assignment: RankAssignment, name: str) -> bool | MorayError:
        def check() -> bool:
            from moray.engine.setup.library_checks import check_library

            self._progress("compiling", 0)
            check_library(assignment, name, self._use_device())
            return True

        return await self._later(check)

    async def open_transport(self, assignment: RankAssignment, store: str, timeout: float) -> bool | MorayError:
        """Collective, for a transport that a process can open only once."""

        def connect() -> bool:
            from moray.engine.setup.library_checks import open_transport

            self._progress("connecting", 0)
            self._transport = open_transport(assignment, store, self._use_device(), timeout)
            return True

        return await self._later(connect)

    async def load(self, assignment: RankAssignment) -> RankInventory | MorayError:
        return await self._later(partial(self._load, assignment))

    async def consider(
        self, config: EngineConfig, hardware: GroupHardware
    ) -> tuple[RankInventory, BackendNames] | MorayError:
        """While it serves: the rank's room, and the back ends of such a group or why there can be none."""
        from moray.engine.setup.preflight import choose_backends

        try:
            return await asyncio.to_thread(lambda: (self._worker.inventory(), choose_backends(config, hardware)))
        except MorayError as refusal:
            return refusal

    async def join(
        self, assignment: RankAssignment, term: int, store: str, peers: list[Any]
    ) -> RankInfo | MorayError | None:
        """Answers once the rank serves, or with None if the group broke first."""
        loop = asyncio.get_running_loop()
        joined: asyncio.Future[RankInfo] = loop.create_future()

        def wake_peers(step: int) -> None:
            for peer in peers:
                peer.wake.remote(step)

        def publish(report: Report) -> None:
            if report.outputs:
                loop.call_soon_threadsafe(self._mailboxes.deliver, report)
            else:
                self._mailboxes.load = report.load

        def serve() -> None:
            from moray.comm.group import PeerLost
            from moray.engine.engine import Hooks

            try:
                _share_cores(assignment)
                info, self._doing = self._worker.join(assignment, term, store), None
                loop.call_soon_threadsafe(joined.set_result, info)
                self._worker.serve(Hooks(publish, wake_peers))
            except Exception as error:
                if not isinstance(error, PeerLost) and not self._worker.aborted:
                    raise
                logger.info("the group broke: %s", error)

        self._served = self._later(serve)
        self._later(self._worker.leave)  # at once, so that peers that wait for this rank learn of it
        either: list[asyncio.Future[Any]] = [joined, self._served]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        return joined.result() if joined.done() else self._served.result()

    async def until_stopped(self) -> MorayError | None:
        """Answers when the rank has dropped out of the step loop of the group that it has joined."""
        return await asyncio.shield(self._served)

    async def abort_group(self, term: int) -> None:
        """A rank of that group is lost: stop waiting for it."""
        self._worker.abort_group(term)

    async def leave(self, term: int, broken: bool) -> RankInventory | MorayError:
        """Answers once the rank is out of the group. Unless that is broken, its ranks all stop before one step."""
        if broken:
            self._worker.abort_group(term)
        else:
            self.engine.stop()
        return await self._later(self._worker.inventory)

    async def submit(self, client: str, requests: list[Request]) -> None:
        self._mailboxes.expect(client, [request.id for request in requests])
        if self._trial:
            self._held |= {request.id: request for request in requests if request.id != self._trial[0]}
            requests = [request for request in requests if request.id == self._trial[0]]
        self.engine.submit(requests)

    async def abort(self, ids: list[str]) -> None:
        self._mailboxes.forget(ids)
        self._free(ids)

    async def isolate(self, trial: str) -> bool:
        """Hand all requests back, and for a few seconds run none but the one of this id. Call again to prolong that.

        False while another trial has the rank.
        """
        if self._trial is None:
            self._free(self._mailboxes.drop_all())
        elif self._trial[0] != trial:
            return False
        self._trial = trial, time.monotonic() + TRIAL_SECONDS
        return True

    async def reopen(self, trial: str) -> None:
        if self._trial and self._trial[0] == trial:
            self.engine.submit(list(self._held.values()))
            self._trial, self._held = None, {}

    async def poll(self, client: str) -> Report:
        return await self._mailboxes.poll(client)

    async def wake(self, step: int) -> None:
        self._worker.inbox.wake(step)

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

    async def heartbeat(self, wait: float = 0) -> Heartbeat | MorayError:
        """What the rank is doing in `wait` seconds' time, or why it has failed as soon as it has."""
        await wait_at_most(wait, self._failed)
        if self._failure:
            return self._failure
        if abandoned := self._mailboxes.drop_abandoned():
            self._free(abandoned)
        if self._trial and time.monotonic() > self._trial[1]:
            await self.reopen(self._trial[0])
        return self._heartbeat()

    def _heartbeat(self) -> Heartbeat:
        doing, engine = self._doing, self._worker.engine if hasattr(self, "_worker") else None
        load, totals = (self._mailboxes.load, engine.totals) if engine else (Load(0, 0, 0.0), Totals())
        if doing:
            phase, done, since = doing
            return Heartbeat(phase, time.monotonic() - since, engine.step if engine else 0, done, load, totals)
        step, phase, since = self.engine.phase
        return Heartbeat(phase, time.monotonic() - since, step, 0.0, load, totals, stepping=True)

    def _free(self, ids: list[str]) -> None:
        self.engine.abort([request_id for request_id in ids if self._held.pop(request_id, None) is None])

    def _later(self, job: Callable[[], Result]) -> asyncio.Future[Result | MorayError]:
        """Run `job` on the engine thread, after all earlier ones. An error ends the rank."""
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[Result | MorayError] = loop.create_future()

        def run() -> None:
            try:
                result = self._failure or job()
            except BaseException as error:
                result = self._failure = MorayError(self._explain(error))
                loop.call_soon_threadsafe(self._failed.set)
            loop.call_soon_threadsafe(lambda: None if answer.done() else answer.set_result(result))

        self._jobs.put(run)
        return answer

    def _work(self) -> None:
        while True:
            self._jobs.get()()

    def _survey(self) -> RankHardware:
        self._configure_network()
        from moray.doctor.facts import gather

        return RankHardware(self._where.node_id, self._where.node, self._where.card, gather())

    def _load(self, assignment: RankAssignment) -> RankInventory:
        from moray.engine.worker import Worker

        _share_cores(assignment)
        self._worker = Worker(assignment, self._use_device(), self._progress, self._transport)
        self._progress("waiting for peers", 0)
        return self._worker.inventory()

    def _progress(self, phase: str, done: float) -> None:
        self._doing = (phase, done, time.monotonic())

    def _use_device(self) -> "torch.device":
        """Make it the current one of the engine thread."""
        import torch

        device = torch.device(self._where.device)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        return device

    def _explain(self, error: BaseException) -> str:
        if isinstance(error, MorayError):
            return str(error)
        heartbeat = self._heartbeat()
        if type(error).__name__ == "OutOfMemoryError" and not heartbeat.stepping:
            return f"the GPU ran out of memory while {heartbeat.phase}: use more GPUs, or --quantization"
        logger.error("the engine failed", exc_info=error)
        where = f"step {heartbeat.step}, phase {heartbeat.phase}" if heartbeat.stepping else heartbeat.phase
        return f"{type(error).__name__} ({where}): {str(error).strip().partition(chr(10))[0]}"

    def _card(self) -> int | None:
        """The rank sees every GPU of its node, since peer access needs that, and uses the one that Ray gave it."""
        if self.config.device == "cpu":
            return None
        given, visible = str(ray.get_gpu_ids()[0]), os.environ.get("CUDA_VISIBLE_DEVICES")
        return visible.split(",").index(given) if visible else int(given)

    def _configure_network(self) -> None:
        use_ray_interface()
        if self.config.gpus_per_rank < 1:  # NCCL refuses two ranks on one card of one host
            os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{os.getpid()}"


def _share_cores(assignment: RankAssignment) -> None:
    import torch

    torch.set_num_threads(max(cores() // assignment.node_ranks, 1))
