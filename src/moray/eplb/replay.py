"""What balancing would have done with recorded load."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from moray.eplb.files import Trace, write_whole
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
        edges.append(min(max(nearest, edges[-1] + 1), len(trace) - (parts - part)))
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


def plot(windows: Sequence[Window], title: str, path: Path) -> None:
    from matplotlib.figure import Figure  # takes a second to import

    figure = Figure(figsize=(8, 5), layout="constrained")
    kind = path.suffix.removeprefix(".").lower()
    if kind not in ("png", "svg", "pdf"):
        raise MorayError(f"cannot write {path}: a plot's name ends in .png, .svg or .pdf")
    above, below = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    x = range(len(windows))
    above.plot(x, [window.balance for window in windows], "o-", color="tab:blue", label="with balancing")
    above.plot(x, [window.static_balance for window in windows], "s--", color="tab:gray", label="without")
    above.set(title=title, ylabel="balance (mean / busiest rank)", ylim=(0, 1.02))
    above.legend(loc="lower right")
    above.grid(alpha=0.3)
    below.bar(x, [100 * window.moved for window in windows], width=0.4, color="tab:orange")
    below.set(ylabel="slots moved, %", ylim=(0, None))
    ticks = x[:: -(-len(windows) // 16)]
    below.set_xticks(ticks, [windows[i].name for i in ticks], rotation=30, ha="right", parse_math=False)
    image = io.BytesIO()
    figure.savefig(image, format=kind, dpi=120)
    write_whole(path, image.getvalue())
