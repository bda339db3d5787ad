"""Each head's projections in CUDA against their twins: on a Hopper GPU, or else emulated."""

import pytest
import torch

from moray.kernels.mla.operands import HeadWeights, RowList
from moray.kernels.mla.twins import LatentOps
from moray.quant.matrix import Matrix
from moray.quant.quantise import quantise
from moray.quant.rows import Fp8Rows, InputFormat
from moray.quant.tensor import Format
from tests.kernels import emulation
from tests.kernels.devices import DEVICE

pytest.importorskip("triton")
from moray.kernels.mla.heads import HopperLatentOps

DEEPSEEK, GLM = (128, 128), (192, 256)  # a head's keys and values


def normal(*shape):
    return torch.randn(shape, device=DEVICE).bfloat16()


def both_ways(ops, weights, q, rotations, attended, picked):
    """The absorbed and the rotated queries, and the values in bfloat16 and through FP8."""
    rows, heads, _ = q.shape
    queries, values = q.new_zeros(rows, heads + 1, 576), q.new_zeros(rows, heads * weights.value_dim)
    rounded = Fp8Rows.of(values, InputFormat(Format.FP8_GROUP))
    ops.absorb(q, weights, rotations, queries[:, :heads], picked)
    for out in (values, rounded):
        ops.project(attended, weights, out, picked)
    return [x.float().flatten(1) for x in (queries[..., :512], queries[..., 512:], values, rounded.dequantise())]


@pytest.mark.parametrize(
    ("format", "heads", "dims", "rows", "count"),
    [
        (Format.FP8_BLOCK, 2, DEEPSEEK, 75, 69),
        (Format.FP8_BLOCK, 2, GLM, 66, None),
        (Format.FP8_ROW, 1, DEEPSEEK, 66, None),
        (Format.FP8_BLOCK, 3, DEEPSEEK, 1, 1),
        (Format.FP8_BLOCK, 1, DEEPSEEK, 5, 0),
        pytest.param(Format.FP8_BLOCK, 128, DEEPSEEK, 300, 259, marks=pytest.mark.gpu),
        pytest.param(Format.FP8_BLOCK, 64, GLM, 300, None, marks=pytest.mark.gpu),
    ],
)
def test_projections(monkeypatch, format, heads, dims, rows, count):
    emulation.hopper_or_emulation(monkeypatch)
    torch.manual_seed(0)
    weight = normal(heads * sum(dims), 512) * torch.linspace(0.01, 0.1, 512, device=DEVICE).bfloat16()
    weights = HeadWeights.of(Matrix.of(quantise(weight, format)), heads, dims[0], torch.bfloat16)
    angles = torch.rand(rows, 32, device=DEVICE) * 6
    inputs = normal(rows, heads, dims[0] + 64), torch.stack([angles.cos(), angles.sin()], 1), normal(rows, heads, 512)
    order = torch.randperm(rows, device=DEVICE).int()
    picked = None if count is None else RowList(order, order.new_tensor([count]))
    ops = HopperLatentOps(False)
    found, expected = (both_ways(way, weights, *inputs, picked) for way in (ops, LatentOps(False)))
    for ours, theirs in zip(found[:3], expected[:3], strict=True):
        assert ((ours - theirs).norm(dim=1) <= 0.01 * theirs.norm(dim=1)).all()
    *_, values, through_fp8 = found
    rounded = Fp8Rows.of(values, InputFormat(Format.FP8_GROUP)).dequantise().float()
    assert ((through_fp8 - rounded).norm(dim=1) <= 0.03 * rounded.norm(dim=1)).all()  # a tie may round the other way
    if count is None:  # a row's bits do not depend on the others
        alone = both_ways(ops, weights, *(x[-1:] for x in inputs), None)
        assert all(torch.equal(one, many[-1:]) for one, many in zip(alone, found, strict=True))
