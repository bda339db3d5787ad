"""The controller: it owns the expert groups, and tells clients which ranks serve."""

import asyncio
import logging
import time
from collections import Counter
from dataclasses import replace
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest

from moray.actors.autoscaling.autoscaler import Autoscaler
from moray.actors.autoscaling.policy import GroupLoad
from moray.actors.balancer import Balancer
from moray.actors.cluster.ownership import keep_lease, remove_all
from moray.actors.expert_group import ExpertGroup
from moray.actors.group.adoption import find_orphans
from moray.actors.group.profiling import Profiling
from moray.actors.placement_groups import cluster_gpus
from moray.actors.rank_pool import SharedState
from moray.actors.state_store import PinStore, SavedState, StateStore
from moray.actors.waiting import wait_at_most
from moray.config.engine import EngineConfig
from moray.config.observability import ProfilerConfig
from moray.eplb.files import saved_placement
from moray.eplb.recorder import Recorder
from moray.eplb.store import PlacementStore
from moray.errors import MorayError
from moray.messages.groups import GroupLayout
from moray.messages.pin import ModelPin
from moray.messages.status import State, Topology
from moray.metrics.autoscaling import AutoscalingMetrics
from moray.metrics.eplb import EplbMetrics

logger = logging.getLogger(__name__)
LONG_POLL_SECONDS = 30.0
SAVE_SECONDS = 1.0
HEARD_SECONDS = 2.0
"""For the clients to hear that a group retires, and for its heartbeats to show what they sent before."""


