"""The actor of one rank: every call that the ingress, the controller and the other ranks can make to it.

The calls run on an event loop. They start a job on the engine thread, or post a message to the engine's inbox.
"""

import asyncio
import os
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from moray import logs
from moray.actors.cluster.ownership import end_with_lease
from moray.actors.cluster.reaper import PRIVATE_FOLDER
from moray.actors.rank.donors import Donors, PeerReader
from moray.actors.rank.engine_thread import EngineThread
from moray.actors.rank.isolation import Isolation
from moray.actors.rank.mailboxes import Mailboxes
from moray.actors.rank.outbox import ActorOutbox
from moray.actors.rank.probe import PROBE_CLIENT, probe_failure, probe_requests
from moray.actors.rank.process import RankLocation, RankProcess
from moray.actors.rank.profiler import RankProfile, import_profiler
from moray.actors.rank.record import Membership, RankRecord
from moray.actors.waiting import wait_at_most
from moray.config.engine import EngineConfig
from moray.config.observability import LoggingConfig, ProfilerConfig
from moray.engine.inbox import (
    Abort,
    Inbox,
    Inspect,
    ProposeMigration,
    Query,
    ReadExpertLoad,
    ReadMoverState,
    Stop,
    Submit,
)
from moray.eplb.migration import Migration, MoverState
from moray.errors import MorayError
from moray.messages.groups import BackendNames, ExpertPiece, RankAssignment, RankInventory
from moray.messages.hardware import GroupHardware, RankHardware
from moray.messages.pin import ModelPin
from moray.messages.requests import Output, Request
from moray.messages.status import Heartbeat, RankInfo, Report

if TYPE_CHECKING:
    from moray.engine.engine import Engine


