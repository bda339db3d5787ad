"""What a rank's process does for the controller: it checks its hardware and libraries, loads, joins and serves.

torch is imported inside the methods, so the controller and the ingress can import this module without it.
"""

import logging
import os
import socket
import sys
import time
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import ray

from moray.actors.cluster.connection import cores
from moray.actors.cluster.network import use_ray_interface
from moray.actors.rank.outbox import ActorOutbox
from moray.config.engine import EngineConfig
from moray.engine.progress import Progress
from moray.messages.groups import BackendNames, RankAssignment, RankInventory
from moray.messages.hardware import GroupHardware, RankHardware
from moray.messages.pin import ModelPin
from moray.messages.status import Heartbeat, RankInfo, Totals

if TYPE_CHECKING:
    import torch

    from moray.actors.rank.standby import Standby
    from moray.engine.experts.donation import AskPeers
    from moray.engine.worker import Worker
    from moray.models.registry import StoredModel
    from moray.moe.transports.base import Transport

logger = logging.getLogger(__name__)
CPU_SPINS = "10000"
"""Enough to bridge two operations. At OpenMP's 300,000, threads waste most of a busy machine's time."""


class RankLocation(NamedTuple):
    pid: int
    node: str  # its address
    node_id: str
    card: int | None  # None on CPUs
    machine: str  # several of Ray's nodes may share one

    @property
    def device(self) -> str:
        return "cpu" if self.card is None else f"cuda:{self.card}"


