"""The loop that resizes a deployment by its load."""

import asyncio
import logging
import time
from typing import Any, NoReturn, Protocol

from moray.actors.autoscaling.demand import NodeDemand
from moray.actors.autoscaling.policy import GroupLoad, ScalingPolicy
from moray.config.engine import EngineConfig
from moray.errors import MorayError

logger = logging.getLogger(__name__)
SAMPLE_SECONDS = 1.0
RETRY_SECONDS = 60.0


class Resizable(Protocol):
    def loads(self) -> list[GroupLoad] | None:
        """Of each group. None while the deployment cannot be resized."""

    async def scale(self, replicas: int, drain_seconds: float = 0) -> None: ...


class Autoscaler:
    """It starts groups only where the cluster has room already, so a wait for nodes holds up nothing else."""

    def __init__(self, config: EngineConfig, deployment: Resizable) -> None:
        self._config, self._deployment = config.autoscaling_config, deployment
        self._replicas_per_group = config.group_size // config.tensor_parallel_size
        self._policy = ScalingPolicy(self._config, config.sequences)
        self._demand = NodeDemand(config)
        self._count = 0
        self._wanted = self._config.min_groups
        self._waits_for_room = False

    async def run(self) -> NoReturn:
        try:
            while True:
                await asyncio.sleep(SAMPLE_SECONDS)
                try:
                    await self._follow_load()
                except Exception:  # whatever Ray raises, the groups that there are serve on
                    logger.exception("autoscaling has failed, and tries again in %g s", RETRY_SECONDS)
                    await asyncio.sleep(RETRY_SECONDS)
        finally:
            await self._demand.release()

    def status(self) -> dict[str, Any]:
        bounds = {"min_groups": self._config.min_groups, "max_groups": self._config.max_groups}
        return bounds | {"wanted_groups": self._wanted, "waiting_for_nodes": self._waits_for_room}

    async def _follow_load(self) -> None:
        loads = self._deployment.loads()
        if loads is None or len(loads) != self._count:
            self._policy.reset()
            self._count, self._waits_for_room = len(loads or []), False
            self._wanted = self._count or self._wanted
            await self._demand.release()
            return
        count = self._count
        wanted, reason = self._policy.decide(time.monotonic(), loads)
        if wanted != self._wanted:
            logger.info("autoscaling wants %d expert groups, and there are %d: %s", wanted, count, reason)
        self._wanted = wanted
        with_room = await self._demand.ask(max(wanted - count, 0))
        self._waits_for_room = wanted > count and not with_room
        if with_room or wanted < count:
            await self._resize(min(wanted, count + with_room))

    async def _resize(self, groups: int) -> None:
        await self._demand.release()  # for the new groups to take
        try:
            await self._deployment.scale(groups * self._replicas_per_group, self._config.drain_timeout)
        except MorayError:  # the controller has logged why
            await asyncio.sleep(RETRY_SECONDS)
            self._policy.reset()
