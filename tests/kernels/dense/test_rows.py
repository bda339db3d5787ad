"""The kernels that produce a dense layer's input, against their twins: on a GPU, or else in Triton's interpreter."""

import pytest
import torch

from moray.kernels import ops
from moray.kernels.dense.twins import Projector
from moray.quant.quantise import quantise
from moray.quant.rows import Fp8Rows, InputFormat
from moray.quant.tensor import Format
from tests.kernels.devices import DEVICE, DTYPE, ON_GPU

pytest.importorskip("triton")
from moray.kernels.dense import norm, rows

FP8_INPUTS = [
    InputFormat(Format.FP8_GROUP),
    InputFormat(Format.FP8_ROW),
    InputFormat(Format.FP8_TENSOR, torch.tensor([0.004], device=DEVICE)),  # small enough to saturate
]
every_format = pytest.mark.parametrize("to", [InputFormat(), *FP8_INPUTS], ids=lambda to: to.format.value)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def normal(*shape):
    return (torch.randn(shape) * 4 ** torch.rand(shape[-1])).to(DEVICE, DTYPE)


def close(actual, expected):
    tolerance = 0.02 if ON_GPU else 1e-5
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def assert_is_the_rounding_of(found, plain, to):
    if not to.quantised:
        assert torch.equal(found, plain)
        return
    assert found.scales.shape[1] % 4 == 0
    expected = quantise(plain, to.format, to.scale).dequantise()
    torch.testing.assert_close(found.dequantise(), expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, about the infinities
@pytest.mark.parametrize("to", FP8_INPUTS, ids=lambda to: to.format.value)
@pytest.mark.parametrize("cols", [72, 2368])
def test_the_quantiser(to, cols):
    x = normal(5, cols)
    x[1], x[2, 3], x[3, 70] = 0, torch.nan, -torch.inf
    for quantiser in (rows.quantise, Fp8Rows.of):
        assert_is_the_rounding_of(quantiser(x, to), x, to)
        assert len(quantiser(x[:0], to)) == 0
    some = rows.quantise(x, to, torch.tensor(2, dtype=torch.int32, device=DEVICE))
    assert torch.equal(some.dequantise()[:2], Fp8Rows.of(x[:2], to).dequantise())


@every_format
@pytest.mark.parametrize("cols", [72, 2368])
def test_swiglu(to, cols):
    gate_up = normal(3, 2 * cols)
    plain = rows.swiglu(gate_up, InputFormat())
    close(plain, torch.nn.functional.silu(gate_up[:, :cols]) * gate_up[:, cols:])
    close(plain, Projector(False).swiglu(gate_up, InputFormat()))
    assert_is_the_rounding_of(rows.swiglu(gate_up, to), plain, to)
    clamped = torch.nn.functional.silu(gate_up[:, :cols].clamp(max=0.5)) * gate_up[:, cols:].clamp(-0.5, 0.5)
    for swiglu in (rows.swiglu, Projector(False).swiglu):
        close(swiglu(gate_up, InputFormat(), 0.5), clamped)


@every_format
@pytest.mark.parametrize(("tokens", "deltas"), [(0, 1), (1, 0), (2, 1), (5, 2)])
def test_add_rms_norm(to, tokens, deltas):
    start, weight = normal(tokens, 2880), normal(2880)
    delta = [None, normal(tokens, 2880), (normal(tokens, 2880), normal(tokens, 2880))][deltas]
    residual, expected_residual = start.clone(), start.clone()
    expected = ops.add_rms_norm_to(expected_residual, delta, weight, 1e-5, 0.22, to, True)
    taps = start.new_zeros(6, 2 * 2880)
    both = norm.add_rms_norm_to(residual, delta, weight, 1e-5, 0.22, to, True, taps[:, 2880:])
    assert torch.equal(taps[:tokens, 2880:], residual) and not taps[tokens:].any() and not taps[:, :2880].any()
    close(both.plain, expected.plain)
    close(residual, expected_residual)
    assert_is_the_rounding_of(expected.rows, expected.plain, to)
    assert_is_the_rounding_of(both.rows, both.plain, to)
    alone = norm.add_rms_norm_to(start, delta, weight, 1e-5, 0.22, to, False)
    assert (alone.plain is None) == to.quantised
    close(*(out.rows.dequantise() if to.quantised else out.rows for out in (alone, both)))
