"""The gates' kernels against their twins: on a GPU, or else in Triton's interpreter."""

import pytest
import torch

from moray.kernels.gates import ops
from moray.quant.rows import InputFormat
from moray.quant.tensor import Format
from tests.kernels.devices import DEVICE, DTYPE

pytest.importorskip("triton")
from moray.kernels.gates import fused


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, DTYPE)


@pytest.mark.parametrize("format", [Format.PLAIN, Format.FP8_GROUP, Format.FP8_ROW])
def test_a_gate_on_each_column(format):
    x, logits = 3 * normal(2, 5, 384)
    found, expected = (kernels.by_column(x, logits, InputFormat(format)) for kernels in (fused, ops))
    if format is Format.PLAIN:
        torch.testing.assert_close(found, expected)
    else:  # a value on the border between two codes may take either
        assert (found.dequantise() - expected.dequantise()).norm() < 0.01 * expected.dequantise().norm()


def test_a_gate_on_each_row():
    (y, x), weight = normal(2, 5, 200), normal(200) / 8
    torch.testing.assert_close(fused.by_row(y.clone(), x, weight), ops.by_row(y, x, weight))
