"""The controller's side of a rank's standby: a second process on its GPU, which has mapped its weights and waits."""

import asyncio
import logging
from typing import Any

import ray

from moray.actors.rank_handle import RankHandle, SpawnedActor
from moray.actors.rank_pool import RankPool
from moray.errors import MorayError
from moray.messages.groups import RankAssignment

logger = logging.getLogger(__name__)
FIRST_BACKOFF_SECONDS, LONGEST_BACKOFF_SECONDS = 2.0, 600.0
POLL_SECONDS = 600.0


async def keep_standby(pool: RankPool, rank: RankHandle, assignment: RankAssignment) -> None:
    """Until it is cancelled, which leaves `rank.standby` if one is ready. A standby's failure never harms the rank."""
    backoff = FIRST_BACKOFF_SECONDS
    while not rank.gone:
        handle = None
        try:
            shared = await _answer(rank.handle.share_weights.remote())
            if rank.gone:
                return
            handle = pool.create_standby(rank)
            async with asyncio.timeout(assignment.config.startup_timeout):
                where = await handle.location.remote()
                await _answer(handle.survey.remote())
                await _answer(handle.stand_by.remote(assignment, shared))
            rank.standby, backoff = SpawnedActor(handle, where, rank.place.other), FIRST_BACKOFF_SECONDS
            while True:
                await _answer(handle.heartbeat.remote(POLL_SECONDS))
        except (MorayError, ray.exceptions.RayError, TimeoutError, ValueError) as error:  # the last: its name is taken
            rank.standby = None
            if not rank.gone:
                reason = error if isinstance(error, MorayError) else type(error).__name__
                logger.warning("rank %d has no standby, so a loss would now restart it: %s", rank.rank, reason)
        finally:
            if handle and not rank.standby:
                ray.kill(handle)
        await asyncio.sleep(backoff)
        backoff = min(4 * backoff, LONGEST_BACKOFF_SECONDS)


async def _answer(call: Any) -> Any:
    if isinstance(answer := await call, MorayError):
        raise answer
    return answer
