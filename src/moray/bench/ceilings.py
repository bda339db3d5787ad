"""What this card can do at best: plain reads from memory, and cuBLAS's matrix products."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from moray.kernels.bandwidth import read_all


@dataclass(frozen=True)
class Ceilings:
    bytes_per_s: float
    bf16_flops: float
    fp8_flops: float | None
    """None on a card without FP8 tensor cores."""


def seconds(work: Callable[[], object], before: Callable[[], object] = lambda: None) -> float:
    before()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000


def measure_ceilings() -> Ceilings:
    """The best of ten runs each, on random data, since zeros draw less power and run faster."""

    def best(work: Callable[[], object]) -> float:
        return min(seconds(work, before=work) for _ in range(10))  # the first call hides the second's launch

    source = torch.randn(1 << 30, device="cuda")
    words, sums = source.view(torch.int32), torch.empty(1 << 18, dtype=torch.int32, device="cuda")
    bandwidth = source.nbytes / min(best(partial(read_all, words, sums, block)) for block in (4096, 8192, 16384))
    size = 8192
    a, b = source[: 2 * size * size].view(2, size, size).bfloat16()
    bf16 = 2 * size**3 / best(lambda: a @ b.T)
    if torch.cuda.get_device_capability() < (8, 9):
        return Ceilings(bandwidth, bf16, None)
    a8, b8, one = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), torch.ones((), device="cuda")
    fp8 = 2 * size**3 / best(lambda: torch._scaled_mm(a8, b8.T, one, one, out_dtype=a.dtype, use_fast_accum=True))
    return Ceilings(bandwidth, bf16, fp8)
