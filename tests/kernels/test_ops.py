"""The first and last Triton kernels of a step against their twins: on a GPU, or else in the interpreter."""

import pytest
import torch

from moray.kernels import ops

pytest.importorskip("triton")
from moray.kernels.dense.embed import embed, token_ids
from moray.kernels.sampling import gumbel as sample

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32  # the interpreter rounds bfloat16 differently


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def normal(*shape, dtype=DTYPE):
    return torch.randn(shape, device=DEVICE).to(dtype)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, about the infinities
@pytest.mark.parametrize("vocab", [272, 4099])
def test_draw(vocab):
    logits = normal(24, vocab) * 3
    logits[0, [5, vocab - 1]] = 50  # a greedy tie goes to the first
    logits[2, 100] = torch.nan
    logits[3] = -torch.inf
    logits[4, :-1] = -torch.inf
    temperatures = torch.tensor([0, 0.5, 1] * 8, device=DEVICE)
    keys = torch.randint(-(2**63), 2**63 - 1, (24,), device=DEVICE)
    tokens = sample.draw(logits, temperatures, keys)
    assert tokens.tolist() == ops.draw(logits, temperatures, keys).tolist()
    assert tokens[[0, 2, 3, 4]].tolist() == [5, ops.NO_TOKEN, ops.NO_TOKEN, vocab - 1]
    assert sample.draw(logits[:0], temperatures[:0], keys[:0]).shape == (0,)


def test_a_part_of_the_vocabulary_draws_with_the_noise_of_the_whole():
    ids = torch.randperm(9000, device=DEVICE)[:2500].sort().values
    logits, temperatures = normal(6, 2500), torch.tensor([0, 0.5, 1] * 2, device=DEVICE)
    keys = torch.randint(-(2**63), 2**63 - 1, (6,), device=DEVICE)
    whole = logits.new_full((6, 9000), -torch.inf).index_copy_(1, ids, logits)
    for draw in (sample.draw, ops.draw):
        assert draw(logits, temperatures, keys, ids.int()).tolist() == ops.draw(whole, temperatures, keys).tolist()


def test_token_ids():
    tokens = torch.tensor([0, *[9, -2, 31, -1, -3] * 30], dtype=torch.int32, device=DEVICE)[1:]
    sampled = torch.tensor([3, 17, ops.NO_TOKEN], dtype=torch.int32, device=DEVICE)
    for find in (token_ids, ops.token_ids):
        assert find(tokens, sampled, 30).tolist() == [9, 17, 29, 3, 0] * 30


def test_embed():
    tokens, sampled = (
        torch.tensor(ids, dtype=torch.int32, device=DEVICE) for ids in ([9, 10, -2, 29, 30, -1], [3, 17])
    )
    positions = torch.tensor([0, 1, 77, 4095, 163_839, 10_000_000], dtype=torch.int32, device=DEVICE)
    arguments = tokens, sampled, (table := normal(20, 200)), 10, positions, torch.rand(11, device=DEVICE), 1.3
    (rows, rotations), (expected, turns) = embed(*arguments), ops.embed(*arguments)
    assert torch.equal(rows, expected) and torch.equal(rows[1:4], table[[0, 7, 19]]) and not rows[[0, 4, 5]].any()
    torch.testing.assert_close(rotations, turns, atol=1e-6, rtol=0)
