"""The Triton kernels that write the cache. A pointer to FP8 comes as one to bytes."""

import triton
import triton.language as tl

from moray.kernels.chain import prefetch, take_turn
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
    latents: tl.tensor, inputs: tl.tensor, query_gain: tl.tensor, key_gain: tl.tensor, rotations: tl.tensor,
    window: tl.tensor, window_slots: tl.tensor, kept: tl.tensor, input_slots: tl.tensor, out: tl.tensor,
    codes: tl.tensor, scales: tl.tensor, static_scale: tl.tensor, stride: int, FORMAT: tl.constexpr,
    EPS: tl.constexpr, RANK: tl.constexpr, GROUPS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr,
    TURNS: tl.constexpr, WINDOW_PAGE: tl.constexpr, INPUTS: tl.constexpr, KEPT: tl.constexpr, KEPT_PAGE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A program has one row's query latent, or its key, or some of its inputs."""
    row, role = tl.program_id(0).to(tl.int64), tl.program_id(1)
    line = latents + row * (RANK + DIM)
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
    elif inputs is not None:
        place, copied = tl.load(input_slots + row).to(tl.int64), (role - 2) * COPIED + tl.arange(0, COPIED)
        take_turn(CHAINED)
        values = tl.load(inputs + row * INPUTS + copied, copied < KEPT)
        tl.store(kept + place // PAGE * KEPT_PAGE + place % PAGE * KEPT + copied, values, copied < KEPT)


@triton.jit
def _pool(
    kept: tl.tensor, pages: tl.tensor, end: tl.tensor, bias: tl.tensor, gain: tl.tensor, frequencies: tl.tensor,
    out: tl.tensor, EPS: tl.constexpr, RATIO: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr, KEPT: tl.constexpr,
    KEPT_PAGE: tl.constexpr,
) -> None:  # fmt: skip
    """The entry of the group that ends there. `pages` is the table of the inputs."""
    SIDES: tl.constexpr = 2 if RATIO == OVERLAPPING else 1
    SPAN: tl.constexpr = 8 if RATIO == OVERLAPPING else PAGE
    column = tl.arange(0, DIM)[None, :]
    top = tl.full([1, DIM], -1e30, tl.float32)
    total, mixed = tl.zeros([1, DIM], tl.float32), tl.zeros([1, DIM], tl.float32)
    for start in range(0, SIDES * RATIO, SPAN):
        index = start + tl.arange(0, SPAN)[:, None]
        token, side = end - SIDES * RATIO + index, index // RATIO * DIM + column
        held = tl.maximum(token, 0)
        at = kept + tl.load(pages + held // PAGE).to(tl.int64) * KEPT_PAGE + held % PAGE * KEPT + side
        values = tl.load(at).to(tl.float32)
        gates = tl.load(at + SIDES * DIM).to(tl.float32) + tl.load(bias + index % RATIO * (SIDES * DIM) + side)
        gates = tl.where(token >= 0, gates, float("-inf"))
        best = tl.maximum(top, tl.max(gates, 0, keep_dims=True))
        weights, fade = tl.exp(gates - best), tl.exp(top - best)
        total = total * fade + tl.sum(weights, 0, keep_dims=True)
        mixed, top = mixed * fade + tl.sum(weights * values, 0, keep_dims=True), best
    entry = mixed / total
    entry *= tl.rsqrt(tl.sum(entry * entry) / DIM + EPS) * tl.load(gain + column)
    pair = tl.arange(0, DIM // 2)[None, :] - (DIM // 2 - PAIRS)
    angles = (end - RATIO).to(tl.float32) * tl.load(frequencies + pair, pair >= 0, 0.0)
    _keep(out + column, rotated(entry, tl.cos(angles), tl.sin(angles)))


@triton.jit(do_not_specialize=["table"], do_not_specialize_on_alignment=["contexts", "pages", "owners", "bases"])
def compress_rows(
    kept: tl.tensor, table: int, contexts: tl.tensor, pages: tl.tensor, owners: tl.tensor, bases: tl.tensor,
    entries: tl.tensor, bias: tl.tensor, gain: tl.tensor, frequencies: tl.tensor, keys: tl.tensor, key_bias: tl.tensor,
    key_gain: tl.tensor, queries: tl.tensor, rotations: tl.tensor, EPS: tl.constexpr, RATIO: tl.constexpr,
    DIM: tl.constexpr, PAIRS: tl.constexpr, TURNS: tl.constexpr, KEPT: tl.constexpr, KEPT_PAGE: tl.constexpr,
    ENTRY_PAGE: tl.constexpr, KEY_DIM: tl.constexpr, HEADS: tl.constexpr, STRIDE: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A program has one row's entry, or its key for the indexer, or its queries for that."""
    row, role = tl.program_id(0).to(tl.int64), tl.program_id(1)
    position = tl.load(contexts + row * WORDS + 1)
    place, end = position % PAGE // RATIO, position + 1
    pools = end % RATIO == 0
    own_pages = pages + tl.load(bases + tl.load(owners + row, pools, 0) + table, pools, 0)
    page = tl.load(pages + tl.load(contexts + row * WORDS) + position // PAGE, pools, 0).to(tl.int64) * ENTRY_PAGE
    if RATIO > PAGE:  # noqa: SIM102 (the first is decided when compiling)
        if pools:
            for back in tl.static_range(RATIO // PAGE):
                start = kept + tl.load(own_pages + position // PAGE - back).to(tl.int64) * KEPT_PAGE
                prefetch(start, PAGE * KEPT * kept.dtype.element_ty.primitive_bitwidth // 8, CHAINED)
    take_turn(CHAINED)
    if (role == 0) & pools:
        out = entries + page + place * DIM
        _pool(kept, own_pages, end, bias, gain, frequencies, out, EPS, RATIO, DIM, PAIRS, KEPT, KEPT_PAGE)
    if keys is not None:
        if (role == 1) & pools:
            source, key = kept + 4 * DIM, keys + page + place * KEY_DIM
            _pool(
                source, own_pages, end, key_bias, key_gain, frequencies, key, EPS, RATIO, KEY_DIM, PAIRS, KEPT,
                KEPT_PAGE,
            )  # fmt: skip
        if role == 2:
            column = KEY_DIM - 2 * PAIRS + tl.arange(0, 2 * PAIRS)[None, :]
            at = queries + row * STRIDE + tl.arange(0, HEADS)[:, None] * KEY_DIM + column
            turned = turn(tl.load(at).to(tl.float32), rotations + row * 2 * TURNS, PAIRS, TURNS, 1)
            tl.store(at, turned.to(queries.dtype.element_ty))
