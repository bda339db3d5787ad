"""Buffers that are mostly empty: the work follows the rows in use."""

import ctypes
import math
from dataclasses import replace

import pytest
import torch

from moray.moe.batch import ExpertMajor
from moray.moe.experts.base import ExpertSpec
from moray.quant.quantise import quantise
from moray.quant.tensor import Format, QuantTensor
from tests.kernels.cases import Layer, assert_close, real_rows
from tests.kernels.devices import DEVICE, DTYPE, ON_GPU
from tests.kernels.emulation import hopper_or_emulation

triton = pytest.importorskip("triton")
from moray.kernels.moe import counted, tiles  # noqa: E402
from moray.moe.experts.hopper import HopperExperts  # noqa: E402
from moray.moe.experts.triton import TritonExperts  # noqa: E402

CASES = [  # weights, activations, and the format in which rows arrive
    (HopperExperts, "fp8_block fp8_group fp8_group"),
    (HopperExperts, "fp8_block fp8_group plain"),
    (HopperExperts, "mxfp4 fp8_row nvfp4"),
    (TritonExperts, "fp8_block fp8_group mxfp8"),
    (TritonExperts, "plain plain plain"),
]


def build(cls, formats, slots, monkeypatch):
    if cls is HopperExperts:
        hopper_or_emulation(monkeypatch)
    *own, arrives = map(Format, formats.split())
    layer = Layer.random(ExpertSpec(64, 32, torch.bfloat16 if cls is HopperExperts else DTYPE, *own), slots, DEVICE)
    return layer, layer.build(cls), arrives


def in_buffer(batch, capacity):
    """The same rows, with more room behind them."""

    def grown(part):
        if part.shape[1] != batch.x.shape[1]:
            return part
        out = part.new_empty(len(part), capacity, part.shape[2])
        out[:, : part.shape[1]] = part
        return out

    return ExpertMajor(QuantTensor(batch.x.format, *map(grown, batch.x.parts)), batch.counts)


@pytest.mark.parametrize(("cls", "formats"), CASES)
def test_a_larger_buffer_gives_the_same_bits_for_no_more_programs(cls, formats, monkeypatch):
    monkeypatch.setattr(counted, "PROGRAMS", 2)
    layer, experts, arrives = build(cls, formats, 3, monkeypatch)
    batch = layer.expert_major([70, 0, 3], 70, poison=0)
    batch = replace(batch, x=quantise(batch.x.codes, arrives))
    grids, launch = [], triton.runtime.KernelInterface.__getitem__
    monkeypatch.setattr(triton.runtime.KernelInterface, "__getitem__", lambda k, g: grids.append(g) or launch(k, g))

    def run(batch):
        """The results, and the programs of Triton and blocks of the emulation that made them."""
        grids.clear()
        before = emulated_blocks(experts)
        out = real_rows(experts.forward(batch), batch)
        return out, sum(map(math.prod, grids)) + emulated_blocks(experts) - before

    (small, programs), (large, more_programs) = run(batch), run(in_buffer(batch, 8192))
    assert_close(small, layer.expected(batch), 0.08)
    assert torch.equal(large, small)
    assert more_programs == programs


def emulated_blocks(experts):
    if ON_GPU or not isinstance(experts, HopperExperts):
        return 0
    return ctypes.c_int.in_dll(experts.layer._usual.library, "emulated_blocks").value


@pytest.mark.parametrize(("cls", "formats"), CASES[:4])
@pytest.mark.parametrize("used", [{}, {0: 1}, {2: 2, 3: 1, 34: 1, 39: 3}], ids=len)
def test_a_bound_on_the_rows_changes_no_result(cls, formats, used, monkeypatch):
    layer, experts, arrives = build(cls, formats, 40, monkeypatch)
    batch = layer.expert_major([used.get(slot, 0) for slot in range(40)], 17, poison=0)
    batch = replace(batch, x=quantise(batch.x.codes, arrives))
    bounded = real_rows(experts.forward(replace(batch, most_rows=8 if used else 0)), batch)
    assert_close(bounded, layer.expected(batch), 0.15)  # one short row in FP8
    if cls is HopperExperts:
        assert torch.equal(bounded, real_rows(experts.forward(batch), batch))


@pytest.mark.parametrize("live", [0, 5, 12, 17, 25])
def test_a_token_major_batch_stops_at_its_last_live_row(live, monkeypatch):
    layer, experts, _ = build(HopperExperts, "fp8_block fp8_group plain", 4, monkeypatch)
    monkeypatch.setattr(tiles, "MOST_PAIRS", 40)  # slices of 12 rows
    batch = layer.token_major(25, top_k=3)
    batch.slots[live:] = -1
    whole = experts.forward(batch)
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *shape, **options: empty(*shape, **options).fill_(7))
    out = experts.forward(replace(batch, live=torch.tensor(live, dtype=torch.int32, device=DEVICE)))
    assert torch.equal(out[:live], whole[:live])
    assert (out[live:] == 7).all()
