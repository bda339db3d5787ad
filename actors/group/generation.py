"""One generation of an expert group: a fixed set of ranks, from the call to join until they have all left."""

import asyncio
import secrets
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from moray.actors.rank_handle import RankHandle

ANSWER_SECONDS = 3.0  # ample for a rank that is alive to answer a call
ANNOUNCE_SECONDS = 0.5  # the streams wait meanwhile, and a rank whose device waits may hold the GIL


@dataclass
class Generation:
    number: int
    """Ranks use it to tell a late call about an earlier generation from one about theirs."""
    ranks: list[RankHandle]
    whole: bool
    """It was formed with all the ranks that the group was meant to have."""
    name: str = field(default_factory=lambda: secrets.token_hex(6))
    """No other generation of any group has had it."""
    inherited_broken: bool = False
    """A lost controller left it unfinished or short of ranks."""
    serving: bool = False
    broken: asyncio.Event = field(default_factory=asyncio.Event)
    tasks: list[asyncio.Task[Any]] = field(default_factory=list)
    """Cancelled when it ends."""

    @property
    def has_lost_rank(self) -> bool:
        return self.inherited_broken or any(rank.gone for rank in self.ranks)

    def abort(self) -> None:
        """The survivors may be waiting for a peer that will never come."""
        for rank in self.ranks:
            if not rank.gone:
                rank.handle.abort_group.remote(self.number)

    def end(self) -> None:
        for task in self.tasks:
            task.cancel()
        self.serving = False

    async def leave(self, step_timeout: float) -> None:
        """Returns when every rank has left or is lost."""
        # A rank that waits for a silent peer gives up at the step deadline, so it gets a little longer than that.
        seconds = 1.5 * step_timeout + ANSWER_SECONDS
        await asyncio.gather(*(self._leave(rank, seconds) for rank in self.ranks if not rank.gone))

    async def give_up_silent_ranks(self) -> None:
        """Before all are ended, so that the log names the rank that was at fault and not only those that noticed.

        A rank whose device waits for a lost peer may be silent too, so this ends as soon as any is known to be lost.
        """
        asked = {asyncio.create_task(rank.refresh(ANSWER_SECONDS)): rank for rank in self.ranks}
        waiting = set(asked)
        while waiting and not self.has_lost_rank:
            _, waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
        for task in waiting:
            task.cancel()
        for task, rank in [] if self.has_lost_rank else asked.items():
            if not task.result():
                rank.give_up()

    async def announce_end(self) -> None:
        """Before the survivors are ended, they tell their clients which requests were in the failed step."""
        calls = [rank.ask(rank.handle.announce_end.remote(), None) for rank in self.ranks if not rank.gone]
        with suppress(TimeoutError):  # the clients of a silent rank count its requests as they would a lost one's
            async with asyncio.timeout(ANNOUNCE_SECONDS):
                await asyncio.gather(*calls)

    async def _leave(self, rank: RankHandle, seconds: float) -> None:
        rank.inventory = await rank.ask(rank.handle.leave.remote(self.number, self.broken.is_set()), seconds)
