"""The gated delta net for sequences of one row.

Its time is that of moving the states. So a row reads its state, but only notes its update of rank one beside it, and
the state is written when there is no room for another. The result adds what the noted updates would have changed.
"""

import triton
import triton.language as tl

from moray.kernels.chain import prefetch, take_turn
from moray.kernels.gdn.pending import (
    CORRECTIONS,
    COUNT,
    DECAYS,
    KEYS,
    MOST,
    SIZE,
    TOTAL,
    clear_pending,
    load_settled,
    read_pending,
)
from moray.kernels.gdn.row import load_recent, load_weights, read_row, store_recent, store_row
from moray.kernels.gdn.shared import DIM, KEPT, NULL_SLOT, read_entry


@triton.jit
def _project(
    state: tl.tensor, present: tl.tensor, query: tl.tensor, key: tl.tensor, LINES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The stored state times the query, and times the key."""
    WARPS: tl.constexpr = 4  # each sums its own lines until the end
    index = tl.arange(0, LINES)
    inside = tl.reshape(index, [WARPS, LINES // WARPS, 1]) * DIM + tl.arange(0, DIM)[None, None, :]
    by_query, by_key = tl.zeros([WARPS, DIM], tl.float32), tl.zeros([WARPS, DIM], tl.float32)
    for start in range(0, DIM, LINES):
        tile = tl.load(state + start * DIM + inside, present, 0)
        by_query += tl.sum(tile * tl.reshape(tl.gather(query, start + index, 0), [WARPS, LINES // WARPS, 1]), 1)
        by_key += tl.sum(tile * tl.reshape(tl.gather(key, start + index, 0), [WARPS, LINES // WARPS, 1]), 1)
    return tl.sum(by_query, 0), tl.sum(by_key, 0)


@triton.jit(do_not_specialize=["stride"], do_not_specialize_on_alignment=["singles"])
def decode_singles(
    qkvz: tl.tensor, ba: tl.tensor, taps: tl.tensor, rates: tl.tensor, dt_bias: tl.tensor, gain: tl.tensor, eps: float,
    conv: tl.tensor, recurrent: tl.tensor, pending: tl.tensor, singles: tl.tensor, out: tl.tensor, scales: tl.tensor,
    stride: int, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, LINES: tl.constexpr, PREFETCHED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A program has one value head of one sequence, and takes its state `LINES` lines at a time."""
    head, index = tl.program_id(0), tl.program_id(1)
    row, source, target, _ = read_entry(singles, index, index + 1)
    if row < 0:
        take_turn(CHAINED)  # or the next kernel could overtake the last
        return
    place, present = source.to(tl.int64) * HEADS + head, source != NULL_SLOT
    prefetch(conv + place * KEPT * 3 * DIM, 2 * KEPT * 3 * DIM, CHAINED)
    prefetch(pending + place * SIZE, 4 * SIZE, CHAINED)
    if index * HEADS < PREFETCHED:
        prefetch(recurrent + place * DIM * DIM, 4 * DIM * DIM, CHAINED)
    weights = load_weights(taps, rates, dt_bias, gain, head, KEY_HEADS, HEADS)
    take_turn(CHAINED)

    notes, count, total = read_pending(pending, source, head, HEADS)
    note, column = tl.arange(0, MOST), tl.arange(0, DIM)
    # Unused notes are loaded too, so that no load waits for the count.
    keys = tl.load(notes + KEYS + note[:, None] * DIM + column[None, :])
    corrections = tl.load(notes + CORRECTIONS + note[:, None] * DIM + column[None, :])
    decays = tl.load(notes + DECAYS + note)
    inputs, recent = read_row(qkvz, ba, row, head, weights, load_recent(conv, source, head, HEADS), KEY_HEADS, HEADS)
    query, key, value, gate, beta, g = inputs
    total += g
    noted = note[:, None] < count
    corrections *= tl.exp(total - decays)[:, None]
    noted_by_query = tl.sum(tl.where(noted, corrections * tl.sum(keys * query[None, :], 1)[:, None], 0.0), 0)
    noted_by_key = tl.sum(tl.where(noted, corrections * tl.sum(keys * key[None, :], 1)[:, None], 0.0), 0)
    overlap = tl.sum(key * query)
    if target != NULL_SLOT:
        store_recent(conv, target, head, recent, HEADS)

    by_query, by_key = _project(recurrent + place * DIM * DIM, present, query, key, LINES)
    correction = (value - noted_by_key - tl.exp(total) * by_key) * beta
    mixed = noted_by_query + tl.exp(total) * by_query + overlap * correction
    store_row(mixed, gate, weights, eps, row, head, out, scales, stride, HEADS, CHAINED)

    if target != NULL_SLOT:
        if (target == source) & (count < MOST):
            tl.store(notes + KEYS + count * DIM + column, key)
            tl.store(notes + CORRECTIONS + count * DIM + column, correction)
            tl.store(notes + DECAYS + count, total)
            tl.store(notes + TOTAL, total)
            tl.store(notes + COUNT, count + 1.0)
        else:
            matrix = recurrent + (target.to(tl.int64) * HEADS + head) * DIM * DIM + column[None, :]
            for start in range(0, DIM, 32):
                line = start + tl.arange(0, 32)
                state = load_settled(recurrent, pending, source, head, line[:, None], column[None, :], HEADS)
                state = state * tl.exp(g) + tl.gather(key, line, 0)[:, None] * correction[None, :]
                tl.store(matrix + line[:, None] * DIM, state)
            tl.debug_barrier()  # every warp has read the count
            clear_pending(pending, target, head, HEADS)
