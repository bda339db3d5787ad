"""The table `[layer, rank, slot] -> expert`: the one a group starts with, its rules, and its measures."""

import math
from itertools import islice

import numpy as np
from numpy.typing import ArrayLike, NDArray

from moray.errors import MorayError

Placement = NDArray[np.int64]
Floats = NDArray[np.float64]


class PlacementError(MorayError, ValueError):
    """A table or a load that cannot be used."""


def initial_placement(layers: int, experts: int, ranks: int, redundant: int = 0) -> Placement:
    """Consecutive experts on each rank, as evenly as they divide. Spare slots are empty."""
    slots = math.ceil((experts + redundant) / ranks)
    table = np.full((layers, ranks, slots), -1, np.int64)
    for rank, own in enumerate(np.array_split(np.arange(experts), ranks)):
        table[:, rank, : len(own)] = own
    return table


def spread(table: Placement, ranks: int, redundant: int = 0) -> Placement:
    """The even split over another number of ranks in which as many experts as can stay on their rank."""
    experts = int(table.max()) + 1
    new = initial_placement(len(table), experts, ranks, redundant)[..., :experts]
    for old, layer in zip(table.tolist(), new, strict=True):
        quotas = (layer >= 0).sum(1).tolist()  # how many experts each rank gets
        unplaced = dict.fromkeys(range(experts))  # as an ordered set
        rows: list[list[int]] = []
        for rank, quota in enumerate(quotas):
            own = old[rank] if rank < len(old) else []
            rows.append([expert for expert in own if expert in unplaced][:quota])
            for expert in rows[-1]:
                del unplaced[expert]
        rest = iter(unplaced)
        for rank, (row, quota) in enumerate(zip(rows, quotas, strict=True)):
            layer[rank, :quota] = [*row, *islice(rest, quota - len(row))]
    return new


def with_layers(table: Placement, layers: int, others: Placement | None = None) -> Placement:
    """Its first layers. Those that it lacks come from `others`, or else have the even split."""
    if layers <= len(table):
        return table[:layers]
    if others is None:
        others = initial_placement(layers, int(table.max()) + 1, table.shape[1])
    slots = max(table.shape[2], others.shape[2])
    return np.concatenate([with_slots(table, slots), with_slots(others[len(table) : layers], slots)])


def with_slots(table: Placement, slots: int) -> Placement:
    """With empty ones added, up to so many."""
    return np.pad(table, ((0, 0), (0, 0), (0, max(slots - table.shape[2], 0))), constant_values=-1)


def check_model(table: Placement, layers: int, experts: int) -> None:
    if (len(table), table.max() + 1) != (layers, experts):
        raise PlacementError(
            f"the placement is for {len(table)} layers of {table.max() + 1} experts, "
            f"and the model has {layers} layers of {experts}"
        )


def as_table(values: ArrayLike, experts: int) -> Placement:
    """A copy of `values`, checked for its form only: it may lack experts."""
    try:
        table = np.asarray(values)
    except ValueError:
        raise PlacementError("every layer of a placement has as many ranks, and every rank as many slots") from None
    if table.ndim != 3 or 0 in table.shape:
        raise PlacementError(f"a placement has the shape [layers, ranks, slots], and this one has {list(table.shape)}")
    if table.dtype.kind not in "iu":
        raise PlacementError(f"a placement holds whole numbers, and this one holds {table.dtype}")
    unknown = np.argwhere((table < -1) | (table >= experts))
    if len(unknown):
        layer, rank, slot = unknown[0]
        raise PlacementError(
            f"layer {layer}, rank {rank} holds expert {table[layer, rank, slot]}: "
            f"experts go from 0 to {experts - 1}, and -1 is an empty slot"
        )
    return table.astype(np.int64)


def check_placement(values: ArrayLike, experts: int) -> Placement:
    """A table that a group can serve from: every expert is somewhere, and none is twice on a rank."""
    table = as_table(values, experts)
    ordered = np.sort(table, -1)
    repeated = np.argwhere((np.diff(ordered) == 0) & (ordered[..., 1:] >= 0))
    if len(repeated):
        layer, rank, slot = repeated[0]
        raise PlacementError(f"layer {layer}, rank {rank} holds expert {ordered[layer, rank, slot]} twice")
    missing = np.argwhere(~holdings(table, experts).any(1))
    if len(missing):
        layer, expert = missing[0]
        raise PlacementError(f"no rank holds expert {expert} of layer {layer}")
    return table


def holdings(table: Placement, experts: int) -> NDArray[np.bool_]:
    """`[layers, ranks, experts]`: whether the rank holds the expert."""
    held = np.zeros((*table.shape[:2], experts + 1), bool)  # empty slots land in the last column
    np.put_along_axis(held, table, True, -1)
    return held[..., :experts]


def arrivals(old: Placement, new: Placement) -> NDArray[np.bool_]:
    """The slots of `new` whose expert was not on that rank in `old`. Each is one move."""
    stayed: NDArray[np.bool_] = np.any(new[..., None] == old[..., None, :], axis=-1)
    return (new >= 0) & ~stayed


def rank_load(load: ArrayLike, table: Placement) -> Floats:
    """`[layers, ranks]` from `[layers, experts]`, with each expert's load split evenly among its replicas."""
    tokens = np.asarray(load, np.float64)
    held = holdings(table, tokens.shape[1])
    per_rank: Floats = np.einsum("lre,le->lr", held, tokens / np.maximum(held.sum(1), 1))
    return per_rank


def balance(per_rank: Floats) -> float:
    """Mean over maximum rank load, averaged over the layers that have any. With no load at all it is 1."""
    busy = per_rank[per_rank.max(1) > 0]
    return float((busy.mean(1) / busy.max(1)).mean()) if len(busy) else 1.0
