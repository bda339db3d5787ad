"""The GPU's own clock, which a CUDA graph can read. The host's clock stands in for it on a CPU."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _add_time(total: tl.tensor, SIGN: tl.constexpr) -> None:
    tl.store(total, tl.load(total) + SIGN * tl.extra.cuda.globaltimer())


def add_time(total: Tensor, sign: int) -> None:
    """Add or subtract the present nanoseconds, in stream order, to an int64 scalar."""
    _add_time[(1,)](total, sign, num_warps=1)
