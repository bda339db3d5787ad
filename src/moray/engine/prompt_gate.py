"""When the ranks of a group begin new prompts.

A step takes as long as its fullest rank. So prompts on several ranks cost one slow step if they begin together, and
one each if they do not.
"""

from collections.abc import Sequence

from moray.messages.plan import Vote

HELD_STEPS = 4
"""After a step with prompts, at most so many steps are kept for decodes."""


class PromptGate:
    """It follows the votes, so it opens for all ranks at once. Where prompts are rare, they find it open."""

    def __init__(self) -> None:
        self.open = True
        self._decode_steps = HELD_STEPS

    def follow(self, votes: Sequence[Vote]) -> None:
        """Decides for the next step, from this step's vote of each TP group's leader."""
        self._decode_steps = self._decode_steps + 1 if all(vote.decoding for vote in votes) else 0
        busy = sum(bool(vote.tokens or vote.prompt_waits) for vote in votes)
        waiting = sum(vote.prompt_waits for vote in votes)
        self.open = (
            self._decode_steps >= HELD_STEPS
            or busy < 2  # nobody else would be held up
            or not any(vote.tokens for vote in votes)
            or any(vote.prompt_goes_on for vote in votes)  # the next step is slow anyway
            or 2 * waiting > len(votes)
        )
