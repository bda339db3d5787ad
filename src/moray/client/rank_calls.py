"""The Ray calls that carry sequences to a rank and its reports back.

Each step of a rank costs one call, however many sequences it served.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from moray.client.request_state import RankConnection
from moray.messages.requests import Request
from moray.messages.status import Report


@dataclass
class RankCalls:
    client: str
    """The caller's name on the ranks."""
    spawn: Callable[[Coroutine[Any, Any, None]], None]
    on_report: Callable[[RankConnection, Report], None]
    on_loss: Callable[[RankConnection, Exception], None]
    _unsent: dict[RankConnection, None] = field(default_factory=dict, init=False)

    def submit(self, connection: RankConnection, request: Request) -> None:
        """The rank is then polled for as long as the connection has live sequences."""
        connection.submits[request.id] = request
        self._send_soon(connection)

    def abort(self, connection: RankConnection, request_id: str) -> None:
        if request_id in connection.unconfirmed:
            connection.unconfirmed[request_id] = True
        elif connection.submits.pop(request_id, None) is None:
            connection.aborts.append(request_id)
            self._send_soon(connection)

    def send(self) -> None:
        """One submit and one abort per rank, for all that came up in this turn of the loop."""
        unsent, self._unsent = self._unsent, {}
        for connection in unsent:
            aborts, connection.aborts = connection.aborts, []
            submits, connection.submits = list(connection.submits.values()), {}
            try:
                if aborts:
                    self.spawn(self._confirm(connection.handle.abort.remote(aborts), connection, []))
                if submits:
                    call = connection.handle.submit.remote(self.client, submits)
                    connection.unconfirmed |= {request.id: False for request in submits}
                    self.spawn(self._confirm(call, connection, submits))
            except Exception as error:
                self.on_loss(connection, error)
            if connection.live and not connection.polling:
                connection.polling = True
                self.spawn(self._poll(connection))

    def _send_soon(self, connection: RankConnection) -> None:
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self.send)
        self._unsent[connection] = None

    async def _confirm(self, call: Awaitable[object], connection: RankConnection, submitted: list[Request]) -> None:
        try:
            await call
        except Exception as error:
            if any(request.id in connection.live for request in submitted):
                self.on_loss(connection, error)
        if ended := [request.id for request in submitted if connection.unconfirmed.pop(request.id)]:
            connection.aborts += ended
            self._send_soon(connection)

    async def _poll(self, connection: RankConnection) -> None:
        try:
            while connection.live:
                self.on_report(connection, await connection.handle.poll.remote(self.client))
                await asyncio.sleep(0)  # the readers go first: while they are busy, the rank gathers one fuller report
        except Exception as error:  # whatever Ray raises, the remedy is the same
            self.on_loss(connection, error)
        finally:
            connection.polling, connection.other_clients_load = False, 0
