"""The device's own decisions in a step with drafts, in torch: the CPU's path, and the reference for the GPU's."""

from typing import NamedTuple

from torch import Tensor

RUN_WORDS, LONGEST_RUN = 6, 16
NO_QUOTA = -1


class DraftedRows(NamedTuple):
    """The rows of a step that draw, as int32. A run is those of one sequence: its certain row, and then its drafts."""

    runs: Tensor
    """For each: its first row; its number of rows, or 0 if unused; NO_QUOTA, or how many drafts to accept whatever they
    are; how many of its draws are final; and the values of `slots` and `tops` with which the others are made so."""
    drafts: Tensor
    """For each row, the draft that its draw must equal. One that is on the device stands as -1 - (its place)."""
    slots: Tensor
    tops: Tensor
    """The lines of the rows' `DrawInputs`."""


class Verdicts(NamedTuple):
    """What `accept` writes."""

    sampled: Tensor
    """By run, its last token that counts. Drafts on the device lie further on."""
    draws: Tensor
    """By row, its token. Here and in `sampled`, a draw that failed is 0."""
    accepted: Tensor
    """By run, its drafts that count."""
    outcome: Tensor
    """The same again, beside the tokens, so that one copy takes both to the host."""


def choose(words: Tensor, choices: Tensor, accepted: Tensor, further: int = 0) -> None:
    """Sets the words of a step that depend on how many drafts the step before has accepted.

    Each line of `choices` has a word's index, a place in `accepted`, and the word's value for each number there. The
    numbers count as `further` higher, and the last value serves for all beyond it.
    """
    taken = (accepted[choices[:, 1]].long() + further).clamp_(max=choices.shape[1] - 3)
    words[choices[:, 0].long()] = choices.gather(1, 2 + taken[:, None])[:, 0]


def accept(step: DraftedRows, tokens: Tensor, out: Verdicts) -> None:
    """Keeps each run's drafts while they equal its final draws.

    Some draws are final only once those before them are. If a run is right so far, its next row is marked for `refine`,
    and counts as final from the next call on. No other row stays marked.
    """
    drawn, drafts = tokens.tolist(), step.drafts.tolist()
    for run, (first, count, quota, final, slot, tops) in enumerate(step.runs.tolist()):
        if not count:
            continue
        rows, taken = slice(first, first + count), 0
        while taken < min(count - 1, final) and (token := drawn[first + taken]) >= 0:
            draft = drafts[first + taken]
            draft = int(out.sampled[-1 - draft]) if draft < 0 else draft
            if token != draft if quota == NO_QUOTA else taken >= quota:
                break
            taken += 1
        step.slots[rows] = step.tops[rows] = 0
        if taken == final:
            step.slots[first + final], step.tops[first + final] = slot, tops
            step.runs[run, 3] += 1
        out.draws[rows] = tokens[rows].clamp(min=0)
        out.sampled[run] = out.draws[first + taken]
        out.accepted[run] = out.outcome[run] = taken
