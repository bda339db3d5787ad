"""Prompt lookup: if a sequence's last tokens have occurred before, guess that the same will follow."""

from array import array
from collections import abc
from itertools import cycle, islice, takewhile
from weakref import WeakKeyDictionary

from torch import Tensor

from moray.engine.runner.lags import Lags
from moray.engine.speculation.drafter import DraftVote, TokenLists
from moray.messages.plan import Vote
from moray.scheduler.sequence import Chunk, Sequence


def look_up(text: str, sizes: range, count: int) -> list[int]:
    """What followed the longest end of the text that has occurred before, at its latest occurrence. Empty if none has.

    A character stands for a token, so that the search runs in C and needs no index.
    """
    follows = None
    for size in sizes:
        # A longer match holds a shorter one, so it ends no later.
        found = text.rfind(text[-size:], 0, follows or len(text) - 1)
        if found < 0:
            break
        follows = found + size
    if follows is None:
        return []
    return list(map(ord, islice(cycle(text[follows : follows + count]), count)))


def _as_text(tokens: list[int]) -> str:
    """Four times as quick as `chr` on a whole prompt."""
    return array("I", tokens).tobytes().decode("utf-32-le", "surrogatepass")


class NgramDrafter:
    def __init__(self, sizes: range) -> None:
        self._sizes = sizes
        self._texts: WeakKeyDictionary[Sequence, str] = WeakKeyDictionary()
        self._offers: WeakKeyDictionary[Sequence, list[int]] = WeakKeyDictionary()
        self._drafts: TokenLists = {}  # of the last step
        self._has_prompts = False

    def offer(self, chunk: Chunk, most: int, lag: int) -> int:
        """It does not wait for tokens that are still on the device, but guesses those too."""
        sequence = chunk.sequence
        text = self._texts.get(sequence) or _as_text(sequence.tokens)
        text = self._texts[sequence] = text + "".join(map(chr, sequence.tokens[len(text) :]))
        unknown = chunk.end - len(text)
        guesses = look_up(text, self._sizes, lag + unknown + most)
        if lag:  # it expects those of its last drafts to be accepted that it would make again
            pairs = zip(self._drafts[sequence], guesses, strict=False)
            unknown += len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        self._offers[sequence] = guesses[unknown : unknown + most]
        return len(self._offers[sequence])

    def plan(self, votes: abc.Sequence[Vote], draft_votes: abc.Sequence[DraftVote]) -> None:
        """It runs no pass."""
        self._has_prompts = any(vote.prompts for vote in draft_votes)

    def draft(self, chunks: list[Chunk], lags: Lags) -> TokenLists:
        self._drafts = {sequence: self._offers[sequence][: end - start - 1] for sequence, start, end, _ in chunks}
        return self._drafts

    def follow(self, chunks: list[Chunk], hidden: Tensor, drawn: TokenLists) -> None:
        """A prompt becomes text while the device is busy with it, or the first lookups would hold up a step."""
        if self._has_prompts:
            for sequence, start, end, _ in chunks:
                if end - start > 1 and sequence not in self._texts:
                    self._texts[sequence] = _as_text(sequence.tokens)
