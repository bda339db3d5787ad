"""The decoder's and the sampler's Triton kernels against their twins: on a GPU, or else in the interpreter."""

import pytest
import torch

from moray.kernels import ops

pytest.importorskip("triton")
from moray.kernels import norm, rotary, sample

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32  # the interpreter rounds bfloat16 differently


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def normal(*shape, dtype=DTYPE):
    return torch.randn(shape, device=DEVICE).to(dtype)


def close(actual, expected):
    tolerance = 0.02 if DEVICE == "cuda" else 1e-5
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


@pytest.mark.parametrize("rows", [0, 1, 5])
@pytest.mark.parametrize("with_delta", [False, True])
def test_add_rms_norm(rows, with_delta):
    residual, weight = normal(rows, 2880), normal(2880)
    delta, expected_residual = normal(rows, 2880) if with_delta else None, residual.clone()
    expected = ops.add_rms_norm(expected_residual, delta, weight, 1e-5, 0.22)
    close(norm.add_rms_norm(residual, delta, weight, 1e-5, 0.22), expected)
    close(residual, expected_residual)


@pytest.mark.parametrize("rows", [0, 5])
@pytest.mark.parametrize("rotates", [True, False])
@pytest.mark.parametrize(("heads", "kv_heads", "dim", "normed"), [(64, 8, 64, False), (12, 3, 128, True)])
def test_rotate_and_store(rows, rotates, heads, kv_heads, dim, normed):
    qkv, where = normal(rows, heads + 2 * kv_heads, dim), torch.randperm(48, device=DEVICE, dtype=torch.int32)[:rows]
    rotations = normal(rows, 2, dim // 2, dtype=torch.float32) if rotates else None
    cache = torch.full((2, 3, 16, kv_heads, dim), torch.nan, dtype=DTYPE, device=DEVICE)
    norms, expected_qkv, expected_cache = normal(2, dim) if normed else None, qkv.clone(), cache.clone()
    ops.rotate_and_store(expected_qkv, rotations, where, expected_cache, norms, 1e-6)
    rotary.rotate_and_store(qkv, rotations, where, cache, norms, 1e-6)
    close(qkv, expected_qkv)
    close(cache, expected_cache)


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
