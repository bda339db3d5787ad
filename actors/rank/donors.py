"""The ranks that serve while a new one loads, which it asks for its experts."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray

from moray.eplb.placement import Placement
from moray.messages.groups import ExpertPiece

logger = logging.getLogger(__name__)
GIVE_SECONDS = 20.0
"""A donor answers between two steps. If one takes longer, its group no longer serves, and none is asked again."""


@dataclass
class Donors:
    handles: list[Any]
    placement: Placement
    """Theirs, of which a migration may since have changed some."""
    _given_up: bool = False

    def ask(self, piece: ExpertPiece) -> NDArray[np.uint8] | None:
        """From any thread but the event loop's."""
        for rank in np.flatnonzero((self.placement[piece.layer] == piece.expert).any(1)).tolist():
            if self._given_up:
                break
            try:
                given: NDArray[np.uint8] | None = self.handles[rank].give.remote(piece).future().result(GIVE_SECONDS)
            except (ray.exceptions.RayError, TimeoutError) as error:
                if not self._given_up:
                    logger.warning("a peer gives no experts (%s), so the checkpoint is read", type(error).__name__)
                self._given_up = True
            else:
                if given is not None:
                    return given
        return None
