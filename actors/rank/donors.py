"""The ranks that serve while a new one loads, which it asks for its experts."""

import logging
import threading
import time
from typing import Any, NamedTuple

import numpy as np
import ray
from numpy.typing import NDArray

from moray.eplb.placement import Placement
from moray.messages.groups import ExpertPiece

logger = logging.getLogger(__name__)
GIVE_SECONDS = 20.0
"""A donor answers between two steps. If it takes longer, its group no longer serves."""
SLOWEST_BYTES_A_SECOND = 500e6
"""Below this, the checkpoint is likely to be quicker. The rate counts once `GIVE_SECONDS` have passed."""
PIECES_A_NODE = 6
"""On their way at once, through Ray's small object store."""


class Donors(NamedTuple):
    handles: list[Any]
    placement: Placement
    """Theirs, of which a migration may since have changed some."""
    takers: int
    """The ranks that load on this one's node."""


class PeerReader:
    def __init__(self, donors: Donors) -> None:
        self._donors, self._turns = donors, threading.Semaphore(max(PIECES_A_NODE // donors.takers, 1))
        self._began, self._bytes, self._given_up = 0.0, 0, False

    def ask(self, piece: ExpertPiece) -> NDArray[np.uint8] | None:
        """From any thread but the event loop's. After one failure, or if they are slow, it asks none again."""
        self._began = self._began or time.monotonic()
        for rank in np.flatnonzero((self._donors.placement[piece.layer] == piece.expert).any(1)).tolist():
            with self._turns:
                seconds = time.monotonic() - self._began
                if seconds > GIVE_SECONDS and self._bytes < seconds * SLOWEST_BYTES_A_SECOND:
                    self._give_up(f"they gave {self._bytes / seconds / 1e6:.0f} MB a second")
                if self._given_up:
                    return None
                try:
                    call = self._donors.handles[rank].give.remote(piece)
                    given: NDArray[np.uint8] | None = call.future().result(GIVE_SECONDS)
                except (ray.exceptions.RayError, TimeoutError) as error:
                    self._give_up(type(error).__name__)
                    return None
            if given is not None:
                self._bytes += len(given)
                return given
        return None

    def _give_up(self, why: str) -> None:
        if not self._given_up:
            logger.info("a new rank reads the rest of its experts from the checkpoint, not from its peers: %s", why)
        self._given_up = True
