"""CUDA graphs that are captured when they are first needed."""

from collections.abc import Callable

import torch

from moray.engine.runner.graphs import GraphPool, Value

CAPTURE_BYTES = 8 << 30


class LazyGraphPool(GraphPool):
    """For a group whose streams are waiting: a step runs eagerly when it is first needed, and is captured then.

    That run is the warm-up that a capture needs, and a capture runs nothing, so no rank needs its peers for one.
    """

    def __init__(self) -> None:
        super().__init__()
        self._has_largest = self._live = False

    def capture(self, step: Callable[[], Value]) -> Callable[[], Value]:
        if not self._has_largest:  # it comes first, and the others reuse its memory
            self._has_largest = True
            return super().capture(step)
        replay: Callable[[], Value] | None = None

        def run() -> Value:
            nonlocal replay
            if replay:
                return replay()
            self._live = True
            result = step()
            self._live = False
            if torch.cuda.mem_get_info()[0] < CAPTURE_BYTES:
                torch.cuda.empty_cache()  # which torch does by itself when memory runs out, but not during a capture
            replay = self._record(step)
            return result

        return run

    def on_host(self, function: Callable[[], None]) -> None:
        if self._live:
            function()
        else:
            super().on_host(function)
