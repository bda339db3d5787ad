"""What comes before and after latent attention, as Triton kernels. `twins` says what each does."""

from typing import Any  # noqa: F401

import torch
import triton
import triton.language as tl
from torch import Tensor

from moray.kernels.chain import chained, take_turn
from moray.kernels.codes import decode_e4m3, encode_e4m3
from moray.kernels.dense.rows import destination, quantise_groups, store_fp8
from moray.kernels.hopper import is_hopper
from moray.kernels.mla.layout import LATENT, PAGE, WIDTH
from moray.kernels.mla.operands import GRAIN, LATENT_EPS, HeadWeights, PagedLatents, RowList
from moray.kernels.mla.twins import LatentOps
from moray.kernels.operands import ceil_div, raw
from moray.quant.rows import Activations, Fp8Rows, InputFormat

TILE_ROWS = 64
"""For any number of rows, so that no row's bits depend on the others."""
ROTATED_HEADS = 32  # for one program


class FusedLatentOps(LatentOps):
    def normalise(
        self,
        compressed: Tensor,
        norms: tuple[Tensor, Tensor],
        rotations: Tensor,
        to: InputFormat,
        latents: Tensor | tuple[PagedLatents, Tensor],
    ) -> Activations:
        rows, q_rank, kv_rank, pairs = len(compressed), len(norms[0]), len(norms[1]), rotations.shape[2]
        q = _empty(rows, q_rank, to, compressed.dtype, compressed.device)
        (target, scale, by_rows), slots = ((latents, 1.0, True), None) if isinstance(latents, Tensor) else latents
        _normalise[rows, 2 if q_rank else 1](
            compressed, *norms, rotations, raw(target), slots, 1 / scale, LATENT_EPS,
            q if isinstance(q, Tensor) else None, *destination(q, to),
            q_rank, _whole(ceil_div(q_rank, 128)), kv_rank, _whole(kv_rank), pairs, _whole(pairs),
            target.stride(0) if by_rows else 0, **chained(compressed.device),
        )  # fmt: skip
        return q

    def absorb(self, q: Tensor, weights: HeadWeights, rotations: Tensor, out: Tensor, picked: RowList | None) -> None:
        (heads, head_rows, rank), pairs = weights.codes.shape, rotations.shape[2]
        _absorb[heads * ceil_div(rank, GRAIN), ceil_div(len(out), TILE_ROWS)](
            q, weights.codes, weights.scales, rotations, out, *(picked or (None, None)), len(out),
            heads, head_rows, rank, weights.key_dim, _whole(weights.key_dim, 16), pairs, _whole(pairs),
            out.stride(0), TILE_ROWS, num_warps=8, **chained(q.device),
        )  # fmt: skip

    def project(self, attended: Tensor, weights: HeadWeights, out: Activations, picked: RowList | None) -> None:
        heads, head_rows, rank = weights.codes.shape
        # 128 rows of 16-bit weights take 132 KiB of shared memory, and Ada has 99. Quantising needs the whole group.
        narrow = weights.scales is None and isinstance(out, Tensor) and not is_hopper(attended.device)
        width = min(_whole(weights.value_dim, 16), 64 if narrow else 128)
        target, scales = (out, None) if isinstance(out, Tensor) else (raw(out.codes), out.scales)
        _project[heads * ceil_div(weights.value_dim, width), ceil_div(len(attended), TILE_ROWS)](
            attended, weights.codes, weights.scales, target, scales, *(picked or (None, None)), len(attended),
            0 if scales is None else scales.shape[1], heads, head_rows, rank, weights.value_dim, width, TILE_ROWS,
            num_warps=8, **chained(attended.device),
        )  # fmt: skip

    def rotate(self, q: Tensor, rotations: Tensor) -> None:
        (rows, heads, width), pairs = q.shape, rotations.shape[2]
        grid = rows, ceil_div(heads, ROTATED_HEADS)
        _rotate_queries[grid](q, rotations, heads, width, pairs, _whole(pairs), ROTATED_HEADS, **chained(q.device))

    def gather(
        self, cache: PagedLatents, pages: Tensor, live: Tensor, to: InputFormat, dtype: torch.dtype
    ) -> tuple[Activations, Tensor]:
        tokens = len(pages) * PAGE
        latents = _empty(tokens, LATENT, to, dtype, pages.device)
        k_rot = pages.new_empty(tokens, WIDTH - LATENT, dtype=dtype)
        _gather[(tokens,)](
            raw(cache.pages), pages, live, cache.scale, k_rot, latents if isinstance(latents, Tensor) else None,
            *destination(latents, to), PAGE, LATENT, WIDTH, num_warps=1, **chained(pages.device),
        )  # fmt: skip
        return latents, k_rot


