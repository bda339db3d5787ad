"""Counting the work that code does. Unlike a time, the count does not depend on what else the machine is doing."""

import gc
import sys
import tracemalloc
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Work:
    lines: int = 0
    """Lines of Python that ran, once for each turn of a loop."""
    allocated: int = 0
    """Bytes, summed over the lines, by which each raised the memory in use. This sees a copy that is made in C."""


@contextmanager
def counting_work():
    """Counts the work in the functions that this thread calls inside the block."""
    work, in_use = Work(), 0

    def trace(_frame, event, _argument):
        nonlocal in_use
        now, peak = tracemalloc.get_traced_memory()
        work.allocated += peak - in_use
        if event == "line":
            work.lines += 1
        in_use = now
        tracemalloc.reset_peak()
        return trace

    previous = sys.gettrace()
    gc.disable()  # a collection would run the finalizers of other tests' garbage
    tracemalloc.start()
    sys.settrace(trace)
    try:
        yield work
    finally:
        sys.settrace(previous)
        tracemalloc.stop()
        gc.enable()
