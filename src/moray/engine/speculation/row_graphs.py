"""Work that depends on nothing but its number of rows, as a graph for each of a few sizes."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

from moray.engine.runner.graphs import DECODE_ROWS, StepRecorder

SIZES = sorted({*DECODE_ROWS, 6, 12, 640, 768, 1024})


class RowGraphs:
    """Until `capture`, it runs the work eagerly."""

    def __init__(self, work: Callable[[int], None]) -> None:
        self._work = work
        self._sizes: list[int] = []
        self._replays: dict[int, Callable[[], None]] = {}

    def capture(self, recorder: StepRecorder, most: int, stage: Callable[[int], object]) -> None:
        """`stage` puts the inputs for so many rows of padding in place."""
        self._sizes = sorted({most, *(size for size in SIZES if size < most)})
        for size in reversed(self._sizes):
            stage(size)
            self._replays[size] = recorder.capture(partial(self._work, size))

    def size(self, rows: int) -> int:
        """With the padding."""
        return self._sizes[bisect_left(self._sizes, rows)] if self._sizes else rows

    def run(self, size: int) -> None:
        if self._replays:
            self._replays[size]()
        else:
            self._work(size)
