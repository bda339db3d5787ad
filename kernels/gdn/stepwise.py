"""The gated delta net a row at a time, with a head's state in registers: for decoding, and for `--deterministic`."""

import triton
import triton.language as tl

from moray.kernels.chain import prefetch, take_turn
from moray.kernels.gdn.shared import (
    DIM,
    KEPT,
    L2_EPS,
    NULL_SLOT,
    first_channel,
    log_decay,
    read_entry,
    silu,
    store_gated,
)

# These stand in quotes below, since Triton evaluates annotations.
Vectors = tuple[tl.tensor, ...]
Parts = tuple[Vectors, ...]
"""Those of the query, then the key, then the value."""


@triton.jit
def _triple(at: tl.tensor, step: tl.constexpr, present: tl.tensor) -> "Vectors":
    at += tl.arange(0, DIM)
    return tl.load(at, present, 0), tl.load(at + step, present, 0), tl.load(at + 2 * step, present, 0)


@triton.jit
def _load_state(
    conv: tl.tensor, recurrent: tl.tensor, slot: tl.tensor, head: tl.tensor, HEADS: tl.constexpr
) -> tuple["Parts", tl.tensor]:
    """The last rows of the query, the key and the value; and the matrix."""
    place, present = slot.to(tl.int64) * HEADS + head, slot != NULL_SLOT
    matrix = recurrent + place * DIM * DIM + tl.arange(0, DIM)[:, None] * DIM + tl.arange(0, DIM)[None, :]
    state = tl.load(matrix, present, 0, eviction_policy="evict_first")
    at = conv + place * KEPT * 3 * DIM
    recent = _triple(at, 3 * DIM, present), _triple(at + DIM, 3 * DIM, present), _triple(at + 2 * DIM, 3 * DIM, present)
    return recent, state


