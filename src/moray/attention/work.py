"""A step as lists of work for the GPU's kernels, eight int32 an entry. csrc/attention/cache.cuh reads them."""

import numpy as np
from numpy.typing import NDArray

from moray.attention.cache import AttentionMetadata, Ints, starts
from moray.attention.shifts import Shifts
from moray.kernels.operands import ceil_div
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


def by_row(metadata: AttentionMetadata) -> AttentionMetadata:
    """Each row of a whole step as a sequence of its own."""
    counts = metadata.counts
    offsets = (metadata.positions - metadata.rows).repeat(counts)
    rows, ones = np.arange(len(offsets), dtype=np.int32), np.ones(len(offsets), np.int32)
    return AttentionMetadata(rows, ones, rows + offsets, metadata.bases.repeat(counts, 1), metadata.pages)


def join(lists: list[Ints], metadata: AttentionMetadata) -> Ints:
    """A description: the lists, then the pages."""
    return np.concatenate([*(entries.ravel() for entries in lists), metadata.pages])


def count_tiles(counts: Ints, group: int, size: int) -> Ints:
    return (counts * group + size - 1) // size


def tiles(metadata: AttentionMetadata, group: int, size: int, total: int = 0) -> Ints:
    """Prefill work, as `[KV cache groups, tiles, 8]`, the longest first. Empty tiles follow, up to `total`.

    A tile is up to `size` (row, query head) pairs of one sequence, for the `group` query heads of a KV head. Its entry
    has the sequence's first row, its position and its base, and the tile's first pair and its end.
    """
    counts = count_tiles(metadata.counts, group, size)
    owners, indices = _spread(counts)
    order = np.argsort(-metadata.positions[owners] * group - indices * size, kind="stable")
    owners, firsts = owners[order], indices[order] * size
    padded = np.zeros((len(metadata.bases), max(len(owners), total), ENTRY_WORDS), np.int32)
    found = padded[:, : len(owners)]
    found[..., 0] = metadata.rows[owners]
    found[..., 1] = metadata.positions[owners]
    found[..., 2] = metadata.bases[:, owners]
    found[..., 3] = firsts
    found[..., 4] = np.minimum(firsts + size, metadata.counts[owners] * group)
    return padded


def pieces(
    metadata: AttentionMetadata, table: int, attention_window: AttentionWindow, spare: int, least: int, room: int = 0
) -> Ints:
    """Decode work: `spare` more entries than sequences, or than `room`; the unused have the row -1.

    The spare ones split (as in split-KV) the sequences that would keep the rest waiting, if they have more than `least`
    pages. An entry has the row, its position and its base; the pages that the row sees before the piece and after it;
    and its index among the row's pieces, their number, and where their partial results begin.
    """
    count = len(metadata.rows)
    found = np.zeros((max(count, room) + spare, ENTRY_WORDS), np.int32)
    found[:count, 0] = metadata.rows
    found[:count, 1] = metadata.positions
    found[:count, 2] = metadata.bases[table]
    found[count:, 0] = -1
    if not (spare and count) or metadata.positions.max() < least * PAGE_SIZE:
        return found
    sizes = metadata.positions // PAGE_SIZE + 1 - attention_window.first(metadata.positions) // PAGE_SIZE
    limit = max(least, ceil_div(int(sizes.sum()), spare))
    if sizes.max() > limit:
        counts = (sizes + limit - 1) // limit
        owners, indices = _spread(counts)
        cut, whole = found[owners], sizes[owners]
        before = whole * indices // counts[owners]
        end = whole * (indices + 1) // counts[owners]
        cut[:, 3] = before
        cut[:, 4] = whole - end
        cut[:, 5] = indices
        cut[:, 6] = counts[owners]
        cut[:, 7] = starts(np.where(counts > 1, counts, 0))[owners]  # a whole sequence has no partial results
        longest_first = np.argsort(before - end, kind="stable")
        found[: len(cut)] = cut[longest_first]
    return found


def entries_of(words: Ints, metadata: AttentionMetadata) -> Ints:
    """Those of all the lists in a description."""
    return words[: len(words) - len(metadata.pages)].reshape(-1, ENTRY_WORDS)


def position_shifts(entries: Ints, moves: Ints) -> Shifts:
    """Tiles and pieces both begin with a row and its position."""
    used = (entries[:, 0] >= 0).nonzero()[0].astype(np.int32)
    found = entries.take(used, 0)
    return Shifts(used * ENTRY_WORDS + 1, found[:, 0], found[:, 1:2] + moves.take(found[:, 0], 0))


def piece_shifts(entries: Ints, first: int, attention_window: AttentionWindow, moves: Ints) -> Shifts:
    """For the pieces from entry `first` on. If a row comes to see a page more or less, its last piece takes that.

    If it enters the next block of a chunked window, its last piece takes all, and the others are empty.
    """
    cut = np.flatnonzero(entries[:, 6] > 1).astype(np.int32)
    rows, before, after = entries[cut, 0], entries[cut, 3:4], entries[cut, 4:5]
    positions = entries[cut, 1:2] + moves[rows]
    oldest = attention_window.first(positions) // PAGE_SIZE
    sizes = positions // PAGE_SIZE - oldest + 1
    anew = (oldest > oldest[:, :1]) & attention_window.blocks
    befores, afters = before * ~anew, np.where(anew, sizes, after + sizes - sizes[:, :1]) * (after > 0)
    at = (first + cut) * ENTRY_WORDS
    return Shifts(np.concatenate([at + 3, at + 4]), np.concatenate([rows, rows]), np.concatenate([befores, afters]))


def _spread(counts: Ints) -> tuple[Ints, Ints]:
    """For so many parts of each item: each part's item, and its index there."""
    owners = np.arange(len(counts), dtype=np.int32).repeat(counts)
    return owners, np.arange(len(owners), dtype=np.int32) - starts(counts)[owners]
