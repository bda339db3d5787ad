"""Programmatic dependent launch (PDL) in Triton: from Hopper on, a kernel starts while the one before still runs."""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@cache
def chained(device: torch.device) -> dict[str, bool]:
    """The launch options of a kernel that calls `take_turn(CHAINED)`."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0):
        return {"CHAINED": True, "launch_pdl": True}
    return {"CHAINED": False}


@triton.jit
def take_turn(CHAINED: tl.constexpr) -> None:
    """Until this returns, a kernel may only read what never changes, and may write nothing."""
    if CHAINED:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def take_turn_first(CHAINED: tl.constexpr) -> None:
    """Likewise, but the next kernel starts only now. Beside a GEMM, its blocks would crowd on to the few idle SMs."""
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(start: tl.tensor, SIZE: tl.constexpr, CHAINED: tl.constexpr) -> None:
    """Brings that many bytes into L2, which is safe before `take_turn`. Both are multiples of 16."""
    if CHAINED:
        tl.inline_asm_elementwise(
            "{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0;"
            " @first cp.async.bulk.prefetch.L2.global [$1], $2; }",
            "=&r,l,r", [start.to(tl.int64), tl.full([], SIZE, tl.int32)], tl.int32, is_pure=False, pack=1,
        )  # fmt: skip
