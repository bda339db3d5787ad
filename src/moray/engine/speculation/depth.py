"""How many drafts pay. Every rank of a group works that out from the same votes, and so comes to the same depth."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

from moray.engine.speculation.drafter import DraftVote

SETTLING_STEPS = 2
"""After any change, the time between two votes is still that of an earlier step. Verdicts on drafts are as late."""
TIMED_STEPS = 8
RETRY_AFTER = 48
"""After so many timings, those of the other depths are stale, and the nearest are tried again.

Where no draft has paid it takes twice as many, since a trial is then all loss.
"""
MOST_UNTIMED_STEPS = 128
"""A step with a prompt is not timed. After so many in a row, the depth goes by what is known without a new timing."""
MEMORY = 0.99
"""What a step with drafts leaves of the earlier counts."""
LEAST_GAIN = 1.03
HOPELESS_DRAFTS = 4
"""A trial ends if so many are wrong before any is right."""
LUCKY_OFFERS = 3
"""It also ends if even so many more sequences with drafts would be too small a share to gain from."""


@dataclass
class _Timings:
    """Of batches of about one size."""

    depth: int = 0
    recent: list[int] = field(default_factory=list)
    costs: dict[int, float] = field(default_factory=dict)
    """A step's microseconds, by depth."""
    count: int = 0
    untimed_steps: int = 0

    @property
    def tries_drafts(self) -> bool:
        """It has come up from no drafts to one, and has no timing of that yet."""
        return self.depth == 1 and 1 not in self.costs and 0 in self.costs


class DepthChooser:
    """It climbs from no drafts towards the depth with the most tokens for a step's time."""

    def __init__(self, deepest: int) -> None:
        self.depth = 0
        self._deepest, self._size, self._steady = deepest, 0, 0
        self._pause = 0  # steps without drafts, while a trial waits for its first verdicts
        self._timings: defaultdict[int, _Timings] = defaultdict(_Timings)
        self._accepted = self._rejected = self._drafting = self._decodes = 0.0

    def observe(self, votes: Sequence[DraftVote]) -> None:
        """Sets `depth` for the step after this one."""
        self._count(votes)
        size = max(vote.decodes for vote in votes).bit_length()
        steady = size and size == self._size and not any(vote.prompts for vote in votes)
        self._size, self._steady = size, self._steady + 1 if steady else 0
        timings = self._timings[size]
        timings.untimed_steps += 1
        if self._steady > SETTLING_STEPS:
            timings.untimed_steps = 0
            timings.recent.append(max(vote.microseconds for vote in votes))
            if len(timings.recent) == TIMED_STEPS:
                self._choose(timings, max(median(timings.recent), 1))
        elif timings.untimed_steps >= MOST_UNTIMED_STEPS:
            self._retreat(timings)
        if self._is_hopeless(timings):
            self._choose(timings, math.inf)
        self._pause = SETTLING_STEPS if self._has_sample(timings, votes) else max(self._pause - 1, 0)
        depth = 0 if self._pause else timings.depth
        if depth != self.depth:
            self.depth, self._steady = depth, 0

    def _count(self, votes: Sequence[DraftVote]) -> None:
        accepted, rejected = sum(vote.accepted for vote in votes), sum(vote.rejected for vote in votes)
        if accepted or rejected:
            self._accepted, self._rejected = MEMORY * self._accepted + accepted, MEMORY * self._rejected + rejected
        if self.depth:
            # Decodes that a prompt has left no room say nothing of what the drafter can offer.
            decodes = sum(vote.asked if vote.prompts else vote.decodes for vote in votes)
            self._drafting = MEMORY * self._drafting + sum(vote.drafting for vote in votes)
            self._decodes = MEMORY * self._decodes + decodes

    @property
    def _chance(self) -> float:
        return (self._accepted + 1) / (self._accepted + self._rejected + 2)

    def _tokens(self, depth: int) -> float:
        """That a sequence can expect of a step, if each draft has the same chance once those before it are right."""
        offered = (self._drafting + 1) / (self._decodes + 1)
        return 1 + offered * sum(self._chance**count for count in range(1, depth + 1))

    def _is_hopeless(self, timings: _Timings) -> bool:
        """A trial of drafts ends at once if they are nearly all wrong, or if hardly any are offered."""
        if not timings.tries_drafts:
            return False
        offered = (self._drafting + LUCKY_OFFERS) / (self._decodes + 1)
        wrong = round(self._rejected)  # MEMORY has worn it down a little
        return 1 + min(self._chance, offered) < LEAST_GAIN or (not self._accepted and wrong >= HOPELESS_DRAFTS)

    def _has_sample(self, timings: _Timings, votes: Sequence[DraftVote]) -> bool:
        """This step's drafts may be enough to end the trial, and in a large batch each further step costs much."""
        judged = self._accepted or self._rejected
        return timings.tries_drafts and not judged and sum(vote.drafting for vote in votes) >= HOPELESS_DRAFTS

    def _best(self, costs: dict[int, float]) -> int:
        return max(costs, key=lambda depth: self._tokens(depth) / costs[depth])

    def _retreat(self, timings: _Timings) -> None:
        """Gives up a trial that cannot be timed, and drafts that add next to nothing."""
        depth = min(timings.depth, self._best(timings.costs)) if timings.costs else 0
        while depth and self._tokens(depth) < LEAST_GAIN * self._tokens(depth - 1):
            depth -= 1
        if depth != timings.depth:
            timings.recent.clear()
        timings.depth, timings.untimed_steps = depth, 0

    def _choose(self, timings: _Timings, cost: float) -> None:
        timings.count += 1
        costs = timings.costs
        if timings.count >= RETRY_AFTER * (1 if timings.depth else 2):
            timings.count = 0
            costs.clear()
        costs[timings.depth] = cost
        timings.recent.clear()
        best = self._best(costs)
        may_gain = best == 0 or self._tokens(best + 1) > LEAST_GAIN * self._tokens(best)  # at 0 it learns nothing
        if 0 not in costs and self._tokens(best) < LEAST_GAIN:  # lookups that find nothing cost the same at any depth
            timings.depth = 0
        elif best and best - 1 not in costs:
            timings.depth = best - 1
        elif best < self._deepest and best + 1 not in costs and may_gain:
            timings.depth = best + 1
            if not best:  # what it knows of the drafts may be old
                self._accepted = self._rejected = self._drafting = self._decodes = 0.0
        elif not best and self._may_pay_deeper(costs):
            timings.depth = max(costs) + 1
        else:
            timings.depth = best

    def _may_pay_deeper(self, costs: dict[int, float]) -> bool:
        """The first draft costs more than the later ones, so several can pay where one does not."""
        tried = max(costs)
        hoped = self._tokens(min(tried + 2, self._deepest)) / costs[tried]
        return tried < self._deepest and hoped > LEAST_GAIN / costs[0]
