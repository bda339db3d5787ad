"""CUDA graphs of a step."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol, TypeVar

import torch

from moray.attention.cache import AttentionBackend
from moray.config.engine import EngineConfig
from moray.messages.plan import Buckets
from moray.moe.backends import MoeChoice

Value = TypeVar("Value")
DECODE_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 320, 384, 448, 512)
MIXED_TOKENS = (32, 64, 128, 192, 256, 384, 512, 768, 1024, 1280, 1536, 2048)
"""With more, the device takes longer over a layer than the host takes to launch it."""
DRAFTED_TOKENS = (2, 4, 6, 8, 12, 16, 24, 48, 96)
"""Further sizes of mixed steps, for a few sequences with their drafts."""


def graph_buckets(config: EngineConfig, backends: MoeChoice, attention: AttentionBackend) -> Buckets:
    return bucket_sizes(config, backends, attention_mixes=attention.mixes)


def bucket_sizes(config: EngineConfig, backends: MoeChoice, *, attention_mixes: bool) -> Buckets:
    """In rows on each rank of a TP group. Padding reaches no expert, so the sizes can be coarse."""
    if config.enforce_eager or config.device == "cpu" or not backends.experts.capturable(backends.ranks):
        return Buckets([], [])

    def share(tokens: int) -> int:
        return -(-tokens // config.tensor_parallel_size)

    def up_to(rows: int, sizes: list[int]) -> list[int]:
        return sorted({min(size, rows) for size in sizes})

    sizes = (*MIXED_TOKENS, *(DRAFTED_TOKENS if config.speculative_config.method else ()))
    mixed = up_to(share(config.token_budget), [share(tokens) for tokens in sizes])
    return Buckets(up_to(share(config.sequences), list(DECODE_ROWS)), mixed if attention_mixes else [])


class StepRecorder(Protocol):
    def capture(self, step: Callable[[], Value]) -> Callable[[], Value]:
        """The function that replays `step`."""

    def on_host(self, function: Callable[[], None]) -> None:
        """From within a step: every replay calls `function` at this point, between two graphs."""


class GraphPool:
    """Graphs that share their memory, so a replay's result lasts only until the next replay."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()
        self._graph: torch.cuda.CUDAGraph | None = None  # the one that is being captured
        self._calls: list[Callable[[], None]] = []

    def capture(self, step: Callable[[], Value]) -> Callable[[], Value]:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            step()  # libraries set up their workspaces and connections on first use, which a capture forbids
            torch.cuda.synchronize()
        return self._record(step)

    def on_host(self, function: Callable[[], None]) -> None:
        if self._graph is not None:
            self._end()
            self._calls.append(function)
            self._begin()

    def _record(self, step: Callable[[], Value]) -> Callable[[], Value]:
        """The step has run once already."""
        with torch.cuda.stream(self._stream):
            self._begin()
            try:
                result = step()
            except BaseException:  # a peer is lost, and a stream that still captures would end this rank too
                with suppress(RuntimeError):
                    self._end()
                raise
            self._end()
        calls, self._calls = self._calls, []

        def replay() -> Value:
            for call in calls:
                call()
            return result

        return replay

    def _begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")  # NCCL's watchdog polls events

    def _end(self) -> None:
        graph, self._graph = self._graph, None
        assert graph is not None
        with warnings.catch_warnings(record=True) as caught:  # torch has no other way to say that a graph is empty
            warnings.simplefilter("always")
            graph.capture_end()
        if not any("Graph is empty" in str(warning.message) for warning in caught):
            self._calls.append(graph.replay)
