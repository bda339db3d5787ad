"""CUDA graphs of the decode step."""

from collections.abc import Callable
from typing import TypeVar

import torch

Result = TypeVar("Result")
LARGEST_BUCKET = 512


def bucket_sizes(max_rows: int) -> list[int]:
    """Row counts to capture. Padding reaches no expert, so the steps can be coarse."""
    top = min(max_rows, LARGEST_BUCKET)
    sizes = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, *range(192, LARGEST_BUCKET, 64))
    return [*(size for size in sizes if size < top), top]


class GraphPool:
    """Graphs that share their memory, so a replay's result lasts only until the next replay."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def capture(self, step: Callable[[], Result]) -> Callable[[], Result]:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            step()  # libraries set up their workspaces and connections on first use, which a capture forbids
            torch.cuda.synchronize()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # NCCL's watchdog polls events
            result = step()
            graph.capture_end()

        def replay() -> Result:
            graph.replay()
            return result

        return replay
