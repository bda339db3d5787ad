"""How csrc/dense/tiled.cu shares out a projection: the plan that a model of its time finds quickest."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from moray.kernels.operands import ceil_div


class Plan(NamedTuple):
    tokens: int  # of a tile
    rows: int
    blocks: int
    split: int = 1  # a cluster of this many blocks shares out a tile's steps, each of 128 bytes of a row
    pair: int = 1  # 2 if two blocks, with different tokens, fetch each tile of weights together
    occupancy: int = 1  # blocks on an SM


NARROW_TOKENS = 8
_SPLITS = {128: (2, 3, 4, 8), 192: (2, 3, 4), 256: (2,)}
"""By a tile's rows. With others, the partial sums would leave no room for three stages."""

_MEASURED = {(4096, 56, 132): Plan(64, 128, 128, split=2), (7168, 128, 132): Plan(64, 128, 112, pair=2)}
"""By rows, steps and SMs, for 65 to 128 tokens: DeepSeek's shared expert and `o_proj`. They beat the model's choice in
a whole decode step."""

# In microseconds, fitted to an H100.
_STEP_TIMES = {(64, 128): 0.27, (128, 128): 0.40, (128, 192): 0.54, (128, 256): 0.72}
_STORE_TIME = 0.8 / (128 * 256)  # for each result of a tile
_GATHER_TIME = 1.6 / (128 * 128)  # the same, in a cluster that shares out the steps
_LAUNCH_TIME = 1.0
_BYTES, _L2_BYTES = 3.05e6, 7.5e6  # that the whole GPU fetches in a microsecond


@lru_cache(4096)
def choose_plan(tokens: int, rows: int, steps: int, processors: int, *, deterministic: bool, parts: int = 1) -> Plan:
    """Tiles of 64 tokens or more all give the same bits, unless they are split. None spans two of the `parts`."""
    if tokens <= NARROW_TOKENS and not deterministic:
        return _narrow_plan(rows, steps, processors)
    if 64 < tokens <= 128 and not deterministic and (measured := _MEASURED.get((rows, steps, processors))):
        return measured
    plans = (plan for plan in _plans(tokens, rows, steps, processors) if plan.split == 1 or not deterministic)
    if parts > 1:
        plans = (plan for plan in plans if rows // parts % plan.rows == 0)
    return min(plans, key=lambda plan: _time(plan, tokens, rows, steps))


@lru_cache(4096)
def choose_gated_plan(tokens: int, rows: int, steps: int, processors: int) -> Plan | None:
    """SwiGLU in the epilogue needs the widest tile. None where another tile and a second kernel are quicker."""
    plans = list(_plans(tokens, rows, steps, processors))
    times = {plan: _time(plan, tokens, rows, steps) for plan in plans}
    swiglu = _LAUNCH_TIME + 2.5 * tokens * rows / _BYTES
    best = min(plans, key=lambda plan: times[plan] + (0 if plan.rows == 256 else swiglu))
    return best if best.rows == 256 else None


def _narrow_plan(rows: int, steps: int, processors: int) -> Plan:
    """As many blocks as can run at once: each fetches weights before the tokens are there."""
    tiles = ceil_div(rows, 128)
    if tiles > processors:
        return Plan(NARROW_TOKENS, 128, _even_share(tiles, 2 * processors), occupancy=2)
    split = max(_splits(128, tiles, steps, processors), default=1)
    return Plan(NARROW_TOKENS, 128, tiles * split, split)


def _usable(processors: int, split: int) -> int:
    """SMs come in groups, which no cluster spans."""
    return processors if split <= 2 else processors * 8 // 9


def _splits(width: int, tiles: int, steps: int, processors: int) -> list[int]:
    return [split for split in _SPLITS[width] if tiles * split <= _usable(processors, split) and 2 * split <= steps]


def _plans(tokens: int, rows: int, steps: int, processors: int) -> Iterator[Plan]:
    for height, width in _STEP_TIMES:
        if height > 64 >= tokens:
            continue
        across = ceil_div(rows, width)
        tiles = ceil_div(tokens, height) * across
        occupancy = 2 if tokens <= 64 and tiles > processors else 1
        yield Plan(height, width, _even_share(tiles, occupancy * processors), occupancy=occupancy)
        if tokens > height:
            yield Plan(height, width, 2 * _even_share(ceil_div(tokens, 2 * height) * across, processors // 2), pair=2)
        for split in _splits(width, tiles, steps, processors):
            yield Plan(height, width, tiles * split, split)


def _even_share(jobs: int, most: int) -> int:
    """The fewest workers that finish as soon as `most` would."""
    return ceil_div(jobs, ceil_div(jobs, most))


def _time(plan: Plan, tokens: int, rows: int, steps: int) -> float:
    down, across = ceil_div(tokens, plan.tokens * plan.pair), ceil_div(rows, plan.rows)
    waves = ceil_div(down * across * plan.pair * plan.split, plan.blocks)
    results = min(tokens, plan.tokens) * plan.rows
    multiplying = waves * (steps / plan.split * _STEP_TIMES[plan.tokens, plan.rows] + results * _STORE_TIME)
    fetching = 128 * steps * max(rows / _BYTES, (down * rows + across * tokens) / _L2_BYTES)
    gathering = results * _GATHER_TIME if plan.split > 1 else 0
    return math.pow(multiplying**4 + fetching**4, 0.25) + gathering  # the two overlap, but not perfectly
