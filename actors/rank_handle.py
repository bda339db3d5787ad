"""The controller's side of one rank: its actor, the calls to it, and the watch over its progress."""

import asyncio
import time
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from moray import logs
from moray.actors.cluster.connection import full_disk, network_settings
from moray.actors.cluster.ownership import ActorPlace, actor_options
from moray.actors.placement_groups import bundle
from moray.actors.rank.process import RankLocation
from moray.actors.rank_actor import RankActor
from moray.actors.silence import SilenceLimit
from moray.config.engine import EngineConfig
from moray.errors import ModelChanged, MorayError
from moray.messages.groups import RankInventory
from moray.messages.hardware import RankHardware
from moray.messages.pin import ModelPin
from moray.messages.status import Cause, Fault, Heartbeat, State

HEARTBEAT_SECONDS = 1.0
OPEN_CALLS = 10_000  # each client keeps a poll open on the rank
IMPORT_SECONDS = 60.0  # loading a library holds the GIL, so a rank that starts may be silent for this long
LOCAL_WORK = ("starting", "fetching", "loading", "compiling")


class SpawnedActor(NamedTuple):
    handle: Any
    where: RankLocation
    place: ActorPlace

    @property
    def order(self) -> tuple[str, int]:
        return self.where.node_id, self.where.card or 0


async def spawn_actors(
    config: EngineConfig, pin: ModelPin, deployment: str | None, reservation: PlacementGroup
) -> list[SpawnedActor]:
    """One in each bundle, in order."""
    each = bundle(config)
    resources = {"num_cpus": each["CPU"], "num_gpus": each.get("GPU", 0)}
    places = [ActorPlace(index) for index in range(config.tensor_parallel_size)]
    handles = [create_actor(config, pin, deployment, reservation, place, resources) for place in places]
    try:
        async with asyncio.timeout(config.startup_timeout):
            locations = await asyncio.gather(*(handle.location.remote() for handle in handles))
    except (ray.exceptions.RayError, TimeoutError) as error:
        cause = full_disk() or f"Check that the disk of Ray's logs on its node is not full. {error}"
        raise MorayError(f"a rank's process did not start. {cause}") from None
    return sorted(map(SpawnedActor, handles, locations, places), key=lambda actor: actor.order)


def create_actor(
    config: EngineConfig,
    pin: ModelPin,
    deployment: str | None,
    reservation: PlacementGroup,
    place: ActorPlace,
    resources: dict[str, float],
    card: int | None = None,
) -> Any:
    options = {
        "max_concurrency": OPEN_CALLS,
        "runtime_env": {"env_vars": network_settings() | {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}},
        "enable_task_events": False,
        "scheduling_strategy": PlacementGroupSchedulingStrategy(reservation, place.bundle),
    }
    actor: Any = ray.remote(RankActor).options(**options, **resources, **actor_options(deployment, reservation, place))
    return actor.remote(config, pin, logs.configured(), deployment, card)


class Supervisor(Protocol):
    def rank_lost(self, rank: "RankHandle", fault: Fault, what: str) -> None:
        """Hears of a rank's first fault, and must kill the rank before it returns. `what` describes the fault."""