def _empty(rows: int, cols: int, to: InputFormat, dtype: torch.dtype, device: torch.device) -> Activations:
    if to.quantised:
        return Fp8Rows.empty(rows, cols, to.format, device)
    return torch.empty(rows, cols, dtype=dtype, device=device)


def _whole(size: int, least: int = 1) -> int:
    """The power of two that holds it."""
    return max(1 << (size - 1).bit_length(), least)


@triton.jit
def page_offset(token: tl.tensor, column: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """`layout.page_offsets(FP8)[token, column]`. The two broadcast."""
    if FP8:
        offset = column // 64 * 1024 + token % 8 // 4 * 512 + token // 8 * 256 + token % 4 * 64 + column % 64
    else:
        offset = token // 8 * 4608 + column // 64 * 512 + token % 8 * 64 + ((column % 64) ^ (token % 8 * 8))
    return offset


@triton.jit
def _rotated(x: tl.tensor, rotations: tl.tensor, PAIRS: tl.constexpr, PAIR_BLOCK: tl.constexpr) -> tl.tensor:
    """`[n, 2 * PAIR_BLOCK]`. `rotations` points to each one's cosines, as `[n, 1]` or as one for all."""
    pair = tl.arange(0, PAIR_BLOCK)[None, :]
    cos, sin = tl.load(rotations + pair, pair < PAIRS, 0), tl.load(rotations + PAIRS + pair, pair < PAIRS, 0)
    even, odd = tl.split(tl.reshape(x.to(tl.float32), [x.shape[0], PAIR_BLOCK, 2]))
    return tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), x.shape).to(x.dtype)


@triton.jit
def _normed(x: tl.tensor, gain: tl.tensor, size: int, eps: float) -> tl.tensor:
    wide = x.to(tl.float32)
    return (wide * tl.rsqrt(tl.sum(wide * wide) / size + eps) * gain.to(tl.float32)).to(x.dtype)


@triton.jit
def _widened(codes: tl.tensor, NATIVE_FP8: tl.constexpr) -> tl.tensor:
    return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32) if NATIVE_FP8 else decode_e4m3(codes)


