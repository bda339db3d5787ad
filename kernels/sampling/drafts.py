"""The device's own decisions in a step with drafts. `draft_twins` says what each kernel does."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import CompiledKernel

from moray.kernels.sampling import draft_twins

BLOCK = 128
_CHOOSE_BUILDS: dict[torch.device, CompiledKernel | None] = {}  # the interpreter has none
RUN_WORDS = tl.constexpr(draft_twins.RUN_WORDS)
LONGEST_RUN = tl.constexpr(draft_twins.LONGEST_RUN)


@triton.jit(
    do_not_specialize=["count", "width", "further"], do_not_specialize_on_alignment=["words", "choices", "accepted"]
)
def _choose(
    words: tl.tensor, choices: tl.tensor, accepted: tl.tensor, count: int, width: int, further: int, BLOCK: tl.constexpr
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    line, real = choices + index * width, index < count
    taken = tl.minimum(tl.load(accepted + tl.load(line + 1, real, 0)) + further, width - 3)
    tl.store(words + tl.load(line, real, 0), tl.load(line + 2 + taken, real), real)


@triton.jit(
    do_not_specialize_on_alignment=["runs", "tokens", "drafts", "slots", "tops", "draws", "accepted", "outcome"],
)
def _accept(
    runs: tl.tensor, tokens: tl.tensor, drafts: tl.tensor, slots: tl.tensor, tops: tl.tensor, sampled: tl.tensor,
    draws: tl.tensor, accepted: tl.tensor, outcome: tl.tensor,
) -> None:  # fmt: skip
    run, index = tl.program_id(0), tl.arange(0, LONGEST_RUN)
    at = runs + run * RUN_WORDS
    first, count, quota, final = tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)
    if count == 0:
        return
    row, inside, has_draft = first + index, index < count, index + 1 < count
    drawn = tl.load(tokens + row, inside, 0)
    draft = tl.load(drafts + row, has_draft, 0)
    draft = tl.load(sampled - 1 - draft, draft < 0, draft)
    right = has_draft & (index < final) & (drawn >= 0) & tl.where(quota < 0, drawn == draft, index < quota)
    taken = tl.min(tl.where(right, LONGEST_RUN, index), 0)
    due = (index == final) & (taken == final)
    tl.store(slots + row, tl.where(due, tl.load(at + 4), 0), inside)
    tl.store(tops + row, tl.where(due, tl.load(at + 5), 0), inside)
    tl.store(draws + row, tl.maximum(drawn, 0), inside)
    tl.store(sampled + run, tl.max(tl.where(index == taken, tl.maximum(drawn, 0), 0), 0))
    tl.store(accepted + run, taken)
    tl.store(outcome + run, taken)
    tl.store(at + 3, final + (taken == final).to(tl.int32))


def choose(words: Tensor, choices: Tensor, accepted: Tensor, further: int = 0) -> None:
    """One build serves all arguments. Looking it up would take longer than the launch, several times a step."""
    count, width = choices.shape
    grid, arguments = (-(-count // BLOCK), 1, 1), (words, choices, accepted, count, width, further, BLOCK)
    if (build := _CHOOSE_BUILDS.get(words.device)) is None:
        _CHOOSE_BUILDS[words.device] = _choose[grid](*arguments)
    else:
        build[grid](*arguments)


def accept(step: draft_twins.DraftedRows, tokens: Tensor, out: draft_twins.Verdicts) -> None:
    _accept[(len(step.runs),)](step.runs, tokens, *step[1:], *out, num_warps=1)
