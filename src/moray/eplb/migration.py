"""The way from one placement to another: rounds that fit the staging buffer, cut into steps that fit the budget.

After every round the table is one that the group can serve from, so a migration may stop anywhere.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from moray.eplb.placement import Placement, arrivals


class Copy(NamedTuple):
    """One expert's record goes from a slot of the rank `source` to a slot of the rank `target`."""

    layer: int
    source: int
    source_slot: int
    target: int
    target_slot: int


@dataclass
class Round:
    """Copies that are staged together, and the layers' `[ranks, slots]` tables once they are committed."""

    copies: list[Copy] = field(default_factory=list)
    tables: dict[int, Placement] = field(default_factory=dict)


@dataclass(frozen=True)
class Migration:
    number: int
    """From 1, and higher than that of any earlier migration of the group."""
    base_version: int
    """Of the placement that the first round starts from."""
    rounds: list[Round]


Failure = Literal["late", "corrupt"]


@dataclass(frozen=True)
class MoverState:
    """What a rank says of its migrations. All but the last field are the same on every rank of the group."""

    table: Placement
    staging: int
    """How many experts a rank can receive in one round."""
    record_bytes: int
    version: int = 0
    """Rounds committed."""
    settled: int = 0
    """The number of the last migration that has ended."""
    failure: Failure | None = None
    """Why that one was given up."""
    moves: int = 0
    """Copies committed."""
    bytes: int = 0
    """Sent between the group's ranks, rounds that were given up included."""
    peak_step_bytes: int = 0
    """The most that this rank has sent, or received, in one step."""


class Piece(NamedTuple):
    """Bytes `start` to `stop` of the record in the round's copy number `copy`."""

    copy: int
    start: int
    stop: int


def plan_rounds(old: Placement, new: Placement, staging: int, nodes: Sequence[object] | None = None) -> list[Round]:
    """Rounds in which no rank receives more than `staging` experts, even if that is 1.

    Both tables hold every expert. In the end each rank holds the experts that `new` gives it, perhaps in other slots.
    """
    node_of = [0] * old.shape[1] if nodes is None else nodes
    rounds, sent, received = [Round()], Counter[int](), Counter[int]()
    changed = (np.sort(old) != np.sort(new)).any((1, 2))  # the order of a rank's slots does not count
    for layer in np.flatnonzero(changed).tolist():
        table = old[layer].copy()
        sources = table.copy()  # what really is in the slots while this round's copies travel
        for chain in _chains(table, new[layer]):
            if any(received[rank] == staging for rank, _, _ in chain):
                rounds.append(Round())
                sent.clear()
                received.clear()
                sources = table.copy()
            for rank, slot, expert in chain:
                holders = np.argwhere(sources == expert).tolist()
                # From the same node if possible, and then from the rank that has sent least.
                source, source_slot = min(
                    holders, key=lambda place: (node_of[place[0]] != node_of[rank], sent[place[0]])
                )
                rounds[-1].copies.append(Copy(layer, source, source_slot, rank, slot))
                table[rank, slot] = expert
                sent[source] += 1
                received[rank] += 1
            rounds[-1].tables[layer] = table.copy()
        rounds[-1].tables[layer] = np.where(arrivals(new[layer], table), -1, table)
    return rounds if rounds[0].tables else []


def _chains(table: Placement, goal: Placement) -> Iterator[list[tuple[int, int, int]]]:
    """Lists of (rank, slot, expert) that lose no expert and name no rank twice. The caller applies each to `table`.

    An arrival needs a slot. If that slot holds the last copy of an expert, the expert's own arrival elsewhere joins
    the chain, and so on, until a slot is spare or the chain comes back to a rank that it has passed.
    """
    waiting = {(rank, int(goal[rank, slot])) for rank, slot in np.argwhere(arrivals(table, goal)).tolist()}
    leaving = arrivals(goal, table) | (table < 0)
    while waiting:
        rank, expert = min(waiting)
        links: dict[int, tuple[int, int, int]] = {}
        while rank not in links:
            slots = np.flatnonzero(leaving[rank]).tolist()
            spare = [slot for slot in slots if table[rank, slot] < 0 or (table == table[rank, slot]).sum() > 1]
            slot = (spare or slots)[0]
            links[rank] = (rank, slot, expert)
            expert = int(table[rank, slot])
            # A copy that this chain overwrites is always a last one, so a spare copy's twin stays.
            if spare:
                chain = list(links.values())
                break
            rank = min(to for to, wanted in waiting if wanted == expert)
        else:  # a cycle: the rank takes this expert now, and the one it was first meant to take later
            links[rank] = (rank, links[rank][1], expert)
            cycle_start = list(links).index(rank)
            chain = list(links.values())[cycle_start:]
        for rank, slot, expert in chain:
            waiting.remove((rank, expert))
            leaving[rank, slot] = False
        yield chain


def plan_steps(copies: Sequence[Copy], record_bytes: Sequence[int], budget: int) -> Iterator[list[Piece]]:
    """What travels in each step, so that no rank sends more than `budget` bytes in one, and none receives more.

    `record_bytes` has the size of an expert in each layer.
    """
    done = dict.fromkeys(range(len(copies)), 0)
    while done:
        sent, received, pieces = Counter[int](), Counter[int](), []
        for index, start in list(done.items()):
            source, target, whole = copies[index].source, copies[index].target, record_bytes[copies[index].layer]
            if size := min(whole - start, budget - sent[source], budget - received[target]):
                pieces.append(Piece(index, start, start + size))
                sent[source] += size
                received[target] += size
                done[index] += size
                if done[index] == whole:
                    del done[index]
        yield pieces
