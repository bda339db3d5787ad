"""One row of one value head, up to the delta rule and after it: for the kernels that go a row at a time."""

import triton
import triton.language as tl

from moray.kernels.gdn.shared import DIM, KEPT, L2_EPS, NULL_SLOT, first_channel, log_decay, silu, store_gated

# These stand in quotes below, since Triton evaluates annotations.
Vectors = tuple[tl.tensor, ...]
Parts = tuple[Vectors, ...]
"""Those of the query, then the key, then the value."""


@triton.jit
def _triple(at: tl.tensor, step: tl.constexpr, present: tl.tensor) -> "Vectors":
    at += tl.arange(0, DIM)
    return tl.load(at, present, 0), tl.load(at + step, present, 0), tl.load(at + 2 * step, present, 0)


@triton.jit
def load_recent(conv: tl.tensor, slot: tl.tensor, head: tl.tensor, HEADS: tl.constexpr) -> "Parts":
    at, present = conv + (slot.to(tl.int64) * HEADS + head) * KEPT * 3 * DIM, slot != NULL_SLOT
    return _triple(at, 3 * DIM, present), _triple(at + DIM, 3 * DIM, present), _triple(at + 2 * DIM, 3 * DIM, present)


@triton.jit
def store_recent(conv: tl.tensor, slot: tl.tensor, head: tl.tensor, recent: "Parts", HEADS: tl.constexpr) -> None:
    at = conv + (slot.to(tl.int64) * HEADS + head) * KEPT * 3 * DIM + tl.arange(0, DIM)
    for part in tl.static_range(3):
        for row in tl.static_range(KEPT):
            tl.store(at + (row * 3 + part) * DIM, recent[part][row])


@triton.jit
def _load_taps(
    taps: tl.tensor, part: tl.constexpr, head: tl.tensor, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr
) -> "Vectors":
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    at = taps + first_channel(part, head, KEY_HEADS, HEADS) + tl.arange(0, DIM)
    return tl.load(at), tl.load(at + CHANNELS), tl.load(at + 2 * CHANNELS), tl.load(at + 3 * CHANNELS)


@triton.jit
def load_weights(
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
def convolve_row(recent: "Vectors", new: tl.tensor, taps: "Vectors") -> tuple[tl.tensor, "Vectors"]:
    total = recent[0].to(tl.float32) * taps[0] + recent[1].to(tl.float32) * taps[1]
    total += recent[2].to(tl.float32) * taps[2] + new.to(tl.float32) * taps[3]
    return silu(total), (recent[1], recent[2], new)


@triton.jit
def read_row(
    qkvz: tl.tensor, ba: tl.tensor, row: tl.tensor, head: tl.tensor, weights: "Parts", recent: "Parts",
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
) -> tuple["Vectors", "Parts"]:  # fmt: skip
    """The query, key, value, gate, beta and log decay; and the convolution's state after the row."""
    rate, bias, _ = weights[3]
    line = qkvz + tl.cast(row, tl.int64) * (2 * (KEY_HEADS + HEADS) * DIM) + tl.arange(0, DIM)
    raw_query = tl.load(line + first_channel(0, head, KEY_HEADS, HEADS))
    raw_key = tl.load(line + first_channel(1, head, KEY_HEADS, HEADS))
    raw_value = tl.load(line + first_channel(2, head, KEY_HEADS, HEADS))
    gate = tl.load(line + first_channel(3, head, KEY_HEADS, HEADS))
    beta = tl.sigmoid(tl.load(ba + row * 2 * HEADS + head).to(tl.float32))
    g = log_decay(tl.load(ba + row * 2 * HEADS + HEADS + head), rate, bias)
    query, queries = convolve_row(recent[0], raw_query, weights[0])
    key, keys = convolve_row(recent[1], raw_key, weights[1])
    value, values = convolve_row(recent[2], raw_value, weights[2])
    query *= tl.rsqrt((tl.sum(query * query) + L2_EPS) * DIM)
    key *= tl.rsqrt(tl.sum(key * key) + L2_EPS)
    return (query, key, value, gate, beta, g), (queries, keys, values)


@triton.jit
def store_row(
    mixed: tl.tensor, gate: tl.tensor, weights: "Parts", eps: float, row: tl.tensor, head: tl.tensor, out: tl.tensor,
    scales: tl.tensor, stride: int, HEADS: tl.constexpr, NATIVE_FP8: tl.constexpr,
) -> None:  # fmt: skip
    rows, gain = row + tl.zeros([1], tl.int32), weights[3][2]
    store_gated(mixed[None, :], gate[None, :], gain, eps, rows, rows >= 0, head, out, scales, stride, HEADS, NATIVE_FP8)
