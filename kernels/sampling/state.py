"""The operands of `refine`, which applies requests' sampling settings to a step's logits."""

from typing import NamedTuple

import torch
from torch import Tensor

from moray.messages.sampling import BAD_WORD_TOKENS, MOST_BAD_WORDS, MOST_BIASES

NONE_ALLOWED = -2
"""Drawn from a row whose settings forbid every token."""
MOST_TOP = 32
"""The most top logprobs that `refine` finds."""
SCORE_COLUMNS = 1 + 2 * MOST_TOP
"""In float32: the drawn token's logprob, the top logprobs, and their tokens."""

# A token's mark: three flags, and above them the times that it has been drawn.
BANNED, HELD, IN_PROMPT, DRAWN_ONCE = 1, 2, 4, 8
# The int32 lines of a packed `DrawInputs`, after two for the keys.
TEMPERATURES, SLOTS, TOPS, POSITIONS, MASK_ROWS, LINES = range(2, 8)


class SlotSettings(NamedTuple):
    """In float64 on the device."""

    temperature: float
    top_k: float
    """Less than the vocabulary. 0 keeps all."""
    top_p: float
    min_p_gap: float
    """`temperature * log(min_p)`: how far below the largest logit one may lie."""
    repetition: float
    frequency: float
    presence: float
    held_until: float
    """The first position at which HELD tokens may be drawn."""
    marked: float
    """Whether the slot's marks are in use."""
    biases: float
    bad_words: float
    """How many of each the slot holds."""


class SamplingState(NamedTuple):
    """Each tensor has a row for each slot, which holds one sequence. Slot 0 stands for none."""

    settings: Tensor
    marks: Tensor
    """For each token of the vocabulary."""
    bias_tokens: Tensor
    bias_amounts: Tensor
    bad_words: Tensor
    """Each from its last token backwards, and padded with -1."""
    recent: Tensor
    """The latest output tokens, each at its position modulo the width; -1 where the output has not begun."""

    @staticmethod
    def allocate(sequences: int, vocab: int, device: torch.device, settings_device: torch.device) -> "SamplingState":
        def empty(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.empty(sequences + 1, *shape, dtype=dtype, device=device)

        return SamplingState(
            torch.zeros(sequences + 1, len(SlotSettings._fields), dtype=torch.float64, device=settings_device),
            empty(vocab + -vocab % 4),
            empty(MOST_BIASES),
            empty(MOST_BIASES, dtype=torch.float32),
            empty(MOST_BAD_WORDS, BAD_WORD_TOKENS),
            empty(BAD_WORD_TOKENS),
        )

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self)


class DrawInputs(NamedTuple):
    """A value for each row of a step. All but the first two are int32, and with zeros the row asks for nothing."""

    keys: Tensor
    """int64, made of the request's seed and the token's position."""
    temperatures: Tensor
    """float32, for the plain draw. A row with a slot has 0, which is quickest, and still tells of bad logits."""
    slots: Tensor
    tops: Tensor
    """1 + the number of top logprobs."""
    positions: Tensor
    mask_rows: Tensor
    """1 + the index of its grammar's mask."""

    @staticmethod
    def of(packed: Tensor) -> "DrawInputs":
        lines = packed.view(LINES, -1)
        keys = lines[:TEMPERATURES].view(-1).view(torch.int64)
        return DrawInputs(keys, lines[TEMPERATURES].view(torch.float32), *lines[SLOTS:].unbind())
