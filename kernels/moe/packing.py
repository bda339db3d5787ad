"""Lays weights out for csrc/moe/multiply.cuh, once, at load.

Rows are padded to bands of 128 and columns to whole steps. Row `4 * line + 2 * tile + half` of a band goes to row
`16 * (line // 8) + 8 * half + line % 8` of the band's tile, which leaves each thread four neighbouring rows of the
result. Within a step, 8- and 16-bit weights are in wgmma's shared-memory layout and 4-bit ones in its register layout.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from moray.kernels.moe.tiles import Variant
from moray.kernels.operands import ceil_div
from moray.quant.quantise import to_e2m1
from moray.quant.tensor import E2M1_VALUES, GRAINS, Format, QuantTensor, unpack_nibbles


class Packed(NamedTuple):
    """The `Matrix` of csrc/moe/multiply.cuh, for each of several experts."""

    units: Tensor  # uint8 [experts, bands, 2, steps, unit bytes]
    scales: Tensor | None  # float32 [experts, bands, steps, 2]
    affine: Tensor | None  # float32 [experts, bands, 2, 128]


def allocate(variant: Variant, shape: tuple[int, int, int], affine: bool, device: torch.device) -> Packed:
    slots, bands, steps = shape[0], ceil_div(shape[1], 128), ceil_div(shape[2], variant.step_cols)
    return Packed(
        torch.empty(slots, bands, 2, steps, variant.unit_bytes, dtype=torch.uint8, device=device),
        torch.empty(slots, bands, steps, 2, device=device) if variant.weights == "FP8" else None,
        torch.empty(slots, bands, 2, 128, device=device) if affine else None,
    )


def pack(variant: Variant, halves: list[QuantTensor], biases: list[Tensor]) -> Packed:
    """Of each expert along the first dimension: one matrix, or gate and up with their rows alternating.

    The experts' bands make one tall matrix, so that many take no more launches than one.
    """
    format, (experts, rows, cols) = halves[0].format, halves[0].shape
    bands, steps, device = ceil_div(rows * len(halves), 128), ceil_div(cols, variant.step_cols), halves[0].codes.device

    def merged(parts: list[Tensor], width: int) -> Tensor:
        out = torch.zeros(experts, bands * 128, width, dtype=parts[0].dtype, device=device)
        for index, part in enumerate(parts):
            out[:, index : rows * len(parts) : len(parts), : part.shape[2]] = part
        return out.flatten(0, 1)

    def by_row(values: list[Tensor]) -> Tensor:
        return merged([value.to(device, torch.float32).reshape(experts, -1, 1) for value in values], 1)

    row_scales, step_scales = torch.ones(experts * bands * 128, 1, device=device), None
    if format is Format.PLAIN:
        units = _swizzle(merged([half.codes.bfloat16() for half in halves], steps * 64).view(torch.uint8))
    elif variant.weights == "FP8":
        units = _swizzle(merged([half.codes.view(torch.uint8) for half in halves], steps * 128))
        if format is Format.FP8_ROW:
            row_scales = by_row([half.parts[1] for half in halves])
            step_scales = torch.ones(experts, bands, steps, 2, device=device)
        else:
            shape = (experts, ceil_div(rows, 128), steps)
            stored = (experts, 1, 1) if format is Format.FP8_TENSOR else shape
            blocks = [half.parts[1].float().view(stored).expand(shape) for half in halves]
            step_scales = torch.stack([blocks[0], blocks[-1]], -1).repeat_interleave(len(halves), 1)[:, :bands]
    elif variant.weights == "INT4":
        repeats = (GRAINS[format][1] or 0) * variant.step_groups // variant.step_cols

        def by_step(parts: list[Tensor]) -> Tensor:
            width = steps * variant.step_groups
            return merged([part.repeat_interleave(repeats, 2)[..., :width] for part in parts], width)

        codes = unpack_nibbles(merged([half.codes for half in halves], steps * variant.step_cols // 2))
        scales, row_scales = _relative_scales(by_step([half.parts[1].float() for half in halves]))
        zeros = by_step([half.parts[2] for half in halves]) if variant.zero_points else None
        units = _integers(codes, scales, zeros, steps)
    else:
        width, grain = steps * variant.step_cols, 32 if format is Format.MXFP4 else 16
        pairs = merged([half.codes for half in halves], width // 2)
        codes = unpack_nibbles(pairs).view(len(pairs), -1, grain)
        scales = merged([half.parts[1].view(torch.uint8) for half in halves], width // grain).int()
        if format is Format.MXFP4:
            codes, scales, row_scales = _relative_exponents(codes, scales, variant.fp8_input)
        else:
            codes, scales, factor = _unsigned_scales(codes, scales, variant.fp8_input)
            row_scales = by_row([half.parts[2] for half in halves]) * factor
        units = (_for_e4m3 if variant.fp8_input else _for_bf16)(codes.flatten(1), scales.to(torch.uint8), steps)
    bias = by_row(biases) if biases else torch.zeros_like(row_scales)
    affine = torch.stack([row_scales.view(experts, bands, 128), bias.view(experts, bands, 128)], 2)
    return Packed(units.unflatten(0, (experts, bands)), step_scales, affine)


def _swizzle(matrix: Tensor) -> Tensor:
    """Chunk c of a tile's row r goes to place c ^ (r % 8)."""
    bands, steps = len(matrix) // 128, matrix.shape[1] // 128
    # band, warp, line, tile, half, step, chunk, word -> band, tile, step, warp, half, line, chunk, word
    tiles = matrix.view(torch.int64).view(bands, 4, 8, 2, 2, steps, 8, 2).permute(0, 3, 5, 1, 4, 2, 6, 7)
    eight = torch.arange(8, device=matrix.device)
    swizzled = tiles[..., eight[:, None], eight[:, None] ^ eight, :]
    return swizzled.reshape(bands, 2, steps, -1).contiguous().view(torch.uint8)


