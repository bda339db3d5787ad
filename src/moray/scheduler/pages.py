"""Allocation of KV pages, with a prefix cache over the pages that no request holds."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable
from hashlib import blake2b
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from moray.messages.requests import PAGE_SIZE
from moray.scheduler.page_ages import PageClock

PADDING_PAGE = 0
"""Never handed out: padding rows write and read here."""
ENDLESS = 1 << 30
"""The window of full attention."""

Position = TypeVar("Position", int, NDArray[np.int32])
Key = tuple[int, bytes]
"""A full page's name: its table, and its `page_hash`."""


class AttentionWindow(NamedTuple):
    """How far back the queries of some layers see."""

    tokens: int = ENDLESS
    """Their own included."""
    blocks: bool = False
    """The window does not slide: it is a fixed block, and a query sees its own."""
    bulky: bool = False
    """Its pages outweigh the full groups' many times, so the prefix cache prefers only those before a landmark."""

    def first(self, position: Position) -> Position:
        """The oldest token that a query sees."""
        if self.blocks:
            return position - position % self.tokens
        # max(position - tokens + 1, 0), in a form that serves both an int and an array
        return (position - self.tokens + 1) * (position >= self.tokens)


def pages_for(tokens: Position) -> Position:
    return (tokens + PAGE_SIZE - 1) // PAGE_SIZE


def page_hash(previous: bytes, tokens: list[int]) -> bytes:
    """Names a full page by its tokens and, through the previous page's hash, by all before them.

    Before the first page stands the request's salt.
    """
    return blake2b(previous + array("i", tokens).tobytes(), digest_size=16).digest()


def page_hashes(tokens: list[int], salt: bytes = b"") -> list[bytes]:
    """The hash of each full page of a prompt: the names that a rank's prefix cache will give them."""
    hashes, previous = [], salt
    for end in range(PAGE_SIZE, len(tokens) + 1, PAGE_SIZE):
        previous = page_hash(previous, tokens[end - PAGE_SIZE : end])
        hashes.append(previous)
    return hashes


class PagePool:
    def __init__(self, pages: int) -> None:
        self.size = pages - 1
        self.clock = PageClock(pages)
        self._holders = [0] * pages
        self._blank = list(range(pages - 1, PADDING_PAGE, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and not held, least recently used first
        self._page_of: dict[Key, int] = {}
        self._key_of: dict[int, Key] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def allocate(self) -> int:
        evicted = not self._blank
        if evicted:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        else:
            page = self._blank.pop()
        if page in self.clock.sampled:
            self.clock.allocate(page, evicted=evicted)
        self._holders[page] = 1
        return page

    def release(self, pages: Iterable[int]) -> None:
        """Pass a sequence's pages last first, so that its tail is evicted before its head."""
        for page in pages:
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def demote(self, pages: Iterable[int]) -> None:
        """Those of these pages that are cached and not held are the next to be evicted."""
        for page in pages:
            if page in self._idle:
                self._idle.move_to_end(page, last=False)

    def publish(self, page: int, key: Key) -> None:
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def retract(self, key: Key) -> int | None:
        """Take the page of that name out of the cache, because what it holds cannot be trusted."""
        page = self._page_of.pop(key, None)
        if page is not None:
            del self._key_of[page]
            if page in self._idle:
                del self._idle[page]
                self._blank.append(page)
        return page

    def resize(self, pages: int, *, movable: bool) -> dict[int, int]:
        """Hand out only the first `pages` from now on, which are at most as many as it began with.

        They must have room for those that are held. Gives the new place of each page beyond them that is still wanted,
        to which the caller must copy it. Unless pages are `movable`, none of those may be held, and they are forgotten.
        """
        if not movable:
            for page in [page for page in self._idle if page >= pages]:
                self.retract(self._key_of[page])
        while self.size - len(self._blank) >= pages:
            self.retract(self._key_of[next(iter(self._idle))])
        beyond = [page for page in range(pages, self.size + 1) if self._holders[page] or page in self._idle]
        self._blank = [*range(pages - 1, self.size, -1), *(page for page in self._blank if page < pages)]
        self.size = pages - 1
        moves = {page: self.allocate() for page in beyond}
        for old, new in moves.items():
            self._holders[new], self._holders[old] = self._holders[old], 0
            if key := self._key_of.pop(old, None):
                self._page_of[key], self._key_of[new] = new, key
        if moves:
            self._idle = OrderedDict.fromkeys(moves.get(page, page) for page in self._idle)
        return moves

    def holds(self, key: Key) -> bool:
        return key in self._page_of

    def reuse(self, key: Key) -> int:
        """Hold the cached page of that name."""
        page = self._page_of[key]
        self._holders[page] += 1
        self._idle.pop(page, None)
        return page
