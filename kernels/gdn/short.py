"""The gated delta net for a few short runs, such as drafts, with a state to store after each row.

One block would take long to move so many states. So each warp has a few columns of one, and a second kernel does what
needs a whole head. Each row is a block of its own, so a run's blocks have the numbers of its rows.
"""

import triton
import triton.language as tl

from moray.kernels.chain import prefetch, take_turn
from moray.kernels.gdn.pending import SIZE, clear_pending, load_settled
from moray.kernels.gdn.row import Vectors, convolve_row
from moray.kernels.gdn.shared import (
    DIM,
    KEPT,
    L2_EPS,
    NULL_SLOT,
    WORDS,
    first_channel,
    log_decay,
    read_entry,
    store_gated,
)

TILE = tl.constexpr(4)
"""Rows that `finish_runs` takes at once. With at least `KEPT`, only the first tile reads the source's."""


@triton.jit
def _load_taps(at: tl.tensor, CHANNELS: tl.constexpr) -> "Vectors":
    return tl.load(at), tl.load(at + CHANNELS), tl.load(at + 2 * CHANNELS), tl.load(at + 3 * CHANNELS)


@triton.jit
def _load_recent(at: tl.tensor, present: tl.tensor) -> "Vectors":
    return tl.load(at, present, 0), tl.load(at + 3 * DIM, present, 0), tl.load(at + 6 * DIM, present, 0)


@triton.jit
def _load_row(
    channels: "Vectors", ba: tl.tensor, blocks: tl.tensor, row: tl.tensor, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr
) -> "Vectors":
    """Its query, key and value before the convolution, its two gates, and the slot for the state after it."""
    line, gates = row * (2 * (KEY_HEADS + HEADS) * DIM), ba + row * 2 * HEADS
    query, key, value = tl.load(channels[0] + line), tl.load(channels[1] + line), tl.load(channels[2] + line)
    return query, key, value, tl.load(gates), tl.load(gates + HEADS), tl.load(blocks + row * WORDS + 2)


