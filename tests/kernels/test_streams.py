"""The residual streams' kernels against their twin, which test_families.py holds against transformers."""

import pytest
import torch

from moray.kernels.streams.twins import StreamOps, Streams, StreamSpec
from moray.models.layers.streams import StoredGates, own_gates
from moray.quant.rows import InputFormat
from moray.quant.tensor import Format
from tests.kernels.devices import DEVICE, DTYPE, ON_GPU
from tests.kernels.emulation import hopper_or_emulation

pytest.importorskip("triton")
from moray.kernels.streams.fused import FusedStreamOps
from moray.kernels.streams.hopper import HopperStreamOps

SPEC = StreamSpec(4, 20 if ON_GPU else 3, 1e-6, 1e-6)


def blocks(ops, rows, hidden, to, some=slice(None), dtype=DTYPE):
    """Three blocks and the final norm: what each reads, and the streams at the end."""
    torch.manual_seed(0)
    streams, delta, read = Streams(torch.randn(rows, 4, hidden).to(DEVICE, dtype)[some].clone()), None, []
    for index, logits in enumerate((24, 24, 24, 4)):
        projection = torch.randn(logits, 4 * hidden) * hidden**-0.5
        stored = StoredGates(projection, 0.5 + torch.rand(3 if logits > 4 else 1), torch.randn(logits))
        gain = (1 + 0.2 * torch.randn(hidden)).to(DEVICE, dtype)
        normed = ops(streams, delta, own_gates(stored, ops, DEVICE), gain, to, True)
        read += [normed.plain.float(), normed.rows.dequantise() if to.quantised else normed.rows.float()]
        first, second = torch.randn(2, rows, hidden).to(DEVICE, dtype)[:, some].contiguous()
        delta = (first, second) if index % 2 else first
    return torch.stack([*read, *streams.values.float().unbind(1)], 1)


@pytest.mark.parametrize(("rows", "hidden"), [(1, 128), (18, 384), *[(33, 7168), (700, 4096)] * ON_GPU])
@pytest.mark.parametrize("format", [Format.PLAIN, Format.FP8_GROUP])
def test_against_the_twin(rows, hidden, format):
    found, expected = (
        blocks(ops(SPEC, False), rows, hidden, InputFormat(format)) for ops in (FusedStreamOps, StreamOps)
    )
    errors = (found - expected).norm(dim=2) / expected.norm(dim=2)
    assert errors[:, 0:8:2].max() < (5e-3 if ON_GPU else 1e-4) and errors[:, 8:].max() < (5e-3 if ON_GPU else 1e-4)
    assert errors.max() < 0.03


@pytest.mark.parametrize(
    ("rows", "hidden"), [(1, 128), (18, 384), (35, 128), (2, 4224), *[(33, 7168), (512, 4096)] * ON_GPU]
)
@pytest.mark.parametrize("format", [Format.PLAIN, Format.FP8_GROUP])
def test_hopper_against_the_twin(rows, hidden, format, monkeypatch):
    hopper_or_emulation(monkeypatch)
    spec = StreamSpec(4, 20, 1e-6, 1e-6)
    found, expected = (
        blocks(ops, rows, hidden, InputFormat(format), dtype=torch.bfloat16)
        for ops in (HopperStreamOps(spec, DEVICE), StreamOps(spec, False))
    )
    errors = (found - expected).norm(dim=2) / expected.norm(dim=2)
    assert errors[:, 0:8:2].max() < 5e-3 and errors[:, 8:].max() < 5e-3
    assert errors.max() < 0.03


@pytest.mark.gpu
def test_a_deterministic_row_has_the_same_bits_in_any_batch():
    ops, to = FusedStreamOps(SPEC, True), InputFormat(Format.FP8_GROUP)
    assert torch.equal(blocks(ops, 700, 4096, to)[333:336], blocks(ops, 700, 4096, to, slice(333, 336)))
