"""Local search for a better placement, one change at a time in all layers at once.

It lowers a smooth maximum of the rank loads, log(sum(exp(b * load))) / b, plus a price for each move. The smooth
maximum also counts the ranks just below the busiest, any of which may be the busiest in the next window. And since
exp(x + y) = exp(x) * exp(y), the exact effect of every candidate change is an outer product.

Shapes: L layers, R ranks, S slots on each, N = R * S, and E experts. Column E, which -1 also indexes, is the empty
slot: an expert with no load that any rank may hold any number of times.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moray.eplb.placement import Floats, Placement, holdings

Indices = NDArray[np.int64]

SHARPNESS = 16.0
"""b times the busiest rank's load: a rank that is 1 / SHARPNESS less busy counts 1 / e as much."""
PATIENCE = 3
"""A layer is finished when this many of its busiest ranks offer no change that pays."""


class Change(NamedTuple):
    """For each layer: `slot` takes `expert`; in a swap, `other` takes what `slot` held. Slots count up to N."""

    ratio: Floats
    """The objective, exponentiated, after the change over before it: under 1 if the change pays."""
    slot: Indices
    expert: Indices
    other: Indices


def improve(load: Floats, table: Placement, prices: Floats) -> Placement:
    """`prices[layer, rank, expert]` is the share of the busiest rank's load that holding it there must save."""
    layers, ranks, slots = table.shape
    spare = ((0, 0), (0, 0), (0, 1))
    search = _Search(
        load=np.pad(load, spare[1:]),
        table=table.reshape(layers, -1).copy(),
        held=np.pad(holdings(table, load.shape[1]), spare).astype(np.float64),
        toll=np.exp(SHARPNESS * np.pad(prices, spare)),
        stalls=np.zeros(layers, np.int64),
    )
    # b follows the busiest rank, so the objective shifts a little as it falls: the bound rules out a cycle.
    for _ in range(4 * ranks * slots):
        active = np.flatnonzero(search.stalls < min(PATIENCE, ranks))
        if not len(active):
            break
        search.step(active)
    return search.table.reshape(table.shape)


@dataclass
class _Search:
    load: Floats  # [L, E + 1]
    table: Placement  # [L, N]
    held: Floats  # [L, R, E + 1], 0 or 1; always 0 for the empty slot
    toll: Floats  # [L, R, E + 1], the prices as factors of the objective
    stalls: Indices  # [L], ranks tried in vain since the last change

    def step(self, layers: Indices) -> None:
        view = _Neighbourhood(self, layers)
        options = [view.swap(), view.replicate(), view.replace()]
        kind = np.argmin([option.ratio for option in options], axis=0)
        best = Change(*(np.choose(kind, field) for field in zip(*options, strict=True)))
        pays = best.ratio < 1 - 1e-4
        self.stalls[layers] = np.where(pays, 0, self.stalls[layers] + 1)
        swaps = pays & (best.other >= 0)
        displaced = self.table[layers, best.slot]
        self._put(layers[pays], best.slot[pays], best.expert[pays])
        self._put(layers[swaps], best.other[swaps], displaced[swaps])

    def _put(self, layers: Indices, slots: Indices, experts: Indices) -> None:
        ranks = slots // (self.table.shape[1] // self.held.shape[1])
        self.held[layers, ranks, self.table[layers, slots]] = 0
        self.held[layers, ranks, experts] = experts >= 0
        self.table[layers, slots] = experts


