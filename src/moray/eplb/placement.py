"""The placement that a group starts with."""

import numpy as np
from numpy.typing import NDArray

Placement = NDArray[np.int64]


def initial_placement(layers: int, experts: int, ranks: int, redundant: int = 0) -> Placement:
    """Consecutive experts on each rank, as evenly as they divide. Spare slots are empty."""
    slots = -(-(experts + redundant) // ranks)
    table = np.full((layers, ranks, slots), -1, np.int64)
    for rank, own in enumerate(np.array_split(np.arange(experts), ranks)):
        table[:, rank, : len(own)] = own
    return table
