"""Allocation of KV pages, with a prefix cache over the pages that no request holds."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable
from hashlib import blake2b

PADDING_PAGE = 0
"""Never handed out: padding rows write and read here."""


def page_key(previous: bytes, tokens: list[int]) -> bytes:
    """Names a full page by its tokens and, through the previous page's key, by all before them."""
    return blake2b(previous + array("i", tokens).tobytes(), digest_size=16).digest()


class PagePool:
    def __init__(self, pages: int) -> None:
        self.size = pages - 1
        self._holders = [0] * pages
        self._blank = list(range(pages - 1, PADDING_PAGE, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and not held, least recently used first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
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

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def retract(self, key: bytes) -> int | None:
        """Take the page of that name out of the cache, because what it holds cannot be trusted."""
        page = self._page_of.pop(key, None)
        if page is not None:
            del self._key_of[page]
            if page in self._idle:
                del self._idle[page]
                self._blank.append(page)
        return page

    def reuse(self, key: bytes) -> int | None:
        """Hold the cached page of that name, if there is one."""
        page = self._page_of.get(key)
        if page is not None:
            self._holders[page] += 1
            self._idle.pop(page, None)
        return page