def _relative_exponents(codes: Tensor, scales: Tensor, for_fp8: bool) -> tuple[Tensor, Tensor, Tensor]:
    """MXFP4's scales as exponent fields of the type that the codes unpack to, under one scale a row."""
    top = scales.amax(1, keepdim=True).clamp(min=7)
    below = top - scales
    if not for_fp8:
        return codes, (253 - below).clamp(min=0), torch.exp2(top - 127.0)
    # e4m3 spans twelve of these exponents. Smaller blocks are rounded to the last of them.
    sizes = torch.tensor(E2M1_VALUES, device=codes.device)
    shrunk = to_e2m1(sizes * torch.exp2(-torch.arange(6.0, device=codes.device))[:, None]).flatten()
    codes = shrunk[(below - 11).clamp(0, 5)[..., None] * 8 + (codes & 7)] | codes & 8
    return codes, (12 - below).clamp(min=1), torch.exp2(top - 133.0)


def _unsigned_scales(codes: Tensor, scales: Tensor, for_fp8: bool) -> tuple[Tensor, Tensor, float]:
    """NVFP4's scales without signs, and the factor that unpacking leaves out."""
    codes, scales = codes ^ (scales >> 7 << 3).to(torch.uint8)[..., None], scales & 127
    if for_fp8:
        return codes, scales, 8.0
    # Five bits of exponent and three of mantissa, with no subnormals and no zero.
    bits = scales.to(torch.uint8).view(torch.float8_e4m3fn).float().view(torch.int32)
    return codes * (scales != 0)[..., None], ((bits >> 20) - (118 << 3)).clamp(min=0), 2.0**20


def _relative_scales(scales: Tensor) -> tuple[Tensor, Tensor]:
    """INT4's scales in bfloat16, under a power of two for each row.

    A code is unpacked as a multiple of 2 ** -133 in even rows, and of 2 ** -129 in odd ones. These make up for most of
    that, and the row's factor for the rest.
    """
    top = torch.exp2(torch.frexp(scales.abs().amax(1, keepdim=True)).exponent.float().clamp(-60, 60))
    factors = top * 2.0 ** (133 - 126)
    factors[1::2] /= 16
    return (scales / top * 2.0**126).bfloat16(), factors


