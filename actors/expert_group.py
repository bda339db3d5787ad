"""One expert group, which is steered towards a size and a placement whatever happens to its ranks.

Starting, losing a rank, taking in its replacement and resizing are all the same move: the ranks leave their group,
and those that have loaded form its next generation around a new placement. `ExpertGroup.run` is the loop that does so.
"""

import asyncio
import logging
from dataclasses import replace
from itertools import count
from typing import Any, NoReturn

from moray.actors.autoscaling.policy import GroupLoad
from moray.actors.balancer import Balancer
from moray.actors.group.adoption import Orphan
from moray.actors.group.backend_selector import BackendSelector
from moray.actors.group.generation import Generation
from moray.actors.group.layouts import Takeover, plan_resize, plan_takeover
from moray.actors.group.standbys import keep_standby
from moray.actors.history import History
from moray.actors.rank.donors import Donors
from moray.actors.rank.record import Membership
from moray.actors.rank_handle import RankHandle
from moray.actors.rank_pool import RankPool, SharedState
from moray.config.engine import EngineConfig
from moray.errors import ModelChanged, MorayError
from moray.messages.groups import GroupLayout, RankAssignment
from moray.messages.status import Fault, RankInfo, State, describe_backends, describe_passed_over

logger = logging.getLogger(__name__)
LONGEST_BACKOFF_SECONDS = 30.0


