"""A kernel that only reads, which memory serves faster than a copy or torch's reductions."""

import triton
import triton.language as tl
from torch import Tensor


def read_all(words: Tensor, sums: Tensor, block: int) -> None:
    """`sums[i]` becomes the sum of the i-th `block` of `words`. Both are int32, and `block` divides the length."""
    _read[(len(words) // block,)](words, sums, block, num_warps=8)


@triton.jit
def _read(words: tl.tensor, sums: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(words + at, eviction_policy="evict_first")))
