"""Two branches of a CUDA graph, for independent kernels that each leave much of the GPU idle."""

from collections.abc import Callable
from functools import cache
from typing import TypeVar

import torch

Side = TypeVar("Side")
Main = TypeVar("Main")


def is_capturing(device: torch.device) -> bool:
    """Outside a capture, the host takes longer over a fork and a join than the GPU gains."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def side_by_side(side: Callable[[], Side], main: Callable[[], Main], device: torch.device) -> tuple[Side, Main]:
    """Launches `side` on a second stream and `main` on the current one. Later launches wait for both.

    Neither may end a graph, wait for another rank, or write what the other uses. `side` may not call cuBLAS, which
    would take a workspace for the stream. The allocator keeps each stream's memory apart, so it is enough that the
    caller holds the inputs of `side` until this returns.
    """
    current, second = torch.cuda.current_stream(device), _second_stream(device)
    second.wait_stream(current)
    try:
        result = main()
        with torch.cuda.stream(second):
            return side(), result
    finally:  # a capture can be ended, even to abandon it, only once its streams have joined
        current.wait_stream(second)


@cache
def _second_stream(device: torch.device) -> torch.cuda.Stream:
    """It belongs to the process, since a model is pickled for its standby."""
    return torch.cuda.Stream(device)
