"""What a sequence's faults say about it: whether it is a suspect, and whether it causes crashes."""

from collections.abc import Set
from dataclasses import dataclass
from typing import NamedTuple

SUSPECT_AFTER = 2
"""After this many failed steps without progress, a sequence runs only in trials."""
GIVE_UP_AFTER = 3
"""After this many crashes while it ran alone, it fails."""
PROGRESS_TOKENS = 4
"""A sequence that gains this many is no suspect. With 1, a crash in each decode step would never be caught."""


class Trial(NamedTuple):
    name: str
    """The ids of its requests begin with this and a slash."""
    size: int


@dataclass(slots=True)
class CrashRecord:
    """The faults that a sequence has been through since it last made progress."""

    crashes: int = 0
    """Those in whose failed step it was, or may have been."""
    crashes_alone: int = 0
    """Of those, the ones in which it had its expert group to itself."""
    trial: Trial | None = None
    """The one that it runs in now."""
    crowd: Trial | None = None
    """The last one that it crashed in."""
    generations: tuple[str, ...] = ()
    """Those of the expert groups that it found broken in the latest fault."""
    blamed: bool = False
    """`crashes` has counted that fault."""
    length: int = 0
    """Of the output at that fault."""

    def add_fault(self, generation: str, serving: Set[str], length: int) -> bool:
        """Whether it is a new one. `serving` are the generations that the controller has not yet declared broken.

        Several groups go with one node, and until the controller says so, a sequence is moved from one to the next.
        """
        if length >= self.length + PROGRESS_TOKENS:
            self.crashes, self.crashes_alone, self.crowd, self.generations = 0, 0, None, ()
        if generation in self.generations:
            return False
        if not serving.isdisjoint(self.generations):
            self.generations += (generation,)
            return False
        self.generations, self.blamed, self.length = (generation,), False, length
        return True

    def blame(self) -> None:
        """For the latest fault."""
        if self.blamed:
            return
        self.blamed = True
        self.crashes += 1
        if self.trial and self.crashes > SUSPECT_AFTER:
            self.crowd = self.trial
            self.crashes_alone += self.trial.size == 1

    def suspect(self, length: int) -> bool:
        return self.crashes >= SUSPECT_AFTER and length < self.length + PROGRESS_TOKENS

    @property
    def causes_crashes(self) -> bool:
        return self.crashes_alone >= GIVE_UP_AFTER
