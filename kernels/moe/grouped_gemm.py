"""One Triton GEMM over grouped pairs, for every format of weights and activations in its checkpoint layout."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from moray.kernels.codes import decode_e2m1, decode_e4m3, decode_e8m0, encode_e4m3, reciprocal
from moray.kernels.moe import counted
from moray.kernels.moe.counted import find_tile, slot_tiles
from moray.kernels.moe.pairs import Groups
from moray.kernels.operands import ceil_div, raw
from moray.quant.tensor import FP8, GRAINS, INT4, QuantTensor

_COLS = 128


@dataclass(frozen=True)
class GroupedProjection:
    weights: QuantTensor  # [slots, halves, rows, cols]; two halves are gate and up, and the activation follows
    bias: Tensor | None  # float32 [slots, halves, rows]
    clamp: float | None
    dtype: torch.dtype
    one_tile: bool = False  # whatever the batch, since the two tiles get different instructions
    slope: float = 1.702
    offset: float = 1.0


def grouped_gemm(
    x: QuantTensor, projection: GroupedProjection, groups: Groups, top_k: int, factors: Tensor | None
) -> Tensor:
    """`[pairs, rows]`: row `pair // top_k` of `x`, times `factors[pair]`, through the projection of the pair's slot.

    Per-tensor FP8 comes with one scale a slot, and may come as plain values that are then rounded on the way in.
    """
    weights, pairs = projection.weights, groups.most_pairs
    slots, halves, rows, cols = weights.shape
    out = torch.empty(slots * groups.capacity or pairs, rows, dtype=projection.dtype, device=x.codes.device)
    tile = 64 if projection.one_tile or pairs > 16 * slots else 16
    fp8_cores = x.format in FP8 and weights.format in FP8
    # A step never straddles two float32 scales.
    step = 128 if fp8_cores else 64
    int4_group = GRAINS[weights.format][1] if weights.format in INT4 else 0
    jobs = (pairs // tile + min(slots, pairs)) * ceil_div(rows * halves, _COLS)
    _gemm[(min(jobs, counted.PROGRAMS) if groups.capacity else jobs,)](
        raw(x.codes), x.scales, *(None if part is None else raw(part) for part in (weights.codes, weights.scales)),
        weights.global_scale, weights.zeros, projection.bias, factors, groups.order, groups.counts, out, top_k,
        groups.capacity, slots, triton.next_power_of_2(slots), halves, rows, cols, x.format.value, weights.format.value,
        x.format in FP8, fp8_cores, int4_group, projection.clamp, projection.slope, projection.offset, tile, _COLS,
        step, num_stages=3,
    )  # fmt: skip
    return out


@triton.jit
def _load_codes(
    codes: tl.tensor, scales: tl.tensor, line: tl.tensor, real: tl.tensor, start: int,
    K: tl.constexpr, FORMAT: tl.constexpr, STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`[lines, STEP]` from column `start`. One-byte scales are multiplied in; other formats come back as stored."""
    LINES: tl.constexpr = line.shape[0]
    if FORMAT == "mxfp4" or FORMAT == "nvfp4":
        byte = start // 2 + tl.arange(0, STEP // 2)[None, :]
        packed = tl.load(codes + line[:, None] * (K // 2) + byte, real[:, None] & (byte < K // 2), 0)
        tile = tl.interleave(decode_e2m1(packed), decode_e2m1(packed >> 4))
    else:
        col = start + tl.arange(0, STEP)[None, :]
        tile = tl.load(codes + line[:, None] * K + col, real[:, None] & (col < K), 0)
        if FORMAT == "mxfp8":
            tile = decode_e4m3(tile)
    if FORMAT == "mxfp4" or FORMAT == "nvfp4" or FORMAT == "mxfp8":
        GRAIN: tl.constexpr = 16 if FORMAT == "nvfp4" else 32
        block = start // GRAIN + tl.arange(0, STEP // GRAIN)[None, :]
        byte_scale = tl.load(scales + line[:, None] * (K // GRAIN) + block, real[:, None] & (block < K // GRAIN), 0)
        scale = decode_e4m3(byte_scale) if FORMAT == "nvfp4" else decode_e8m0(byte_scale)
        tile = tl.reshape(tl.reshape(tile, [LINES, STEP // GRAIN, GRAIN]) * scale[:, :, None], [LINES, STEP])
    return tile


@triton.jit
def _load_int4(
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, line: tl.tensor, real: tl.tensor, start: int,
    K: tl.constexpr, GROUP: tl.constexpr, STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`[lines, STEP]` values from column `start`. Those past the end are finite, and meet activations of zero."""
    LINES: tl.constexpr = line.shape[0]
    byte = start // 2 + tl.arange(0, STEP // 2)[None, :]
    packed = tl.load(codes + line[:, None] * (K // 2) + byte, real[:, None] & (byte < K // 2), 0)
    tile = tl.reshape(tl.interleave(packed & 15, packed >> 4).to(tl.float32), [LINES, STEP // 32, 32])
    first = start + tl.arange(0, STEP // 32)[None, :] * 32  # no group is smaller
    at, inside = line[:, None] * ((K + GROUP - 1) // GROUP) + first // GROUP, real[:, None] & (first < K)
    if zeros is None:
        tile -= 8.0
    else:
        tile -= tl.load(zeros + at, inside, 0).to(tl.float32)[:, :, None]
    return tl.reshape(tile * tl.load(scales + at, inside, 0.0).to(tl.float32)[:, :, None], [LINES, STEP])


@triton.jit
def _operand(tile: tl.tensor, dtype: tl.constexpr, FP8_CORES: tl.constexpr) -> tl.tensor:
    if FP8_CORES:
        result = tile.to(tl.float8e4nv, bitcast=True)
    elif tile.dtype == tl.uint8:
        result = decode_e4m3(tile).to(dtype)
    else:
        result = tile.to(dtype)
    return result


@triton.jit(do_not_specialize=["top_k", "capacity"])
def _gemm(
    x: tl.tensor, x_scales: tl.tensor, w: tl.tensor, w_scales: tl.tensor, w_global: tl.tensor,
    w_zeros: tl.tensor, bias: tl.tensor, factors: tl.tensor, order: tl.tensor, counts: tl.tensor,
    out: tl.tensor, top_k: int, capacity: int,
    SLOTS: tl.constexpr, SLOT_SPAN: tl.constexpr, HALVES: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    X_FORMAT: tl.constexpr, W_FORMAT: tl.constexpr, X_FP8: tl.constexpr, FP8_CORES: tl.constexpr,
    INT4_GROUP: tl.constexpr, CLAMP: tl.constexpr, SLOPE: tl.constexpr, OFFSET: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    COL_TILES: tl.constexpr = (N * HALVES + COLS - 1) // COLS
    GROUPS: tl.constexpr = (K + 127) // 128
    sizes, tiles, through = slot_tiles(counts, SLOTS, capacity if order is None else 1 << 30, SLOT_SPAN, ROWS)
    job, jobs = tl.program_id(0), tl.sum(tiles) * COL_TILES
    while job < jobs:
        col_tile = job % COL_TILES
        slot, index = find_tile(job // COL_TILES, tiles, through, ROWS)
        every = tl.arange(0, SLOT_SPAN)
        real = index < tl.load(counts + slot)
        if order is None:
            real &= index < capacity
            pair = slot.to(tl.int64) * capacity + index
        else:
            pair = tl.load(order + tl.sum(tl.where(every < slot, sizes, 0)) + index, real, 0).to(tl.int64)
        source = pair // top_k

        # Gate and up alternate, so that the activation finds them side by side.
        col = col_tile * COLS + tl.arange(0, COLS)
        matrix, channel = slot.to(tl.int64) * HALVES + col % HALVES, col // HALVES
        line, wanted = matrix * N + channel, channel < N
        total = tl.zeros([ROWS, COLS], tl.float32)
        for start in range(0, K, STEP):
            a = _load_codes(x, x_scales, source, real, start, K, X_FORMAT, STEP)
            if X_FORMAT == "fp8_tensor" and x.dtype.element_ty != tl.uint8:
                a = encode_e4m3(a.to(tl.float32) * reciprocal(tl.load(x_scales + slot)))
            if INT4_GROUP:
                b = _load_int4(w, w_scales, w_zeros, line, wanted, start, K, INT4_GROUP, STEP)
            else:
                b = _load_codes(w, w_scales, line, wanted, start, K, W_FORMAT, STEP)
            if X_FP8 and W_FORMAT == "nvfp4":  # as `widen_to_fp8` rounds them
                b = decode_e4m3(encode_e4m3(b * 0.125)) * 8.0
            a, b = _operand(a, out.dtype.element_ty, FP8_CORES), _operand(b, out.dtype.element_ty, FP8_CORES)
            part = tl.dot(a, tl.trans(b), input_precision="ieee")
            if X_FORMAT == "fp8_group":
                part *= tl.load(x_scales + source * GROUPS + start // 128, real, 0.0)[:, None]
            if W_FORMAT == "fp8_group":
                part *= tl.load(w_scales + line * GROUPS + start // 128, wanted, 0.0)[None, :]
            if W_FORMAT == "fp8_block":
                block = matrix * ((N + 127) // 128) + channel // 128
                part *= tl.load(w_scales + block * GROUPS + start // 128, wanted, 0.0)[None, :]
            total += part

        if X_FORMAT == "fp8_tensor":
            total *= tl.load(x_scales + slot)
        if X_FORMAT == "fp8_row":
            total *= tl.load(x_scales + source, real, 0.0)[:, None]
        if W_FORMAT == "fp8_tensor":
            total *= tl.load(w_scales + matrix)[None, :]
        if W_FORMAT == "fp8_row":
            total *= tl.load(w_scales + line, wanted, 0.0)[None, :]
        if W_FORMAT == "nvfp4":
            total *= tl.load(w_global + matrix)[None, :]
        if factors is not None:
            total *= tl.load(factors + pair, real, 0.0)[:, None]
        if bias is not None:
            total += tl.load(bias + line, wanted, 0.0)[None, :]
        if HALVES == 2:
            gate, up = tl.split(tl.reshape(total, [ROWS, COLS // 2, 2]))
            if CLAMP is None:
                total = gate * tl.sigmoid(gate) * up
            else:  # by selection, so that NaN stays NaN
                gate = tl.where(gate > CLAMP, CLAMP, gate)
                up = tl.where(up > CLAMP, CLAMP, tl.where(up < -CLAMP, -CLAMP, up))
                total = gate * tl.sigmoid(SLOPE * gate) * (up + OFFSET)
        at = col_tile * (COLS // HALVES) + tl.arange(0, COLS // HALVES)[None, :]
        tl.store(out + pair[:, None] * N + at, total, real[:, None] & (at < N))
        # A token-major batch has a program for every job, and is quicker once the compiler has dropped the loop.
        job = job + tl.num_programs(0) if order is None else jobs
