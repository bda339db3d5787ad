"""What balancing would have done with recorded load."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from moray.eplb.files import Trace
from moray.eplb.placement import Placement, arrivals, balance, rank_load
from moray.eplb.planner import plan_placement
from moray.errors import MorayError


@dataclass(frozen=True)
class Window:
    """A stretch of a trace, served by a placement that was planned on the stretch before it."""

    name: str
    static_balance: float
    """Had the first placement been kept."""
    balance: float
    moved: float
    """The share of the slots that took another expert just before this window."""


def cut(name: str, trace: Trace, parts: int) -> list[tuple[str, Trace]]:
    """The samples of `parts` consecutive windows, with about as many tokens in each."""
    trace = trace[trace.any((1, 2))]
    if len(trace) < parts:
        raise MorayError(f"{name} has {len(trace)} samples with load, too few for {parts} windows")
    total = trace.sum((1, 2)).cumsum()
    edges = [0]
    for part in range(1, parts):
        nearest = int(np.abs(total - total[-1] * part / parts).argmin()) + 1
        earliest, latest = edges[-1] + 1, len(trace) - (parts - part)  # each window keeps at least one sample
        edges.append(min(max(nearest, earliest), latest))
    return [(f"{name} {part + 1}/{parts}", load) for part, load in enumerate(np.split(trace, edges[1:]))]


def replay(loads: Sequence[tuple[str, Trace]], first: Placement) -> tuple[list[Window], Placement]:
    """Plan after each window and score on the next. Also gives the placement planned after the last."""
    windows, previous, table = [], first, first
    for name, samples in loads:
        load = samples.sum(0)
        moved = float(arrivals(previous, table).mean())
        windows.append(Window(name, balance(rank_load(load, first)), balance(rank_load(load, table)), moved))
        previous, table = table, plan_placement(samples, table)
    return windows, table
