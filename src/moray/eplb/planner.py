"""From the load and the present placement to the next one, in few moves."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from moray.eplb.placement import Floats, Placement, PlacementError, arrivals, as_table, holdings, rank_load
from moray.eplb.search import improve

PRICE = 0.03
"""In the search, moving 1% of a layer's slots must take this many per cent off its smooth maximum load."""
REMOTE = 1.5
"""What a copy from another node costs, in copies within a node."""
MIN_GAIN, GAIN_PER_SLOT = 0.02, 0.35
"""A layer is left alone unless its balance rises by the first, plus the second times the share of its slots that are
overwritten. Smaller gains are mostly the difference between one window of the same traffic and the next."""
BUDGET, MARKUPS = 0.25, (1.0, 1.5, 2.25, 3.4)
"""While a plan overwrites more than this share of all slots, the layers that do are searched again at the next multiple
of `PRICE`. Moves that pay even at the last one are made."""
DRIFT, MAX_DRIFT = 4.0, 0.25
"""An expert's load in the next window is taken to differ by this many of its standard errors, since traffic drifts and
samples are not independent, but by at most this share of itself."""
HALF_TRUST = 24
"""The covariance is shrunk towards none, by half when there are this many samples beyond the first."""
HEDGING = 0.5
"""With an unshrunk covariance, `PRICE` is multiplied by 1 + this, since noise gives the search more to gain, and
`GAIN_PER_SLOT` is divided by as much, since such a plan gives up some of this window's balance for the next one's."""


def plan_placement(load: ArrayLike, current: ArrayLike, *, nodes: ArrayLike | None = None) -> Placement:
    """A placement that holds every expert, balances `load`, and differs little from `current`.

    `load` is `[layers, experts]`, in any unit, or the `[samples, layers, experts]` that add up to it. Samples show
    which experts rise together, and those are kept apart. `current` is `[layers, ranks, slots]`, with -1 for an empty
    slot: a lost rank is a row left out, and a new rank is a row of -1. `nodes` names each rank's node. The result has
    the shape of `current`; no rank holds an expert twice, and an expert that stays on a rank stays in its slot.
    """
    samples, old, node_ids = _checked(load, current, nodes)
    _, ranks, slots = old.shape
    held = holdings(old, samples.shape[2])
    idle = ~samples.any((0, 2))
    samples[:, idle] = 1
    samples /= samples.max((0, 2), keepdims=True)
    tokens = samples.sum(0)
    noise, trust = _noise(samples)
    hedge = 1 + HEDGING * trust

    # What must happen whatever it costs.
    start = old.copy()
    lacks_an_expert = (held.sum(1) == 0).any(1)
    has_an_empty_rank = (held.sum(2) == 0).any(1)
    forced = lacks_an_expert | has_an_empty_rank
    for layer in np.flatnonzero(forced):
        _restore_lost_experts(tokens[layer], start[layer])
        _fill(tokens[layer], start[layer], ~held[layer].any(1))

    # What it costs to put each expert on each rank.
    held_by_node = np.stack([held[:, node_ids == node].any(1) for node in range(node_ids.max() + 1)], 1)
    on_same_node = held_by_node[:, node_ids]
    copy_cost = np.where(held, 0, np.where(on_same_node, 1, REMOTE))
    prices = copy_cost * (PRICE * hedge[:, None, None] / (ranks * slots))

    # Search the uneven layers, at rising prices until the moves fit the budget.
    before = _balances(tokens, start)
    uneven = (forced | ~idle) & (before <= 1 - MIN_GAIN)
    filled = start.copy()
    for layer in np.flatnonzero(uneven):
        _fill(tokens[layer], filled[layer], np.ones(ranks, bool))
    new, chosen = filled.copy(), uneven
    for markup in MARKUPS:
        if chosen.any():
            new[chosen] = improve(tokens[chosen], noise[chosen], filled[chosen], markup * prices[chosen])
        overwritten = arrivals(new, start).mean((1, 2))
        pays = _balances(tokens, new) - before >= MIN_GAIN + GAIN_PER_SLOT / hedge * overwritten
        if (pays * overwritten).mean() <= BUDGET:
            break
        chosen = pays & (overwritten > BUDGET)
    return _in_old_slots(old, np.where(pays[:, None, None], new, start))