@triton.jit(do_not_specialize_on_alignment=["runs", "blocks"])
def walk_columns(
    qkvz: tl.tensor, ba: tl.tensor, taps: tl.tensor, rates: tl.tensor, dt_bias: tl.tensor, conv: tl.tensor,
    recurrent: tl.tensor, pending: tl.tensor, runs: tl.tensor, blocks: tl.tensor, mixed: tl.tensor,
    WIDTH: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A program has `WIDTH` columns of one value head of one run. `mixed` is float32 `[rows, HEADS, DIM]`."""
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    part, head, run = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first, count, source, _ = read_entry(runs, run, run + 1)
    if count == 0:
        take_turn(CHAINED)  # or the next kernel could overtake the last
        return
    place, present = source.to(tl.int64) * HEADS + head, source != NULL_SLOT
    line, column = tl.arange(0, DIM), part * WIDTH + tl.arange(0, WIDTH)
    prefetch(recurrent + (place * DIM + part * WIDTH) * DIM, 4 * WIDTH * DIM, CHAINED)
    of_query = first_channel(0, head, KEY_HEADS, HEADS) + line
    of_key = first_channel(1, head, KEY_HEADS, HEADS) + line
    of_value = first_channel(2, head, KEY_HEADS, HEADS) + column
    rate, bias = tl.load(rates + head), tl.load(dt_bias + head)
    kept = conv + place * KEPT * 3 * DIM
    prefetch(kept, 2 * KEPT * 3 * DIM, CHAINED)
    prefetch(pending + place * SIZE, 4 * SIZE, CHAINED)
    query_taps, key_taps = _load_taps(taps + of_query, CHANNELS), _load_taps(taps + of_key, CHANNELS)
    value_taps = _load_taps(taps + of_value, CHANNELS)
    take_turn(CHAINED)

    queries, keys = _load_recent(kept + line, present), _load_recent(kept + DIM + line, present)
    values = _load_recent(kept + 2 * DIM + column, present)
    channels = qkvz + of_query, qkvz + of_key, qkvz + of_value
    ahead = _load_row(channels, ba + head, blocks, first, KEY_HEADS, HEADS)
    state = load_settled(recurrent, pending, source, head, line[:, None], column[None, :], HEADS)
    for row in range(first, first + count):
        raw_query, raw_key, raw_value, b, a, target = ahead
        ahead = _load_row(channels, ba + head, blocks, tl.minimum(row + 1, first + count - 1), KEY_HEADS, HEADS)
        query, queries = convolve_row(queries, raw_query, query_taps)
        key, keys = convolve_row(keys, raw_key, key_taps)
        value, values = convolve_row(values, raw_value, value_taps)
        query *= tl.rsqrt((tl.sum(query * query) + L2_EPS) * DIM)
        key *= tl.rsqrt(tl.sum(key * key) + L2_EPS)
        state *= tl.exp(log_decay(a, rate, bias))
        correction = (value - tl.sum(state * key[:, None], 0)) * tl.sigmoid(b.to(tl.float32))
        state += key[:, None] * correction[None, :]
        tl.store(mixed + (row * HEADS + head) * DIM + column, tl.sum(state * query[:, None], 0))
        to = recurrent + (target.to(tl.int64) * HEADS + head) * DIM * DIM
        tl.store(to + line[:, None] * DIM + column[None, :], state, target != NULL_SLOT)


@triton.jit(do_not_specialize=["stride"], do_not_specialize_on_alignment=["runs", "blocks"])
def finish_runs(
    qkvz: tl.tensor, mixed: tl.tensor, gain: tl.tensor, eps: float, conv: tl.tensor, pending: tl.tensor,
    runs: tl.tensor, blocks: tl.tensor, out: tl.tensor, scales: tl.tensor, stride: int, KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """The gated norm, and all of each new state but its matrix. A program has one value head of one run."""
    WIDTH: tl.constexpr = 2 * (KEY_HEADS + HEADS) * DIM
    head, run, column = tl.program_id(0), tl.program_id(1), tl.arange(0, DIM)[None, :]
    first, count, source, _ = read_entry(runs, run, run + 1)
    gains = tl.load(gain + tl.arange(0, DIM))
    take_turn(CHAINED)
    earlier = conv + (source.to(tl.int64) * HEADS + head) * KEPT * 3 * DIM + column
    for begin in range(0, count, TILE):
        index = begin + tl.arange(0, TILE)
        rows, real = first + index, index < count
        targets = tl.load(blocks + rows * WORDS + 2, real, NULL_SLOT)
        values = tl.load(mixed + (rows[:, None] * HEADS + head) * DIM + column, real[:, None], 0)
        gates = qkvz + rows[:, None] * WIDTH + first_channel(3, head, KEY_HEADS, HEADS) + column
        gate = tl.load(gates, real[:, None], 0)
        windows = ()
        for entry in tl.static_range(KEPT * 3):  # as the state has them: by row, and then by part
            at = (index + entry // 3 - (KEPT - 1))[:, None]
            own = qkvz + (first + at) * WIDTH + first_channel(entry % 3, head, KEY_HEADS, HEADS) + column
            old = tl.load(earlier + ((at + KEPT) * 3 + entry % 3) * DIM, (at < 0) & (source != NULL_SLOT), 0)
            windows += (tl.where(at < 0, old, tl.load(own, real[:, None] & (at >= 0), 0)),)  # type: ignore[assignment]
        store_gated(values, gate, gains, eps, rows, real, head, out, scales, stride, HEADS, CHAINED)
        tl.debug_barrier()  # the source may be a target
        stored, places = targets != NULL_SLOT, targets.to(tl.int64) * HEADS + head
        for entry in tl.static_range(KEPT * 3):
            tl.store(conv + (places[:, None] * KEPT * 3 + entry) * DIM + column, windows[entry], stored[:, None])
        clear_pending(pending, targets, head, HEADS, stored)
