"""What guesses a sequence's next tokens. A guess can cost time, and can change no output."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from moray.engine.runner.lags import Lags
from moray.messages.plan import Vote
from moray.scheduler import sequence as scheduled
from moray.scheduler.sequence import Chunk

TokenLists = Mapping[scheduled.Sequence, list[int]]
"""A token that is on the device stands as -1 - (its place in `Runner.sampled`)."""


class DraftVote(NamedTuple):
    """It travels with a rank's `Vote`."""

    decodes: int
    """Sequences that have one new token in this step."""
    drafting: int
    """Those of them that have drafts too."""
    depth: int
    """The most drafts that any has."""
    prompts: bool
    accepted: int
    rejected: int
    """Since its last vote: the drafts that it kept, and the runs of drafts that ended in a wrong one."""
    microseconds: int
    """Since its last vote."""
    lasting: bool = True
    """A later draft may build on this step's rows."""
    asked: int = 0
    """The decodes that had room for drafts."""


class Drafter(Protocol):
    """One rank's, for as long as that is in one group. A step calls the methods in their order here.

    The last three are called on every rank, with or without tokens, unless no rank has any. So they may hold
    collectives, as many as follow from the votes. A drafter that proposes a block at once runs one pass, whatever the
    depth.
    """

    def offer(self, chunk: Chunk, most: int, lag: int) -> int:
        """How many tokens it can guess after this chunk's one, which may still be on the device.

        Up to `lag` of its last drafts may yet be accepted, and come before that token.
        """

    def plan(self, votes: Sequence[Vote], draft_votes: Sequence[DraftVote]) -> None:
        """With every rank's."""

    def draft(self, chunks: list[Chunk], lags: Lags) -> TokenLists:
        """Before the target's pass. Each chunk has been widened by up to its offer."""

    def follow(self, chunks: list[Chunk], hidden: Tensor, drawn: TokenLists) -> None:
        """After it, when no chunk lags any more. `hidden` is its result for all of them.

        In a step with drafts, `drawn` has the draws at their last rows. Otherwise each draw is at its `sample_row`.
        """
