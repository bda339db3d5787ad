"""Local search for a better placement, one change at a time in all layers at once.

It lowers a smooth maximum of the next window's rank loads, log(E[sum(exp(b * load))]) / b, plus a price for each move.
The smooth maximum also counts the ranks just below the busiest, any of which may be the busiest then. With Gaussian
noise, a rank's term is exp(b * mean + b^2 * variance / 2), so a rank whose experts rise together counts as busier. The
exponent is quadratic in the rank's portions of the experts, which gives the effect of every candidate change at once.

Shapes: L layers, R ranks, S slots on each, N = R * S, and E experts. Column E, which -1 also indexes, is the empty
slot: an expert with no load that any rank may hold any number of times.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moray.eplb.placement import Floats, Placement, holdings

Indices = NDArray[np.int64]
Reals = NDArray[np.floating[Any]]
"""In float32, since the time goes into passes over the candidates."""

SHARPNESS = 16.0
"""b times the busiest rank's load: a rank that is 1 / SHARPNESS less busy counts 1 / e as much."""
PATIENCE = 3
"""A layer is finished when this many of its busiest ranks offer no change that pays."""
PARTNERS = 8
"""A busy rank looks for swaps among the least busy quarter of the ranks, or this many if that is more."""


class Change(NamedTuple):
    """For each layer: `slot` takes `expert`; in a swap, `other` takes what `slot` held. Slots count up to N."""

    ratio: Reals
    """The objective, exponentiated, after the change over before it: under 1 if the change pays."""
    slot: Indices
    expert: Indices
    other: Indices


