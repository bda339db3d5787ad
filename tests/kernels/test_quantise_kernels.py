import pytest
import torch

from moray.quant.quantise import quantise as twin
from moray.quant.tensor import INT4, Format
from tests.kernels.devices import DEVICE, DTYPE

pytest.importorskip("triton")
from moray.kernels.quantise import dequantise, quantise

FORMATS = [format for format in Format if format not in (Format.PLAIN, *INT4)]


def awkward_values():
    torch.manual_seed(0)
    values = torch.randn(2, 129, 160) * 2.0 ** torch.randint(-12, 12, (2, 129, 5)).repeat_interleave(32, -1)
    values[0, 0], values[0, 1], values[1, 2] = 0, 1e-38, torch.finfo(torch.bfloat16).max
    values[0, 3, 7], values[0, 4, 9] = 1e6, torch.inf
    values[0, 5] = (torch.arange(160) % 32 - 15).clamp(max=15) * 0.25  # ties of e2m1
    values[0, 5, 31::32] = 6
    values[0, 6] = torch.arange(160) * 2.0**-10  # ties among e4m3's subnormals
    values[0, 6, 31::32] = 448
    return values.bfloat16().to(DTYPE)


def assert_same_bits(ours, theirs):
    assert ours.format is theirs.format
    for a, b in zip(ours.parts, theirs.parts, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert a.numel() == 0 or torch.equal(a.cpu().view(torch.uint8), b.cpu().view(torch.uint8))


@pytest.mark.parametrize("format", FORMATS)
def test_kernel_and_twin_give_the_same_bits(format):
    values = awkward_values()
    ours = quantise(values.to(DEVICE), format)
    assert_same_bits(ours, twin(values, format))
    assert_same_bits(ours, twin(values.to(DEVICE), format))
    assert torch.equal(dequantise(ours, DTYPE).cpu(), twin(values, format).dequantise(DTYPE))


@pytest.mark.parametrize("format", [Format.FP8_TENSOR, Format.NVFP4])
def test_a_fixed_scale_gives_the_same_bits(format):
    values, scale = awkward_values()[0, :9], torch.tensor(0.37)
    assert_same_bits(quantise(values.to(DEVICE), format, scale.to(DEVICE)), twin(values, format, scale))


@pytest.mark.parametrize("format", FORMATS)
def test_no_rows(format):
    values = torch.zeros(0, 64, dtype=DTYPE, device=DEVICE)
    assert_same_bits(quantise(values, format), twin(values, format))
    assert dequantise(quantise(values, format), DTYPE).shape == (0, 64)
