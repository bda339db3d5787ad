"""One expert group: its placement group, its rank actors, and the watch over them."""

import asyncio
from collections import Counter
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import ray
from ray.util.placement_group import PlacementGroup, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from moray.actors.balancer import Balancer
from moray.actors.cluster import network_settings
from moray.actors.rank import Assignment, Rank, Whereabouts
from moray.actors.reservation import bundle, reserve
from moray.config.engine import EngineConfig
from moray.eplb.files import saved_placement
from moray.eplb.recorder import Recorder
from moray.errors import MorayError
from moray.messages.status import Pulse, RankInfo, State

Result = TypeVar("Result")
PULSE_SECONDS = 5.0
OPEN_CALLS = 10_000  # each client keeps a poll open on the rank


@dataclass
class Member:
    rank: int
    """Among all ranks of the deployment."""
    handle: Any
    where: Whereabouts
    pulse: Pulse


class ExpertGroup:
    def __init__(self, config: EngineConfig, first_rank: int, recorder: Recorder | None = None) -> None:
        self.config, self.first_rank = config, first_rank
        self.state: State = "loading"
        self.members: list[Member] = []
        self.info: RankInfo | None = None
        self.balancer = Balancer(config, first_rank, saved_placement(config.eplb_config, config.group_size), recorder)
        """Knows what the ranks hold, which is what they load when the group restarts."""
        self.restarts = 0
        self.last_failure: str | None = None
        self._reservation: PlacementGroup | None = None

    async def reserve(self) -> None:
        self._reservation = await reserve(self.config, self.config.group_size)

    async def spawn(self) -> None:
        """One actor for each bundle, numbered so that the ranks of a node are consecutive."""
        handles = [self._actor(index) for index in range(self.config.group_size)]
        try:
            places = await asyncio.gather(*(handle.whereabouts.remote() for handle in handles))
        except ray.exceptions.RayError as error:
            raise MorayError(f"a rank's process did not start: {error}") from None
        ordered = sorted(zip(handles, places, strict=True), key=lambda pair: (pair[1].node_id, pair[1].device))
        self.members = [
            Member(rank, handle, where, Pulse("starting", 0))
            for rank, (handle, where) in enumerate(ordered, self.first_rank)
        ]

    async def start(self, ranks_on_node: Counter[str]) -> None:
        """Returns once every rank serves."""
        members = self.members
        store = await self._ask(members[0], members[0].handle.host_store.remote(), self.config.startup_timeout)
        starts = []
        for index, member in enumerate(members):
            peers = [peer.handle for peer in members if peer is not member]
            assignment = Assignment(index, peers, store, ranks_on_node[member.where.node], self.balancer.placement)
            starts.append(self._start(member, assignment))
        infos = await _all_or_first_failure(starts)
        self.info = infos[0]
        self.balancer.attach(self.info.placement, [(member.handle, member.where.node_id) for member in members])

    async def watch(self) -> None:
        """Raises MorayError, naming the rank, when one dies, fails, or overruns the step deadline."""
        await _all_or_first_failure([*map(self._watch, self.members), self.balancer.run()])

    def release(self) -> None:
        """Removing the placement group ends its actors at once, even frozen ones."""
        if self._reservation is not None:
            remove_placement_group(self._reservation)
        self._reservation, self.members = None, []
        self.balancer.detach()

    async def status(self) -> dict[str, Any]:
        members = self.members
        await asyncio.gather(*(self._refresh(member, 0, 1.0) for member in members), return_exceptions=True)
        ranks = [
            {"rank": m.rank, "pid": m.where.pid, "node": m.where.node, "device": m.where.device, "state": self.state}
            | {"phase": m.pulse.phase, "progress": m.pulse.done, "step": m.pulse.step, **m.pulse.load._asdict()}
            | m.pulse.totals._asdict()
            for m in members
        ]
        history = {"restarts": self.restarts, "last_failure": self.last_failure}
        summary = self.info.summary if self.info else {}
        placement = {"placement_version": self.balancer.version, "eplb": self.balancer.status()}
        return {"state": self.state, **summary, **history, "ranks": ranks, **placement}

    def _actor(self, index: int) -> Any:
        each = bundle(self.config)
        assert self._reservation is not None
        options = {
            "num_cpus": each["CPU"],
            "num_gpus": each.get("GPU", 0),
            "max_concurrency": OPEN_CALLS,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self._reservation, index),
            "runtime_env": {"env_vars": network_settings() | {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}},
            "enable_task_events": False,
        }
        return ray.remote(Rank).options(**options).remote(self.config)

    async def _start(self, member: Member, assignment: Assignment) -> RankInfo:
        info: RankInfo | None = await self._ask(member, member.handle.start.remote(assignment), None)
        if info is None:
            raise MorayError(await self._ask(member, member.handle.pulse.remote(), self.config.step_timeout))
        return info

    async def _watch(self, member: Member) -> NoReturn:
        deadline = self.config.step_timeout
        wait = min(PULSE_SECONDS, deadline / 4)
        while True:
            pulse = await self._refresh(member, wait, wait + deadline)
            if pulse.phase != "idle" and pulse.seconds > deadline:
                raise MorayError(f"rank {member.rank} has spent {pulse.seconds:.0f} s in {_place(pulse)}")

    async def _refresh(self, member: Member, wait: float, timeout: float) -> Pulse:
        answer: Pulse | str = await self._ask(member, member.handle.pulse.remote(wait), timeout)
        if isinstance(answer, str):
            raise MorayError(f"rank {member.rank} failed: {answer}")
        member.pulse = answer
        return answer

    async def _ask(self, member: Member, call: Awaitable[Result], timeout: float | None) -> Result:
        try:
            return await asyncio.wait_for(call, timeout)
        except TimeoutError:
            raise MorayError(f"rank {member.rank} has stopped answering, last seen in {_place(member.pulse)}") from None
        except ray.exceptions.RayTaskError as error:
            raise MorayError(f"rank {member.rank} failed: {error.cause!r}") from None
        except ray.exceptions.RayError as error:
            cause = "ran out of memory" if isinstance(error, ray.exceptions.OutOfMemoryError) else "died"
            raise MorayError(f"rank {member.rank} {cause}, last seen in {_place(member.pulse)}") from None


def _place(pulse: Pulse) -> str:
    return f"step {pulse.step}, phase {pulse.phase}"


async def _all_or_first_failure(work: list[Any]) -> list[Any]:
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
