"""What the kernels of sparse attention take, and their twins too."""

from typing import NamedTuple

from torch import Tensor

KEY_EPS = 1e-6  # of the keys' LayerNorm, which does not follow the config
TILE_ROWS = 4
"""Up to this many rows of one sequence share each read of the indexer's keys."""
ROW_WORDS = 4
MOST_SCORES = 1 << 26
"""At once. Further rows take another round, so a long context needs no more memory."""
GPU_KEY_DIM, GPU_INDEX_HEADS = 128, (16, 32, 64)


class RowContexts(NamedTuple):
    """Where each of a step's rows finds its earlier tokens. In a CUDA graph only the tensors' values change."""

    entries: Tensor
    """int32 `[rows, ROW_WORDS]`: where its page table starts in `pages`, its position, and the rows of the tile that
    it begins, or 0. No tile crosses a multiple of `TILE_ROWS`."""
    pages: Tensor
    longest: int
    """No position reaches this."""
    scores: int
    """How many may be held at once: those of all the rows, or at least of a tile's."""


def most_scores(rows: int, longest: int) -> int:
    return min(rows * longest, max(MOST_SCORES, TILE_ROWS * longest))
