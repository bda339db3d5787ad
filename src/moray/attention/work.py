"""A step as lists of work for the GPU's kernels, eight words an entry. csrc/attention/cache.cuh has the twins."""

import numpy as np
from numpy.typing import NDArray

from moray.attention.cache import AttentionMetadata, Ints, starts
from moray.messages.requests import PAGE_SIZE
from moray.scheduler.pages import AttentionWindow

ENTRY_WORDS = 8


def select(metadata: AttentionMetadata, wanted: NDArray[np.bool_]) -> AttentionMetadata:
    return AttentionMetadata(
        metadata.rows[wanted],
        metadata.counts[wanted],
        metadata.positions[wanted],
        metadata.bases[:, wanted],
        metadata.pages,
    )


def join(lists: list[Ints], metadata: AttentionMetadata) -> Ints:
    """A description: the lists, then the pages."""
    return np.concatenate([*(entries.ravel() for entries in lists), metadata.pages])


def count_tiles(counts: Ints, group: int, size: int) -> Ints:
    return (counts * group + size - 1) // size


def tiles(metadata: AttentionMetadata, group: int, size: int, total: int = 0) -> Ints:
    """`[tables, tiles, words]`: runs of up to `size` pairs of a row and a query head of a group, the longest first.

    The words are the sequence's first row, its position and its base, and the tile's first pair and its end. Empty
    tiles follow, up to `total`.
    """
    counts = count_tiles(metadata.counts, group, size)
    owners, indices = _spread(counts)
    order = np.argsort(-metadata.positions[owners] * group - indices * size, kind="stable")
    owners, firsts = owners[order], indices[order] * size
    padded = np.zeros((len(metadata.bases), max(len(owners), total), ENTRY_WORDS), np.int32)
    found = padded[:, : len(owners)]
    found[..., 0], found[..., 1], found[..., 2] = (
        metadata.rows[owners],
        metadata.positions[owners],
        metadata.bases[:, owners],
    )
    found[..., 3], found[..., 4] = firsts, np.minimum(firsts + size, metadata.counts[owners] * group)
    return padded


def pieces(
    metadata: AttentionMetadata, table: int, attention_window: AttentionWindow, spare: int, least: int, room: int = 0
) -> Ints:
    """For sequences of one row: `spare` more entries than sequences, or than `room`; the unused have the row -1.

    The spare ones split the sequences that would keep the rest waiting, if they have more than `least` pages. The
    words are the row, its position and its base; the pages that the row sees before the piece and after it; and its
    index among the row's pieces, their number, and where their partial results begin.
    """
    count = len(metadata.rows)
    found = np.zeros((max(count, room) + spare, ENTRY_WORDS), np.int32)
    found[:count, 0], found[:count, 1], found[:count, 2] = metadata.rows, metadata.positions, metadata.bases[table]
    found[count:, 0] = -1
    if not (spare and count) or metadata.positions.max() < least * PAGE_SIZE:
        return found
    sizes = metadata.positions // PAGE_SIZE + 1 - attention_window.first(metadata.positions) // PAGE_SIZE
    limit = max(least, -(-int(sizes.sum()) // spare))
    if sizes.max() > limit:
        counts = (sizes + limit - 1) // limit
        owners, indices = _spread(counts)
        cut, whole = found[owners], sizes[owners]
        before, end = (whole * at // counts[owners] for at in (indices, indices + 1))
        cut[:, 3:].T[:] = before, whole - end, indices, counts[owners], starts(counts * (counts > 1))[owners]
        found[: len(cut)] = cut[np.argsort(before - end, kind="stable")]
    return found


def _spread(counts: Ints) -> tuple[Ints, Ints]:
    """For so many parts of each item: each part's item, and its index there."""
    owners = np.arange(len(counts), dtype=np.int32).repeat(counts)
    return owners, np.arange(len(owners), dtype=np.int32) - starts(counts)[owners]
