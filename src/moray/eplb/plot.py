"""Drawing a replay's result. It needs matplotlib, which the `plot` extra installs."""

import io
import math
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from moray.eplb.files import write_whole
from moray.eplb.replay import Window
from moray.errors import MorayError

MAX_LABELS = 16


def check_plot(path: Path) -> None:
    """Raises if no plot can be drawn under this name, so that the user hears of it before the replay."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise MorayError(f"cannot write {path}: a plot's name ends in .png, .svg or .pdf")
    if find_spec("matplotlib") is None:
        raise MorayError("--plot needs matplotlib: install Moray with its `plot` extra, or `pip install matplotlib`")


def plot(windows: Sequence[Window], title: str, path: Path) -> None:
    """`path` has passed `check_plot`."""
    from matplotlib.figure import Figure  # optional, and takes a second to import

    figure = Figure(figsize=(8, 5), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    x = range(len(windows))
    above.plot(x, [window.balance for window in windows], "o-", color="tab:blue", label="with balancing")
    above.plot(x, [window.static_balance for window in windows], "s--", color="tab:gray", label="without")
    above.set(title=title, ylabel="balance (mean / busiest rank)", ylim=(0, 1.02))
    above.legend(loc="lower right")
    above.grid(alpha=0.3)
    below.bar(x, [100 * window.moved for window in windows], width=0.4, color="tab:orange")
    below.set(ylabel="slots moved, %", ylim=(0, None))
    ticks = range(0, len(windows), math.ceil(len(windows) / MAX_LABELS))
    below.set_xticks(ticks, [windows[i].name for i in ticks], rotation=30, ha="right", parse_math=False)
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix.removeprefix(".").lower(), dpi=120)
    write_whole(path, image.getvalue())
