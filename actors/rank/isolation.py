"""Running one request alone on a rank, to find out whether it is the one that crashes ranks."""

import time

from moray.messages.requests import Request

ISOLATION_SECONDS = 5.0


class Isolation:
    """It expires unless the ingress prolongs it, so that a lost ingress cannot keep a rank closed."""

    def __init__(self, request_id: str) -> None:
        self.request_id = request_id
        self.held: dict[str, Request] = {}
        """The other requests that have arrived meanwhile, by id."""
        self.prolong()

    @property
    def expired(self) -> bool:
        return time.monotonic() > self._deadline

    def prolong(self) -> None:
        self._deadline = time.monotonic() + ISOLATION_SECONDS

    def admit(self, requests: list[Request]) -> list[Request]:
        """Those that may run now. The rest are held."""
        self.held |= {request.id: request for request in requests if request.id != self.request_id}
        return [request for request in requests if request.id == self.request_id]

    def drop(self, ids: list[str]) -> list[str]:
        """Forget those that are held, and give the ids of the rest."""
        return [request_id for request_id in ids if self.held.pop(request_id, None) is None]