def _integers(codes: Tensor, scales: Tensor, zeros: Tensor | None, steps: int) -> Tensor:
    """A thread gets a word for each wgmma, in which each byte has one column of its two rows."""
    bands = len(codes) // 128
    # band, line, tile, half, step, wgmma, far, quad, odd -> half, band, tile, step, line, quad, wgmma, odd, far
    even, odd = codes.view(bands, 32, 2, 2, steps, 4, 2, 4, 2).permute(3, 0, 2, 4, 1, 7, 5, 8, 6)
    # band, line, tile, half, step, group -> band, tile, step, line, group, half
    order = (0, 2, 4, 1, 5, 3)
    parts = [even | odd << 4, scales.view(bands, 32, 2, 2, steps, -1).permute(order).contiguous().view(torch.uint8)]
    if zeros is not None:
        even, odd = zeros.view(bands, 32, 2, 2, steps, -1).permute(order).unbind(-1)
        parts.append(even | odd << 4)
    return torch.cat([part.reshape(bands, 2, steps, -1) for part in parts], -1)


def _for_bf16(codes: Tensor, scales: Tensor, steps: int) -> Tensor:
    """A thread gets a word for each wgmma, whose halves each scatter four codes as `to_bf16` expects."""
    bands = len(codes) // 128
    # band, warp, line, tile, half, step, wgmma, far, quad, odd -> far, half, band, tile, step, thread, ...
    ordered = codes.view(bands, 4, 8, 2, 2, steps, 4, 2, 4, 2).permute(7, 4, 0, 3, 5, 1, 2, 8, 6, 9)
    bits, firsts = _scattered_bits(codes.device)
    entries = ordered.reshape(4, -1) + firsts
    words = bits.index_select(0, entries.view(-1)).view(4, bands, 2, steps, -1).sum(0, dtype=torch.int16)
    # band, line, tile, half, step, word, block -> band, tile, step, line, word, half, block
    scales = scales.view(bands, 32, 2, 2, steps, -1, 2).permute(0, 2, 4, 1, 5, 3, 6)
    return torch.cat([words.view(torch.uint8), scales.reshape(bands, 2, steps, -1)], -1)


@cache
def _scattered_bits(device: torch.device) -> tuple[Tensor, Tensor]:
    """The bits that each code sets at each of the four places of a half word, and each place's first entry."""
    codes = torch.arange(16, dtype=torch.int16, device=device)
    size, sign = codes & 7, codes >> 3
    last = (size & 3) << 10 | size >> 2 << 13 | sign << 14
    bits = torch.cat([size << 6 | sign << 15, size << 3 | sign << 12, size | sign << 9, last])
    return bits, torch.arange(0, 64, 16, dtype=torch.int32, device=device)[:, None]


def _for_e4m3(codes: Tensor, scales: Tensor, steps: int) -> Tensor:
    """A thread gets a word for each wgmma and row: eight magnitudes in order, with the signs in `to_e4m3`'s places."""
    bands = len(codes) // 128
    # band, warp, line, tile, half, step, load, wgmma, far, quad, four -> band, tile, step, load, warp, line, quad, ...
    ordered = codes.view(bands, 4, 8, 2, 2, steps, 2, 2, 2, 4, 4).permute(0, 3, 5, 6, 1, 2, 9, 7, 4, 8, 10)
    ordered = ordered.reshape(bands, 2, steps, -1, 8)
    sizes, signs = ordered & 7, ordered & 8
    words = sizes[..., 0::2] | signs[..., 4:] | (sizes[..., 1::2] | signs[..., :4]) << 4
    # band, line, tile, half, step, block -> band, tile, step, line, block, half
    scales = scales.view(bands, 32, 2, 2, steps, -1).permute(0, 2, 4, 1, 5, 3)
    return torch.cat([words.flatten(3), scales.reshape(bands, 2, steps, -1)], -1)
