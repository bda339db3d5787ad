"""Fills a step's grammar masks on several threads. llguidance lets go of the GIL while it works on one."""

import os
import threading
import time
from collections import defaultdict, deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from moray.engine.sampling.grammar import CompiledGrammar, Matcher
from moray.engine.stack import large_stacks
from moray.errors import MorayError

MOST_HELPERS = 7
SLOW_SECONDS = 2e-4
"""With quicker masks, threads lose more in passing the GIL around than they gain."""
Filled = dict[int, NDArray[np.int32] | MorayError]
"""By row: its mask, or why its request must end."""


class MaskFiller:
    """For the engine's thread. Between `start` and `finish`, that must leave the matchers alone."""

    def __init__(self) -> None:
        self._helpers = min(MOST_HELPERS, os.cpu_count() or 1)
        self._work: deque[list[tuple[int, Matcher]]] = deque()
        self._busy: list[Future[None]] = []
        self._filled: Filled = {}

    def start(self, matchers: dict[int, Matcher], *, joining: bool) -> None:
        """`joining` says that `finish` follows at once. That begins alone, and gets help if a mask is slow."""
        self._work.clear()  # of a step that a lost peer cut short
        wait(self._busy)
        by_grammar: defaultdict[CompiledGrammar, list[tuple[int, Matcher]]] = defaultdict(list)
        for row, matcher in matchers.items():  # the sequences of a request share a lexer, so they take turns
            by_grammar[matcher.grammar].append((row, matcher))
        self._work.extend(by_grammar.values())
        self._filled = {}
        self._busy = [] if joining else self._call_helpers()

    def finish(self) -> Filled:
        while self._work and not self._busy:
            began = time.perf_counter()
            self._fill_rows(self._work.popleft())
            if time.perf_counter() - began > SLOW_SECONDS:
                self._busy = self._call_helpers()
        self._fill()
        for helper in self._busy:
            if not helper.cancel():
                helper.result()
        self._busy = []
        return self._filled

    def _call_helpers(self) -> list[Future[None]]:
        return [self._pool.submit(self._fill) for _ in range(min(self._helpers, len(self._work)))]

    def _fill(self) -> None:
        while True:
            try:
                rows = self._work.popleft()
            except IndexError:
                return
            self._fill_rows(rows)

    def _fill_rows(self, rows: list[tuple[int, Matcher]]) -> None:
        for row, matcher in rows:
            try:
                self._filled[row] = matcher.mask()
            except MorayError as error:
                self._filled[row] = error

    @cached_property
    def _pool(self) -> ThreadPoolExecutor:
        pool, all_started = ThreadPoolExecutor(self._helpers, "mask"), threading.Barrier(self._helpers)
        with large_stacks():
            wait([pool.submit(all_started.wait) for _ in range(self._helpers)])  # each job starts a thread
        return pool
