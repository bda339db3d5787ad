"""A step as two micro-batches that take turns, so that one computes while the other's tokens travel."""

from collections.abc import Sequence
from dataclasses import replace

from moray.messages.plan import StepPlan
from moray.scheduler.sequence import Chunk


def halve(plan: StepPlan) -> tuple[StepPlan, StepPlan]:
    """The second reads keys that the first writes. So the first is never larger, and never needs more rounds."""
    first, second = tuple(rows // 2 for rows in plan.rows), tuple(rows - rows // 2 for rows in plan.rows)
    half = StepPlan(first, plan.capacity, plan.graph, part_of=max(second))
    return half, replace(half, rows=second)


def split(chunks: Sequence[Chunk], tokens: int) -> tuple[list[Chunk], list[Chunk]]:
    """The first so many tokens, and the rest."""
    first, second = [], []
    for chunk in chunks:
        cut = min(chunk.start + tokens, chunk.end)
        tokens -= cut - chunk.start
        if cut > chunk.start:
            first.append(chunk._replace(end=cut, samples=chunk.samples and cut == chunk.end))
        if cut < chunk.end:
            second.append(chunk._replace(start=cut))
    return first, second
