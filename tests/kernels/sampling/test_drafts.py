"""The kernels that decide on drafts, against their twins."""

import pytest
import torch

from moray.kernels.sampling import draft_twins
from moray.kernels.sampling.draft_twins import LONGEST_RUN, NO_QUOTA, DraftedRows, Verdicts
from tests.kernels.devices import DEVICE

drafts = pytest.importorskip("moray.kernels.sampling.drafts")


def ints(high, *shape):
    return torch.randint(high, shape, dtype=torch.int32)


@pytest.mark.parametrize(("count", "values"), [(1, 2), (300, LONGEST_RUN)])
def test_each_word_gets_the_value_for_its_sequence(count, values):
    torch.manual_seed(count)
    words, accepted = ints(99, 400), ints(values, 7)
    choices = torch.cat([torch.randperm(400)[:count, None].int(), ints(7, count, 1), ints(1 << 30, count, values)], 1)
    found = words.to(DEVICE, copy=True)
    drafts.choose(found, choices.to(DEVICE), accepted.to(DEVICE))
    draft_twins.choose(words, choices, accepted)
    assert torch.equal(found.cpu(), words) and words[choices[0, 0]] == choices[0, 2 + accepted[choices[0, 1]]]
    drafts.choose(found, choices.to(DEVICE), accepted.to(DEVICE), 3)
    draft_twins.choose(words, choices, accepted, 3)
    assert torch.equal(found.cpu(), words)


def test_runs_are_accepted_round_by_round():
    torch.manual_seed(0)
    counts = torch.tensor([1, 1, 2, 4, 4, 4, 6, 6, LONGEST_RUN, LONGEST_RUN, 3, 0], dtype=torch.int32)
    final = torch.tensor([1, 0, 2, 4, 1, 0, 6, 1, LONGEST_RUN, 1, 3, 0])
    quotas = torch.tensor([NO_QUOTA] * 6 + [3, 2, NO_QUOTA, NO_QUOTA, NO_QUOTA, 0])
    rows = int(counts.sum())
    runs = torch.stack([counts.cumsum(0) - counts, counts, quotas, final, 1 + ints(9, 12), ints(9, 12)], 1).int()
    tokens = ints(50, rows)
    tokens[-2] = -1  # a draw that failed
    guesses = torch.where(torch.rand(rows) < 0.85, tokens, 77)
    sampled = torch.cat([ints(9, 12), guesses])
    guesses = torch.where((torch.rand(rows) < 0.5) | (guesses < 0), -13 - torch.arange(rows), guesses).int()
    operands = [runs, guesses, ints(9, rows), ints(9, rows), sampled, ints(9, rows), ints(9, 12), ints(9, 12)]
    found = [part.to(DEVICE, copy=True) for part in operands]
    for _ in range(5):
        draft_twins.accept(DraftedRows(*operands[:4]), tokens, Verdicts(*operands[4:]))
        drafts.accept(DraftedRows(*found[:4]), tokens.to(DEVICE), Verdicts(*found[4:]))
        assert all(torch.equal(one.cpu(), other) for one, other in zip(found, operands, strict=True))
    accepted = operands[6].tolist()
    assert accepted[:2] == [0, 0] and accepted[6:8] == [3, 2] and accepted[10] <= 1 < max(accepted[3:6])