class RankProcess:
    """The methods from `survey` to `serve` run on the engine thread, in the order in which they stand here."""

    def __init__(self, config: EngineConfig, pin: ModelPin | None = None, card: int | None = None) -> None:
        """A standby has no GPU from Ray, and is told its rank's `card`."""
        sys.setswitchinterval(0.0005)  # at Python's 5 ms, each Ray call would wait several times for the engine
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # it warns of every peer without a host name
        if sys.platform == "linux":  # with small pages, most of the time of loading experts goes into page faults
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        if config.device == "cuda":  # or its idle threads would spin on cores that the machine's other processes need
            os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        elif "OMP_WAIT_POLICY" not in os.environ:
            os.environ.setdefault("GOMP_SPINCOUNT", CPU_SPINS)
        self._config, self._pin, self._given_card = config, pin, card
        self._progress = Progress()
        self._transport: Transport | None = None
        self._worker: Worker | None = None
        self._standby: Standby | None = None
        self._joined = False

    @property
    def worker(self) -> "Worker":
        assert self._worker is not None, "the rank has not loaded"
        return self._worker

    @cached_property
    def location(self) -> RankLocation:
        node_id, address = ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()
        return RankLocation(os.getpid(), address, node_id, self._card(), socket.gethostname())

    @cached_property
    def _model(self) -> "StoredModel":
        from moray.models.registry import StoredModel

        return StoredModel(self._config, self._pin)

    def consider(self, config: EngineConfig, hardware: GroupHardware) -> tuple[RankInventory, BackendNames]:
        """From any thread, before a resize. It raises while refusing costs nothing: the group still serves."""
        from moray.engine.setup.preflight import choose_backends

        backends = choose_backends(config, hardware, self._model)
        self._model.files.audit()
        return self.worker.inventory(), backends

    def share_weights(self) -> bytes:
        """From any thread, while it serves: what lets a standby map its weights."""
        from moray.actors.rank.shared_weights import share_weights

        return share_weights(self.worker.loaded, self.worker.device)

    def heartbeat(self) -> Heartbeat:
        """From any thread. The actor adds the load."""
        activity = self._progress.activity
        engine = self._worker.engine if self._worker else None
        if activity:
            step, totals = (engine.step, engine.totals) if engine else (0, Totals())
            return Heartbeat(activity.phase, time.monotonic() - activity.since, step, activity.done, totals=totals)
        assert engine
        phase = engine.phase
        return Heartbeat(phase.name, time.monotonic() - phase.since, phase.step, totals=engine.totals, stepping=True)

    def running(self) -> list[str]:
        """From any thread: the requests in its last step. There are none if its last group broke before it served."""
        engine = self.worker.engine
        return list(engine.scheduler.running) if engine and self._joined else []

    def too_long(self) -> list[str]:
        """From any thread: the requests that its KV cache cannot hold until it has its lent pages back."""
        engine = self._worker.engine if self._worker else None
        return engine.scheduler.too_long if engine else []

    def survey(self) -> RankHardware:
        self._configure_network()
        from moray.doctor.facts import gather

        return RankHardware(self.location.node_id, self.location.node, self.location.card, gather())

    def choose_backends(self, config: EngineConfig, hardware: GroupHardware) -> BackendNames:
        from moray.doctor.checks import check_nodes
        from moray.engine.setup.preflight import choose_backends

        backends = choose_backends(config, hardware, self._model)
        check_nodes(hardware, backends)
        return backends

    def accept_backends(self, assignment: RankAssignment, hardware: GroupHardware) -> bool:
        from moray.doctor.checks import check_newcomers_node
        from moray.engine.setup.preflight import check_newcomers

        check_newcomers(assignment.backends, hardware)
        check_newcomers_node(hardware, assignment.backends, self.location.node_id)
        return True

    def read_model(self, assignment: RankAssignment) -> bool:
        from moray.engine.setup.library_checks import without_weights

        without_weights(assignment, self._model).placement(assignment.placement)
        return True

    def check_library(self, assignment: RankAssignment, name: str) -> bool:
        from moray.engine.setup.library_checks import check_library

        self._progress.begin("compiling")
        check_library(assignment, self._model, name, self._use_device())
        return True

    def open_transport(self, assignment: RankAssignment, store: str, timeout: float) -> bool:
        from moray.engine.setup.library_checks import open_transport

        self._progress.begin("connecting")
        self._transport = open_transport(assignment, self._model, store, self._use_device(), timeout)
        return True

    def stand_by(self, assignment: RankAssignment, shared: bytes) -> bool:
        """In a standby, instead of the checks and of `load`."""
        from moray.actors.rank.standby import Standby

        _share_cores(assignment)
        self._standby = Standby(shared, self._use_device())
        self._standby.warm_up(assignment, self._model)
        self._progress.begin("standing by")
        return True

    def take_over(self, assignment: RankAssignment) -> RankInventory:
        """The rank for which it stood by has been told to end."""
        from moray.engine.worker import Worker

        assert self._standby and assignment.pin
        self._progress.begin("taking over")
        self._progress.forget()
        self._model.files.pin.merge(assignment.pin, self.location.node)
        loaded, self._standby = self._standby.claim(), None
        self._worker = Worker(assignment, self._model, self._use_device(), self._progress, loaded=loaded)
        self._progress.begin("waiting for peers")
        return self._worker.inventory()

    def load(self, assignment: RankAssignment, peers: "AskPeers | None" = None) -> RankInventory:
        from moray.engine.worker import Worker

        _share_cores(assignment)
        device, transport, self._transport = self._use_device(), self._transport, None
        self._worker = Worker(assignment, self._model, device, self._progress, transport, peers=peers)
        self._progress.begin("waiting for peers")
        return self._worker.inventory()._replace(pin=self._model.files.pin)

    def join(self, assignment: RankAssignment, generation: int, store: str) -> RankInfo | None:
        """None if the group broke first."""
        self._joined = False
        if assignment.pin:
            self._model.files.pin.merge(assignment.pin, self.location.node)
        try:
            _share_cores(assignment)
            info = self.worker.join(assignment, generation, store)
        except Exception as error:
            self._raise_unless_group_broke(error)
            return None
        self._joined = True
        more = {"model_context": self._model.spec.max_length, "forming_seconds": self._progress.finish()}
        return info._replace(summary=info.summary | more)

    def serve(self, outbox: ActorOutbox) -> None:
        """The step loop, until the group stops or breaks. It returns at once if `join` did not succeed."""
        if not self._joined:
            return
        try:
            self.worker.serve(outbox)
        except Exception as error:
            self._raise_unless_group_broke(error)
            outbox.interrupt(self.running())

    def _raise_unless_group_broke(self, error: Exception) -> None:
        """A lost peer is no failure of this rank."""
        from moray.comm.group import PeerLost

        if not isinstance(error, PeerLost) and not self.worker.aborted:
            raise error
        logger.debug("the group broke: %s", error)

    def _use_device(self) -> "torch.device":
        """Make it the current one of the engine thread."""
        import torch

        device = torch.device(self.location.device)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        return device

    def _card(self) -> int | None:
        """The rank sees every GPU of its node, since peer access needs that, and uses the one that Ray gave it."""
        if self._config.device == "cpu":
            return None
        if self._given_card is not None:
            return self._given_card
        given, visible = str(ray.get_gpu_ids()[0]), os.environ.get("CUDA_VISIBLE_DEVICES")
        return visible.split(",").index(given) if visible else int(given)

    def _configure_network(self) -> None:
        use_ray_interface()
        if self._config.gpus_per_rank < 1:  # NCCL refuses two ranks on one card of one host
            os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{os.getpid()}"


def _share_cores(assignment: RankAssignment) -> None:
    import torch

    torch.set_num_threads(max(cores() // assignment.node_ranks, 1))
