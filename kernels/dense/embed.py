"""A step's first kernels: each row's token id, its embedding and RoPE's table. Their twins are in `ops`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ID_BLOCK = 128


@triton.jit(do_not_specialize=["rows", "vocab"], do_not_specialize_on_alignment=["tokens", "sampled"])
def _token_ids(
    tokens: tl.tensor, sampled: tl.tensor, out: tl.tensor, rows: int, vocab: int, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    token = tl.load(tokens + row, row < rows, 0)
    known = tl.load(sampled - 1 - token, token < 0, token)
    tl.store(out + row, tl.minimum(tl.maximum(known, 0), vocab - 1), row < rows)


def token_ids(tokens: Tensor, sampled: Tensor, vocab: int) -> Tensor:
    out = torch.empty_like(tokens)
    _token_ids[(triton.cdiv(len(tokens), _ID_BLOCK),)](tokens, sampled, out, len(tokens), vocab, _ID_BLOCK)
    return out


@triton.jit(do_not_specialize=["first", "count"])
def _embed(
    tokens: tl.tensor, sampled: tl.tensor, table: tl.tensor, first: int, count: int, positions: tl.tensor,
    frequencies: tl.tensor, gain: float, out: tl.tensor, rotations: tl.tensor,
    HIDDEN: tl.constexpr, BLOCK: tl.constexpr, PAIRS: tl.constexpr, PAIR_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, pair, column = tl.program_id(0).to(tl.int64), tl.arange(0, PAIR_BLOCK), tl.arange(0, BLOCK)
    token = tl.load(tokens + row)
    angles = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + pair, pair < PAIRS, 0)
    place = tl.load(sampled - 1 - token, token < 0, token).to(tl.int64) - first
    values = tl.load(table + place * HIDDEN + column, (column < HIDDEN) & (place >= 0) & (place < count), 0)
    tl.store(rotations + 2 * row * PAIRS + pair, tl.cos(angles) * gain, pair < PAIRS)
    tl.store(rotations + (2 * row + 1) * PAIRS + pair, tl.sin(angles) * gain, pair < PAIRS)
    tl.store(out + row * HIDDEN + column, values, column < HIDDEN)


def embed(
    tokens: Tensor, sampled: Tensor, table: Tensor, first: int, positions: Tensor, frequencies: Tensor, gain: float
) -> tuple[Tensor, Tensor]:
    """Not chained, so every later kernel may read the rotations before its turn."""
    rows, hidden, pairs = len(tokens), table.shape[1], len(frequencies)
    out, rotations = table.new_empty(rows, hidden), table.new_empty(rows, 2, pairs, dtype=torch.float32)
    _embed[(rows,)](
        tokens, sampled, table, first, len(table), positions, frequencies, gain, out, rotations,
        hidden, triton.next_power_of_2(hidden), pairs, triton.next_power_of_2(pairs),
    )  # fmt: skip
    return out, rotations
