"""What a protocol provides to answer one request. streaming.py sends it."""

from abc import ABC, abstractmethod

from moray.errors import RequestError
from moray.frontend.deltas import Delta
from moray.frontend.frontend import PreparedRequest


class Reply(ABC):
    """A stream is `start`, a `chunk` for each delta, and then `end` or `error`. Each gives server-sent events, or b"".

    An unstreamed reply is `whole`, of the same deltas joined.
    """

    def __init__(self, prepared: PreparedRequest, *, streamed: bool) -> None:
        self.prepared = prepared
        self.streamed = streamed

    @abstractmethod
    def start(self) -> bytes: ...

    @abstractmethod
    def chunk(self, delta: Delta) -> bytes: ...

    @abstractmethod
    def end(self) -> bytes: ...

    @abstractmethod
    def error(self, error: RequestError) -> bytes: ...

    @abstractmethod
    def whole(self, deltas: list[Delta]) -> bytes:
        """A JSON document."""
