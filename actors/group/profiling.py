"""Profiling every rank of the deployment at once, for /start_profile and /stop_profile."""

import asyncio
import logging
from collections.abc import Awaitable
from typing import Any

from ray.exceptions import RayError

from moray.actors.rank_handle import RankHandle
from moray.config.observability import ProfilerConfig
from moray.errors import MorayError

logger = logging.getLogger(__name__)
TIMEOUT_SHARE = 0.25
"""Of --step-timeout, that a profile may last. To stop one, torch holds the GIL for up to twice as long as it has
recorded, on whichever thread, and a rank that is silent for the whole timeout is replaced."""


class Profiling:
    """A failure here is the caller's to hear of, and costs no rank."""

    def __init__(self, step_timeout: float) -> None:
        self._longest = TIMEOUT_SHARE * step_timeout
        self._ranks: list[RankHandle] = []
        self._lock = asyncio.Lock()
        self._timer: asyncio.Task[None] | None = None
        self._unclaimed: dict[str, Any] | None = None  # the result of a profile that stopped by itself

    async def start(self, ranks: list[RankHandle], config: ProfilerConfig) -> dict[str, Any]:
        if config.profiler is None:
            example = '{"profiler": "torch", "torch_profiler_dir": "FOLDER"}'
            raise MorayError(f"profiling is off: start the server with --profiler-config '{example}'")
        seconds = min(config.max_seconds, self._longest)
        async with self._lock:
            if self._ranks:
                raise MorayError("a profile is already running; end it with /stop_profile")
            _mark(ranks, profiling=True)
            calls = (_answer(rank.handle.start_profile.remote(config, rank.rank)) for rank in ranks)
            answers = list(zip(ranks, await asyncio.gather(*calls), strict=True))
            if failures := [f"rank {rank.rank}: {answer}" for rank, answer in answers if answer]:
                started = (rank for rank, answer in answers if not answer)
                await asyncio.gather(*(_answer(rank.handle.stop_profile.remote(False)) for rank in started))
                _mark(ranks, profiling=False)
                raise MorayError(f"the profile did not start on {failures[0]}")
            self._ranks, self._unclaimed = ranks, None
            self._timer = asyncio.create_task(self._stop_after(seconds))
        why = ", since a longer one needs a higher --step-timeout" if seconds < config.max_seconds else ""
        logger.info("profiling %d ranks, for at most %g s%s", len(ranks), seconds, why)
        return {"ranks": len(ranks), "max_seconds": seconds}

    def adopt(self, ranks: list[RankHandle]) -> None:
        """End the profile that a lost controller had started on these ranks."""
        if ranks:
            self._ranks, self._timer = ranks, asyncio.create_task(self._stop_after(0))

    async def stop(self) -> dict[str, Any]:
        """Answers once the traces are written."""
        async with self._lock:
            if self._timer:
                self._timer.cancel()
            if self._ranks:
                return await self._write()
            result, self._unclaimed = self._unclaimed, None
            if result is None:
                raise MorayError("no profile is running; begin one with /start_profile")
            return result

    async def _stop_after(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        async with self._lock:
            self._unclaimed = await self._write()

    async def _write(self) -> dict[str, Any]:
        ranks, self._ranks = self._ranks, []
        answers = await asyncio.gather(*(_answer(rank.handle.stop_profile.remote(True)) for rank in ranks))
        _mark(ranks, profiling=False)
        traces = []
        for rank, answer in zip(ranks, answers, strict=True):
            if isinstance(answer, MorayError):
                logger.warning("rank %d has written no profile: %s", rank.rank, answer)
                traces.append({"rank": rank.rank, "node": rank.where.node, "error": str(answer)})
            else:
                logger.info("the profile of rank %d is %s, on %s", rank.rank, answer, rank.where.node)
                traces.append({"rank": rank.rank, "node": rank.where.node, "path": answer})
        return {"traces": traces}


def _mark(ranks: list[RankHandle], *, profiling: bool) -> None:
    for rank in ranks:
        rank.profiling = profiling


async def _answer(call: Awaitable[Any]) -> Any:
    try:
        return await call
    except RayError:
        return MorayError("it was lost")
