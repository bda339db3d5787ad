"""Gumbel-max sampling in two kernels: the best of each block of the vocabulary, then of the blocks.

Its twin is in `ops`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moray.kernels.chain import chained, take_turn

BLOCK = 2048


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * tl.full((), 0x85EBCA6B, tl.uint32)
    x = (x ^ (x >> 13)) * tl.full((), 0xC2B2AE35, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def _log(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    """The GPU's own logarithm is off by 2^-22 or so. The exact one would take half of the kernel's time."""
    if FAST:
        log = 0.6931471805599453 * tl.inline_asm_elementwise(
            "lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1
        )
    else:
        log = tl.log(x)
    return log


@triton.jit
def _best_of_block(
    logits: tl.tensor,
    temperatures: tl.tensor,
    keys: tl.tensor,
    vocabulary: tl.tensor,
    scores: tl.tensor,
    tokens: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * BLOCK
    columns = first + tl.arange(0, BLOCK)
    ids = columns
    if vocabulary is not None:
        ids = tl.load(vocabulary + columns, columns < VOCAB, 0)
    take_turn(CHAINED)
    x = tl.load(logits + row * VOCAB + columns, columns < VOCAB, float("-inf")).to(tl.float32)
    temperature = tl.load(temperatures + row)
    if temperature > 0:
        key = tl.load(keys + row)
        bits = _mix(_mix(ids.to(tl.uint32) ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32))
        uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.3283064365386963e-10, 0.99999994)
        # The winners have tiny uniforms, where log(1 - u) would lose its digits.
        series = uniform * (1 + uniform * (0.5 + uniform * 0.33333334))
        x -= temperature * _log(tl.where(uniform < 0.01, series, -_log(1 - uniform, CHAINED)), CHAINED)
    x = tl.where(x == x, x, float("inf"))
    best = tl.max(x, 0)
    index = tl.min(tl.where(x == best, tl.arange(0, BLOCK), BLOCK), 0)  # quicker than `return_indices`
    at = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(scores + at, best)
    token = first + index
    if vocabulary is not None:
        token = tl.load(vocabulary + token)
    tl.store(tokens + at, token)


@triton.jit
def _best_of_row(
    scores: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    BLOCKS: tl.constexpr,
    SPAN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    block = tl.arange(0, SPAN)
    take_turn(CHAINED)
    best, index = tl.max(tl.load(scores + row * BLOCKS + block, block < BLOCKS, float("-inf")), 0, return_indices=True)
    tl.store(out + row, tl.where(tl.abs(best) < float("inf"), tl.load(tokens + row * BLOCKS + index), -1))


def draw(logits: Tensor, temperatures: Tensor, keys: Tensor, ids: Tensor | None = None) -> Tensor:
    rows, vocab = logits.shape
    blocks = triton.cdiv(vocab, BLOCK)
    scores = logits.new_empty(rows, blocks, dtype=torch.float32)
    tokens = logits.new_empty(rows, blocks, dtype=torch.int32)
    out = tokens.new_empty(rows)
    if rows:
        chain = chained(logits.device)
        _best_of_block[rows, blocks](logits, temperatures, keys, ids, scores, tokens, vocab, BLOCK, **chain)
        _best_of_row[(rows,)](scores, tokens, out, blocks, triton.next_power_of_2(blocks), num_warps=1, **chain)
    return out
