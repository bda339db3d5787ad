"""How many pages a sequence holds, when some KV cache groups keep only a window of it."""

from bisect import bisect_right
from dataclasses import dataclass

from moray.messages.requests import PAGE_SIZE
from moray.scheduler.pages import AttentionWindow, pages_for

SPARE_TOKENS = 4
"""A window's pages are freed this much late, so that the last decode steps can be taken back."""


@dataclass(frozen=True)
class Demand:
    attention_windows: tuple[AttentionWindow, ...]
    """One for each of a sequence's page tables."""
    token_budget: int

    def pages(self, tokens: int, cached: int = 0) -> int:
        """The most that a sequence holds at once on its way from `cached` tokens to this length."""
        beyond_window = min(self.token_budget, tokens - cached) + SPARE_TOKENS + PAGE_SIZE
        return sum(pages_for(min(tokens, window.tokens + beyond_window)) for window in self.attention_windows)

    def tokens(self, pages: int) -> int:
        """The longest sequence that these pages hold."""
        return bisect_right(range(1, pages * PAGE_SIZE + 1), pages, key=self.pages)
