"""The Triton kernels that write the cache. A pointer to FP8 comes as one to bytes."""

import triton
import triton.language as tl

from moray.kernels.chain import take_turn
from moray.kernels.codes import encode_e4m3
from moray.kernels.compressed import operands
from moray.kernels.compressed.heads import PAGE, WORDS, rotated, turn
from moray.kernels.dense.rows import store_fp8

OVERLAPPING = tl.constexpr(operands.OVERLAPPING)
COPIED = tl.constexpr(1024)
"""Columns of the compressors' inputs at a time."""


@triton.jit
def _keep(at: tl.tensor, values: tl.tensor) -> None:
    if at.dtype.element_ty == tl.uint8:
        tl.store(at, encode_e4m3(values))
    else:
        tl.store(at, values.to(at.dtype.element_ty))


@triton.jit(do_not_specialize=["stride"], do_not_specialize_on_alignment=["window_slots", "input_slots"])
def store_rows(
    latents: tl.tensor, query_gain: tl.tensor, key_gain: tl.tensor, rotations: tl.tensor,
    window: tl.tensor, window_slots: tl.tensor, kept: tl.tensor, input_slots: tl.tensor, out: tl.tensor,
    codes: tl.tensor, scales: tl.tensor, static_scale: tl.tensor, stride: int, FORMAT: tl.constexpr,
    EPS: tl.constexpr, RANK: tl.constexpr, GROUPS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr,
    TURNS: tl.constexpr, WINDOW_PAGE: tl.constexpr, WIDTH: tl.constexpr, KEPT: tl.constexpr, KEPT_PAGE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A program has one row's query latent, or its key, or some of its inputs."""
    row, role = tl.program_id(0).to(tl.int64), tl.program_id(1)
    line = latents + row * WIDTH
    if role == 0:
        columns = tl.arange(0, GROUPS)[:, None] * 128 + tl.arange(0, 128)[None, :]
        gains = tl.load(query_gain + columns, columns < RANK, 0.0)
        take_turn(CHAINED)
        query = tl.load(line + columns, columns < RANK, 0.0).to(tl.float32)
        normed = (query * tl.rsqrt(tl.sum(query * query) / RANK + EPS) * gains).to(latents.dtype.element_ty)
        if FORMAT == "plain":
            tl.store(out + row * RANK + columns, normed, columns < RANK)
        else:
            store_fp8(normed.to(tl.float32), row, 0, RANK, codes, scales, static_scale, stride, FORMAT, CHAINED)
    elif role == 1:
        column = tl.arange(0, DIM)[None, :]
        gain, slot = tl.load(key_gain + column), tl.load(window_slots + row).to(tl.int64)
        take_turn(CHAINED)
        key = tl.load(line + RANK + column).to(tl.float32)
        key = turn(key * tl.rsqrt(tl.sum(key * key) / DIM + EPS) * gain, rotations + row * 2 * TURNS, PAIRS, TURNS, 1)
        _keep(window + slot // PAGE * WINDOW_PAGE + slot % PAGE * DIM + column, key)
    elif kept is not None:
        place, copied = tl.load(input_slots + row).to(tl.int64), (role - 2) * COPIED + tl.arange(0, COPIED)
        take_turn(CHAINED)
        values = tl.load(line + RANK + DIM + copied, copied < KEPT)
        tl.store(kept + place // PAGE * KEPT_PAGE + place % PAGE * KEPT + copied, values, copied < KEPT)


@triton.jit(do_not_specialize=["table"], do_not_specialize_on_alignment=["contexts", "pages", "owners", "bases"])
def pool_groups(
    kept: tl.tensor, table: int, contexts: tl.tensor, pages: tl.tensor, owners: tl.tensor, bases: tl.tensor,
    bias: tl.tensor, key_bias: tl.tensor, pooled: tl.tensor, RATIO: tl.constexpr, DIM: tl.constexpr,
    KEY_DIM: tl.constexpr, COLUMNS: tl.constexpr, KEPT: tl.constexpr, KEPT_PAGE: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A program has some columns of the group that ends with its row. Those of the indexer's key come last."""
    SIDES: tl.constexpr = 2 if RATIO == OVERLAPPING else 1
    PARTS: tl.constexpr = (DIM + KEY_DIM) // COLUMNS
    row, first = (tl.program_id(0) // PARTS).to(tl.int64), tl.program_id(0) % PARTS * COLUMNS
    end = tl.load(contexts + row * WORDS + 1) + 1
    if end % RATIO != 0:
        take_turn(CHAINED)
        return
    out, width = pooled + row * (DIM + KEY_DIM) + first, tl.where(first < DIM, DIM, KEY_DIM)
    if KEY_DIM > 0:  # noqa: SIM102 (the first is decided when compiling)
        if first >= DIM:
            kept, bias, first = kept + 2 * SIDES * DIM, key_bias, first - DIM
    index, column = tl.arange(0, SIDES * RATIO)[:, None], tl.arange(0, COLUMNS)[None, :]
    token, side = end - SIDES * RATIO + index, index // RATIO * width + first + column
    held, own_pages = tl.maximum(token, 0), pages + tl.load(bases + tl.load(owners + row) + table)
    at = kept + tl.load(own_pages + held // PAGE).to(tl.int64) * KEPT_PAGE + held % PAGE * KEPT + side
    biases = tl.load(bias + index % RATIO * SIDES * width + side)
    take_turn(CHAINED)
    values, gates = tl.load(at).to(tl.float32), tl.load(at + SIDES * width).to(tl.float32)
    gates = tl.where(token >= 0, gates + biases, float("-inf"))
    weights = tl.exp(gates - tl.max(gates, 0, keep_dims=True))
    tl.store(out + column, tl.sum(weights * values, 0, keep_dims=True) / tl.sum(weights, 0, keep_dims=True))


@triton.jit
def _store_entry(
    pooled: tl.tensor, gain: tl.tensor, start: tl.tensor, frequencies: tl.tensor, out: tl.tensor, EPS: tl.constexpr,
    DIM: tl.constexpr, PAIRS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    column, pair = tl.arange(0, DIM)[None, :], tl.arange(0, DIM // 2)[None, :] - (DIM // 2 - PAIRS)
    gains, angles = tl.load(gain + column), start.to(tl.float32) * tl.load(frequencies + pair, pair >= 0, 0.0)
    take_turn(CHAINED)
    entry = tl.load(pooled + column)
    entry *= tl.rsqrt(tl.sum(entry * entry) / DIM + EPS) * gains
    _keep(out + column, rotated(entry, tl.cos(angles), tl.sin(angles)))


@triton.jit(do_not_specialize_on_alignment=["contexts", "pages"])
def store_entries(
    pooled: tl.tensor, contexts: tl.tensor, pages: tl.tensor, entries: tl.tensor, gain: tl.tensor,
    frequencies: tl.tensor, keys: tl.tensor, key_gain: tl.tensor, queries: tl.tensor, rotations: tl.tensor,
    EPS: tl.constexpr, RATIO: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr, TURNS: tl.constexpr,
    ENTRY_PAGE: tl.constexpr, KEY_DIM: tl.constexpr, HEADS: tl.constexpr, STRIDE: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A program has one row's entry, or its key for the indexer, or its queries for that."""
    row, role = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if role < 2:
        base, position = tl.load(contexts + row * WORDS), tl.load(contexts + row * WORDS + 1)
        start, place, line = position + 1 - RATIO, position % PAGE // RATIO, pooled + row * (DIM + KEY_DIM)
        if position % RATIO == RATIO - 1:
            page = tl.load(pages + base + position // PAGE).to(tl.int64) * ENTRY_PAGE
            if role == 0:
                _store_entry(line, gain, start, frequencies, entries + page + place * DIM, EPS, DIM, PAIRS, CHAINED)
            elif keys is not None:
                key = keys + page + place * KEY_DIM
                _store_entry(line + DIM, key_gain, start, frequencies, key, EPS, KEY_DIM, PAIRS, CHAINED)
        else:
            take_turn(CHAINED)
    elif queries is not None:
        column = KEY_DIM - 2 * PAIRS + tl.arange(0, 2 * PAIRS)[None, :]
        at = queries + row * STRIDE + tl.arange(0, HEADS)[:, None] * KEY_DIM + column
        take_turn(CHAINED)
        turned = turn(tl.load(at).to(tl.float32), rotations + row * 2 * TURNS, PAIRS, TURNS, 1)
        tl.store(at, turned.to(queries.dtype.element_ty))