def _checked(load: ArrayLike, current: ArrayLike, nodes: ArrayLike | None) -> tuple[Floats, Placement, Placement]:
    tokens = np.array(load, np.float64)
    if tokens.ndim not in (2, 3) or 0 in tokens.shape:
        raise PlacementError(
            f"the load has the shape [layers, experts] or [samples, layers, experts], not {list(tokens.shape)}"
        )
    if not (np.isfinite(tokens) & (tokens >= 0)).all():
        raise PlacementError("the load must be finite and not negative")
    load_layers, experts = tokens.shape[-2:]
    table = as_table(current, experts)
    layers, ranks, slots = table.shape
    if layers != load_layers:
        raise PlacementError(f"the load has {load_layers} layers and the placement has {layers}")
    if ranks * slots < experts:
        raise PlacementError(f"{ranks} ranks of {slots} slots cannot hold {experts} experts")
    names = np.zeros(ranks) if nodes is None else np.asarray(nodes)
    if names.shape != (ranks,):
        raise PlacementError(f"nodes must name one node for each of the {ranks} ranks")
    # A second copy on one rank shares no load, so its slot is as good as empty.
    same_expert = table[..., None] == table[..., None, :]
    in_an_earlier_slot = np.tril(same_expert, -1).any(-1)
    table[in_an_earlier_slot] = -1
    return tokens.reshape(-1, layers, experts), table, np.unique(names, return_inverse=True)[1]


def _noise(samples: Floats) -> tuple[Floats, Floats]:
    """A square root `[layers, samples, experts]` of the covariance to expect of the samples' sum, and how far each
    layer's is trusted, from 0 for a single sample to 1."""
    total, sizes = samples.sum(0), samples.sum(2)
    sizes /= sizes.sum(0)
    further = np.maximum(1 / np.square(sizes).sum(0) - 1, 0)  # a sample of few tokens counts for less than one
    trust = np.sqrt(further / (further + HALF_TRUST))
    # More or less of the same traffic unbalances nothing: only a sample's mix of experts counts.
    noise = samples - sizes[..., None] * total
    error = np.maximum(np.linalg.norm(noise, axis=0), np.finfo(float).eps)
    noise *= np.minimum(DRIFT, MAX_DRIFT * total / error) * trust[:, None]
    return noise.swapaxes(0, 1), trust


def _shares(load: Floats, table: Placement) -> tuple[Floats, Placement]:
    """One layer's load on each slot, and its copies of each expert. Both take -1 for an empty slot."""
    columns = len(load) + 1  # the last is for -1
    copies = np.bincount(table.ravel() % columns, minlength=columns)
    return (np.append(load, 0) / np.maximum(copies, 1))[table], copies


def _restore_lost_experts(load: Floats, table: Placement) -> None:
    """Each expert that one layer lacks, heaviest first, takes a spare slot of the rank that is then least busy."""
    lost = np.setdiff1d(np.arange(len(load)), table)
    for expert in lost[np.argsort(-load[lost], kind="stable")]:
        shares, copies = _shares(load, table)
        spare = (table < 0) | (copies[table] > 1)
        # The load of an overwritten copy does not vanish, so it counts against the slot.
        cost = np.where(spare, shares.sum(1, keepdims=True) + shares, np.inf)
        table.flat[cost.argmin()] = expert


def _fill(load: Floats, table: Placement, ranks: NDArray[np.bool_]) -> None:
    """The empty slots of these ranks, least busy rank first, take copies of the experts with most load per copy."""
    capacity = min(table.shape[1], len(load))  # a rank holds no expert twice
    while True:
        has_room = ranks & ((table >= 0).sum(1) < capacity)
        if not has_room.any():
            return
        shares, copies = _shares(load, table)
        rank = np.where(has_room, shares.sum(1), np.inf).argmin()
        own = table[rank]
        load_per_copy = load / copies[:-1]
        load_per_copy[own[own >= 0]] = -1  # rules out the experts that it holds
        empty_slot = own.argmin()
        table[rank, empty_slot] = load_per_copy.argmax()


def _balances(load: Floats, table: Placement) -> Floats:
    per_rank = rank_load(load, table)
    ratios: Floats = per_rank.mean(1) / per_rank.max(1)
    return ratios


def _in_old_slots(old: Placement, new: Placement) -> Placement:
    """`new`, with each rank's slots ordered so that the experts that stay need no copying."""
    result = np.where(arrivals(new, old), -1, old)
    arrived = arrivals(old, new)
    free = result < 0
    first_free = free & (free.cumsum(-1) <= arrived.sum(-1, keepdims=True))  # on each rank, one for each arrival
    result[first_free] = new[arrived]
    return result
