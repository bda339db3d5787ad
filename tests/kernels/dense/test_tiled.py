"""csrc/dense/tiled.cu against float64: on a Hopper GPU, or else emulated."""

import pytest
import torch

from moray.quant.matrix import BlockMatrix
from moray.quant.rows import Fp8Rows, InputFormat
from moray.quant.tensor import Format
from tests.kernels.dense.test_dense import weights
from tests.kernels.devices import DEVICE
from tests.kernels.emulation import hopper_or_emulation

pytest.importorskip("triton")
from moray.kernels.dense.plans import Plan
from moray.kernels.dense.tiled import Tiled

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def on_hopper(monkeypatch):
    hopper_or_emulation(monkeypatch)


def inputs(tokens, cols, format=Format.FP8_GROUP):
    """Sizes differ by token and by group, so a misplaced scale shows."""
    sizes = 4 ** torch.rand(tokens, -(-cols // 128)).repeat_interleave(128, 1)[:, :cols] / 2
    rows = Fp8Rows.of((torch.randn(tokens, cols) * sizes).to(DEVICE), InputFormat(format))
    rows.scales[:, tokens:] = torch.nan
    return rows


def assert_near(found, expected, tolerance=4e-3):
    assert ((found - expected).norm(dim=1) < tolerance * expected.norm(dim=1)).all()


@pytest.mark.parametrize(
    ("tokens", "rows", "cols", "plan"),
    [
        (1, 136, 144, Plan(8, 128, 2)),
        (8, 128, 2304, Plan(8, 128, 8, split=8)),
        (5, 264, 384, Plan(8, 128, 1, occupancy=2)),
        (7, 72, 1024, Plan(8, 128, 3, split=3)),
        (70, 200, 1024, Plan(64, 128, 1, occupancy=2)),
        (43, 200, 512, Plan(64, 128, 6, split=3)),
        (70, 72, 256, Plan(128, 128, 2, split=2)),
        (130, 128, 640, Plan(128, 128, 8, split=4)),
        (130, 328, 256, Plan(128, 192, 2, pair=2)),
        (260, 264, 384, Plan(128, 256, 2, pair=2)),
        (5, 520, 128, Plan(128, 256, 2)),
        (120, 136, 384, Plan(128, 192, 3, split=3)),
    ],
)
@pytest.mark.parametrize("format", [Format.FP8_BLOCK, Format.FP8_ROW, Format.PLAIN])
def test_every_tile(tokens, rows, cols, plan, format):
    matrix, meant = weights(format, rows, cols, BF16)
    x = inputs(tokens, cols, Format.FP8_GROUP if format is Format.FP8_BLOCK else Format.FP8_ROW)
    values = x.dequantise()
    if format is Format.PLAIN:
        x = values = values.to(BF16)
    else:
        matrix = BlockMatrix.of(matrix)
    bias = torch.randn(rows).to(DEVICE, BF16) if tokens % 2 else None
    out = torch.full((tokens + 1, rows), torch.nan, dtype=BF16, device=DEVICE)
    Tiled(DEVICE, False)(x, matrix, bias, out[:-1], None, plan)
    assert_near(out[:-1], values.double() @ meant.T + (0 if bias is None else bias))
    assert out[-1].isnan().all()


@pytest.mark.parametrize("live", [0, 3, 257, 1000])
def test_tiles_past_the_live_rows_are_skipped(live):
    (matrix, meant), x = weights(Format.FP8_BLOCK, 64, 256, BF16), inputs(520, 256)
    x.scales[:, live:] = torch.nan
    out = torch.zeros(520, 64, dtype=BF16, device=DEVICE)
    count = torch.tensor(live, dtype=torch.int32, device=DEVICE)
    Tiled(DEVICE, False)(x, BlockMatrix.of(matrix), None, out, count, Plan(128, 128, 4, pair=2))
    assert_near(out[:live], x.dequantise()[:live].double() @ meant.T)
    assert not out[-(-live // 16) * 16 :].any()


@pytest.mark.parametrize("plan", [Plan(128, 256, 2, pair=2), Plan(128, 256, 8, split=2)])
def test_swiglu_and_quantising_in_the_epilogue(plan):
    (matrix, meant), x = weights(Format.FP8_BLOCK, 512, 256, BF16), inputs(141, 256)
    out = Fp8Rows.empty(141, 256, Format.FP8_GROUP, DEVICE)
    Tiled(DEVICE, False)(x, BlockMatrix.of(matrix), None, out, None, plan)
    gate, up = (x.dequantise().double() @ meant.T).chunk(2, 1)
    expected = Fp8Rows.of(torch.nn.functional.silu(gate) * up, InputFormat(Format.FP8_GROUP))
    torch.testing.assert_close(out.scales[:, :141], expected.scales[:, :141], rtol=4e-3, atol=0)
    assert_near(out.dequantise(), expected.dequantise(), 0.04)  # a value near a tie may round the other way
    assert (out.dequantise() - expected.dequantise()).norm() < 0.01 * expected.dequantise().norm()


@pytest.mark.parametrize(("tokens", "plan"), [(3, None), (40, Plan(64, 128, 12, split=2)), (130, None)])
@pytest.mark.parametrize("format", [Format.FP8_BLOCK, Format.PLAIN])
def test_each_part_of_a_block_diagonal_weight_takes_its_own_columns(tokens, plan, format):
    matrix, meant = weights(format, 3 * 256, 512, BF16)
    x = inputs(tokens, 3 * 512)
    values = x.dequantise()
    if format is Format.PLAIN:
        x = values = values.to(BF16)
    out = torch.empty(tokens, 3 * 256, dtype=BF16, device=DEVICE)
    Tiled(DEVICE, False)(x, BlockMatrix.of(matrix) if matrix.quantised else matrix, None, out, plan=plan, parts=3)
    assert_near(out.double(), values.double() @ torch.block_diag(*meant.to(DEVICE).double().chunk(3)).T)