class Controller:
    """Lives on one event loop. Without a name, its ranks end with its process."""

    def __init__(
        self, config: EngineConfig, name: str | None = None, *, checked: bool = False, pin: ModelPin | None = None
    ) -> None:
        """It adopts the ranks of a lost controller of the same `name`. `checked` skips the checkpoint's checks.

        `pin` is for a caller that has already read the model's files itself.
        """
        # Ranks get the engine's settings alone: an API key has no business there.
        self.config = EngineConfig.parse(config.model_dump(include=set(EngineConfig.model_fields)))
        self.groups: list[ExpertGroup] = []
        self._fixed_groups = config.expert_parallel_size is not None
        self._name, self._checked = name, checked
        self._store = StateStore(name)
        self._adopting = False
        self._pins, self._pin = PinStore(name), pin
        self._recorder: Recorder | None = None
        self._placements: PlacementStore | None = None
        self._topology = Topology(0, "loading", {}, None)
        self._changed = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._running: dict[ExpertGroup, asyncio.Task[Any]] = {}
        self._scaling: asyncio.Task[None] | None = None
        self._retiring: list[ExpertGroup] = []
        self._autoscaler: Autoscaler | None = None
        self._profiling = Profiling(config.step_timeout)

    async def start(self) -> None:
        """Returns at once; `topology` tells when the ranks serve."""
        if self._task:
            return
        if saved := self._store.recall():
            self._adopting = True
            self._topology = Topology(time.time_ns(), "recovering", {}, saved.model)  # a version that no client knows
        self._task = asyncio.create_task(self._run(saved))

    async def stop(self) -> None:
        if self._topology.state != "stopped":
            logger.info("stopping %d ranks", self._ranks)
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        self._end("stopped")
        self._store.forget()
        self._pins.forget()
        await asyncio.gather(*(asyncio.to_thread(kept.flush) for kept in (self._recorder, self._placements) if kept))

    async def topology(self, known_version: int | None = None) -> Topology:
        """A long poll: answers when the version differs from the known one, or after 30 s. Without one, at once."""
        while self._adopting and known_version is not None:  # the client would take the ranks for lost
            await self._changed.wait()
        if self._topology.version == known_version:
            await wait_at_most(LONG_POLL_SECONDS, self._changed)
        return self._topology

    async def status(self) -> dict[str, Any]:
        now = self._topology  # first, so that `serving` never stands beside groups that were read while they loaded
        groups = await asyncio.gather(*(group.status() for group in self.groups))
        length = now.model.max_model_len if now.model else None
        commit = self._pin.commit if self._pin else None
        model = {"model": self.config.model, "commit": commit, "max_model_len": length}
        autoscaling = self._autoscaler.status() if self._autoscaler else None
        return {"state": now.state, "error": now.error, **model, "autoscaling": autoscaling, "groups": groups}

    def loads(self) -> list[GroupLoad] | None:
        """None while the deployment cannot be resized."""
        if self._is_scaling or self._topology.state != "serving":
            return None
        return [group.load for group in self.groups]

    async def rebalance(self) -> dict[str, Any]:
        """Plan each serving group's placement from its present load, and answer once the experts have moved."""
        if not self.config.enable_eplb:
            raise MorayError("expert load balancing is off: start the server with --enable-eplb")
        serving = {index: group for index, group in enumerate(self.groups) if group.state == "serving"}
        if not serving:
            raise MorayError(f"no group can be rebalanced now: the server's state is {self._topology.state}")
        results = await asyncio.gather(*(group.balancer.rebalance() for group in serving.values()))
        return {"groups": [{"group": index} | result for index, result in zip(serving, results, strict=True)]}

    async def scale(self, replicas: int, drain_seconds: float = 0) -> None:
        """Answers once that many attention replicas serve. It is seen through even if the caller goes away.

        Whole groups that are to go get `drain_seconds` to finish their sequences.
        """
        if self._is_scaling:
            raise MorayError("the deployment is already being resized")
        if self._topology.state != "serving":
            raise MorayError(f"the deployment cannot be resized now: its state is {self._topology.state}")
        self._scaling = asyncio.create_task(self._resize(replicas * self.config.tensor_parallel_size, drain_seconds))
        await asyncio.shield(self._scaling)

    async def profile(self, on: bool, config: ProfilerConfig) -> dict[str, Any]:
        """Start a profile on the ranks that serve, or stop it. It is seen through even if the caller goes away."""
        if not on:
            return await asyncio.shield(self._profiling.stop())
        ranks = [rank for group in self.groups if group.state == "serving" for rank in group.holders]
        if not ranks:
            raise MorayError(f"no rank can be profiled now: the server's state is {self._topology.state}")
        return await asyncio.shield(self._profiling.start(ranks, config))

    async def metrics(self) -> str:
        """In Prometheus's text format."""
        registry = CollectorRegistry()
        registry.register(EplbMetrics([group.balancer.status() for group in self.groups]))
        if self._autoscaler:
            registry.register(AutoscalingMetrics(self._autoscaler.status()))
        return generate_latest(registry).decode()

    @property
    def _ranks(self) -> int:
        return sum(group.layout.size for group in self.groups)

    @property
    def _is_scaling(self) -> bool:
        return self._scaling is not None and not self._scaling.done()

    async def _run(self, saved: SavedState | None) -> None:
        autoscaling = None
        lease = asyncio.create_task(keep_lease(self._name)) if self._name else None
        try:
            self._pin = self._pin or await asyncio.to_thread(self._pins.pin, self.config)
            self._pins.recall_tensors(self._pin)
            self._shared = SharedState(self._ranks_by_machine, self._update_topology, self._pin, self._name)
            await self._begin(saved)
            if self.config.autoscales:
                self._autoscaler = Autoscaler(self.config, self)
                autoscaling = asyncio.create_task(self._autoscaler.run())
            while True:
                await wait_at_most(SAVE_SECONDS, self._changed)
                if not self._is_scaling:
                    for task in self._running.values():
                        if task.done():
                            task.result()  # raises if the group has failed for good
                    self._save_state()
                    self._keep_placement()
        except Exception as error:
            if not isinstance(error, MorayError):
                logger.exception("the controller failed")
            self._end("failed", str(error) or repr(error))
        finally:
            if lease:
                lease.cancel()
            if self._scaling:
                self._scaling.cancel()
            if autoscaling:
                autoscaling.cancel()
                await asyncio.wait([autoscaling])
            await self._remove(self.groups)

    async def _begin(self, saved: SavedState | None) -> None:
        """The volumes may hang, so they are read in threads."""
        config = self.config = self.config.settle(cluster_gpus())
        if config.eplb_config.trace_file:
            self._recorder = await asyncio.to_thread(Recorder, config.eplb_config.trace_file)
        if config.enable_eplb and (folder := config.eplb_config.placement_dir):
            self._placements = await asyncio.to_thread(PlacementStore, folder, config, self._shared.pin)
        if saved:
            await self._adopt(saved.layouts)
            return
        if self._name:  # a controller that was lost during the start has left ranks that never served
            await asyncio.to_thread(remove_all, self._name)
        table = await asyncio.to_thread(self._placements.recall, config.group_size) if self._placements else None
        if table is None:
            table = await asyncio.to_thread(saved_placement, config.eplb_config, config.group_size)
        layout = GroupLayout(config.group_size, table)
        for _ in range(config.ranks // config.group_size):
            self._add(layout)
        self.groups[0].checks = not self._checked

    async def _adopt(self, layouts: list[GroupLayout]) -> None:
        assert self._name
        found = await find_orphans(self._name, layouts, self.config.tensor_parallel_size)
        ranks = sum(layout.size for layout in layouts)
        logger.warning("the controller was lost; its successor adopts %d of its %d ranks", sum(map(len, found)), ranks)
        for layout, orphans in zip(layouts, found, strict=True):
            self._add(layout).adopt(orphans)
        self._profiling.adopt([rank for group in self.groups for rank in group.pool.members.values() if rank.profiling])
        self._adopting = False
        self._update_topology()
        self._wake()

    def _add(self, layout: GroupLayout) -> ExpertGroup:
        balancer = Balancer(self.config, self._recorder)
        group = ExpertGroup(self.config, len(self.groups) * layout.size, layout, self._shared, balancer)
        self.groups.append(group)
        self._running[group] = asyncio.create_task(group.run())
        self._running[group].add_done_callback(lambda _: self._wake())
        self._pin_max_model_len()
        return group

    async def _remove(self, groups: list[ExpertGroup]) -> None:
        tasks = [self._running.pop(group) for group in groups if group in self._running]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _resize(self, ranks: int, drain_seconds: float) -> None:
        logger.info("resizing from %d to %d ranks", self._ranks, ranks)
        began = time.monotonic()
        try:
            await self._scale(ranks, drain_seconds)
        except MorayError as error:
            logger.warning("not resized to %d ranks: %s", ranks, error)
            raise
        logger.info("resized to %d ranks in %.1f s", ranks, time.monotonic() - began)

    async def _scale(self, ranks: int, drain_seconds: float) -> None:
        """With --expert-parallel-size, whole groups come and go. Without it, the one group changes its size."""
        first, before = self.groups[0], len(self.groups)
        if not self._fixed_groups:
            if ranks != first.layout.size:
                await first.resize(ranks)
        elif ranks % first.layout.size:
            raise MorayError(f"--expert-parallel-size {first.layout.size} does not divide {ranks} ranks into groups")
        else:
            count = ranks // first.layout.size
            self._check_bounds(count)
            try:
                await self._grow(count)
                await self._retire(count, drain_seconds)
            except MorayError:
                count = before
                raise
            finally:
                self.groups, surplus = self.groups[:count], self.groups[count:]
                self._retiring = []
                self._update_topology()
                await self._remove(surplus)
        self._save_state()

    def _check_bounds(self, count: int) -> None:
        bounds = self.config.autoscaling_config
        if bounds.max_groups and not bounds.min_groups <= count <= bounds.max_groups:
            raise MorayError(f"autoscaling keeps {bounds.min_groups} to {bounds.max_groups} groups, and not {count}")

    async def _grow(self, count: int) -> None:
        old = list(self.groups)
        new = [self._add(replace(self.groups[0].layout, backends=None)) for _ in range(len(self.groups), count)]
        self._update_topology()
        while any(group.state == "loading" for group in new):
            await wait_at_most(SAVE_SECONDS, self._changed)
            for group in new:
                if self._running[group].done():
                    self._running[group].result()  # raises why it did not start
            # A new group that waits for nodes would take the room of a lost rank's replacement.
            if any(not group.pool.members for group in new) and any(g.pool.missing(g.layout.size) for g in old):
                raise MorayError("a group has lost a rank, and its replacement comes first")

    async def _retire(self, count: int, seconds: float) -> None:
        """The groups after the first `count` get no new sequences. Returns when they are empty, or after `seconds`."""
        self._retiring = self.groups[count:]
        self._update_topology()
        began = time.monotonic()
        while self._retiring:
            if not any(group.state == "serving" for group in self.groups[:count]):
                raise MorayError("none of the groups that would stay is serving")
            waited = time.monotonic() - began
            busy = any(group.load.running or group.load.waiting for group in self._retiring)
            if waited >= HEARD_SECONDS and (waited >= seconds or not busy):
                return
            await wait_at_most(SAVE_SECONDS / 4, self._changed)

    def _save_state(self) -> None:
        if self._topology.model:
            self._pins.keep(self._shared.pin)
            self._store.keep(SavedState(self._topology.model, [group.layout for group in self.groups]))

    def _keep_placement(self) -> None:
        """The first group's, from which every group starts the next time."""
        if self._placements and self._topology.state == "serving":
            table = self.groups[0].layout.placement
            assert table is not None
            self._placements.keep(table)

    def _pin_max_model_len(self) -> None:
        """Requests have been admitted under this limit, so a rank that has no room for it must not serve."""
        if model := self._topology.model:
            for group in self.groups:
                group.config = self.config.model_copy(update={"max_model_len": model.max_model_len})

    def _ranks_by_machine(self) -> Counter[str]:
        return Counter(actor.where.machine for group in self.groups for actor in group.pool.members.values())

    def _update_topology(self) -> None:
        """Publish the groups' present state. The first time waits until every group has loaded."""
        now, groups = self._topology, self.groups
        if now.state in ("failed", "stopped") or (not now.model and any(g.state == "loading" for g in groups)):
            return
        model = now.model or min((g.info.model for g in groups if g.info), key=lambda model: model.max_model_len)
        tp_size = self.config.tensor_parallel_size  # only a TP group's first rank takes requests
        leaders = {actor: group for group in groups for actor in group.holders if actor.rank % tp_size == 0}
        self._publish(
            state="serving" if any(group.state == "serving" for group in groups) else "recovering",
            ranks={actor.rank // tp_size: actor.handle for actor in leaders},
            paused=frozenset(actor.rank // tp_size for actor, group in leaders.items() if group.state != "serving"),
            retiring=frozenset(actor.rank // tp_size for actor, group in leaders.items() if group in self._retiring),
            generations={actor.rank // tp_size: group.generation_name for actor, group in leaders.items()},
            cache_tokens={actor.rank // tp_size: actor.cache_tokens for actor in leaders if actor.cache_tokens},
            model=model,
            error=next((group.refusal for group in groups if group.refusal), None),
            size=sum(group.layout.size for group in groups) // tp_size,
            group_size=groups[0].layout.size // tp_size,
        )
        if not now.model:
            self._warn_of_cut_context(model.max_model_len)
            self._pin_max_model_len()
            self._save_state()

    def _warn_of_cut_context(self, length: int) -> None:
        whole = max(group.info.summary["model_context"] for group in self.groups if group.info)
        if self.config.max_model_len is None and length < whole:
            logger.warning(
                "the context is cut from the model's %d tokens to %d, which is what a rank's KV cache holds. For more, "
                "raise --gpu-memory-utilization or --kv-cache-memory-bytes, use --kv-cache-dtype fp8, or add ranks",
                whole,
                length,
            )

    def _end(self, state: State, error: str | None = None) -> None:
        self._adopting = False
        for group in self.groups:
            group.state = state
        self._publish(state=state, ranks={}, paused=frozenset(), retiring=frozenset(), error=error)

    def _publish(self, **changes: Any) -> None:
        if replace(self._topology, **changes) != self._topology:
            self._topology = replace(self._topology, version=self._topology.version + 1, **changes)
            self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