@triton.jit
def _store_state(
    conv: tl.tensor, recurrent: tl.tensor, slot: tl.tensor, head: tl.tensor, recent: "Parts",
    state: tl.tensor, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    if slot != NULL_SLOT:
        place, column = slot.to(tl.int64) * HEADS + head, tl.arange(0, DIM)
        for part in tl.static_range(3):
            for row in tl.static_range(KEPT):
                tl.store(conv + ((place * KEPT + row) * 3 + part) * DIM + column, recent[part][row])
        tl.store(recurrent + place * DIM * DIM + column[:, None] * DIM + column[None, :], state)


@triton.jit
def _load_taps(
    taps: tl.tensor, part: tl.constexpr, head: tl.tensor, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr
) -> "Vectors":
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    at = taps + first_channel(part, head, KEY_HEADS, HEADS) + tl.arange(0, DIM)
    return tl.load(at), tl.load(at + CHANNELS), tl.load(at + 2 * CHANNELS), tl.load(at + 3 * CHANNELS)


@triton.jit
def _load_weights(
    taps: tl.tensor, rates: tl.tensor, dt_bias: tl.tensor, gain: tl.tensor, head: tl.tensor, KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
) -> "Parts":  # fmt: skip
    """The taps of the query, the key and the value; then the rest."""
    return (
        _load_taps(taps, 0, head, KEY_HEADS, HEADS),
        _load_taps(taps, 1, head, KEY_HEADS, HEADS),
        _load_taps(taps, 2, head, KEY_HEADS, HEADS),
        (tl.load(rates + head), tl.load(dt_bias + head), tl.load(gain + tl.arange(0, DIM))),
    )


@triton.jit
def _convolve(recent: "Vectors", new: tl.tensor, taps: "Vectors") -> tuple[tl.tensor, "Vectors"]:
    total = recent[0].to(tl.float32) * taps[0] + recent[1].to(tl.float32) * taps[1]
    total += recent[2].to(tl.float32) * taps[2] + new.to(tl.float32) * taps[3]
    return silu(total), (recent[1], recent[2], new)


@triton.jit
def _advance(
    qkvz: tl.tensor, ba: tl.tensor, row: tl.tensor, head: tl.tensor, weights: "Parts",
    recent: "Parts", state: tl.tensor, eps: float, out: tl.tensor, scales: tl.tensor, stride: int,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, CHAINED: tl.constexpr,
) -> tuple["Parts", tl.tensor]:  # fmt: skip
    """Stores the row's result, and returns the state after it."""
    rate, bias, gain = weights[3]
    line = qkvz + tl.cast(row, tl.int64) * (2 * (KEY_HEADS + HEADS) * DIM) + tl.arange(0, DIM)
    raw_query = tl.load(line + first_channel(0, head, KEY_HEADS, HEADS))
    raw_key = tl.load(line + first_channel(1, head, KEY_HEADS, HEADS))
    raw_value = tl.load(line + first_channel(2, head, KEY_HEADS, HEADS))
    gate = tl.load(line + first_channel(3, head, KEY_HEADS, HEADS))
    beta = tl.sigmoid(tl.load(ba + row * 2 * HEADS + head).to(tl.float32))
    decay = tl.exp(log_decay(tl.load(ba + row * 2 * HEADS + HEADS + head), rate, bias))
    query, queries = _convolve(recent[0], raw_query, weights[0])
    key, keys = _convolve(recent[1], raw_key, weights[1])
    value, values = _convolve(recent[2], raw_value, weights[2])
    query *= tl.rsqrt((tl.sum(query * query) + L2_EPS) * DIM)
    key *= tl.rsqrt(tl.sum(key * key) + L2_EPS)

    correction = (value - decay * tl.sum(state * key[:, None], 0)) * beta
    state = state * decay + key[:, None] * correction[None, :]
    mixed = tl.sum(state * query[:, None], 0)
    rows = row + tl.zeros([1], tl.int32)
    store_gated(mixed[None, :], gate[None, :], gain, eps, rows, rows >= 0, head, out, scales, stride, HEADS, CHAINED)
    return (queries, keys, values), state


@triton.jit(do_not_specialize=["stride"], do_not_specialize_on_alignment=["singles"])
def decode_singles(
    qkvz: tl.tensor, ba: tl.tensor, taps: tl.tensor, rates: tl.tensor, dt_bias: tl.tensor, gain: tl.tensor, eps: float,
    conv: tl.tensor, recurrent: tl.tensor, singles: tl.tensor, out: tl.tensor, scales: tl.tensor, stride: int,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A program has one value head of one sequence."""
    head, index = tl.program_id(0), tl.program_id(1)
    row, source, target, _ = read_entry(singles, index, index + 1)
    if row < 0:
        take_turn(CHAINED)  # or the next kernel could overtake the last
        return
    weights = _load_weights(taps, rates, dt_bias, gain, head, KEY_HEADS, HEADS)
    place = source.to(tl.int64) * HEADS + head
    prefetch(recurrent + place * DIM * DIM, 4 * DIM * DIM, CHAINED)
    prefetch(conv + place * KEPT * 3 * DIM, 2 * KEPT * 3 * DIM, CHAINED)
    take_turn(CHAINED)
    recent, state = _load_state(conv, recurrent, source, head, HEADS)
    recent, state = _advance(
        qkvz, ba, row, head, weights, recent, state, eps, out, scales, stride, KEY_HEADS, HEADS, CHAINED
    )
    _store_state(conv, recurrent, target, head, recent, state, HEADS)


@triton.jit(do_not_specialize=["stride", "run_count", "block_count"], do_not_specialize_on_alignment=["runs", "blocks"])
def walk_runs(
    qkvz: tl.tensor, ba: tl.tensor, taps: tl.tensor, rates: tl.tensor, dt_bias: tl.tensor, gain: tl.tensor, eps: float,
    conv: tl.tensor, recurrent: tl.tensor, runs: tl.tensor, run_count: int, blocks: tl.tensor, block_count: int,
    out: tl.tensor, scales: tl.tensor, stride: int, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Every row runs the same instructions on an unrounded state, so its bits do not depend on where steps are cut."""
    head = tl.program_id(0)
    first_block, count, source, _ = read_entry(runs, tl.program_id(1), run_count)
    take_turn(CHAINED)
    if count == 0:
        return
    weights = _load_weights(taps, rates, dt_bias, gain, head, KEY_HEADS, HEADS)
    recent, state = _load_state(conv, recurrent, source, head, HEADS)
    for block in range(first_block, first_block + count):
        first, rows, target, _ = read_entry(blocks, block, block_count)
        for row in range(first, first + rows):
            recent, state = _advance(
                qkvz, ba, row, head, weights, recent, state, eps, out, scales, stride, KEY_HEADS, HEADS, CHAINED
            )
        _store_state(conv, recurrent, target, head, recent, state, HEADS)
