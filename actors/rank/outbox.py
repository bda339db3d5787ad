"""The way from the engine thread to the clients' mailboxes, and to the other ranks of the group."""

import asyncio
from typing import Any

from moray.actors.rank.mailboxes import Mailboxes
from moray.messages.status import Report


class ActorOutbox:
    """The engine's `Outbox`. It is made on the actor's event loop, and called on the engine thread."""

    def __init__(self, mailboxes: Mailboxes, peers: list[Any]) -> None:
        """`peers` are Ray's handles of the group's other rank actors."""
        self._mailboxes, self._peers, self._loop = mailboxes, peers, asyncio.get_running_loop()

    def publish(self, report: Report) -> None:
        if report.outputs:
            self._loop.call_soon_threadsafe(self._mailboxes.deliver, report)
        else:  # not worth waking the event loop for
            self._mailboxes.load = report.load

    def interrupt(self, ids: list[str]) -> None:
        self._loop.call_soon_threadsafe(self._mailboxes.interrupt, ids)

    def wake_peers(self, step: int) -> None:
        if self._peers:
            self._loop.call_soon_threadsafe(self._wake_peers, step)

    def _wake_peers(self, step: int) -> None:
        for peer in self._peers:
            peer.wake.remote(step)