class ExpertGroup:
    def __init__(
        self, config: EngineConfig, first_rank: int, layout: GroupLayout, shared: SharedState, balancer: Balancer
    ) -> None:
        self.config, self.balancer = config, balancer
        self.pool = RankPool(config, first_rank, shared, self)
        self.state: State = "loading"
        self.info: RankInfo | None = None
        self.checks = False
        """Whether the next rank to load is to look at every tensor of the checkpoint first."""
        self.refusal: str | None = None
        """Names the changed file of the model that keeps the group from having all its ranks."""
        self.history = History()
        self.generation_name = ""
        """Of the generation that serves, or served last."""
        self._layout, self._shared = layout, shared
        self._generation_numbers = count()
        self._selector = BackendSelector(config, self.pool)
        self._generation: Generation | None = None
        self._spawning: asyncio.Task[None] | None = None
        self._loading: set[asyncio.Task[None]] = set()
        self._outcome: asyncio.Future[MorayError | None] = asyncio.get_running_loop().create_future()
        """Of the start, and later of the latest resizing."""
        self._resizing = False
        self._restart = False  # every rank is to be killed and replaced
        self._opened = False  # the ranks' processes have opened the group's own transport
        self._unexplained = False  # the last generation broke although no rank was lost
        self._backoff = 0.0  # seconds to wait before spawning ranks
        self._news = asyncio.Event()  # wakes `run`

    @property
    def layout(self) -> GroupLayout:
        """While the whole group serves, its placement is the balancer's latest."""
        generation = self._generation
        if generation and generation.serving and generation.whole and len(generation.ranks) == self._layout.size:
            return replace(self._layout, placement=self.balancer.placement)
        return self._layout

    @property
    def holders(self) -> list[RankHandle]:
        """The ranks that have requests, or can be given some once the group serves."""
        return [rank for rank in self.pool.ready(self._layout.size) if rank.has_served]

    @property
    def whole(self) -> bool:
        """It serves, with all its ranks."""
        return self.state == "serving" and len(self.holders) == self._layout.size

    @property
    def load(self) -> GroupLoad:
        """As of the ranks' last heartbeats."""
        tp_size = self.config.tensor_parallel_size
        loads = [rank.heartbeat.load for rank in self.holders if rank.rank % tp_size == 0]
        replicas = self._layout.size // tp_size
        return GroupLoad(
            running=sum(load.running for load in loads) / replicas,
            waiting=sum(load.waiting for load in loads) / replicas,
            kv_usage=sum(load.kv_usage for load in loads) / replicas,
            whole=self.whole,
        )

    async def run(self) -> NoReturn:
        """Until it is cancelled. While the state is `loading`, it raises the first fault instead of recovering."""
        try:
            while True:
                self._news.clear()
                generation = self._generation
                if self.state == "loading" and self._outcome.done() and (error := self._outcome.result()):
                    raise error
                if self._restart:
                    self._kill_all()
                    self._pause()
                elif generation and generation.broken.is_set():
                    await self._dissolve(generation)
                elif plan := self._plan():
                    if generation:
                        await self._dissolve(generation)
                    else:
                        await self._form(*plan)
                else:
                    self._match_size()
                    await self._news.wait()
        finally:
            self._kill_all()
            await self.pool.vacated()

    def adopt(self, orphans: list[Orphan]) -> None:
        """Before `run`: go on with the ranks that a lost controller has left, which may be none."""
        ranks = [self.pool.adopt(orphan) for orphan in orphans]
        records = [orphan.record for orphan in orphans]
        latest = max((record.latest_generation for record in records), default=-1)
        self._generation_numbers = count(latest + 1)
        self.state = "serving"
        if ranks:
            assert records[0].assignment
            self._layout = replace(self._layout, backends=records[0].assignment.backends)
            self._opened = any(record.assignment and not record.assignment.short for record in records)
            generation = self._generation = Generation(latest, ranks, whole=len(ranks) == self._layout.size)
            newest = max(orphans, key=lambda orphan: orphan.membership.generation)
            generation.name = newest.membership.generation_name
            infos = [record.info for record in records if record.info]
            in_step = all(orphan.record.serving and orphan.membership.generation == latest for orphan in orphans)
            if in_step and infos[0].placement.shape[1] == len(ranks):
                generation.tasks += [asyncio.create_task(self._break_when_stopped(generation, rank)) for rank in ranks]
                self._serve(generation, infos, inherited=True)
                return
            self.info, self.generation_name = next(iter(infos), None), generation.name
            generation.inherited_broken = True
            self._break(generation)
        self.history.last_failure = "the controller was lost, and the group did not serve on"
        self._pause()

    async def resize(self, size: int) -> None:
        """Returns once the group serves at that size. If it raises, the group keeps or regains its old one."""
        generation, old = self._generation, self.layout
        if not (generation and generation.serving and generation.whole and self.state == "serving"):
            raise MorayError("the group is recovering; try again when it has all its ranks")
        self._outcome = asyncio.get_running_loop().create_future()
        hardware = self._selector.hardware(generation.ranks)
        new, restart = await plan_resize(self.config, old, size, generation.ranks, hardware)
        if restart:
            await self.pool.check_room(size)
        if self._outcome.done() or self._generation is not generation:
            raise MorayError("a rank was lost meanwhile")
        self._layout, self._restart = new, restart
        self._resizing, self._backoff = True, 0.0
        try:
            self._notify()
            if error := await asyncio.shield(self._outcome):
                self._layout, self._restart, self._backoff = old, restart, 0.0
                self._stop_spawning()
                raise error
        finally:
            self._resizing = False
            self._notify()

    async def status(self) -> dict[str, Any]:
        ranks = [rank for _, rank in sorted(self.pool.members.items())]
        await asyncio.gather(*(rank.refresh(1.0) for rank in ranks))
        rows = [rank.status(self.state) for rank in ranks if not rank.gone]
        history = self.history.status()
        summary = self.info.summary if self.info else {}
        placement = {"placement_version": self.balancer.version, "eplb": self.balancer.status()}
        members = {"ranks": rows, "lost_ranks": self._lost_ranks()}
        return {"state": self.state, "size": self._layout.size, **summary, **history, **members, **placement}

    def _lost_ranks(self) -> list[int]:
        """Those that the group should have and does not, until their replacements serve."""
        if self.state in ("loading", "stopped") or self._resizing:
            return []
        first = self.pool.first_rank
        return sorted(set(range(first, first + self._layout.size)) - {rank.rank for rank in self.holders})

    def _notify(self) -> None:
        self._news.set()
        self._shared.changed()

    # What to do next.

    def _plan(self) -> tuple[list[RankHandle], Takeover] | None:
        """The group that should be formed now, if it is not the present one."""
        generation, layout, ready = self._generation, self._layout, self.pool.ready(self._layout.size)
        if not ready or (generation and generation.ranks == ready):
            return None
        assert layout.placement is not None
        if len(ready) == layout.size:
            return ready, Takeover(layout.placement)
        if self.state == "loading" or self._resizing or not self._reformable:
            return None
        if len(ready) < len(self.pool.members) and (generation or not any(rank.has_served for rank in ready)):
            return None  # more are loading, and those that have loaded are needed by no stream
        survivors = {self.pool.index(rank): rank.inventory for rank in ready if rank.inventory}
        takeover = plan_takeover(self.config, layout.placement, survivors)
        return None if takeover is None else (ready, takeover)

    # Forming and dissolving.

    async def _form(self, ranks: list[RankHandle], plan: Takeover) -> None:
        backends, size = self._layout.backends, self._layout.size
        assert backends
        generation = Generation(next(self._generation_numbers), ranks, whole=len(ranks) == size)
        self._generation = generation
        self._kill_surplus()
        config = self.config.for_group(len(ranks))
        store = await ranks[0].ask(ranks[0].handle.host_store.remote(), config.startup_timeout)
        if generation.broken.is_set():
            return
        self._opened |= generation.whole
        committed = self.state != "loading"
        hardware = self._selector.hardware(ranks) if committed and backends.opens_early else None
        common = RankAssignment(config, 0, backends, plan.placement, committed=committed, hardware=hardware)
        common = replace(common, short=not generation.whole, lent_bytes=plan.lent_bytes)
        joins = []
        for index, rank in enumerate(ranks):
            peers = [peer.handle for peer in ranks if peer is not rank]
            node_ranks = self.pool.node_ranks(rank, whole=generation.whole)
            pin = None if rank.has_served else self._shared.pin
            assignment = replace(common, rank=index, node_ranks=node_ranks, pin=pin)
            membership = Membership(rank.rank, generation.number, generation.name, size)
            call = rank.handle.join.remote(assignment, membership, store, peers)
            joins.append(self._join(generation, rank, call))
        joining = asyncio.gather(*joins)
        breaking = asyncio.create_task(generation.broken.wait())
        generation.tasks.append(breaking)
        either: list[asyncio.Future[Any]] = [joining, breaking]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not generation.broken.is_set():
            self._serve(generation, joining.result())

    async def _join(self, generation: Generation, rank: RankHandle, call: Any) -> RankInfo | None:
        rank.connecting = not self._reformable
        info: RankInfo | None = await rank.ask(call, self.config.startup_timeout)
        rank.connecting = False
        if info is None:
            self._break(generation)
        elif not generation.broken.is_set():
            generation.tasks.append(asyncio.create_task(self._break_when_stopped(generation, rank)))
            if self.state == "loading" and rank.rank % self.config.tensor_parallel_size == 0:
                await rank.ask(rank.handle.probe.remote(info.model.vocab_size), self.config.startup_timeout)
        return info

    async def _break_when_stopped(self, generation: Generation, rank: RankHandle) -> None:
        await rank.ask(rank.handle.until_stopped.remote(), None)
        self._break(generation)

    def _serve(self, generation: Generation, infos: list[Any], *, inherited: bool = False) -> None:
        before = self.info
        self.info = min(infos, key=lambda info: info.model.max_model_len)
        generation.serving, self.generation_name = True, generation.name
        assert self.info
        kernels = describe_backends(self.info.summary)
        if self.config.device == "cuda" and not (before and describe_backends(before.summary) == kernels):
            logger.info("%s runs %s", self._name, kernels)
            if before and generation.whole:
                known, now = before.summary["passed_over"].items(), self.info.summary["passed_over"].items()
                for line in describe_passed_over(dict(now - known)):
                    logger.warning("%s %s", self._name, line)
        ranks = {rank.rank: (rank.handle, rank.where.node_id) for rank in generation.ranks}
        # The saved placement has the migrations since the ranks joined.
        placement = self._layout.placement if inherited and generation.whole else self.info.placement
        assert placement is not None
        self.balancer.attach(placement, ranks, counted=inherited or self.state == "loading", inherited=inherited)
        generation.tasks.append(asyncio.create_task(self.balancer.run()))
        for rank, info in zip(generation.ranks, infos, strict=True):
            rank.has_served, rank.cache_tokens = True, info.summary["kv_cache_tokens"]
            if self.config.enable_standby and not self._reformable and len(generation.ranks) > 1:
                generation.tasks.append(asyncio.create_task(keep_standby(self.pool, rank, self._assignment(rank))))
        if self.state != "loading":
            paused = f" again after {self.history.resume(self._resizing):.1f} s" if self.state == "recovering" else ""
            level = logging.INFO if len(infos) == self._layout.size else logging.WARNING
            logger.log(level, "%s serves%s, on %d of %d ranks", self._name, paused, len(infos), self._layout.size)
        if generation.whole:
            self._backoff = 0.0
            if len(infos) == self._layout.size and not self._outcome.done():
                self._outcome.set_result(None)
        self.state = "serving"
        self._notify()

    async def _dissolve(self, generation: Generation) -> None:
        """Every rank leaves the group or is lost. The survivors keep their experts, caches and requests."""
        self._end(generation)
        if not self._reformable:
            await generation.give_up_silent_ranks()
            await generation.announce_end()
            await self._hand_over(generation)
            return
        await generation.leave(self.config.step_timeout)
        self._generation = None
        if generation.has_lost_rank:
            self._unexplained = False
        elif generation.broken.is_set():
            # A rank that is slow rather than lost would break it again and again, so the second time all are replaced.
            self._restart = self._unexplained
            self._unexplained = not self._unexplained
            self._fail(f"{self._name} broke, though no rank has failed", again=False)

    async def _hand_over(self, generation: Generation) -> None:
        """The survivors' devices may wait for ever in their transport's kernels, so their standbys go on instead."""
        if not generation.has_lost_rank:
            self._fail(f"{self._name} broke, though no rank has failed", again=False)
        self._generation, self._opened = None, False
        standbys = self.pool.promote_standbys()
        self._notify()

        async def take_over(rank: RankHandle) -> None:
            call = rank.handle.take_over.remote(replace(self._assignment(rank), pin=self._shared.pin))
            rank.inventory = await rank.ask(call, self.config.step_timeout)
            rank.has_served = True

        await asyncio.gather(*map(take_over, standbys))

    def _end(self, generation: Generation) -> None:
        self._layout = self.layout
        if generation.serving:
            self.balancer.detach()
        generation.end()

    def _kill_all(self) -> None:
        if self._generation:
            self._end(self._generation)
        self._stop_spawning()
        self._selector.cancel()
        self._generation, self._restart, self._opened = None, False, False
        self.pool.kill(list(self.pool.members.values()))

    # Faults.

    def rank_lost(self, rank: RankHandle, fault: Fault, what: str) -> None:
        """Called by the rank's handle, at its first fault."""
        if reason := self._selector.blame(fault, what):
            logger.warning("%s. Choosing again, with new ranks", reason)
            self._kill_all()
            self._notify()
            return
        self.history.record(fault)
        seen = f"last seen in step {fault.step}, phase {fault.phase}"
        if fault.cause == "model_changed":
            self._fail(what if self.state == "loading" else f"rank {fault.rank} refuses to load: {what}", again=True)
            if not self._resizing or fault.rank in (holder.rank for holder in self.holders):
                self.refusal = what
        elif fault.cause != "failed":
            self._fail(f"rank {fault.rank} {what}, {seen}", again=not rank.has_served)
        elif self.state == "loading":
            self._fail(what, again=True)
        else:
            self._fail(f"rank {fault.rank} failed, {seen}: {what}", again=not rank.has_served)
        self.pool.kill([rank])
        if self._generation and self._generation.has_lost_rank:
            self._break(self._generation)
        elif self._generation is None and not self._reformable:
            self._restart = True  # the others opened it with this one, and can open no other
        self._notify()

    def _fail(self, message: str, *, again: bool) -> None:
        """`again` says that trying at once would be likely to fail too."""
        self.history.last_failure = message
        if self.state != "loading":
            logger.warning("%s", message)
        if again:
            self._backoff = min(2 * self._backoff + 0.5, LONGEST_BACKOFF_SECONDS)
        if not self._outcome.done():
            self._outcome.set_result(MorayError(message))

    def _break(self, generation: Generation) -> None:
        if generation is self._generation and not generation.broken.is_set():
            generation.broken.set()
            if self._reformable:
                generation.abort()
            self._pause()

    def _pause(self) -> None:
        if self.state == "serving":
            self.state = "recovering"
            self.history.pause()
        self._notify()

    # Spawning and loading ranks. It begins only when the survivors serve, since a loading rank would slow them down.

    def _match_size(self) -> None:
        self._kill_surplus()
        if self.pool.missing(self._layout.size) and not self._spawning:
            self._spawning = asyncio.create_task(self._spawn_missing(self._layout))

    def _stop_spawning(self) -> None:
        if self._spawning:
            self._spawning.cancel()
        self._spawning = None

    def _kill_surplus(self) -> None:
        inside = self._generation.ranks if self._generation else []
        surplus = [rank for index, rank in self.pool.members.items() if index >= self._layout.size]
        self.pool.kill([rank for rank in surplus if rank not in inside])

    async def _spawn_missing(self, layout: GroupLayout) -> None:
        if self._generation is None and self.holders:
            logger.warning("%s has no room for the lost experts, and waits for a new rank", self._name)
        await asyncio.sleep(self._backoff)
        try:
            some = self.state != "loading" and not self._resizing and self._reformable
            ranks = await self.pool.spawn(layout.size, some=some)
            if len(ranks) == layout.size:  # with no earlier rank to match, they choose for the nodes that they have
                self._layout = replace(self._layout, backends=None)
                starts = [self._start(ranks, layout)]
            else:
                starts = [self._admit(rank, layout) for rank in ranks]
            for task in map(asyncio.create_task, starts):
                self._loading.add(task)
                task.add_done_callback(self._loading.discard)
        except Exception as error:  # whatever Ray raises, the remedy is to try again
            self._fail(str(error) or repr(error), again=True)
        self._spawning = None
        self._notify()

    async def _start(self, ranks: list[RankHandle], layout: GroupLayout) -> None:
        backends = await self._selector.select(ranks, self.config, layout)
        if backends is None or any(rank.gone for rank in ranks):
            return
        self._layout, self._opened = replace(self._layout, backends=backends), True
        for line in describe_passed_over(backends.passed_over):
            logger.warning("%s %s", self._name, line)
        assignments = [self.pool.first_assignment(rank, self.config, layout, backends) for rank in ranks]
        await asyncio.gather(*map(self._load, ranks, assignments))

    async def _admit(self, rank: RankHandle, layout: GroupLayout) -> None:
        assert layout.backends
        assignment = self.pool.first_assignment(rank, self.config, layout, layout.backends)
        if await self._selector.admit(rank, list(self.pool.members.values()), assignment):
            await self._load(rank, assignment)
        elif self.pool.members and not any(peer.inventory for peer in self.pool.members.values()):
            # Newcomers that are refused in turn would never all be new at once, and so never choose for themselves.
            self._restart = True
            self._notify()

    async def _load(self, rank: RankHandle, assignment: RankAssignment) -> None:
        assignment = replace(assignment, checks=self.checks)
        self.checks = False
        seconds = None if self.state == "loading" else self.config.startup_timeout  # a first start may have to download
        generation, donors = self._generation, None
        if generation and generation.serving and self.balancer.placement is not None:
            members = self.pool.members.values()
            takers = sum(not peer.has_served and peer.where.node_id == rank.where.node_id for peer in members)
            donors = Donors([peer.handle for peer in generation.ranks], self.balancer.placement, max(takers, 1))
        inventory = await rank.ask(rank.handle.load.remote(assignment, donors), seconds)
        if inventory:
            try:  # ranks that load at the same time can be compared only here
                self._shared.pin.merge(inventory.pin, rank.where.node)
                rank.inventory = inventory._replace(pin=None)
            except ModelChanged as error:
                rank.fail(error)
        if len(self.pool.ready(self._layout.size)) == self._layout.size:
            self.refusal = None  # already, so that requests wait out the pause in which the group takes the rank in
        given = self._layout.placement  # a stored one may have the layer of `mtp` where the ranks do not, or lack it
        if inventory and (given is None or len(given) != len(inventory.placement)):
            self._layout = replace(self._layout, placement=inventory.placement)
        self._news.set()

    def _assignment(self, rank: RankHandle) -> RankAssignment:
        assert self._layout.backends
        return self.pool.first_assignment(rank, self.config, self._layout, self._layout.backends)

    @property
    def _reformable(self) -> bool:
        """The present processes can form another generation."""
        backends = self._layout.backends
        return backends is not None and (backends.reformable or not self._opened)

    @property
    def _name(self) -> str:
        return f"the group of ranks {self.pool.first_rank} to {self.pool.first_rank + self._layout.size - 1}"
