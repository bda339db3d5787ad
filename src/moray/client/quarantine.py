"""Telling a request that crashes ranks from those that were merely there: each suspect runs alone for a while."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

SUSPECT_AFTER = 2
GUILTY_AFTER = 3
PROOF_TOKENS = 4
"""A sequence that gains this many is cleared. With 1, a crash in each decode step would never be caught."""
RENEW_SECONDS = 1.0
CHECK_SECONDS = 0.02


@dataclass(slots=True)
class CrashRecord:
    """The crashes that a sequence has been through since it last made progress."""

    crashes: int = 0
    alone: int = 0
    """Those in which it had its expert group to itself."""
    on_trial: bool = False
    epoch: int = -1
    length: int = 0
    """The dispatcher's epoch and the length of the output at the last of them."""

    def strike(self, epoch: int, length: int) -> bool:
        """Whether this is news: a group's ranks go one after another, and within an epoch that is all one crash."""
        if length >= self.length + PROOF_TOKENS:
            self.crashes, self.alone, self.on_trial = 0, 0, False
        elif epoch == self.epoch:
            return False
        self.crashes, self.alone = self.crashes + 1, self.alone + self.on_trial
        self.epoch, self.length, self.on_trial = epoch, length, False
        return True

    def suspect(self, length: int) -> bool:
        return self.crashes >= SUSPECT_AFTER and length < self.length + PROOF_TOKENS

    @property
    def guilty(self) -> bool:
        return self.alone >= GUILTY_AFTER


async def hold_trial(ranks: Sequence[Any], name: str, begin: Callable[[], None], lasts: Callable[[], bool]) -> bool:
    """Clear the ranks of a group for the request `name`, call `begin`, and keep them clear while the trial `lasts`.

    False if they could not be had. Every ingress claims them in the same order, so one of two always wins.
    """
    claimed = []
    try:
        for rank in ranks:
            claimed.append(rank)
            if not await rank.isolate.remote(name):
                return False
        begin()
        renewed = time.monotonic()
        while lasts():
            await asyncio.sleep(CHECK_SECONDS)
            if time.monotonic() - renewed > RENEW_SECONDS:
                await asyncio.gather(*(rank.isolate.remote(name) for rank in ranks))
                renewed = time.monotonic()
        return True
    except Exception:  # whatever Ray raises, a rank is lost, and the request's own calls show that too
        return False
    finally:
        for rank in claimed:
            with suppress(Exception):
                await rank.reopen.remote(name)
