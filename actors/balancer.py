"""A group's balancer: it samples the ranks' load, plans placements, and sees each migration through.

It runs in the controller. No token waits for it: if it is slow or gone, the ranks serve on with the table they have.
"""

import asyncio
import logging
import time
from collections.abc import Mapping
from typing import Any, get_args

import numpy as np
import ray
from numpy.typing import NDArray

from moray.actors.waiting import wait_at_most
from moray.config.engine import EngineConfig
from moray.eplb.migration import Failure, Migration, MoverState, plan_rounds
from moray.eplb.placement import Placement, balance, rank_load
from moray.eplb.planner import plan_placement
from moray.eplb.recorder import Recorder
from moray.eplb.window import LoadWindow
from moray.errors import MorayError
from moray.logs import fields

logger = logging.getLogger(__name__)
SAMPLE_SECONDS = 1.0  # for up to 32 ranks, and longer in proportion for more
FOLLOW_SECONDS = 0.05
SAVE_SECONDS = 10.0
LONGEST_RETRY_SECONDS = 300.0
REASONS = {"late": "a rank did not acknowledge it in time", "corrupt": "an expert arrived with a wrong checksum"}


class Balancer:
    """Its placement and counters outlast the group's ranks; `attach` gives it new ones."""

    def __init__(self, config: EngineConfig, recorder: Recorder | None) -> None:
        self.config, self.enabled = config.eplb_config, config.enable_eplb
        self.placement: Placement | None = None
        """As the ranks last reported it."""
        self.version = 0
        self._recorder = recorder
        self._unsaved_since: float | None = None
        self._counters = {"rebalances": 0, "moves": 0, "bytes": 0}
        self._failures = dict.fromkeys(get_args(Failure), 0)
        self._migrating = False
        self._window: LoadWindow | None = None
        self._requests: list[asyncio.Future[dict[str, Any]]] = []
        self._requested = asyncio.Event()

    def attach(
        self,
        placement: Placement,
        ranks: Mapping[int, tuple[Any, str]],
        *,
        counted: bool = False,
        inherited: bool = False,
    ) -> None:
        """Take up a group that has just formed around `placement`. `ranks` gives each rank's handle and node.

        With `counted`, the load that its routers hold already is left out. One that is `inherited` from a lost
        controller may be in a migration.
        """
        layers, experts = len(placement), int(placement.max()) + 1
        if self._recorder:
            self._recorder.check_model(layers, experts)
        if self.placement is not None and not np.array_equal(placement, self.placement):
            self.version += 1
        self.placement, self._ranks = placement, list(ranks)
        self._handles, self._nodes = [handle for handle, _ in ranks.values()], [node for _, node in ranks.values()]
        self._window = LoadWindow(self.config.window_size, layers, experts, len(ranks))
        self._state = MoverState(placement, 0, 0)
        self._number = self._step = self._steps_since_plan = 0
        self._counts = None if counted else np.zeros((layers, experts), np.int64)
        self._inherited = inherited
        self._sampled_at = time.monotonic()
        self._retry_at: float | None = None
        self._backoff = 0.0

    def detach(self) -> None:
        """The ranks have left their group."""
        self._migrating = False
        if self._recorder and self._unsaved_since:
            self._unsaved_since = None
            self._recorder.save()
        self._answer(len(self._requests), MorayError("the group stopped serving before it was rebalanced"))

    async def rebalance(self) -> dict[str, Any]:
        """While the group serves. Requests that wait at the same time share one plan."""
        answer: asyncio.Future[dict[str, Any]] = asyncio.get_running_loop().create_future()
        self._requests.append(answer)
        self._requested.set()
        return await answer

    def status(self) -> dict[str, Any] | None:
        if self._window is None or self.placement is None:
            return None
        load, served = self._window.expert_load, self._window.rank_load
        return {
            "enabled": self.enabled,
            "migrating": self._migrating,
            **self._counters,
            "failures": dict(self._failures),
            "window_steps": self._window.steps,
            "balance": balance(served) if load.any() else None,
            "expected_balance": balance(rank_load(load, self.placement)) if load.any() else None,
            "ranks": self._ranks,
            "rank_load": served.round(1).tolist(),
            "expert_load": load.tolist(),
            "placement": self.placement.tolist(),
        }

    async def run(self) -> None:
        """Until it is cancelled. A fault here must not stop the group, so none is raised."""
        while True:
            if self._counts is not None:
                await wait_at_most(self._interval, self._requested)
            self._requested.clear()
            asked = len(self._requests)
            try:
                if self._inherited:
                    await self._follow()
                    self._number = max(self._number, self._state.settled + 1)
                await self._sample()
                if asked:
                    self._answer(asked, await self._balance(asked=True))
                elif self._is_due() and self.enabled:
                    await self._balance(asked=False)
            except ray.exceptions.RayActorError:
                await asyncio.Event().wait()  # the watch over the group names the rank, and cancels this task
            except MorayError as error:
                logger.warning("%s", error)
                self._answer(asked, error)
            except Exception as error:
                logger.exception("the balancer failed")
                self._answer(asked, MorayError(f"the balancer failed: {error!r}"))
            if self._counts is None:  # the first sample has failed
                await asyncio.sleep(self._interval)

    @property
    def _interval(self) -> float:
        return SAMPLE_SECONDS * max(len(self._handles) / 32, 1)

    def _answer(self, count: int, result: dict[str, Any] | MorayError) -> None:
        answered, self._requests = self._requests[:count], self._requests[count:]
        for request in answered:
            if request.cancelled():
                continue
            if isinstance(result, MorayError):
                request.set_exception(result)
            else:
                request.set_result(result)

    def _is_due(self) -> bool:
        assert self._window is not None
        if self._steps_since_plan < self.config.step_interval:
            return self._retry_at is not None and time.monotonic() >= self._retry_at
        self._steps_since_plan = 0
        if self.config.log_balancedness:
            served, steps = balance(self._window.rank_load), self._window.steps
            logger.warning("%s has a balance of %.3f over %d steps", self._name, served, steps)
        return True

    @property
    def _name(self) -> str:
        return f"the group of ranks {self._ranks[0]} to {self._ranks[-1]}"

    async def _sample(self) -> None:
        async def read(handle: Any) -> tuple[int, NDArray[np.int64]]:
            while True:
                step, counts = await handle.read_expert_load.remote()
                if counts is not None:
                    return step, counts
                await asyncio.sleep(FOLLOW_SECONDS / 5)

        assert self._window is not None and self.placement is not None
        steps, counts = zip(*await asyncio.gather(*map(read, self._handles)), strict=True)
        total, passed = np.sum(counts, 0), max(steps) - self._step
        load = total - (total if self._counts is None else self._counts)
        self._counts, self._step, self._sampled_at = total, max(steps), time.monotonic()
        if load.any():
            self._window.add(passed, load, self.placement)
            self._steps_since_plan += passed
        if self._recorder:
            self._record(self._recorder, load)

    def _record(self, recorder: Recorder, load: NDArray[np.int64]) -> None:
        """The file is written now and then, and as soon as the traffic pauses."""
        if load.any():
            recorder.add(load)
            self._unsaved_since = self._unsaved_since or time.monotonic()
        if self._unsaved_since and (not load.any() or time.monotonic() - self._unsaved_since >= SAVE_SECONDS):
            self._unsaved_since = None
            recorder.save()

    async def _balance(self, asked: bool) -> dict[str, Any]:
        assert self._window is not None
        await self._follow()
        before, load, self._retry_at = self._state, self._window.expert_load, None
        samples = self._window.samples if asked or self._backoff else self._window.significant_samples(before.table)
        table = await asyncio.to_thread(plan_placement, samples, before.table, nodes=self._nodes)
        if rounds := await asyncio.to_thread(plan_rounds, before.table, table, before.staging, self._nodes):
            self._number += 1
            await self._migrate(Migration(self._number, before.version, rounds))
        after, self._backoff = self._state, 0.0
        result: dict[str, Any] = {
            "placement_version": self.version,
            "moves": after.moves - before.moves,
            "bytes": after.bytes - before.bytes,
            "window_steps": self._window.steps,
            "balance_before": balance(rank_load(load, before.table)) if load.any() else None,
            "balance_after": balance(rank_load(load, after.table)) if load.any() else None,
        }
        if rounds or asked:
            figures = {key: round(value, 3) for key, value in result.items() if value is not None}
            logger.info("rebalanced %s", self._name, extra=fields(**figures))
        return result

    async def _migrate(self, migration: Migration) -> None:
        self._migrating = True
        try:
            await asyncio.gather(*(handle.propose_migration.remote(migration) for handle in self._handles))
            while self._state.settled < migration.number:
                await asyncio.sleep(FOLLOW_SECONDS)
                await self._follow()
                if time.monotonic() - self._sampled_at >= self._interval:
                    await self._sample()
        finally:
            self._migrating, self._steps_since_plan = False, 0
        if failure := self._state.failure:
            self._failures[failure] += 1
            self._backoff = min(2 * self._backoff + 1, LONGEST_RETRY_SECONDS)
            self._retry_at = time.monotonic() + self._backoff
            raise MorayError(
                f"{self._name} gave up a transfer of experts, because {REASONS[failure]}. "
                f"It serves on with placement version {self.version}, and tries again in {self._backoff:.0f} s"
            )
        self._counters["rebalances"] += 1

    async def _follow(self) -> None:
        """The ranks commit together, so the first speaks for all."""
        old, new = self._state, await self._handles[0].read_mover_state.remote()
        self._state, self.placement = new, new.table
        self.version += new.version - old.version
        self._counters["moves"] += new.moves - old.moves
        self._counters["bytes"] += new.bytes - old.bytes