class _Neighbourhood:
    """The changes that relieve one busy rank of each layer, the pivot."""

    def __init__(self, search: _Search, layers: Indices) -> None:
        ranks, columns = search.held.shape[1:]
        self.table = table = search.table[layers]
        slots = table.shape[1] // ranks
        self.row = row = np.arange(len(layers))[:, None]
        layer, rank_of = layers[:, None], np.arange(table.shape[1]) // slots

        def per_expert(values: Floats | None) -> Floats:
            cells = (row * columns + table % columns).ravel()
            sums = np.bincount(cells, None if values is None else values.ravel(), len(layers) * columns)
            return sums.reshape(-1, columns).astype(np.float64)

        load, copies = search.load[layers], np.maximum(per_expert(None), 1)
        busy = (load / copies)[row, table].reshape(-1, ranks, slots).sum(-1)  # [L, R]
        scale = SHARPNESS / busy.max(1, keepdims=True)
        load = load * scale
        weight = np.exp(busy * scale)
        weight /= weight.sum(1, keepdims=True)  # each rank's part of the objective, which is now 1
        pivot = np.argsort(-busy, axis=1, kind="stable")[row, search.stalls[layer]]  # [L, 1]

        # By expert, [L, E + 1]: factors on the weight of a rank that holds it.
        self.share = np.exp(load / copies)
        self.new_share = np.exp(load / (copies + 1))
        self.relief = self.new_share / self.share - 1  # when another copy appears
        self.burden = np.exp(load / np.maximum(copies - 1, 1)) / self.share - 1  # when another copy goes
        self.weight = weight[:, rank_of]  # [L, N]
        self.holders = per_expert(self.weight)
        self.spare = (table < 0) | (copies[row, table] > 1)  # [L, N]: may be overwritten
        self.refund = 1 / search.toll[layer, rank_of, table]  # [L, N]

        self.own = pivot * slots + np.arange(slots)  # [L, S]: the pivot's slots
        self.own_experts = table[row, self.own]
        self.pivot_weight = weight[row, pivot][..., None]
        # Tolls are infinite where the expert is already held.
        own_held = search.held[layer, :, self.own_experts]  # [L, S, R]
        self.toll_out = np.where(own_held, np.inf, search.toll[layer, :, self.own_experts]).repeat(slots, -1)
        self.toll_in = np.where(search.held[layer, pivot], np.inf, search.toll[layer, pivot])[:, 0]  # [L, E + 1]
        # [L, S, E + 1]: the weight of the ranks that hold both one of the pivot's experts and another.
        self.shared = np.stack(
            [both @ search.held[at] for both, at in zip(own_held * weight[:, None], layers, strict=True)]
        )

    def swap(self) -> Change:
        """One of the pivot's slots trades experts with any other slot, an empty one included. [L, S, N]"""
        share = self.share[self.row, self.table]
        factor = share[:, None] / share[self.row, self.own, None]
        after = self.pivot_weight * factor + self.weight[:, None] / factor
        after += (1 - self.weight - self.pivot_weight[:, 0])[:, None]
        after[self.row, :, self.own] = np.inf
        after = np.abs(after) * self.toll_out
        after *= (self.toll_in[self.row, self.table] * self.refund)[:, None]
        ratio, own, other = _best(after, self.refund[self.row, self.own])
        rows = self.row[:, 0]
        return Change(ratio, self.own[rows, own], self.table[rows, other], other)

    def replicate(self) -> Change:
        """One of the pivot's experts gets another copy, in a spare slot elsewhere. [L, S, N]"""
        row, table, experts = self.row, self.table, self.own_experts
        burden, relief = self.burden[row, table], self.relief[row, experts, None]
        shared = self.shared.transpose(0, 2, 1)[row, table].transpose(0, 2, 1)
        after = relief * (shared * burden[:, None] + self.holders[row, experts, None])
        after += self.new_share[row, experts, None] * (self.weight / self.share[row, table])[:, None]
        after += (1 - self.weight + (self.holders[row, table] - self.weight) * burden)[:, None]
        after = np.abs(after) * self.toll_out
        after *= np.where(self.spare, self.refund, np.inf)[:, None]
        ratio, own, slot = _best(after, np.where(experts >= 0, 1, np.inf))
        return Change(ratio, slot, experts[row[:, 0], own], np.full_like(slot, -1))

    def replace(self) -> Change:
        """A spare slot of the pivot takes a copy of a lighter expert. [L, S, E]"""
        row, experts, weight = self.row, self.own_experts, self.pivot_weight
        burden = self.burden[row, experts, None]
        after = self.relief[:, None] * (self.shared * burden + self.holders[:, None])
        after += self.new_share[:, None] * (weight / self.share[row, experts, None])
        after += 1 - weight + (self.holders[row, experts, None] - weight) * burden
        after = np.abs(after) * self.toll_in[:, None]
        ratio, own, expert = _best(after[..., :-1], np.where(self.spare, self.refund, np.inf)[row, self.own])
        return Change(ratio, self.own[row[:, 0], own], expert, np.full_like(own, -1))


def _best(after: Floats, factor: Floats) -> tuple[Floats, Indices, Indices]:
    """The least of `after[L, S, X] * factor[L, S]` in each layer, and where it is."""
    second = after.argmin(2)
    least = np.take_along_axis(after, second[..., None], 2)[..., 0] * factor
    rows, first = np.arange(len(after)), least.argmin(1)
    return least[rows, first], first, second[rows, first]
