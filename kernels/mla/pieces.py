"""Deals a step's absorbed attention out to the SMs. csrc/mla/absorbed/call.cuh names the terms and reads the words."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from moray.kernels.operands import ceil_div

Ints = NDArray[np.int32]
Indices = NDArray[np.signedinteger[Any]]

ROWS, SPAN = 64, 64  # the pairs that a worker holds, and the keys that it takes at a time
NARROW = 16  # pairs in a tile of a tiny step, where moving queries and results takes longer than the products
TILE_COST, MERGE_COST = 2, 2  # in spans
HEADER_WORDS, WORKER_WORDS, MERGE_WORDS, TILE_WORDS = 4, 8, 4, 4
MERGE_WARPS = 32  # for each worker


def most_words(rows: int, sequences: int, heads: int, workers: int) -> int:
    tiles = max(rows * heads // ROWS + sequences, workers)
    return HEADER_WORDS + workers * (WORKER_WORDS + MERGE_WORDS) + tiles * TILE_WORDS


def describe(
    rows: Ints, counts: Ints, positions: Ints, bases: Ints, heads: int, workers: int, splits: bool, length: int = 0
) -> Ints:
    """At least `length` words. Without `splits`, one worker takes all of a tile's keys."""
    merges_at = HEADER_WORDS + workers * WORKER_WORDS
    tiles_at = merges_at + workers * MERGE_WORDS
    if not len(rows):
        return np.zeros(max(tiles_at, length), np.int32)
    pairs = counts * heads
    size = _tile_size(pairs, (positions + counts + SPAN - 1) // SPAN, workers, splits)
    twins = 2 if size > ROWS else 1
    tiles = _tiles(rows * heads, pairs, positions * heads, bases, size)
    spans = (tiles[:, 2] + tiles[:, 1] - 1) // (heads * SPAN) + 1
    if splits:
        cut_tiles, cut_spans = _cut(spans, workers // twins)
    else:
        order, cut_tiles = _deal(spans, workers // twins)
        tiles, spans, cut_spans = tiles[order], spans[order], np.zeros_like(cut_tiles)

    words = np.zeros(max(tiles_at + tiles.size, length), np.int32)
    words[tiles_at : tiles_at + tiles.size] = tiles.ravel()
    firsts, inside = cut_tiles[:-1], cut_spans[1:] > 0
    ends = cut_tiles[1:] + inside
    entries = words[HEADER_WORDS:merges_at].reshape(-1, twins, WORKER_WORDS)[: len(firsts)].swapaxes(0, 1)
    entries[..., :4] = tiles[firsts]
    entries[..., 4] = cut_spans[:-1]
    entries[..., 5] = firsts + 1
    entries[..., 6] = ends
    entries[..., 7] = np.where(inside, cut_spans[1:], spans[ends - 1])
    words[0] = twins > 1

    # A split tile's first piece is the last of a worker that ends inside it without having begun there.
    (openers,) = (inside & ((cut_spans[:-1] == 0) | (firsts != cut_tiles[1:]))).nonzero()
    if len(openers):
        split = cut_tiles[openers + 1]
        merges = words[merges_at:tiles_at].reshape(-1, MERGE_WORDS)[: len(split)]
        merges[:, :2] = tiles[split, :2]
        merges[:, 2] = openers * twins
        merges[:, 3] = firsts.searchsorted(split, "right") - openers
        tile_shift = (int(merges[:, 1].max()) - 1).bit_length()
        lanes = min(int(merges[:, 3].max()) - 1, workers * MERGE_WARPS // (len(split) << tile_shift), 16)
        words[1:HEADER_WORDS] = len(split), tile_shift, max(lanes, 1).bit_length() - 1
    return words


def shifts(words: Ints, heads: int, workers: int, moves: Ints) -> tuple[Ints, Ints, Ints]:
    """The words that change if rows lie further on: each one's index, a row of its sequence, and its value by move.

    `moves` is `[rows, choices]`. The piece that ends a tile takes the keys that are added.
    """
    tiles_at = HEADER_WORDS + workers * (WORKER_WORDS + MERGE_WORDS)
    firsts = np.arange(workers, dtype=np.int32) * WORKER_WORDS + HEADER_WORDS
    firsts = firsts[words[firsts + 1] > 0]
    listed = np.arange(tiles_at, len(words) - TILE_WORDS + 1, TILE_WORDS, dtype=np.int32)
    tiles = np.concatenate([firsts, listed[words[listed + 1] > 0]])
    lasts = tiles_at + (words[firsts + 6] - 1) * TILE_WORDS

    def offsets(at: Ints) -> Ints:
        return words[at + 2, None] + heads * moves[words[at] // heads]

    spans = (offsets(lasts) + words[lasts + 1, None] - 1) // (heads * SPAN) + 1
    ending = words[firsts + 7] == spans[:, 0]
    rows = words[np.concatenate([tiles, lasts[ending]])] // heads
    return np.concatenate([tiles + 2, firsts[ending] + 7]), rows, np.concatenate([offsets(tiles), spans[ending]])


def _tile_size(pairs: Ints, spans: Ints, workers: int, splits: bool) -> int:
    """The smallest that gives every piece of one span a worker. Failing that, twins if they would both have work."""
    if len(pairs) <= workers:
        for size in (NARROW, 2 * NARROW, ROWS):
            tiles = (pairs + size - 1) // size
            if (tiles @ spans if splits else tiles.sum()) <= workers // (1 if splits or size == ROWS else 4):
                return size
    weights = spans.astype(np.float64)
    alone, twinned = (pairs + ROWS - 1) // ROWS @ weights, (pairs + 2 * ROWS - 1) // (2 * ROWS) @ weights
    return 2 * ROWS if 3 * twinned <= 2 * alone else ROWS


def _tiles(first_pairs: Ints, pairs: Ints, offsets: Ints, bases: Ints, size: int) -> Ints:
    tiles = np.empty((len(pairs), TILE_WORDS), np.int32)
    tiles[:, 0], tiles[:, 1], tiles[:, 2], tiles[:, 3] = first_pairs, pairs, offsets, bases
    if pairs.max() > size:
        counts = (pairs + size - 1) // size
        tiles = tiles.repeat(counts, 0)
        before = (np.arange(len(tiles)) - (counts.cumsum() - counts).repeat(counts)) * size
        tiles[:, 0] += before
        tiles[:, 1] = np.minimum(tiles[:, 1] - before, size)
        tiles[:, 2] += before
    return tiles


def _cut(spans: Ints, workers: int) -> tuple[Indices, Indices]:
    """The tile and the span at which each worker begins, and then those after the last one's end."""
    count, longest = len(spans), int(spans.max())
    ends = (spans + TILE_COST).cumsum()
    total = int(ends[-1])
    if count <= workers:
        # One piece for each worker, if the longest is no worse than an even share with its extra piece.
        limit = max(ceil_div(total - count * TILE_COST, workers), 1)
        for most in range(limit, limit + 2 * TILE_COST + 1):
            if longest <= most + (MERGE_COST if most > 1 else 1):
                return np.arange(count + 1, dtype=np.int32), np.zeros(count + 1, np.int32)
            parts = (spans + most - 1) // most
            if parts.sum() <= workers:
                tiles = np.arange(count).repeat(parts)
                index = np.arange(len(tiles)) - (parts.cumsum() - parts)[tiles]
                return np.append(tiles, count), np.append(spans[tiles] * index // parts[tiles], 0)
    else:
        # Whole tiles, as many for each worker, on the same terms.
        each = ceil_div(count, workers)
        if each * (longest + TILE_COST) <= total / workers + TILE_COST + MERGE_COST:
            tiles = np.minimum(np.arange(0, count + each, each, dtype=np.int32), count)
            return tiles, np.zeros_like(tiles)
    # Even shares of the cost. A cut among a tile's overhead moves to its start, and may then meet another.
    marks = np.arange(workers) * total // workers
    tiles = ends.searchsorted(marks, "right")
    firsts = np.maximum(marks - ends[tiles] + spans[tiles], 0)
    differs = np.append(True, (tiles[1:] != tiles[:-1]) | (firsts[1:] != firsts[:-1]))
    return np.append(tiles[differs], count), np.append(firsts[differs], 0)


def _deal(spans: Ints, workers: int) -> tuple[Indices, Indices]:
    """An order of the tiles, and where each worker begins in it. The longest go first, dealt forth and back."""
    turn, place = np.divmod(np.arange(len(spans)), workers)
    owners = np.where(turn % 2, workers - 1 - place, place).astype(np.int16)
    order = np.argsort(-spans, kind="stable")[np.argsort(owners, kind="stable")]
    return order, np.append(0, np.bincount(owners).cumsum())
