"""Running none but a trial's requests on a rank, to find the one that crashes ranks."""

import time

from moray.messages.requests import Request

ISOLATION_SECONDS = 5.0


class Isolation:
    """It expires unless the ingress prolongs it, so that a lost ingress cannot keep a rank closed."""

    def __init__(self, trial: str) -> None:
        self.trial = trial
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
        prefix = f"{self.trial}/"
        self.held |= {request.id: request for request in requests if not request.id.startswith(prefix)}
        return [request for request in requests if request.id.startswith(prefix)]

    def drop(self, ids: list[str]) -> list[str]:
        """Forget those that are held, and give the ids of the rest."""
        return [request_id for request_id in ids if self.held.pop(request_id, None) is None]
