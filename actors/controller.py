"""The controller: it owns the expert groups, restarts one that fails, and tells clients which ranks serve."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest

from moray.actors.group import ExpertGroup
from moray.actors.reservation import cluster_gpus
from moray.config.engine import EngineConfig
from moray.eplb.recorder import Recorder
from moray.errors import MorayError
from moray.messages.status import State, Topology
from moray.metrics.eplb import EplbMetrics

logger = logging.getLogger(__name__)
LONG_POLL_SECONDS = 30.0
LONGEST_BACKOFF_SECONDS = 30.0


class Controller:
    """Lives on one event loop. Its ranks end with its process."""

    def __init__(self, config: EngineConfig) -> None:
        # Ranks get the engine's settings alone: an API key has no business there.
        self.config = EngineConfig.parse(config.model_dump(include=set(EngineConfig.model_fields)))
        self.groups: list[ExpertGroup] = []
        self._topology = Topology(0, "loading", {}, None)
        self._changed = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._recovery_seconds: defaultdict[int, float] = defaultdict(float)  # by group
        self._recovering: tuple[list[int], float] = ([], 0.0)  # which groups, as of when

    async def start(self) -> None:
        """Returns at once; `topology` tells when the ranks serve."""
        self._task = self._task or asyncio.create_task(self._run())

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        self._end("stopped")

    async def topology(self, known_version: int = -1) -> Topology:
        """A long poll: answers when the version differs from the known one, or after 30 s."""
        if self._topology.version == known_version:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), LONG_POLL_SECONDS)
        return self._topology

    async def status(self) -> dict[str, Any]:
        groups = await asyncio.gather(*(group.status() for group in self.groups))
        self._time_recoveries()
        groups = [group | {"recovery_seconds": self._recovery_seconds[index]} for index, group in enumerate(groups)]
        now = self._topology
        length = now.model.max_model_len if now.model else None
        return {"state": now.state, "error": now.error, "max_model_len": length, "groups": groups}

    async def rebalance(self) -> dict[str, Any]:
        """Plan each serving group's placement from its present load, and answer once the experts have moved."""
        if not self.config.enable_eplb:
            raise MorayError("expert load balancing is off: start the server with --enable-eplb")
        serving = {index: group for index, group in enumerate(self.groups) if group.state == "serving"}
        if not serving:
            raise MorayError(f"no group can be rebalanced now: the server's state is {self._topology.state}")
        results = await asyncio.gather(*(group.balancer.rebalance() for group in serving.values()))
        return {"groups": [{"group": index} | result for index, result in zip(serving, results, strict=True)]}

    async def metrics(self) -> str:
        """In Prometheus's text format."""
        registry = CollectorRegistry()
        registry.register(EplbMetrics([group.balancer.status() for group in self.groups]))
        return generate_latest(registry).decode()

    async def _run(self) -> None:
        try:
            config = self.config = self.config.settle(cluster_gpus())
            recorder = Recorder(path) if (path := config.eplb_config.trace_file) else None
            self.groups = [ExpertGroup(config, first, recorder) for first in range(0, config.ranks, config.group_size)]
            for group in self.groups:  # one at a time, so that each sees what the others have taken
                await group.reserve()
            async with asyncio.TaskGroup() as tasks:
                for group in self.groups:
                    tasks.create_task(group.spawn())
            async with asyncio.TaskGroup() as tasks:
                for group in self.groups:
                    tasks.create_task(group.start(self._ranks_on_node()))
            for group in self.groups:
                group.state = "serving"
            self._announce()
            async with asyncio.TaskGroup() as tasks:
                for group in self.groups:
                    tasks.create_task(self._keep(group))
        except Exception as error:
            cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
            if not isinstance(cause, MorayError):
                logger.exception("the controller failed")
            self._end("failed", str(cause) or repr(cause))

    async def _keep(self, group: ExpertGroup) -> None:
        """Restart the group whenever it fails, for as long as that takes."""
        backoff = 0.0
        while True:
            try:
                if group.state == "recovering":
                    await asyncio.sleep(backoff)
                    backoff = min(2 * backoff + 1, LONGEST_BACKOFF_SECONDS)
                    await group.reserve()
                    await group.spawn()
                    await group.start(self._ranks_on_node())
                    self._check_length(group)
                    group.state, group.restarts, backoff = "serving", group.restarts + 1, 0.0
                    self._announce()
                await group.watch()
            except MorayError as error:
                logger.warning("%s; restarting its group", error)
                group.release()
                group.state, group.last_failure = "recovering", str(error)
                self._announce()

    def _check_length(self, group: ExpertGroup) -> None:
        """Requests in flight were admitted under the limit that stood before the restart."""
        assert group.info and self._topology.model
        has, needs = group.info.model.max_model_len, self._topology.model.max_model_len
        if has < needs:
            raise MorayError(f"the restarted ranks have room for requests of {has} tokens, not {needs}")

    def _ranks_on_node(self) -> Counter[str]:
        return Counter(member.where.node for group in self.groups for member in group.members)

    def _announce(self) -> None:
        serving = [group for group in self.groups if group.state == "serving"]
        models = (group.info.model for group in serving if group.info)
        model = self._topology.model or min(models, key=lambda model: model.max_model_len)
        parts = self.config.tensor_parallel_size  # only a replica's first rank takes requests
        ranks = {member.rank // parts: member.handle for group in serving for member in group.members[::parts]}
        self._publish(state="serving" if serving else "recovering", ranks=ranks, model=model)

    def _end(self, state: State, error: str | None = None) -> None:
        for group in self.groups:
            group.release()
            group.state = state
        self._publish(state=state, ranks={}, error=error)

    def _time_recoveries(self) -> None:
        (indices, since), now = self._recovering, time.monotonic()
        for index in indices:
            self._recovery_seconds[index] += now - since
        self._recovering = [index for index, group in enumerate(self.groups) if group.state == "recovering"], now

    def _publish(self, **changes: Any) -> None:
        self._time_recoveries()
        self._topology = replace(self._topology, version=self._topology.version + 1, **changes)
        self._changed.set()
        self._changed = asyncio.Event()