class RankHandle:
    def __init__(self, rank: int, actor: SpawnedActor, config: EngineConfig, supervisor: Supervisor) -> None:
        """`rank` counts among all ranks of the deployment."""
        self.rank = rank
        self.handle, self.where, self.place = actor
        self.standby: SpawnedActor | None = None
        """Once one has mapped its weights."""
        self.heartbeat = Heartbeat("starting", 0)
        self.hardware: RankHardware | None = None
        """None until `survey` has run."""
        self.inventory: RankInventory | None = None
        """None until it has loaded."""
        self.node_ranks = 1
        self.cache_tokens = 0
        """As of its last group."""
        self.has_served = False
        self.profiling = False
        """Starting or stopping a profile holds the GIL, so meanwhile it may be silent for the whole step timeout."""
        self.connecting = False
        """It opens a transport whose library holds the GIL meanwhile."""
        self._config, self._supervisor = config, supervisor
        self._gone: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._watching = asyncio.create_task(self._watch())

    @property
    def gone(self) -> bool:
        return self._gone.done()

    def kill(self) -> None:
        """Every call to it ends now."""
        if not self.gone:
            self._gone.set_result(None)
            self._watching.cancel()

    async def ask(self, call: Awaitable[Any], timeout: float | None) -> Any:
        """The answer; or None, when the rank is lost by this call or has been killed.

        The timeout does not cut short the loading of weights or kernels.
        """
        answer = asyncio.ensure_future(call)
        try:
            while True:
                done, _ = await asyncio.wait([answer, self._gone], timeout=timeout, return_when="FIRST_COMPLETED")
                working = self.heartbeat.phase in LOCAL_WORK and self.heartbeat.seconds < self._config.startup_timeout
                if done or not working:
                    break
            if self.gone:
                return None
            if not answer.done():
                self._fault("stuck", f"has hung for {timeout:.0f} s")
            elif isinstance(result := answer.result(), MorayError):
                self.fail(result)
            else:
                return result
        except ray.exceptions.RayTaskError as error:
            self._fault("failed", repr(error.cause))
        except ray.exceptions.OutOfMemoryError:
            self._fault("out_of_memory", "ran out of memory")
        except ray.exceptions.RayError:
            self._fault("died", "died")
        finally:
            answer.cancel()
        return None

    async def survey(self) -> bool:
        """Whether the rank has said what it runs on."""
        self.hardware = await self.ask(self.handle.survey.remote(), self._config.startup_timeout)
        return self.hardware is not None

    async def refresh(self, seconds: float) -> bool:
        """Whether it has answered in that time. Silence alone is no fault here."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                heartbeat = await self.ask(self.handle.heartbeat.remote(), None)
            self.heartbeat = heartbeat or self.heartbeat
            return True
        return False

    def status(self, group_state: State) -> dict[str, Any]:
        """For /moray/status, as of the last heartbeat."""
        return {
            "rank": self.rank,
            "pid": self.where.pid,
            "standby_pid": self.standby.where.pid if self.standby else None,
            "experts_from_peers": self.inventory.experts_from_peers if self.inventory else 0,
            "node": self.where.node,
            "device": self.where.device,
            "state": group_state if self.has_served else "loading",
            "phase": self.heartbeat.phase,
            "progress": self.heartbeat.done,
            "step": self.heartbeat.step,
            **self.heartbeat.load._asdict(),
            **self.heartbeat.totals._asdict(),
        }

    def fail(self, error: MorayError) -> None:
        self._fault("model_changed" if isinstance(error, ModelChanged) else "failed", str(error))

    def give_up(self) -> None:
        self._fault("frozen", "has stopped answering")

    async def _watch(self) -> None:
        deadline = self._config.step_timeout
        wait = min(HEARTBEAT_SECONDS, deadline / 4)
        limit = SilenceLimit(deadline)
        while heartbeat := await self._next_heartbeat(wait, limit):
            self.heartbeat = heartbeat
            # The peers of a frozen rank overrun too, and the margin lets its silence be noticed first.
            if heartbeat.stepping and heartbeat.phase != "idle" and heartbeat.seconds > deadline + 3 * wait:
                self._fault("stuck", f"has hung for {heartbeat.seconds:.0f} s")

    async def _next_heartbeat(self, wait: float, limit: SilenceLimit) -> Heartbeat | None:
        """Silence is counted in ticks of this loop, so that a pause of the controller is not taken for the rank's."""
        began, silence, profiled = time.monotonic(), -wait, self.profiling
        answer = asyncio.create_task(self.ask(self.handle.heartbeat.remote(wait), None))
        try:
            while not (await asyncio.wait([answer], timeout=wait))[0]:
                silence += wait
                profiled |= self.profiling
                patience = self._config.step_timeout if profiled else limit.seconds
                if self.connecting or not self.inventory:
                    patience = max(patience, IMPORT_SECONDS)
                if silence >= patience:
                    self.give_up()
                    return None
        finally:
            answer.cancel()
        heartbeat: Heartbeat | None = answer.result()
        if heartbeat and not profiled:
            limit.observe(heartbeat, time.monotonic() - began - wait)
        return heartbeat

    def _fault(self, cause: Cause, what: str) -> None:
        if not self.gone:
            self._supervisor.rank_lost(self, Fault(self.rank, cause, self.heartbeat.step, self.heartbeat.phase), what)
