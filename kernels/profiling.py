"""Named ranges for torch.profiler and Nsight Systems. Without a profiler, a range costs two tests and an empty `with`.

A range marks host code. A CUDA graph's replay runs none, so the ranges of layers show in eager steps only.
"""

import os
from collections.abc import Generator
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch
from torch.autograd import profiler

Value = TypeVar("Value")
_NO_RANGE = nullcontext()
_NSIGHT_VARIABLES = ("NSYS_PROFILING_SESSION_ID", "NVTX_INJECTION64_PATH")  # set in the processes that it launches
_UNDER_NSIGHT = torch.version.cuda is not None and any(name in os.environ for name in _NSIGHT_VARIABLES)


def profile_range(name: str) -> AbstractContextManager[object]:
    """Never `yield` inside one: it would stay open while other code runs. Generators use `profile_stages`."""
    if profiler._is_profiler_enabled:  # record_function is slow even when nothing records
        return profiler.record_function(name)
    if _UNDER_NSIGHT:
        nvtx_range: AbstractContextManager[object] = torch.cuda.nvtx.range(name)
        return nvtx_range
    return _NO_RANGE


def profile_stages(name: str, stages: Generator[None, None, Value]) -> Generator[None, None, Value]:
    """The same generator, with a range around each stretch between two of its pauses."""
    if profiler._is_profiler_enabled or _UNDER_NSIGHT:
        return _with_ranges(name, stages)
    return stages


def _with_ranges(name: str, stages: Generator[None, None, Value]) -> Generator[None, None, Value]:
    while True:
        with profile_range(name):
            try:
                next(stages)
            except StopIteration as end:
                value: Value = end.value
                return value
        yield
