"""Dense projections against float64 on independently dequantised weights: on a GPU, or else emulated."""

import pytest
import torch

from moray.kernels.dense.twins import Projector
from moray.quant.matrix import Matrix
from moray.quant.quantise import quantise
from moray.quant.rows import InputFormat
from moray.quant.tensor import INT4, Format
from tests.kernels.cases import random_matrix
from tests.kernels.devices import DEVICE, DTYPE, ON_GPU
from tests.kernels.emulation import hopper_or_emulation

pytest.importorskip("triton")
from moray.kernels.dense import gemm as dense_gemm
from moray.kernels.dense import projector as dense
from moray.kernels.dense.int4 import ThinInt4

FORMATS = [
    Format.PLAIN,
    Format.FP8_TENSOR,
    Format.FP8_ROW,
    Format.FP8_BLOCK,
    Format.NVFP4,
    Format.INT4_G32,
    Format.UINT4_G128,
]


def weights(format, rows, cols, dtype=DTYPE):
    """As a kernel takes them, and as they are meant. Sizes differ by row and by block, so a misplaced scale shows."""
    torch.manual_seed(rows * cols)
    sizes = 4 ** torch.rand(rows, 1) * 4 ** torch.rand(-(-cols // 16)).repeat_interleave(16)[:cols]
    values = (torch.randn(rows, cols) * sizes / 4 / cols**0.5).to(DEVICE, dtype)
    stored = random_matrix(format, rows, cols, DEVICE) if format in INT4 else quantise(values, format)
    return Matrix.of(stored).map(torch.Tensor.contiguous), stored.dequantise().double()


def check(project, format, tokens, rows, cols, dtype=DTYPE):
    matrix, meant = weights(format, rows, cols, dtype)
    x, bias = torch.randn(tokens, cols).to(DEVICE, dtype), torch.randn(rows).to(DEVICE, dtype)
    for given in (bias, None):
        out = torch.full((tokens + 1, rows), torch.nan, dtype=dtype, device=DEVICE)
        project(x, matrix, given, out[:-1])
        expected = x.double() @ meant.T + (0 if given is None else given)
        assert (out[:-1] - expected).norm() < expected.norm() * (4e-3 if dtype == torch.bfloat16 else 1e-5)
        assert out[-1].isnan().all()


@pytest.mark.parametrize("format", FORMATS)
def test_a_matrix_is_cut_joined_and_reordered_without_rounding(format):
    (matrix, meant), (other, more) = weights(format, 200, 320), weights(format, 6, 320)
    order = torch.randperm(206, device=DEVICE)
    changed = Matrix.join([matrix, other], DTYPE).map(lambda rows: rows[order]).columns(slice(88, 280))
    assert changed.quantised == (format is not Format.PLAIN)
    assert torch.equal(changed.widen(torch.float32).double(), torch.cat([meant, more])[order, 88:280])
    mixed = Matrix.join([matrix, Matrix.plain(more.float())], torch.float32)
    assert torch.equal(mixed.codes.double(), torch.cat([meant, more]))
    changed = changed.map(torch.Tensor.contiguous)
    if changed.quantised:
        assert torch.equal(dense_gemm.widen(changed, DTYPE), changed.widen(DTYPE))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("project", [Projector(False), dense_gemm.gemm], ids=["twin", "triton"])
def test_a_projection(project, format):
    check(project, format, 19, 72, 320)
    check(project, format, 3, 130, 256)


@pytest.mark.parametrize("format", FORMATS[:4])
@pytest.mark.parametrize(
    ("tokens", "rows", "cols"), [(1, 16, 128), (3, 13, 8320), (8, 40, 384), (9, 70, 128), (43, 13, 4480)]
)
def test_the_thin_kernel(monkeypatch, format, tokens, rows, cols):
    hopper_or_emulation(monkeypatch)
    tokens = min(tokens, dense.THIN_PLAIN_TOKENS) if format is Format.PLAIN else tokens
    check(dense.Thin(DEVICE), format, tokens, rows, cols, torch.bfloat16)


@pytest.mark.parametrize("format", [Format.INT4_G32, Format.UINT4_G128])
@pytest.mark.parametrize(("tokens", "rows", "cols"), [(1, 16, 128), (8, 13, 4384), (9, 70, 96), (43, 40, 2240)])
def test_the_thin_kernel_for_int4(monkeypatch, format, tokens, rows, cols):
    hopper_or_emulation(monkeypatch)
    check(ThinInt4(DEVICE), format, tokens, rows, cols, torch.bfloat16)


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_every_batch_size_is_right_and_a_deterministic_one_gives_the_same_bits(format):
    project = dense.GpuProjector(DEVICE, False)
    project.pack(weights(format, 16, 128)[0], InputFormat(), DTYPE)  # which readies the format's kernels
    for tokens in (*dense.WARM_UP_SIZES, 8, 32, 48, 256, 2500):
        check(project, format, tokens, 1104, 2048)
    project = dense.GpuProjector(DEVICE, True)
    check(project, format, 2500, 1104, 2048)
    for cols in (96, 2048):  # the first takes one step in some tiles, and two in others
        (matrix, _), bias = weights(format, 1104, cols), torch.randn(1104, device=DEVICE).bfloat16()
        x = torch.randn(2500, cols, device=DEVICE).bfloat16()
        whole = project(x, matrix, bias)
        for tokens in (*dense.WARM_UP_SIZES, 500):
            assert torch.equal(project(x[5 : 5 + tokens], matrix, bias), whole[5 : 5 + tokens])
