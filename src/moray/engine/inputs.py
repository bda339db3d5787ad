"""From a step's chunks to the arrays that the model and the attention back end read."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moray.attention.cache import Attention, Backend, Ints, Layout, starts
from moray.comm.replica import Replica
from moray.messages.requests import PAGE_SIZE
from moray.models.decoder import Rows
from moray.scheduler.pages import PADDING_PAGE
from moray.scheduler.scheduler import pages_for
from moray.scheduler.sequence import Chunk


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """Without waiting for the device, which a copy from pageable memory would do."""
    tensor = torch.from_numpy(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def pack(chunks: Sequence[Chunk], rows: int) -> tuple[Ints, Layout]:
    """The table that `unpack` reads, and the layout. Each row beyond the chunks' is a one-token padding sequence."""
    tokens: list[int] = []
    pages = array("i")
    for sequence, start, end, _ in chunks:
        # A token that is still on the device stands as -1 - (its row among the last step's samples).
        tokens += sequence.tokens[start:end] or [-1 - sequence.sample_row]
        pages += sequence.pages[: pages_for(end)]
    real, padding = len(tokens), rows - len(tokens)
    pages.extend([PADDING_PAGE] * padding)
    lengths = np.array([chunk.end for chunk in chunks] + [1] * padding, np.int32)
    counts = np.array([chunk.end - chunk.start for chunk in chunks] + [1] * padding, np.int32)
    layout = Layout(starts(counts), starts(-(-lengths // PAGE_SIZE)), np.array(pages, np.int32), lengths)

    positions = np.arange(rows) + np.repeat(lengths - layout.row_starts[1:], counts)
    page = layout.pages[np.repeat(layout.page_starts[:-1], counts) + positions // PAGE_SIZE]
    table = np.zeros((5, rows // 4 * 4 + 4), np.int32)  # lines on 16-byte bounds: one compiled kernel for all sizes
    table[0, :real] = tokens
    table[1, :real] = np.maximum(-1 - table[0, :real], 0)
    table[2, :rows] = positions
    table[3, :rows] = page * PAGE_SIZE + positions % PAGE_SIZE
    table[4, 0] = real
    return table, layout


def for_rank(table: Ints, index: int, share: int) -> Ints:
    """Count the real rows among those of the replica's rank `index`, each of whose ranks takes `share`."""
    table[4, 0] = min(max(table[4, 0] - index * share, 0), share)
    return table


def unpack(table: Tensor, rows: int, sampled: Tensor) -> Rows:
    """On the device, where `sampled` holds the last step's tokens."""
    known, sources, positions, cache_rows, _ = table[:, :rows]
    return Rows(torch.where(known < 0, sampled.index_select(0, sources), known), positions, cache_rows, table[4, 0])


class Staged(NamedTuple):
    """One step's inputs on the device."""

    table: Tensor
    size: int  # the replica's rows
    attention: Attention
    extra: Tensor

    def rows(self, sampled: Tensor) -> Rows:
        """Device work, which belongs inside a graph. `sampled` holds the last step's tokens."""
        return unpack(self.table, self.size, sampled)


class Inputs:
    def __init__(self, backend: Backend, replica: Replica) -> None:
        self._backend, self._replica = backend, replica
        self._fixed: dict[int, Tensor] = {}

    def stage(self, chunks: Sequence[Chunk], rows: int, *, graph: bool, extra: Ints | None = None) -> Staged:
        """Collective in the replica, each of whose ranks takes `rows`. `extra` travels along, to a 16-byte bound.

        With `graph`, all steps of as many rows and extra words land at the same addresses.
        """
        replica, device = self._replica, self._backend.cache.device
        table, layout = pack(chunks, rows * replica.size)
        if rows:
            table, layout = replica.announce((table, layout))
            self._backend.plan(layout, graph=graph)
        parts = [for_rank(table, replica.index, rows).ravel(), *([] if extra is None else [extra])]
        words = upload(np.concatenate(parts), device)
        if graph:
            words = self._fixed.setdefault(rows, words).copy_(words)
        return Staged(words[: table.size].view(table.shape), rows * replica.size, self._backend, words[table.size :])
