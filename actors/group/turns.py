"""The order in which expert groups reserve room."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")
TURN_SECONDS = 4.0
"""Ample for a reservation that finds room."""


class ReservationTurns:
    """One group at a time, so that each sees what the others have taken.

    A group that waits for nodes gives way to one that has just lost a rank, and so may have room for its replacement.
    """

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._urgent = 0
        self._wanted = asyncio.Event()  # set while an urgent group waits

    async def take(self, reserve: Callable[[], Coroutine[Any, Any, T]], *, urgent: bool) -> T:
        """`reserve` must give back what it holds when it is cancelled. It is then called again later."""
        while True:
            await self._acquire(urgent)
            try:
                async with asyncio.timeout(None) as turn:
                    ending = asyncio.create_task(self._end_when_wanted(turn, TURN_SECONDS if urgent else 0))
                    try:
                        return await reserve()
                    finally:
                        ending.cancel()
            except TimeoutError:
                if not turn.expired():
                    raise
                urgent = False
            finally:
                self._lock.release()

    async def _acquire(self, urgent: bool) -> None:
        self._count_urgent(urgent)
        try:
            await self._lock.acquire()
        finally:
            self._count_urgent(-urgent)

    def _count_urgent(self, change: int) -> None:
        self._urgent += change
        if self._urgent:
            self._wanted.set()
        else:
            self._wanted.clear()

    async def _end_when_wanted(self, turn: asyncio.Timeout, least_seconds: float) -> None:
        await asyncio.sleep(least_seconds)
        await self._wanted.wait()
        turn.reschedule(0)
