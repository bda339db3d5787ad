"""What the kernels of sparse attention take, and their twins too."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from moray.kernels.operands import ceil_div
from moray.messages.requests import PAGE_SIZE

KEY_EPS = 1e-6  # of the keys' LayerNorm, which does not follow the config
TILE_ROWS = 8
"""Up to this many rows of one sequence share each read of the indexer's keys."""
ROW_WORDS = 4
SPAN = 64
"""Keys are scored so many at a time."""
MOST_SCORES, ROUND_ROWS = 1 << 26, 8192
"""At once. Further rows take another round, so a long context needs no more memory."""
GPU_KEY_DIM, GPU_INDEX_HEADS = 128, (16, 32, 64)
HOPPER_RANK, HOPPER_WIDTHS, HOPPER_MOST_CHOSEN = 512, (512, 576), 4096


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

    def line(self, keys: Tensor) -> int:
        """The room for one row's scores of `[pages, keys of a page, width]`."""
        return _line(self.longest * keys.shape[1] // PAGE_SIZE)

    def rounds(self, keys: Tensor) -> Iterator[tuple[int, int]]:
        """The first row of each, and the number of its rows."""
        rows, fit = len(self.entries), min(self.scores // self.line(keys), ROUND_ROWS)
        at_once = rows if rows <= fit else fit // TILE_ROWS * TILE_ROWS
        for first in range(0, rows, at_once):
            yield first, min(at_once, rows - first)


class Chosen(NamedTuple):
    """The rows of a cache that each of a step's rows attends to."""

    slots: Tensor  # contiguous int32 [rows, most]. From its count on, a line is undefined.
    counts: Tensor  # contiguous int32 [rows]

    @staticmethod
    def empty(contexts: RowContexts, top_k: int) -> "Chosen":
        rows = len(contexts.entries)
        return Chosen(contexts.entries.new_empty(rows, top_k), contexts.entries.new_empty(rows))


def most_scores(rows: int, keys: int) -> int:
    """For rows that see up to so many keys."""
    return min(min(rows, ROUND_ROWS) * _line(keys), max(MOST_SCORES, TILE_ROWS * _line(keys)))


def _line(keys: int) -> int:
    return max(ceil_div(keys, SPAN), 1) * SPAN