class RankActor:
    """A method that the controller calls returns a MorayError rather than raise it, which Ray would log."""

    def __init__(
        self,
        config: EngineConfig,
        pin: ModelPin | None = None,
        log: LoggingConfig | None = None,
        deployment: str | None = None,
        card: int | None = None,
    ) -> None:
        if log:
            logs.configure(log, "rank")
        if deployment:
            end_with_lease(deployment)
        self._process = RankProcess(config, pin, card)
        self._record = RankRecord(self._process.location)
        self._thread = EngineThread(self._process)
        self._mailboxes = Mailboxes()
        self._isolation: Isolation | None = None
        self._profile: RankProfile | None = None

    # Requests, from the ingress.

    async def submit(self, client: str, requests: list[Request]) -> None:
        self._mailboxes.expect(client, [request.id for request in requests])
        if self._isolation:
            requests = self._isolation.admit(requests)
        self._inbox.post(Submit(requests))

    async def poll(self, client: str) -> Report:
        return await self._mailboxes.poll(client)

    async def abort(self, ids: list[str]) -> None:
        self._mailboxes.forget(ids)
        self._free(ids)

    async def isolate(self, trial: str) -> bool:
        """Hand all requests back, and for a few seconds run none but this trial's. Call again to prolong that.

        False while the rank is kept for another trial.
        """
        if self._isolation is None:
            self._free(self._mailboxes.drop_all())
            self._isolation = Isolation(trial)
        elif self._isolation.trial != trial:
            return False
        self._isolation.prolong()
        return True

    async def reopen(self, trial: str) -> None:
        """End this trial, and run the requests that were held meanwhile."""
        if self._isolation and self._isolation.trial == trial:
            self._inbox.post(Submit(list(self._isolation.held.values())))
            self._isolation = None

    # Starting, from the controller.

    async def location(self) -> RankLocation:
        return self._process.location

    async def survey(self) -> RankHardware | MorayError:
        hardware = await self._thread.run(self._process.survey)
        if not isinstance(hardware, MorayError):
            self._record.hardware = hardware
        return hardware

    async def choose_backends(self, config: EngineConfig, hardware: GroupHardware) -> BackendNames | MorayError:
        """For the whole group. The controller would do it itself, but it imports no torch."""
        return await self._thread.run(self._process.choose_backends, config, hardware)

    async def accept_backends(self, assignment: RankAssignment, hardware: GroupHardware) -> bool | MorayError:
        """Check that this rank can run the back ends of the group that it is about to join."""
        return await self._thread.run(self._process.accept_backends, assignment, hardware)

    async def read_model(self, assignment: RankAssignment) -> bool | MorayError:
        """Check the model's small files, and that the placement suits it."""
        return await self._thread.run(self._process.read_model, assignment)

    async def check_library(self, assignment: RankAssignment, name: str) -> bool | MorayError:
        return await self._thread.run(self._process.check_library, assignment, name)

    async def open_transport(self, assignment: RankAssignment, store: str, timeout: float) -> bool | MorayError:
        """Collective, for a transport that a process can open only once."""
        return await self._thread.run(self._process.open_transport, assignment, store, timeout)

    async def load(self, assignment: RankAssignment, donors: Donors | None = None) -> RankInventory | MorayError:
        ask = PeerReader(donors).ask if donors else None
        return self._remember(await self._thread.run(self._process.load, assignment, ask))

    # Its standby, from the controller. The last two are calls to that.

    async def share_weights(self) -> bytes | MorayError:
        try:
            return await asyncio.to_thread(self._process.share_weights)
        except Exception as error:  # whatever the driver or pickle raises, the rank serves on
            return MorayError(f"its weights cannot be shared: {error!r}")

    async def stand_by(self, assignment: RankAssignment, shared: bytes) -> bool | MorayError:
        return await self._thread.run(self._process.stand_by, assignment, shared)

    async def take_over(self, assignment: RankAssignment) -> RankInventory | MorayError:
        return self._remember(await self._thread.run(self._process.take_over, assignment))

    # Joining and leaving groups, from the controller.

    async def host_store(self) -> str:
        """Open a new rendezvous store for the group, and say where it is."""
        if private := os.environ.get(PRIVATE_FOLDER):  # torch's TCP store would ask DNS for the names of its peers
            return f"{private}/store-{uuid.uuid4().hex}"
        self._store, location = await asyncio.to_thread(_host_store, self._process.location.node)
        return location

    async def join(
        self, assignment: RankAssignment, membership: Membership, store: str, peers: list[Any]
    ) -> RankInfo | MorayError | None:
        """Answers once the rank serves, or with None if the group broke first."""
        record = self._record
        record.membership, record.assignment, record.serving = membership, replace(assignment, pin=None), False
        self._hear_of(membership.generation)
        joined = self._thread.run(self._process.join, assignment, membership.generation, store)
        self._served = self._thread.run(self._process.serve, ActorOutbox(self._mailboxes, peers))
        self._thread.run(self._process.worker.leave)  # unasked, so that peers that wait for this rank learn of it
        info = await joined
        if isinstance(info, RankInfo):
            record.info, record.serving = info, True
        return info

    async def probe(self, vocab_size: int) -> bool | MorayError:
        """Once it has joined: check that the model gives a token."""
        requests = probe_requests(vocab_size)
        await self.submit(PROBE_CLIENT, requests)
        outputs: list[Output] = []
        while len(outputs) < len(requests):
            report = await self.poll(PROBE_CLIENT)
            outputs += report.outputs
            if report.dropped:  # this loop has stalled for so long that it was taken for a client that had left
                await self.submit(PROBE_CLIENT, [request for request in requests if request.id in report.dropped])
        failure = probe_failure(outputs)
        return MorayError(failure) if failure else True

    async def until_stopped(self) -> MorayError | None:
        """Answers when the rank has dropped out of the step loop of the group that it has joined."""
        return await asyncio.shield(self._served)

    async def abort_group(self, generation: int) -> None:
        """A rank of that group is lost: stop waiting for it."""
        self._hear_of(generation)
        self._process.worker.abort_group(generation)

    async def announce_end(self) -> None:
        """Tell the clients what was running. This does not wait for the engine, whose device may never return."""
        await self._mailboxes.announce_end(self._process.running())

    async def leave(self, generation: int, broken: bool) -> RankInventory | MorayError:
        """Answers once the rank is out of the group. Unless that is broken, its ranks all stop before one step."""
        self._hear_of(generation)
        if broken:
            self._process.worker.abort_group(generation)
        else:
            self._inbox.post(Stop())
        return self._remember(await self._thread.run(self._process.worker.inventory))

    async def consider(
        self, config: EngineConfig, hardware: GroupHardware
    ) -> tuple[RankInventory, BackendNames] | MorayError:
        """Before a resize, while it serves: the rank's room, and the new size's back ends or why there can be none."""
        try:
            return await asyncio.to_thread(self._process.consider, config, hardware)
        except MorayError as refusal:
            return refusal

    async def record(self) -> RankRecord:
        """For the successor of a lost controller."""
        serving = self._record.serving and not self._served.done()
        return replace(self._record, serving=serving, profiling=self._profile is not None)

    async def heartbeat(self, wait: float = 0) -> Heartbeat | MorayError:
        """What the rank is doing in `wait` seconds' time, or why it has failed as soon as it has."""
        await wait_at_most(wait, self._thread.failed)
        if self._thread.failure:
            return self._thread.failure
        if dropped := self._mailboxes.drop_abandoned() + self._mailboxes.drop(self._process.too_long()):
            self._free(dropped)
        if self._isolation and self._isolation.expired:
            await self.reopen(self._isolation.trial)
        return self._process.heartbeat()._replace(load=self._mailboxes.load)

    # Expert load balancing, from the controller's balancer.

    async def read_expert_load(self) -> tuple[int, NDArray[np.int64] | None]:
        """The step's number, and the routers' counts `[layers, experts]`. If those are None, ask again."""
        answer: tuple[int, NDArray[np.int64] | None] = await self._ask(ReadExpertLoad())
        return answer

    async def read_mover_state(self) -> MoverState:
        state: MoverState = await self._ask(ReadMoverState())
        return state

    async def propose_migration(self, migration: Migration) -> None:
        """It begins once every rank of the group has it."""
        await self._ask(ProposeMigration(migration))

    # Profiling, from the controller.

    async def start_profile(self, config: ProfilerConfig, rank: int) -> MorayError | None:
        try:
            await asyncio.to_thread(import_profiler)
            self._profile = await self.on_engine(lambda _: RankProfile(config, rank))
        except Exception as error:  # whatever torch raises, the rank serves on
            return MorayError(str(error))
        return None

    async def stop_profile(self, write: bool) -> str | MorayError | None:
        """The trace's path, if it is to be written."""
        profile, self._profile = self._profile, None
        assert profile
        try:
            await self.on_engine(lambda _: profile.stop())
            return await asyncio.to_thread(profile.write) if write else None
        except Exception as error:
            return MorayError(str(error))

    # From the other ranks, and from tests.

    async def wake(self, step: int) -> None:
        self._inbox.wake(step)

    async def give(self, piece: ExpertPiece) -> NDArray[np.uint8] | None:
        """To a rank that is loading."""
        worker = self._process.worker
        given = await self.on_engine(lambda _: worker.give(piece))
        return await asyncio.to_thread(worker.fetch, given) if given else None

    async def on_engine(self, function: Callable[["Engine"], Any]) -> Any:
        """Run `function` on the engine thread between two steps. It must issue no collective."""
        return await self._ask(Inspect(function))

    @property
    def _inbox(self) -> Inbox:
        return self._process.worker.inbox

    async def _ask(self, query: Query) -> Any:
        self._inbox.post(query)
        return await asyncio.shield(asyncio.wrap_future(query.reply))  # the engine cannot answer a cancelled future

    def _hear_of(self, generation: int) -> None:
        self._record.latest_generation = max(self._record.latest_generation, generation)

    def _remember(self, inventory: RankInventory | MorayError) -> RankInventory | MorayError:
        if not isinstance(inventory, MorayError):
            self._record.inventory = inventory._replace(pin=None)
        return inventory

    def _free(self, ids: list[str]) -> None:
        if self._isolation:
            ids = self._isolation.drop(ids)
        self._inbox.post(Abort(ids))


def _host_store(address: str) -> tuple[Any, str]:
    from moray.comm.group import host_store  # it imports torch

    return host_store(address)
