"""One expert group, which is steered towards a size and a placement whatever happens to its ranks.

Starting, losing a rank, taking in its replacement and resizing are all the same move: the ranks leave their group,
and those that have loaded form a new one around a new placement.
"""

import asyncio
import logging
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, NoReturn

import numpy as np

from moray.actors.backend_selector import BackendSelector
from moray.actors.balancer import Balancer
from moray.actors.history import History
from moray.actors.rank_handle import RankHandle
from moray.actors.rank_pool import RankPool, SharedState
from moray.config.engine import EngineConfig
from moray.eplb.placement import Placement, spread
from moray.eplb.planner import plan_placement
from moray.errors import MorayError
from moray.messages.groups import BackendNames, GroupLayout, RankAssignment, RankInventory
from moray.messages.status import Fault, RankInfo, State, describe_backends, describe_passed_over

logger = logging.getLogger(__name__)
LONGEST_BACKOFF_SECONDS = 30.0
ROLL_CALL_SECONDS = 3.0


@dataclass
class _Term:
    """Ranks that are in one group, or on their way into it."""

    number: int
    members: list[RankHandle]
    whole: bool
    broken: asyncio.Event = field(default_factory=asyncio.Event)
    tasks: list[asyncio.Task[Any]] = field(default_factory=list)
    serves: bool = False


