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
    read_pending,
)
from moray.kernels.gdn.row import load_recent, load_weights, read_row, store_recent, store_row
from moray.kernels.gdn.shared import DIM, KEPT, NULL_SLOT, read_entry


@triton.jit(do_not_specialize=["stride"], do_not_specialize_on_alignment=["singles"])
def decode_singles(
    qkvz: tl.tensor, ba: tl.tensor, taps: tl.tensor, rates: tl.tensor, dt_bias: tl.tensor, gain: tl.tensor, eps: float,
    conv: tl.tensor, recurrent: tl.tensor, pending: tl.tensor, singles: tl.tensor, out: tl.tensor, scales: tl.tensor,
    stride: int, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A program has one value head of one sequence."""
    head, index = tl.program_id(0), tl.program_id(1)
    row, source, target, _ = read_entry(singles, index, index + 1)
    if row < 0:
        take_turn(CHAINED)  # or the next kernel could overtake the last
        return
    place, present = source.to(tl.int64) * HEADS + head, source != NULL_SLOT
    prefetch(conv + place * KEPT * 3 * DIM, 2 * KEPT * 3 * DIM, CHAINED)
    prefetch(pending + place * SIZE, 4 * SIZE, CHAINED)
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

    inside = column[:, None] * DIM + column[None, :]
    state = tl.load(recurrent + place * DIM * DIM + inside, present, 0, eviction_policy="evict_first")
    by_query, by_key = tl.sum(state * query[:, None], 0), tl.sum(state * key[:, None], 0)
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
            state *= tl.exp(total)
            for earlier in range(count):
                correction_then = tl.load(notes + CORRECTIONS + earlier * DIM + column)
                correction_then *= tl.exp(total - tl.load(notes + DECAYS + earlier))
                state += tl.load(notes + KEYS + earlier * DIM + column)[:, None] * correction_then[None, :]
            state += key[:, None] * correction[None, :]
            tl.store(recurrent + (target.to(tl.int64) * HEADS + head) * DIM * DIM + inside, state)
            clear_pending(pending, target, head, HEADS)
