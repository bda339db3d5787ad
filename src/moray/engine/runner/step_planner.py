"""From the ranks' votes to their step plan: which graph each replays, micro-batches, and the size of a round."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from moray.engine.runner.microbatch import halve
from moray.messages.plan import Buckets, GraphShape, StepPlan, Vote
from moray.moe.transports.base import round_up

LAGGING_ROWS = (16, 64, 256, 1024)
"""A rank with far fewer rows than the fullest waits for that one anyway, so these few sizes are enough for it."""


@dataclass(frozen=True)
class StepPlanner:
    """It is the same on all ranks of a group."""

    ranks: int
    capacity: int
    peak_capacity: int = 0
    """The most rows that a rank may send in a round if others send fewer than `capacity`."""
    tp_size: int = 1
    buckets: Buckets = field(default_factory=lambda: Buckets([], []))
    whole_rows: int = 0
    """A graph can hold the all2alls of up to so many rows a rank. Those of larger steps run between graphs."""
    same_graph: bool = False
    """Where a graph holds the all2alls, all ranks must replay the same one."""
    split_decodes: int | None = None
    """A step of decodes runs as two micro-batches if some rank has this many rows."""
    split_mixed: int | None = None
    """The same for a step with prompts, which is then eager."""

    def plan(self, votes: Sequence[Vote]) -> StepPlan:
        """The ranks of a TP group split the tokens of its first rank, which alone has requests."""
        leaders = votes[:: self.tp_size]
        rows = [-(-leader.tokens // self.tp_size) for leader in leaders]
        mixed = not all(leader.decoding for leader in leaders)
        threshold = self.split_mixed if mixed else self.split_decodes
        split = threshold is not None and max(rows) >= threshold
        shapes = None
        if any(rows) and not any(leader.eager for leader in leaders) and not (split and mixed):
            shapes = self._split_shapes(max(rows)) if split else self._shapes(rows, leaders)
        if not shapes:
            plan = self._exact(tuple(count for count in rows for _ in range(self.tp_size)))
            return replace(plan, halves=halve(plan)) if split else plan
        return self._replaying(shapes, [leader.tokens for leader in leaders])

    def capture_plan(self, shape: GraphShape) -> StepPlan:
        """For a step without tokens in which all ranks take this shape."""
        replicas = self.ranks // self.tp_size
        return self._replaying([shape] * replicas, [0] * replicas)

    def all_shapes(self) -> list[GraphShape]:
        """Every shape that a plan can name. The largest come first, so that the rest reuse their memory."""
        shapes = {shape for ladder in self._ladders.values() for shape in ladder}
        if self.split_decodes is not None:
            shapes |= {self._split_shape(rows) for rows in self.buckets.decode if rows >= self.split_decodes}
        return sorted(shapes, key=lambda shape: (shape.reach or shape.rows, shape), reverse=True)

    def _shapes(self, rows: list[int], leaders: Sequence[Vote]) -> list[GraphShape] | None:
        """For each TP group. None if one has more rows than any graph."""
        decode, mixed = self.buckets
        most_decodes = decode[-1] if decode else -1
        kinds = [not leader.decoding or count > most_decodes for count, leader in zip(rows, leaders, strict=True)]
        if any(kind and (not mixed or count > mixed[-1]) for count, kind in zip(rows, kinds, strict=True)):
            return None
        if self.same_graph:
            if any(kinds) and max(rows) > mixed[-1]:
                return None
            if reach := self._reach(_smallest(mixed if any(kinds) else decode, max(rows))):
                return [GraphShape(reach, any(kinds), reach)] * len(rows)
        wanted = set(zip(rows, kinds, strict=True))
        largest = max(_smallest(mixed if kind else decode, count) for count, kind in wanted)
        reach = 0 if self.same_graph else self._reach(largest)
        chosen = {
            (count, kind): next(shape for shape in self._ladders[reach, kind] if shape.rows >= count)
            for count, kind in wanted
        }
        return [chosen[key] for key in zip(rows, kinds, strict=True)]

    def _split_shapes(self, fullest: int) -> list[GraphShape] | None:
        if fullest > max(self.buckets.decode, default=0):
            return None
        return [self._split_shape(_smallest(self.buckets.decode, fullest))] * (self.ranks // self.tp_size)

    def _split_shape(self, rows: int) -> GraphShape:
        return GraphShape(rows, mixed=False, reach=rows if rows - rows // 2 <= self.whole_rows else 0, split=True)

    def _reach(self, rows: int) -> int:
        """For the fullest rank's bucket. Few values mean few graphs, but none may add a round."""
        if rows > self.whole_rows:
            return 0
        if self.same_graph:
            return rows
        largest = max(self.buckets.decode[-1:] + self.buckets.mixed[-1:])
        return min(1 << (rows - 1).bit_length(), round_up(rows, self.capacity), self.whole_rows, largest)

    @cached_property
    def _ladders(self) -> dict[tuple[int, bool], list[GraphShape]]:
        """By reach and by whether they are mixed: the shapes that a rank chooses from, in rising order."""
        ladders = {}
        for reach in {self._reach(rows) for rows in self.buckets.decode + self.buckets.mixed}:
            for mixed, sizes in ((False, self.buckets.decode), (True, self.buckets.mixed)):
                taken = {rows for rows in sizes if not reach or self._reach(rows) == reach}
                if reach and not self.same_graph:
                    limits = [min(limit, reach) for limit in (*LAGGING_ROWS, reach)]
                    taken |= {max(fitting) for limit in limits if (fitting := [n for n in sizes if n <= limit])}
                ladders[reach, mixed] = [GraphShape(rows, mixed, reach) for rows in sorted(taken)]
        return ladders

    def _replaying(self, shapes: list[GraphShape], tokens: list[int]) -> StepPlan:
        """Both lists have an entry for each TP group."""
        first, of_ranks = shapes[0], tuple(shape for shape in shapes for _ in range(self.tp_size))
        if first.reach:
            plan = StepPlan((first.reach,) * self.ranks, self.capacity, graph=True, shapes=of_ranks)
            return replace(plan, halves=halve(plan)) if first.split else plan
        plan = replace(self._exact(self._real_rows(tokens, [shape.rows for shape in shapes])), shapes=of_ranks)
        if not first.split:
            return plan
        early, late = first.rows // 2, first.rows - first.rows // 2
        rest = [count - early * self.tp_size for count in tokens]
        parts = self._real_rows(tokens, [early] * len(tokens)), self._real_rows(rest, [late] * len(tokens))
        fullest = max(map(max, parts))
        return replace(plan, halves=tuple(StepPlan(rows, self.capacity, part_of=fullest) for rows in parts))

    def _real_rows(self, tokens: list[int], shares: list[int]) -> tuple[int, ...]:
        """Of each rank. A TP group's tokens fill its first rank's share, then the second's, and so on."""
        pairs = zip(tokens, shares, strict=True)
        return tuple(min(max(count - at * share, 0), share) for count, share in pairs for at in range(self.tp_size))

    def _exact(self, rows: tuple[int, ...]) -> StepPlan:
        """The fuller ranks share the room in a round that the others leave."""
        if max(rows) <= self.capacity or self.peak_capacity <= self.capacity:
            return StepPlan(rows, self.capacity)
        room, level = self.ranks * self.capacity, self.capacity
        for index, count in enumerate(sorted(rows)):
            level = room // (self.ranks - index)
            if count > level:
                break
            room -= count
        return StepPlan(rows, min(level, self.peak_capacity))


def _smallest(sizes: list[int], rows: int) -> int:
    return sizes[bisect_left(sizes, rows)]