def improve(load: Floats, noise: Floats, table: Placement, prices: Floats) -> Placement:
    """`noise[layer, :, expert]` is a square root of the load's covariance. `prices[layer, rank, expert]` is the share
    of the busiest rank's load that holding the expert there must save."""
    layers, ranks, slots = table.shape

    def padded(values: NDArray[Any]) -> Reals:
        return np.pad(values.astype(np.float32), [(0, 0)] * (values.ndim - 1) + [(0, 1)])

    held, root = padded(holdings(table, load.shape[1])), padded(noise)
    portion = held / np.maximum(held.sum(1, keepdims=True), 1)
    search = _Search(
        load=padded(load),
        variance=np.square(root).sum(1),
        covariance=root.swapaxes(1, 2).copy() @ root,
        price_factor=np.exp(SHARPNESS * padded(prices)),
        table=table.reshape(layers, -1).copy(),
        held=held,
        portion=portion,
        rank_covariance=portion @ root.swapaxes(1, 2) @ root,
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
    load: Reals  # [L, E + 1]
    variance: Reals  # [L, E + 1]
    covariance: Reals  # [L, E + 1, E + 1]
    price_factor: Reals  # [L, R, E + 1], the prices as factors of the objective
    table: Placement  # [L, N]
    held: Reals  # [L, R, E + 1], 0 or 1; always 0 for the empty slot
    portion: Reals  # [L, R, E + 1], held over the number of copies
    rank_covariance: Reals  # [L, R, E + 1], the covariance of the rank's load with the expert's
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
        self._share_out(layers[pays], best.expert[pays])
        self._share_out(layers[pays], displaced[pays])

    def _put(self, layers: Indices, slots: Indices, experts: Indices) -> None:
        ranks = slots // (self.table.shape[1] // self.held.shape[1])
        self.held[layers, ranks, self.table[layers, slots]] = 0
        self.held[layers, ranks, experts] = experts >= 0
        self.table[layers, slots] = experts

    def _share_out(self, layers: Indices, experts: Indices) -> None:
        """Brings `portion` and `rank_covariance` up to date for an expert whose holders have changed."""
        held = self.held[layers, :, experts]
        portion = held / np.maximum(held.sum(1, keepdims=True), 1)
        change = portion - self.portion[layers, :, experts]
        self.portion[layers, :, experts] = portion
        at, ranks = change.nonzero()
        self.rank_covariance[layers[at], ranks] += change[at, ranks, None] * self.covariance[layers[at], experts[at]]


class _Exponent(NamedTuple):
    """The first two derivatives of a rank's exponent by its portion of an expert."""

    slope: Reals
    curvature: Reals

    def factor(self, change: Reals) -> Reals:
        """On the rank's weight, when the portion changes by so much."""
        return np.exp(change * (self.slope + change * self.curvature / 2))


class _Shift(NamedTuple):
    """For each slot, when its expert gains or loses a copy elsewhere."""

    portion: Reals
    """The change of the slot's portion."""
    weight: Reals
    """The change of its rank's weight, as a share of that weight."""


class _Objective:
    """The objective of some layers, scaled to 1, and how it depends on each slot."""

    def __init__(self, search: _Search, layers: Indices) -> None:
        ranks, columns = search.held.shape[1:]
        self.table = table = search.table[layers]
        self.slots = slots = table.shape[1] // ranks
        self.row = row = np.arange(len(layers))[:, None]
        layer, rank_of = layers[:, None], np.arange(table.shape[1]) // slots
        self.column = column = np.where(table < 0, columns - 1, table)
        self.cells = cells = row * columns + column  # [L, N], into any flat [L, E + 1]
        places = (layer * ranks + rank_of) * columns + column  # [L, N], into the search's flat [L, R, E + 1]

        def per_expert(values: Reals | None) -> Reals:
            sums = np.bincount(cells.ravel(), None if values is None else values.ravel(), len(layers) * columns)
            return sums.reshape(-1, columns).astype(np.float32)

        def per_rank(values: Reals) -> Reals:
            sums: Reals = np.einsum("lrs->lr", values.reshape(-1, ranks, slots))
            return sums

        # By expert, [L, E + 1]: a holder's portion as it is, with one more copy, and with one fewer.
        load, copies = search.load[layers], np.maximum(per_expert(None), 1)
        self.now, self.thinner, thicker = 1 / copies, 1 / (copies + 1), 1 / np.maximum(copies - 1, 1)
        self.portion = self.now.take(cells)
        busy = per_rank(load.take(cells) * self.portion)
        b = SHARPNESS / busy.max(1, keepdims=True)
        self.bb = b * b
        self.load, self.variance = b * load, self.bb * search.variance[layers]
        rank_covariance = self.bb * search.rank_covariance.take(places)
        weight = np.exp(b * busy + per_rank(rank_covariance * self.portion) / 2)
        weight /= weight.sum(1, keepdims=True)  # each rank's part of the objective
        self.busiest = np.argsort(-weight, axis=1, kind="stable")  # [L, R]

        # By slot, [L, N]: its rank's weight, and what becomes of that when its expert changes.
        self.weight = weight.repeat(slots, 1)
        here = _Exponent(self.load.take(cells) + rank_covariance, self.variance.take(cells))
        self.emptied = self.weight * here.factor(-self.portion)
        less, more = self.thinner.take(cells) - self.portion, thicker.take(cells) - self.portion
        relief, burden = here.factor(less) - 1, here.factor(more) - 1  # when another copy appears, or goes
        self.relieved, self.burdened = _Shift(less, relief), _Shift(more, burden)
        self.relief = per_expert(self.weight * relief)  # [L, E + 1], over all holders
        # All other ranks together, once the slot is overwritten.
        self.rest = 1 - self.weight * (1 + burden) + per_expert(self.weight * burden).take(cells)
        self.refund = 1 / search.price_factor.take(places)
        self.spare = np.where((table < 0) | (self.portion < 1), self.refund, np.inf)  # finite if it may be overwritten


class _Neighbourhood(_Objective):
    """The changes that relieve one busy rank of each layer, the pivot."""

    def __init__(self, search: _Search, layers: Indices) -> None:
        super().__init__(search, layers)
        ranks, columns = search.held.shape[1:]
        table, slots, row, layer = self.table, self.slots, self.row, layers[:, None]
        pivot = self.busiest[row, search.stalls[layer]]  # [L, 1]
        self.own = pivot * slots + np.arange(slots)  # [L, S]: the pivot's slots
        self.own_experts = own = table[row, self.own]
        # Its experts on any rank, [L, S, R], and any expert on it, [L, E + 1].
        load, variance, bb = self.load, self.variance, self.bb[..., None]
        self.outward = _Exponent(
            load[row, own, None] + bb * search.rank_covariance[layer, :, own], variance[row, own, None]
        )
        self.inward = _Exponent(load + self.bb * search.rank_covariance[layers, pivot[:, 0]], variance)
        self.covariance = bb * search.covariance[layer, own]  # [L, S, E + 1]
        # Prices are infinite where the expert is already held.
        own_held = search.held[layer, :, own]
        self.price_out = np.where(own_held, np.inf, search.price_factor[layer, :, own])  # [L, S, R]
        price_in = np.where(search.held[layer, pivot], np.inf, search.price_factor[layer, pivot])
        self.price_in = price_in[:, 0]  # [L, E + 1]

        # Every pair of slots on one rank, the first with one of the pivot's experts: into [L, N], and [L, S, E + 1].
        at, mine, rank = (index[:, None] for index in np.unravel_index(np.flatnonzero(own_held > 0), own_held.shape))
        second = (at * ranks + rank) * slots + np.arange(slots)
        first = second[table.take(second) == own[at, mine]].repeat(slots)
        self.pairs = first, second.ravel(), ((at * slots + mine) * columns + self.column.take(second)).ravel()

    def swap(self) -> Change:
        """One of the pivot's slots trades experts with one of the X slots of the least busy ranks. [L, S, X]"""
        row, own, portion = self.row, self.own, self.portion[self.row, self.own, None]
        ranks = np.sort(self.busiest[:, -max(PARTNERS, self.busiest.shape[1] // 4) :], 1)
        others = (ranks[..., None] * self.slots + np.arange(self.slots)).reshape(len(row), -1)
        at = others + row * self.table.shape[1]  # into any flat [L, N]
        cells = self.cells.take(at)
        after = _columns(self.outward.factor(portion), ranks).repeat(self.slots, -1) * self.emptied.take(at)[:, None]
        after += self.emptied[row, own, None] * self.inward.factor(self.now).take(cells)[:, None]
        after *= np.exp(_columns(self.covariance, self.column.take(at)) * -portion * self.portion.take(at)[:, None])
        after += (1 - self.weight.take(at) - self.weight[row, own[:, :1]])[:, None]
        prices = np.where(others // self.slots == own[:, :1] // self.slots, np.inf, self.price_in.take(cells))
        prices = _columns(self.price_out, ranks).repeat(self.slots, -1) * (prices * self.refund.take(at))[:, None]
        ratio, mine, theirs = _best(after, prices, self.refund[row, own])
        rows = row[:, 0]
        other = others[rows, theirs]
        return Change(ratio, own[rows, mine], self.table[rows, other], other)

    def replicate(self) -> Change:
        """One of the pivot's experts gets another copy, in one of the X spare slots elsewhere. [L, S, X]"""
        row, experts, is_spare = self.row, self.own_experts, self.spare < np.inf
        spare = np.argsort(~is_spare, axis=1, kind="stable")[:, : max(is_spare.sum(1).max(), 1)]
        ranks, displaced, portion = spare // self.slots, self.column[row, spare], self.thinner[row, experts, None]
        after = _columns(self.outward.factor(portion), ranks) * self.emptied[row, spare][:, None]
        after *= np.exp(-portion * self.portion[row, spare][:, None] * _columns(self.covariance, displaced))
        after += _columns(self._overlap(self.relieved, self.burdened), displaced)
        after += self.relief[row, experts, None] + self.rest[row, spare][:, None]
        prices = _columns(self.price_out, ranks) * self.spare[row, spare][:, None]
        ratio, mine, slot = _best(after, prices, np.where(experts >= 0, 1, np.inf))
        rows = row[:, 0]
        return Change(ratio, spare[rows, slot], experts[rows, mine], np.full_like(slot, -1))

    def replace(self) -> Change:
        """A spare slot of the pivot takes a copy of a lighter expert. [L, S, E]"""
        row, own = self.row, self.own
        after = np.exp(self.covariance * -self.portion[row, own, None] * self.thinner[:, None])
        after *= self.emptied[row, own, None] * self.inward.factor(self.thinner)[:, None]
        after += self._overlap(self.burdened, self.relieved)
        after += self.relief[:, None] + self.rest[row, own, None]
        ratio, mine, expert = _best(after[..., :-1], self.price_in[:, None, :-1], self.spare[row, own])
        return Change(ratio, own[row[:, 0], mine], expert, np.full_like(mine, -1))

    def _overlap(self, own: _Shift, other: _Shift) -> Reals:
        """What two shifts do beyond their sum, on the ranks that hold both one of the pivot's experts and another.
        [L, S, E + 1]"""
        first, second, pair = self.pairs
        a, b = own.weight.take(first), other.weight.take(second)
        together = np.exp(own.portion.take(first) * other.portion.take(second) * self.covariance.take(pair))
        overlap = np.zeros(self.covariance.size, np.float32)
        np.add.at(overlap, pair, self.weight.take(first) * ((1 + a) * (1 + b) * together - 1 - a - b))
        return overlap.reshape(self.covariance.shape)


def _columns(values: Reals, columns: Indices) -> Reals:
    """`[L, S, X]` from `values[L, S, :]`, by each layer's own `columns[L, X]`."""
    starts = np.arange(0, values.size, values.shape[2]).reshape(*values.shape[:2], 1)
    return values.take(starts + columns[:, None])


def _best(after: Reals, prices: Reals, factor: Reals) -> tuple[Reals, Indices, Indices]:
    """The least of `after[L, S, X] * prices[L, S, X] * factor[L, S]` in each layer, and where it is."""
    after = np.abs(after)
    after += 1e-9  # rounding must not cancel an infinite price
    after *= prices
    second = after.argmin(2)
    least = np.take_along_axis(after, second[..., None], 2)[..., 0] * factor
    rows, first = np.arange(len(after)), least.argmin(1)
    return least[rows, first], first, second[rows, first]
