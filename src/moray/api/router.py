"""Choosing a rank by its load and by how much of the prompt it is likely to have cached."""

from bisect import bisect_left
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping

from moray.messages.requests import PAGE_SIZE

REMEMBERED_PAGES = 2**16
"""Per rank: a million tokens."""


def page_hashes(tokens: list[int]) -> list[int]:
    """One for each full page, covering all that precedes it. Integers hash alike in every process."""
    hashes, last = [], 0
    for end in range(PAGE_SIZE, len(tokens) + 1, PAGE_SIZE):
        last = hash((last, *tokens[end - PAGE_SIZE : end]))
        hashes.append(last)
    return hashes


class Router:
    """Guesses each rank's cache from the prompts that were sent there. A wrong guess costs only a prefill."""

    def __init__(self) -> None:
        self.announce: Callable[[int, list[int]], None] | None = None
        """Tells the other ingress replicas of each choice."""
        self._pages: defaultdict[int, OrderedDict[int, None]] = defaultdict(OrderedDict)

    def choose(self, loads: Mapping[int, int], pages: list[int], wanted: int | None = None) -> int:
        """`loads` counts the sequences on each rank that serves."""
        if wanted is not None and wanted in loads:
            rank = wanted
        else:
            # A cached page is worth one sequence of load, but no cache is worth an overloaded rank.
            overload = 1.5 * sum(loads.values()) / len(loads) + 2
            able = [rank for rank, load in loads.items() if load <= overload]
            rank = min(able, key=lambda rank: (loads[rank] - self._cached(rank, pages), len(self._pages[rank])))
        self.remember(rank, pages)
        if self.announce and pages:
            self.announce(rank, pages)
        return rank

    def remember(self, rank: int, pages: list[int]) -> None:
        known = self._pages[rank]
        for page in reversed(pages):  # so that a prompt is forgotten from its end
            known[page] = None
            known.move_to_end(page)
        while len(known) > REMEMBERED_PAGES:
            known.popitem(last=False)

    def forget(self, rank: int) -> None:
        self._pages.pop(rank, None)

    def _cached(self, rank: int, pages: list[int]) -> int:
        known = self._pages[rank]
        return bisect_left(pages, True, key=lambda page: page not in known)
