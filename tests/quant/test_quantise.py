"""The torch quantisers against tables of every code."""

import math

import pytest
import torch

from moray.errors import MorayError
from moray.quant.quantise import quantise, to_e2m1
from moray.quant.tensor import INT4, Format
from moray.quant.widen import widen_to_fp8
from tests.kernels.cases import E2M1, decode, random_matrix

FORMATS = [format for format in Format if format not in (Format.PLAIN, *INT4)]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("format", FORMATS)
def test_dequantising_agrees_with_the_tables(format):
    matrix = random_matrix(format, 130, 160, "cpu")
    matrix.check()
    torch.testing.assert_close(matrix.dequantise(), decode(matrix), rtol=1e-6, atol=0)


@pytest.mark.parametrize("format", FORMATS)
def test_normal_values_lose_what_the_format_must_and_no_more(format):
    values = torch.randn(130, 160) * 0.02
    result = quantise(values, format)
    result.check()
    error = (decode(result) - values).norm() / values.norm()
    assert error == pytest.approx({Format.MXFP4: 0.112, Format.NVFP4: 0.095}.get(format, 0.026), rel=0.06)


def test_e2m1_rounds_to_nearest_with_ties_to_even():
    values = [step / 16 for step in range(130)]
    expected = [min(range(8), key=lambda code: (abs(E2M1[code] - value), code % 2)) for value in values]
    assert to_e2m1(torch.tensor(values)).tolist() == expected
    assert to_e2m1(-torch.tensor(values[1:])).tolist() == [code + 8 for code in expected[1:]]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("fill", [0, 1e-38, torch.finfo(torch.bfloat16).max, "outlier"])
def test_extreme_blocks_stay_finite(format, fill):
    values = torch.full((2, 128), 1e-3 if fill == "outlier" else fill, dtype=torch.bfloat16)
    values[0, 5], values[1, 7] = 1e30 if fill == "outlier" else fill, 0
    result = quantise(values, format)
    assert all(part.float().isfinite().all() for part in result.parts)
    restored = result.dequantise()
    assert restored.isfinite().all() and restored[1, 7] == 0
    assert restored[0, 5].item() == pytest.approx(values[0, 5].item(), rel=0.34, abs=1e-37)


@pytest.mark.parametrize("format", [Format.FP8_ROW, Format.FP8_GROUP, Format.MXFP8, Format.MXFP4, Format.NVFP4])
def test_rows_past_the_count_do_not_change_real_ones(format):
    values, results = torch.randn(8, 64, 64), []
    for fill in (0, math.nan, 1e30):
        values[:, 1:] = fill
        result = quantise(values, format, torch.tensor(0.01) if format is Format.NVFP4 else None)
        results.append([part.view(torch.uint8)[:, 0].tolist() for part in result.parts])
    assert results[0] == results[1] == results[2]


def test_nan_has_no_say_in_a_shared_scale():
    values = torch.randn(4, 32)
    clean = quantise(values[1:], Format.FP8_TENSOR).dequantise()
    values[0, :16], values[0, 16:] = math.nan, math.inf
    assert torch.equal(quantise(values, Format.FP8_TENSOR).dequantise()[1:], clean)


def test_widening_keeps_mxfp4_exact_and_nvfp4_within_e4m3():
    mx, nv = (random_matrix(format, 8, 128, "cpu") for format in (Format.MXFP4, Format.NVFP4))
    mx.scales[:, 1] = mx.scales.amax(1) - 11
    assert torch.equal(widen_to_fp8(mx).dequantise(), decode(mx))
    torch.testing.assert_close(widen_to_fp8(nv).dequantise(), decode(nv), rtol=1 / 16, atol=0)


def test_bad_requests_are_refused():
    with pytest.raises(MorayError, match="multiple of 32"):
        quantise(torch.zeros(1, 48), Format.MXFP4)
    with pytest.raises(MorayError, match="no fixed scale"):
        quantise(torch.zeros(1, 32), Format.FP8_ROW, torch.tensor(1.0))
