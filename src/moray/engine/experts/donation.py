"""A new rank takes its experts from the ranks that serve, a few pieces between each two of their steps."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray

from moray.engine.experts.mover import HostCopy
from moray.engine.experts.records import byte_range, record_bytes, record_shapes, scatter
from moray.eplb.placement import Placement
from moray.messages.groups import ExpertPiece
from moray.moe.layer import MoeLayer

PIECE_BYTES = 16 << 20
PIECES_AT_ONCE = 6

AskPeers = Callable[[ExpertPiece], NDArray[np.uint8] | None]
"""From any thread. None if no peer gives the piece."""


def copy_piece(layers: Sequence[MoeLayer], held: NDArray[np.int64], piece: ExpertPiece) -> HostCopy | None:
    """On the engine thread, so that no migration changes the slot meanwhile. `held` is `[layers, slots]`."""
    experts, slots = layers[piece.layer].experts, held[piece.layer].tolist()
    if piece.expert not in slots or record_shapes(experts) != piece.shapes:
        return None
    parts = record_bytes(experts, slots.index(piece.expert))
    return HostCopy(torch.cat(list(byte_range(parts, piece.start, piece.stop))))


def take_from_peers(
    layers: Sequence[MoeLayer], placement: Placement, rank: int, ask: AskPeers, advance: Callable[[float], None]
) -> Placement:
    """Fills that rank's slots in these layers. Gives the placement without the experts that did not come."""
    filled = placement.copy()

    @torch.inference_mode()
    def take(layer: int, slot: int) -> None:
        experts = layers[layer].experts
        parts, shapes = record_bytes(experts, slot), record_shapes(experts)
        for start in range(0, sum(map(len, parts)), PIECE_BYTES):
            piece = ExpertPiece(layer, int(placement[layer, rank, slot]), shapes, start, start + PIECE_BYTES)
            if (arrived := ask(piece)) is None:
                filled[layer, rank, slot] = -1
                return
            scatter(torch.tensor(arrived), list(byte_range(parts, piece.start, piece.stop)))

    wanted = np.argwhere(placement[: len(layers), rank] >= 0).tolist()
    with ThreadPoolExecutor(PIECES_AT_ONCE, "donation") as pool:
        for done, _ in enumerate(pool.map(lambda place: take(*place), wanted), 1):
            advance(done / len(wanted))
    return filled
