"""The step plan: everything that must match across an expert group in one step."""

from dataclasses import dataclass, replace
from typing import NamedTuple


class Vote(NamedTuple):
    """What one rank brings to a step. Each rank sees every vote, and derives the same plan from them."""

    step: int
    tokens: int
    decoding: bool
    """No sequence has more than one token in this step."""
    stop: bool = False
    background_task: int = 0
    """The vote of the rank's `BackgroundTask`. Anything but 0 keeps the group awake."""
    eager: bool = False
    """This rank's step would run much slower in a graph."""
    prompt_waits: bool = False
    """It has a prompt that has not begun, and a slot for it."""
    prompt_goes_on: bool = False
    """Its prompts did not fit this step."""


class Buckets(NamedTuple):
    """The row counts that have a graph, in rising order."""

    decode: list[int]
    mixed: list[int]


class GraphShape(NamedTuple):
    """What tells one captured step from another."""

    rows: int
    """On this rank, padding included."""
    mixed: bool
    """A sequence may have several rows."""
    reach: int
    """The all2alls in the graph take so many rows from any rank. With 0, the host runs them between graphs."""
    split: bool = False
    """It runs as two micro-batches."""


@dataclass(frozen=True)
class StepPlan:
    rows: tuple[int, ...]
    """The rows that each rank sends. In a graph, the most that it may."""
    capacity: int
    """The most rows that a rank sends in one round of the transport."""
    graph: bool = False
    """The all2alls are inside a CUDA graph, so their shapes may not depend on data."""
    shapes: tuple[GraphShape, ...] = ()
    """What each rank replays. Empty in an eager step."""
    halves: tuple["StepPlan", ...] = ()
    """The plans of two micro-batches, if the step is split."""
    part_of: int = 0
    """For a round or a half: the `fullest` that all parts of the step go by."""

    @property
    def fullest(self) -> int:
        """The most rows on a rank, before they are cut into rounds. A transport with modes takes one by this."""
        return self.part_of or max(self.rows)

    @property
    def rounds(self) -> int:
        return -(-max(self.rows) // self.capacity)

    def round(self, index: int) -> "StepPlan":
        """The plan for the rows from `index * capacity` on that fit one round."""
        sent = index * self.capacity
        rows = tuple(min(max(rows - sent, 0), self.capacity) for rows in self.rows)
        return replace(self, rows=rows, part_of=self.fullest)