@triton.jit
def _store_latents(
    latents: tl.tensor, slots: tl.tensor, row: tl.tensor, column: tl.tensor, values: tl.tensor, inside: tl.tensor,
    inverse: float, WIDTH: tl.constexpr, STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    FP8: tl.constexpr = latents.dtype.element_ty == tl.uint8
    if slots is None:
        at = row * STRIDE + column
    elif STRIDE:
        at = tl.load(slots + row).to(tl.int64) * STRIDE + column
    else:
        slot = tl.load(slots + row)
        at = (slot // 16).to(tl.int64) * (16 * WIDTH) + page_offset(slot % 16, column, FP8)
    tl.store(latents + at, encode_e4m3(values.to(tl.float32) * inverse) if FP8 else values, inside)


@triton.jit(do_not_specialize=["stride"], do_not_specialize_on_alignment=["slots"])
def _normalise(
    compressed: tl.tensor, q_gain: tl.tensor, kv_gain: tl.tensor, rotations: tl.tensor, latents: tl.tensor,
    slots: tl.tensor, inverse: float, eps: float, q_out: tl.tensor,
    codes: tl.tensor, scales: tl.tensor, static_scale: tl.tensor, stride: int, FORMAT: tl.constexpr,
    Q_RANK: tl.constexpr, Q_GROUPS: tl.constexpr, KV_RANK: tl.constexpr, KV_BLOCK: tl.constexpr, PAIRS: tl.constexpr,
    PAIR_BLOCK: tl.constexpr, STRIDE: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = KV_RANK + 2 * PAIRS
    row = tl.program_id(0).to(tl.int64)
    line = compressed + row * (Q_RANK + WIDTH)
    if Q_RANK > 0 and tl.program_id(1) == 0:
        q_column = tl.arange(0, Q_GROUPS)[:, None] * 128 + tl.arange(0, 128)[None, :]
        q_weight = tl.load(q_gain + q_column, q_column < Q_RANK, 0)
        take_turn(CHAINED)
        q = _normed(tl.load(line + q_column, q_column < Q_RANK, 0), q_weight, Q_RANK, eps)
        if FORMAT == "plain":
            tl.store(q_out + row * Q_RANK + q_column, q, q_column < Q_RANK)
        else:
            store_fp8(q.to(tl.float32), row, 0, Q_RANK, codes, scales, static_scale, stride, FORMAT, CHAINED)
    else:
        column, rope = tl.arange(0, KV_BLOCK), KV_RANK + tl.arange(0, 2 * PAIR_BLOCK)[None, :]
        kv_weight = tl.load(kv_gain + column, column < KV_RANK, 0)
        take_turn(CHAINED)
        kv, k_rot = tl.load(line + Q_RANK + column, column < KV_RANK, 0), tl.load(line + Q_RANK + rope, rope < WIDTH, 0)
        k_rot = _rotated(k_rot, rotations + row * 2 * PAIRS, PAIRS, PAIR_BLOCK)
        kv = _normed(kv, kv_weight, KV_RANK, eps)
        _store_latents(latents, slots, row, column, kv, column < KV_RANK, inverse, WIDTH, STRIDE)
        _store_latents(latents, slots, row, rope, k_rot, rope < WIDTH, inverse, WIDTH, STRIDE)


@triton.jit(do_not_specialize=["size"])
def _absorb(
    q: tl.tensor, codes: tl.tensor, scales: tl.tensor, rotations: tl.tensor, out: tl.tensor, picked: tl.tensor,
    picked_count: tl.tensor, size: int, HEADS: tl.constexpr, HEAD_ROWS: tl.constexpr, RANK: tl.constexpr,
    KEY_DIM: tl.constexpr, KEY_BLOCK: tl.constexpr, PAIRS: tl.constexpr, PAIR_BLOCK: tl.constexpr,
    OUT_STRIDE: tl.constexpr, ROWS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A program makes 128 columns of one head."""
    PARTS: tl.constexpr = (RANK + 127) // 128
    head, part, first = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS, tl.program_id(1) * ROWS
    count = size if picked is None else tl.load(picked_count)
    if first >= count:
        take_turn(CHAINED)  # or the next kernel could overtake the last
        return
    index = first + tl.arange(0, ROWS)[:, None]
    real = index < count
    # Rows past the count stand for the first, since every row reads its rotation.
    row = (tl.where(real, index, 0) if picked is None else tl.load(picked + index, real, 0)).to(tl.int64)
    k, column = tl.arange(0, KEY_BLOCK), part * 128 + tl.arange(0, 128)[None, :]
    line, inside = head * HEAD_ROWS + k, k < KEY_DIM
    weight = tl.load(codes + line[:, None] * RANK + column, inside[:, None] & (column < RANK), 0)
    if scales is not None:
        factors = tl.load(scales + line * PARTS + part, inside, 0)
        weight = _widened(weight, CHAINED).to(q.dtype.element_ty)
    take_turn(CHAINED)
    source = q + (row * HEADS + head) * (KEY_DIM + 2 * PAIRS)
    target = out + index.to(tl.int64) * OUT_STRIDE + head * (RANK + 2 * PAIRS)
    rope = tl.arange(0, 2 * PAIR_BLOCK)[None, :]
    mine = real & (index % PARTS == part) & (rope < 2 * PAIRS)  # the head's programs share out the rotation, by rows
    queries, q_rot = tl.load(source + k[None, :], real & inside[None, :], 0), tl.load(source + KEY_DIM + rope, mine, 0)
    q_rot = _rotated(q_rot, rotations + row * 2 * PAIRS, PAIRS, PAIR_BLOCK)
    tl.store(target + RANK + rope, q_rot, mine)
    if scales is not None:
        queries = (queries * factors[None, :]).to(queries.dtype)
    tl.store(target + column, tl.dot(queries, weight).to(queries.dtype), real & (column < RANK))


@triton.jit(do_not_specialize=["size", "stride"])
def _project(
    attended: tl.tensor, codes: tl.tensor, scales: tl.tensor, out: tl.tensor, out_scales: tl.tensor, picked: tl.tensor,
    picked_count: tl.tensor, size: int, stride: int, HEADS: tl.constexpr, HEAD_ROWS: tl.constexpr, RANK: tl.constexpr,
    VALUE_DIM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A program makes `WIDTH` values of one head."""
    PARTS: tl.constexpr = (VALUE_DIM + WIDTH - 1) // WIDTH
    STEPS: tl.constexpr = (RANK + 127) // 128
    head, first = tl.program_id(0) // PARTS, tl.program_id(1) * ROWS
    count = size if picked is None else tl.load(picked_count)
    if first >= count:
        take_turn(CHAINED)
        return
    index = first + tl.arange(0, ROWS)
    real = index < count
    row = (index if picked is None else tl.load(picked + index, real, 0)).to(tl.int64)
    value, k = tl.program_id(0) % PARTS * WIDTH + tl.arange(0, WIDTH), tl.arange(0, 128)[None, :]
    line = (head + 1) * HEAD_ROWS - VALUE_DIM + tl.minimum(value, VALUE_DIM - 1)
    # All of them are fetched while attention still runs. The types are comments, since Triton evaluates annotations.
    weights, factors, inputs = (), (), ()  # type: Any, Any, Any
    for step in tl.static_range(STEPS):
        weights += (tl.load(codes + line[:, None] * RANK + step * 128 + k, step * 128 + k < RANK, 0),)
        if scales is not None:
            factors += (tl.load(scales + line * STEPS + step),)
    take_turn(CHAINED)
    source = attended + (index[:, None].to(tl.int64) * HEADS + head) * RANK
    for step in tl.static_range(STEPS):
        inputs += (tl.load(source + step * 128 + k, real[:, None] & (step * 128 + k < RANK), 0),)
    sums = tl.zeros([WIDTH, ROWS], tl.float32)
    for step in tl.static_range(STEPS):
        if scales is None:
            sums = tl.dot(weights[step], tl.trans(inputs[step]), sums)
        else:
            weight = _widened(weights[step], CHAINED).to(attended.dtype.element_ty)
            sums += tl.dot(weight, tl.trans(inputs[step])) * factors[step][:, None]
    values = tl.trans(sums.to(attended.dtype.element_ty))
    if out_scales is not None:
        values, group_scales = quantise_groups(values.to(tl.float32), CHAINED)
        tl.store(out_scales + tl.program_id(0) * stride + row, group_scales, real)
    at = (row[:, None] * HEADS + head) * VALUE_DIM + value[None, :]
    tl.store(out + at, values, real[:, None] & (value[None, :] < VALUE_DIM))


@triton.jit
def _rotate_queries(
    q: tl.tensor, rotations: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr, PAIRS: tl.constexpr,
    PAIR_BLOCK: tl.constexpr, HEAD_BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    rope = tl.arange(0, 2 * PAIR_BLOCK)[None, :]
    at, inside = q + (row * HEADS + head + 1) * WIDTH - 2 * PAIRS + rope, (head < HEADS) & (rope < 2 * PAIRS)
    take_turn(CHAINED)
    tl.store(at, _rotated(tl.load(at, inside, 0), rotations + row * 2 * PAIRS, PAIRS, PAIR_BLOCK), inside)


@triton.jit(do_not_specialize=["stride"])
def _gather(
    cache: tl.tensor, pages: tl.tensor, live: tl.tensor, scale: float, k_rot: tl.tensor, out: tl.tensor,
    codes: tl.tensor, scales: tl.tensor, static_scale: tl.tensor, stride: int, FORMAT: tl.constexpr,
    PAGE: tl.constexpr, RANK: tl.constexpr, WIDTH: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    FP8: tl.constexpr = cache.dtype.element_ty == tl.uint8
    row = tl.program_id(0)
    page = cache + tl.load(pages + row // PAGE).to(tl.int64) * (PAGE * WIDTH)
    wanted = row < tl.load(live)
    take_turn(CHAINED)
    if wanted:
        column = tl.arange(0, RANK // 128)[:, None] * 128 + tl.arange(0, 128)[None, :]
        rope = tl.arange(0, WIDTH - RANK)
        latent = tl.load(page + page_offset(row % PAGE, column, FP8))
        key = tl.load(page + page_offset(row % PAGE, RANK + rope, FP8))
        if FP8:
            latent = (_widened(latent, CHAINED) * scale).to(k_rot.dtype.element_ty)
            key = (_widened(key, CHAINED) * scale).to(k_rot.dtype.element_ty)
        tl.store(k_rot + row * (WIDTH - RANK) + rope, key)
        if FORMAT == "plain":
            tl.store(out + row * RANK + column, latent)
        else:
            store_fp8(latent.to(tl.float32), row, 0, RANK, codes, scales, static_scale, stride, FORMAT, CHAINED)
