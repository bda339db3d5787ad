"""A rank's outputs, held for each client until it polls."""

import asyncio
import time
from dataclasses import dataclass, field

from moray.actors.waiting import wait_at_most
from moray.messages.requests import Output
from moray.messages.status import Load, Report

POLL_SECONDS = 1.0
ABANDONED_SECONDS = 5.0
FORGOTTEN_SECONDS = 600.0
CHECK_SECONDS = 0.002


@dataclass(eq=False)
class _Mailbox:
    outputs: list[Output] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    interrupted: list[str] = field(default_factory=list)
    filled: asyncio.Event = field(default_factory=asyncio.Event)
    seen: float = 0.0


class Mailboxes:
    """Used on the actor's event loop only."""

    def __init__(self) -> None:
        self.load = Load(0, 0, 0.0)
        self._boxes: dict[str, _Mailbox] = {}
        self._owners: dict[str, _Mailbox] = {}  # by request id
        self._ending = False

    def expect(self, client: str, ids: list[str]) -> None:
        self._owners |= dict.fromkeys(ids, self._visit(client))

    def forget(self, ids: list[str]) -> None:
        for request_id in ids:
            self._owners.pop(request_id, None)

    def deliver(self, report: Report) -> None:
        self.load = report.load
        for output in report.outputs:
            box = self._owners.get(output.id)
            if box is None:  # it has been aborted or dropped
                continue
            box.outputs.append(output)
            box.filled.set()
            if output.finish:
                del self._owners[output.id]

    def interrupt(self, ids: list[str]) -> None:
        """These were running when the group broke."""
        for request_id in ids:
            if box := self._owners.get(request_id):
                box.interrupted.append(request_id)
                box.filled.set()

    async def announce_end(self, interrupted: list[str]) -> None:
        """Returns once every client with requests here has been told which of them were running, if any."""
        self.interrupt(interrupted)
        self._ending = True
        boxes = set(self._owners.values())
        for box in boxes:
            box.filled.set()
        while any(box.filled.is_set() for box in boxes):
            await asyncio.sleep(CHECK_SECONDS)

    async def poll(self, client: str) -> Report:
        box = self._visit(client)
        await wait_at_most(POLL_SECONDS, box.filled)
        report = Report(box.outputs, self.load, box.dropped or (), box.interrupted or (), self._ending)
        box.outputs, box.dropped, box.interrupted = [], [], []
        box.filled.clear()
        return report

    def drop_abandoned(self) -> list[str]:
        """Drop the requests of the clients that have stopped polling. One that was only stalled submits them again."""
        now = time.monotonic()
        self._boxes = {client: box for client, box in self._boxes.items() if now - box.seen < FORGOTTEN_SECONDS}
        return self.drop([name for name, box in self._owners.items() if now - box.seen > ABANDONED_SECONDS])

    def drop_all(self) -> list[str]:
        return self.drop(list(self._owners))

    def drop(self, ids: list[str]) -> list[str]:
        """Hand them back to their clients. Gives those that still had one."""
        ids = [request_id for request_id in ids if request_id in self._owners]
        for request_id in ids:
            box = self._owners.pop(request_id)
            box.dropped.append(request_id)
            box.filled.set()
        return ids

    def _visit(self, client: str) -> _Mailbox:
        if client not in self._boxes:
            self._boxes[client] = _Mailbox()
        box = self._boxes[client]
        box.seen = time.monotonic()
        return box