class ExpertGroup:
    def __init__(
        self, config: EngineConfig, first_rank: int, layout: GroupLayout, shared: SharedState, balancer: Balancer
    ) -> None:
        self.config, self.pool, self.balancer = config, RankPool(config, first_rank, shared, self._lose), balancer
        self.state: State = "loading"
        self.info: RankInfo | None = None
        self.checks = False
        """Whether the next rank to load is to look at every tensor of the checkpoint first."""
        self.history = History()
        self._layout, self._shared, self._terms = layout, shared, count()
        self._selector = BackendSelector(config)
        self._term: _Term | None = None
        self._recruiting: asyncio.Task[None] | None = None
        self._loading: set[asyncio.Task[None]] = set()
        self._outcome: asyncio.Future[MorayError | None] = asyncio.get_running_loop().create_future()
        """Of the start, and later of the latest resizing."""
        self._resizing = self._unexplained = self._restart = False
        self._backoff = 0.0
        self._news = asyncio.Event()

    @property
    def layout(self) -> GroupLayout:
        """With the balancer's work on the whole group."""
        term = self._term
        if term and term.serves and term.whole and len(term.members) == self._layout.size:
            return replace(self._layout, placement=self.balancer.placement)
        return self._layout

    @property
    def holders(self) -> list[RankHandle]:
        """The ranks that have requests, or can be given some once the group serves."""
        return [member for member in self.pool.ready(self._layout.size) if member.has_served]

    async def run(self) -> NoReturn:
        """Until it is cancelled. While the state is `loading`, it raises the first fault instead of mending it."""
        try:
            while True:
                self._news.clear()
                term = self._term
                if self.state == "loading" and self._outcome.done() and (error := self._outcome.result()):
                    raise error
                if self._restart:
                    self._release()
                    self._pause()
                elif term and term.broken.is_set():
                    await self._dissolve(term)
                elif plan := self._plan():
                    await (self._dissolve(term) if term else self._form(*plan))
                else:
                    self._staff()
                    await self._news.wait()
        finally:
            self._release()
            await self.pool.vacated()

    async def resize(self, size: int) -> None:
        """Returns once the group serves at that size. If it raises, the group keeps or regains its old one."""
        term, old = self._term, self.layout
        if not (term and term.serves and term.whole and self.state == "serving"):
            raise MorayError("the group is recovering; try again when it has all its ranks")
        assert old.placement is not None and old.backends
        self._outcome = asyncio.get_running_loop().create_future()
        config, hardware = self.config.for_group(size), self._selector.hardware(term.members)
        likely = hardware.resized(config)
        asked = (member.handle.consider.remote(config, likely) for member in term.members[:size])
        answers: list[Any] = await asyncio.gather(*asked, return_exceptions=True)
        for answer in answers:
            if isinstance(answer, BaseException):
                raise answer if isinstance(answer, MorayError) else MorayError("a rank was lost meanwhile")
        inventories, best = [inventory for inventory, _ in answers], answers[0][1]
        table = spread(old.placement, size, self.config.eplb_config.num_redundant_experts)
        restart = not (old.backends.reformable and best.reformable and self._have_room(inventories, table.shape[2]))
        backends = None if restart else old.backends._replace(transport=best.transport, passed_over=best.passed_over)
        if restart:
            await self.pool.check_room(size)
        if self._outcome.done() or self._term is not term:
            raise MorayError("a rank was lost meanwhile")
        self._layout, self._restart, self._resizing, self._backoff = (
            GroupLayout(size, table, backends),
            restart,
            True,
            0.0,
        )
        try:
            self._tell()
            if error := await asyncio.shield(self._outcome):
                self._layout, self._restart, self._backoff = old, restart, 0.0
                self._stop_recruiting()
                raise error
        finally:
            self._resizing = False
            self._tell()

    async def status(self) -> dict[str, Any]:
        members = [member for _, member in sorted(self.pool.members.items())]
        await asyncio.gather(*(member.refresh(1.0) for member in members))
        ranks = [
            {"rank": m.rank, "pid": m.where.pid, "node": m.where.node, "device": m.where.device}
            | {"state": self.state if m.has_served else "loading"}
            | {
                "phase": m.heartbeat.phase,
                "progress": m.heartbeat.done,
                "step": m.heartbeat.step,
                **m.heartbeat.load._asdict(),
            }
            | m.heartbeat.totals._asdict()
            for m in members
            if not m.gone
        ]
        history = self.history.status()
        summary = self.info.summary if self.info else {}
        placement = {"placement_version": self.balancer.version, "eplb": self.balancer.status()}
        return {"state": self.state, "size": self._layout.size, **summary, **history, "ranks": ranks, **placement}

    def _tell(self) -> None:
        self._news.set()
        self._shared.changed()

    # What to do next.

    def _plan(self) -> tuple[list[RankHandle], Placement] | None:
        """The group that should be formed now, if it is not the present one."""
        term, layout, ready = self._term, self._layout, self.pool.ready(self._layout.size)
        if not ready or (term and term.members == ready):
            return None
        assert layout.placement is not None
        if len(ready) == layout.size:
            return ready, layout.placement
        if self.state == "loading" or self._resizing or not self._reformable:
            return None
        if len(ready) < len(self.pool.members) and (term or not any(member.has_served for member in ready)):
            return None  # more are loading, and those that have loaded are needed by no stream
        inventories = [member.inventory for member in ready if member.inventory]
        layers, experts = len(layout.placement), int(layout.placement.max()) + 1
        slots = max(layout.placement.shape[2], -(-experts // len(ready)))
        if not self._have_room(inventories, slots):
            return None
        table = np.full((layers, len(ready), slots), -1)
        for row, (member, inventory) in enumerate(zip(ready, inventories, strict=True)):
            held = (
                inventory.experts
                if inventory.experts.shape[1] <= slots
                else layout.placement[:, self.pool.place(member)]
            )
            table[:, row, : held.shape[1]] = held
        return ready, plan_placement(np.zeros((layers, experts)), table)  # with no load, only what is missing moves

    def _have_room(self, inventories: list[RankInventory], slots: int) -> bool:
        assert self._layout.placement is not None
        most, added = self.config.max_takeover_bytes, slots - self._layout.placement.shape[2]
        return all(one.has_room(slots) and (most is None or added * one.slot_bytes <= most) for one in inventories)

    # Forming and dissolving.

    async def _form(self, members: list[RankHandle], table: Placement) -> None:
        backends = self._layout.backends
        assert backends
        term = self._term = _Term(next(self._terms), members, len(members) == self._layout.size)
        self._kill_surplus()
        config = self.config.for_group(len(members))
        store = await members[0].ask(members[0].handle.host_store.remote(), config.startup_timeout)
        if term.broken.is_set():
            return
        joins = []
        for rank, member in enumerate(members):
            peers = [peer.handle for peer in members if peer is not member]
            node_ranks = self.pool.node_ranks(member, whole=term.whole)
            assignment = RankAssignment(config, rank, backends, table, node_ranks, committed=self.state != "loading")
            joins.append(self._join(term, member, member.handle.join.remote(assignment, term.number, store, peers)))
        joining, breaking = asyncio.gather(*joins), asyncio.create_task(term.broken.wait())
        term.tasks += [breaking]
        either: list[asyncio.Future[Any]] = [joining, breaking]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not term.broken.is_set():
            self._serve(term, joining.result())

    async def _join(self, term: _Term, member: RankHandle, call: Any) -> RankInfo | None:
        async def watch() -> None:
            await member.ask(member.handle.until_stopped.remote(), None)
            self._break(term)

        info: RankInfo | None = await member.ask(call, self.config.startup_timeout)
        if info is None:
            self._break(term)
        elif not term.broken.is_set():
            term.tasks.append(asyncio.create_task(watch()))
        return info

    def _serve(self, term: _Term, infos: list[Any]) -> None:
        before, self.info, term.serves = self.info, min(infos, key=lambda info: info.model.max_model_len), True
        assert self.info
        kernels = describe_backends(self.info.summary)
        if self.config.device == "cuda" and not (before and describe_backends(before.summary) == kernels):
            logger.warning("%s runs %s", self._name, kernels)
        self.balancer.attach(self.info.placement, {m.rank: (m.handle, m.where.node_id) for m in term.members})
        term.tasks.append(asyncio.create_task(self.balancer.run()))
        for member in term.members:
            member.has_served = True
        if self.state != "loading":
            paused = f" again after {self.history.resume(self._resizing):.1f} s" if self.state == "recovering" else ""
            logger.warning("%s serves%s, on %d of %d ranks", self._name, paused, len(infos), self._layout.size)
        if term.whole:
            self._backoff = 0.0
            if len(infos) == self._layout.size and not self._outcome.done():
                self._outcome.set_result(None)
        self.state = "serving"
        self._tell()

    async def _dissolve(self, term: _Term) -> None:
        """Every rank leaves the group or is lost. The survivors keep their experts, caches and requests."""
        self._end(term)
        if not self._reformable:
            await self._roll_call(term.members)
            self._restart = True
            return
        await asyncio.gather(*(self._leave(term, member) for member in term.members if not member.gone))
        self._term = None
        if any(member.gone for member in term.members):
            self._unexplained = False
        elif term.broken.is_set():  # if a rank is slow rather than lost, it would only happen again
            self._restart, self._unexplained = self._unexplained, not self._unexplained
            self._fail(f"{self._name} broke, though no rank has failed", again=False)

    async def _leave(self, term: _Term, member: RankHandle) -> None:
        """A rank that waits for a silent peer gives up at the step deadline, so it gets a little longer than that."""
        call = member.handle.leave.remote(term.number, term.broken.is_set())
        member.inventory = await member.ask(call, 1.5 * self.config.step_timeout + ROLL_CALL_SECONDS)

    async def _roll_call(self, members: list[RankHandle]) -> None:
        """Before all are ended, so that the log names the rank that was at fault and not only those that noticed."""
        if not any(member.gone for member in members):
            answers = await asyncio.gather(*(member.refresh(ROLL_CALL_SECONDS) for member in members))
            for member in (member for member, answered in zip(members, answers, strict=True) if not answered):
                member.give_up()

    def _end(self, term: _Term) -> None:
        self._layout = self.layout
        for task in term.tasks:
            task.cancel()
        if term.serves:
            self.balancer.detach()
        term.serves = False

    def _release(self) -> None:
        """End every rank."""
        if self._term:
            self._end(self._term)
        self._stop_recruiting()
        self._selector.cancel()
        self._term, self._restart = None, False
        self.pool.kill(list(self.pool.members.values()))

    # Faults.

    def _lose(self, member: RankHandle, fault: Fault, what: str) -> None:
        if reason := self._selector.blame(fault, what):
            logger.warning("%s. Choosing again, with new ranks", reason)
            self._release()
            self._tell()
            return
        self.history.record(fault)
        seen = f"last seen in step {fault.step}, phase {fault.phase}"
        if fault.cause != "failed":
            self._fail(f"rank {fault.rank} {what}, {seen}", again=not member.has_served)
        elif self.state == "loading":
            self._fail(what, again=True)
        else:
            self._fail(f"rank {fault.rank} failed, {seen}: {what}", again=not member.has_served)
        self.pool.kill([member])
        if self._term and any(one.gone for one in self._term.members):
            self._break(self._term)
        elif self._term is None and not self._reformable:
            self._restart = True  # such a transport may want a node's ranks to be consecutive
        self._tell()

    def _fail(self, message: str, *, again: bool) -> None:
        """`again` says that trying at once would be likely to fail too."""
        self.history.last_failure = message
        if self.state != "loading":
            logger.warning("%s", message)
        if again:
            self._backoff = min(2 * self._backoff + 0.5, LONGEST_BACKOFF_SECONDS)
        if not self._outcome.done():
            self._outcome.set_result(MorayError(message))

    def _break(self, term: _Term) -> None:
        if term is self._term and not term.broken.is_set():
            term.broken.set()
            for member in term.members if self._reformable else ():
                if not member.gone:  # it may be waiting for a peer that will never come
                    member.handle.abort_group.remote(term.number)
            self._pause()

    def _pause(self) -> None:
        if self.state == "serving":
            self.state = "recovering"
            self.history.pause()
        self._tell()

    # Finding ranks. It begins only when the survivors serve, since a loading rank would slow them down.

    def _staff(self) -> None:
        self._kill_surplus()
        if self.pool.missing(self._layout.size) and not self._recruiting:
            self._recruiting = asyncio.create_task(self._recruit(self._layout))

    def _stop_recruiting(self) -> None:
        if self._recruiting:
            self._recruiting.cancel()
        self._recruiting = None

    def _kill_surplus(self) -> None:
        inside = self._term.members if self._term else []
        self.pool.kill([m for place, m in self.pool.members.items() if place >= self._layout.size and m not in inside])

    async def _recruit(self, layout: GroupLayout) -> None:
        if self._term is None and self.holders:
            logger.warning("%s has no room for the lost experts, and waits for a new rank", self._name)
        await asyncio.sleep(self._backoff)
        try:
            some = self.state != "loading" and not self._resizing and self._reformable
            members = await self.pool.spawn(layout.size, some=some)
            if len(members) == layout.size:  # with no earlier rank to match, they choose for the nodes that they have
                self._layout = replace(self._layout, backends=None)
                starts = [self._start(members, layout)]
            else:
                starts = [self._admit(member, layout) for member in members]
            for task in map(asyncio.create_task, starts):
                self._loading.add(task)
                task.add_done_callback(self._loading.discard)
        except Exception as error:  # whatever Ray raises, the remedy is to try again
            self._fail(str(error) or repr(error), again=True)
        self._recruiting = None
        self._tell()

    async def _start(self, members: list[RankHandle], layout: GroupLayout) -> None:
        backends = await self._selector.select(
            members, lambda member, names: self._first_assignment(member, layout, names)
        )
        if backends is None or any(member.gone for member in members):
            return
        self._layout = replace(self._layout, backends=backends)
        for line in describe_passed_over(backends.passed_over):
            logger.warning("%s %s", self._name, line)
        await asyncio.gather(
            *(self._load(member, self._first_assignment(member, layout, backends)) for member in members)
        )

    async def _admit(self, member: RankHandle, layout: GroupLayout) -> None:
        assert layout.backends
        assignment = self._first_assignment(member, layout, layout.backends)
        if await self._selector.admit(member, list(self.pool.members.values()), assignment):
            await self._load(member, assignment)

    async def _load(self, member: RankHandle, assignment: RankAssignment) -> None:
        assignment, self.checks = replace(assignment, checks=self.checks), False
        seconds = None if self.state == "loading" else self.config.startup_timeout  # a first start may have to download
        member.inventory = inventory = await member.ask(member.handle.load.remote(assignment), seconds)
        if inventory and self._layout.placement is None:
            self._layout = replace(self._layout, placement=inventory.placement)
        self._news.set()

    def _first_assignment(self, member: RankHandle, layout: GroupLayout, backends: BackendNames) -> RankAssignment:
        """Its place in the whole group."""
        config, node_ranks = self.config.for_group(layout.size), self.pool.node_ranks(member, whole=True)
        return RankAssignment(config, self.pool.place(member), backends, layout.placement, node_ranks)

    @property
    def _reformable(self) -> bool:
        return self._layout.backends is not None and self._layout.backends.reformable

    @property
    def _name(self) -> str:
        return f"the group of ranks {self.pool.first_rank} to {self.pool.first_rank + self._layout.size - 1}"
