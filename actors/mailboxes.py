"""A rank's outputs, held for each client until it polls."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, field

from moray.messages.requests import Output
from moray.messages.status import Load, Report

POLL_SECONDS = 1.0
ABANDONED_SECONDS = 30.0


@dataclass
class _Mailbox:
    outputs: list[Output] = field(default_factory=list)
    filled: asyncio.Event = field(default_factory=asyncio.Event)
    seen: float = 0.0


class Mailboxes:
    """Used on the actor's event loop only."""

    def __init__(self) -> None:
        self.load = Load(0, 0, 0.0)
        self._boxes: dict[str, _Mailbox] = {}
        self._owners: dict[str, _Mailbox] = {}  # by request id

    def expect(self, client: str, ids: list[str]) -> None:
        self._owners |= dict.fromkeys(ids, self._visit(client))

    def forget(self, ids: list[str]) -> None:
        for request_id in ids:
            self._owners.pop(request_id, None)

    def deliver(self, report: Report) -> None:
        self.load = report.load
        for output in report.outputs:
            if box := self._owners.pop(output.id, None) if output.finish else self._owners.get(output.id):
                box.outputs.append(output)
                box.filled.set()

    async def poll(self, client: str) -> Report:
        box = self._visit(client)
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL_SECONDS):
                await box.filled.wait()
        outputs, box.outputs = box.outputs, []
        box.filled.clear()
        return Report(outputs, self.load)

    def drop_abandoned(self) -> list[str]:
        """Forget the clients that have stopped polling, and return their requests' ids.

        A client that was only stalled finds an error for each of them when it returns.
        """
        now = time.monotonic()
        ids = [request_id for request_id, box in self._owners.items() if now - box.seen > ABANDONED_SECONDS]
        reason = f"the rank dropped this request, as nobody had asked for its tokens for {ABANDONED_SECONDS:.0f} s"
        self.deliver(Report([Output(request_id, None, "error", error=reason) for request_id in ids], self.load))
        self._boxes = {client: box for client, box in self._boxes.items() if now - box.seen < 20 * ABANDONED_SECONDS}
        return ids

    def _visit(self, client: str) -> _Mailbox:
        box = self._boxes.get(client) or self._boxes.setdefault(client, _Mailbox())
        box.seen = time.monotonic()
        return box
