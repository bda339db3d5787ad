"""Recording a server's load as a trace of bounded size."""

import logging
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from moray.eplb.files import DamagedTrace, Trace, of_one_model, pad_layers, read_recording, set_aside, write_trace
from moray.eplb.volume import BackgroundWriter, VolumeError, with_deadline
from moray.errors import MorayError

logger = logging.getLogger(__name__)


class Recorder:
    """All load so far in at most `limit` samples: when they run out, neighbours merge. It continues an earlier file."""

    def __init__(self, path: str, limit: int = 256) -> None:
        """It changes no file."""
        self.path, self._limit = Path(path).expanduser(), limit
        self._samples: list[NDArray[np.int64]] = []
        self._span = 1  # additions in a full sample
        self._added = 0
        self._writer = BackgroundWriter(self.path)
        self._is_unread = False
        self._read_late: Trace | None = None  # the earlier recording, if the start had to do without it
        try:
            earlier = with_deadline(read_recording, self.path)
        except (VolumeError, DamagedTrace) as error:
            logger.warning("%s. Starting without the earlier trace", error)
            earlier, self._is_unread = None, True
        for load in () if earlier is None else earlier:
            self.add(load)

    def check_model(self, layers: int, experts: int) -> None:
        if self._samples:
            self._check_shape(self._samples[0], (layers, experts))

    def add(self, load: NDArray[np.int64]) -> None:
        if self._samples:
            load = pad_layers(load, len(self._samples[0]))
            if len(load) > len(self._samples[0]):
                self._samples = [pad_layers(sample, len(load)) for sample in self._samples]
        if self._added == self._limit * self._span:
            self._samples = [sum(self._samples[i : i + 2], np.zeros_like(load)) for i in range(0, self._limit, 2)]
            self._span *= 2
        if self._added % self._span:
            self._samples[-1] = self._samples[-1] + load
        else:
            self._samples.append(load)
        self._added += 1

    @property
    def trace(self) -> Trace:
        return np.stack(self._samples)

    def save(self) -> None:
        """Returns at once."""
        self._writer.submit(partial(self._write, self.trace))

    def flush(self) -> None:
        self._writer.flush()

    def _write(self, trace: Trace) -> None:
        """Never over a file that has not been read."""
        if self._is_unread:
            try:
                self._read_late = read_recording(self.path)
            except DamagedTrace:
                logger.warning("the damaged trace is now %s", set_aside(self.path))
            self._is_unread = False
        if self._read_late is not None:
            self._check_shape(self._read_late[0], trace[0].shape)
            trace = np.concatenate(
                [pad_layers(self._read_late, trace.shape[1]), pad_layers(trace, self._read_late.shape[1])]
            )
        write_trace(self.path, trace)

    def _check_shape(self, load: NDArray[np.int64], shape: tuple[int, ...]) -> None:
        if not of_one_model(load.shape, shape):
            raise MorayError(f"{self.path} holds the trace of another model: give another trace_file")
