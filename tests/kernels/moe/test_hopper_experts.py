from dataclasses import replace

import pytest
import torch

from moray.kernels.moe import tiles
from moray.moe.batch import TokenMajor
from moray.moe.experts.base import ExpertSpec
from moray.moe.experts.reference import TorchExperts
from moray.quant.quantise import quantise
from moray.quant.tensor import Format, QuantTensor
from tests.kernels.cases import Layer, assert_close, real_rows
from tests.kernels.devices import DEVICE
from tests.kernels.emulation import hopper_or_emulation

pytest.importorskip("triton")
from moray.moe.experts.hopper import HopperExperts

PAIRINGS = [
    (weights, activations)
    for weights in Format
    for activations in Format
    if ExpertSpec(32, 32, torch.bfloat16, weights, activations).takes_hopper_kernels(1)
]


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    hopper_or_emulation(monkeypatch)


@pytest.mark.parametrize(("weights", "activations"), PAIRINGS)
def test_every_format_in_both_layouts(weights, activations):
    turn = PAIRINGS.index((weights, activations))
    spec = ExpertSpec(
        352, 160, torch.bfloat16, weights, activations,
        bias=turn % 2 == 1, clamp=7.0 if turn % 3 == 1 else None, weight_on_input=turn % 4 == 2,
    )  # fmt: skip
    layer = Layer.random(spec, 3, DEVICE)
    experts, twin = layer.build(HopperExperts), layer.build(TorchExperts)
    for batch in (layer.token_major(2), layer.token_major(23), layer.expert_major([3, 0, 18], 18)):
        layer.check(experts, batch, twin)


@pytest.mark.parametrize("formats", ["plain plain", "fp8_block fp8_group", "mxfp4 plain", "mxfp4 fp8_row"])
def test_every_width_of_job(formats):
    counts = [*range(5, 165, 16), 12, 160, 161]
    layer = Layer.random(ExpertSpec(64, 32, torch.bfloat16, *map(Format, formats.split())), len(counts), DEVICE)
    layer.check(layer.build(HopperExperts), layer.expert_major(counts, 161))


@pytest.mark.parametrize("formats", ["fp8_block fp8_group", "mxfp4 plain", "mxfp4 fp8_row"])
def test_rows_longer_than_the_ring_of_stages(formats, monkeypatch):
    monkeypatch.setattr(tiles.Variant, "single_stages", lambda *_: 2)
    layer = Layer.random(ExpertSpec(1184, 32, torch.bfloat16, *map(Format, formats.split())), 2, DEVICE)
    experts = layer.build(HopperExperts)
    for tokens in (1, 11):
        layer.check(experts, layer.token_major(tokens))


def test_many_slots_and_choices():
    layer = Layer.random(ExpertSpec(32, 32, torch.bfloat16), 70, DEVICE)
    layer.check(layer.build(HopperExperts), layer.token_major(5, top_k=11, absent=0.5))


def test_block_fp8_with_hundreds_of_pairs_a_slot():
    layer = Layer.random(ExpertSpec(320, 160, torch.bfloat16, Format.FP8_BLOCK, Format.FP8_GROUP), 2, DEVICE)
    layer.check(layer.build(HopperExperts), layer.token_major(200, absent=0))


@pytest.mark.parametrize("arrives", [Format.PLAIN, Format.FP8_GROUP])
def test_a_batch_that_runs_in_slices_has_the_same_bits(arrives, monkeypatch):
    layer = Layer.random(ExpertSpec(256, 32, torch.bfloat16, Format.FP8_BLOCK, Format.FP8_GROUP), 4, DEVICE)
    experts, batch = layer.build(HopperExperts), layer.token_major(25, top_k=3)
    batch = replace(batch, x=quantise(batch.x.codes, arrives))
    whole = experts.forward(batch)
    monkeypatch.setattr(tiles, "MOST_PAIRS", 40)
    assert tiles.slice_rows(25, 3) == 12
    assert torch.equal(experts.forward(batch), whole)


@pytest.mark.parametrize("activations", [Format.FP8_GROUP, Format.FP8_ROW])
def test_blocks_that_share_weights_give_the_same_bits_as_lone_ones(activations, monkeypatch):
    """One to four tiles, the last of them with work for one warpgroup or for both."""
    weights = Format.FP8_BLOCK if activations is Format.FP8_GROUP else Format.FP8_ROW
    counts = [70, 0, 260, 390] if activations is Format.FP8_GROUP else [129, 3]
    layer = Layer.random(ExpertSpec(512, 256, torch.bfloat16, weights, activations), len(counts), DEVICE)
    experts, batch = layer.build(HopperExperts), layer.expert_major(counts, max(counts))
    shared = real_rows(experts.forward(batch), batch)
    assert_close(shared, layer.expected(batch), 0.08)
    monkeypatch.setattr(tiles.Variant, "cluster", lambda *_: 1)
    assert torch.equal(real_rows(experts.forward(batch), batch), shared)


@pytest.mark.parametrize("hidden", [1184, 1536])
def test_a_token_has_the_same_bits_alone_and_among_others(hidden):
    """Rows of scales are aligned for wide copies at the second width only. Both have more than one set of them."""
    layer = Layer.random(ExpertSpec(hidden, 160, torch.bfloat16, Format.FP8_BLOCK, Format.FP8_GROUP), 2, DEVICE)
    experts, batch = layer.build(HopperExperts), layer.token_major(70, top_k=1, absent=0)
    batch.slots[:] = (torch.arange(70, device=DEVICE)[:, None] > 2).int()
    together = experts.forward(batch)
    assert_close(together, layer.expected(batch), 0.08)
    for rows in (slice(0, 1), slice(69, 70)):
        alone = TokenMajor(QuantTensor.plain(batch.x.codes[rows]), batch.slots[rows], batch.weights[rows])
        assert torch.equal(experts.forward(alone), together[rows])


def test_two_blocks_an_sm_give_the_same_bits_as_one(monkeypatch):
    """Jobs of every width, a slot with several, and inner rows that a block rounds or a warp does."""
    layer = Layer.random(ExpertSpec(4096, 64, torch.bfloat16, Format.MXFP4, Format.FP8_ROW, clamp=7.0), 4, DEVICE)
    experts = layer.build(HopperExperts)
    assert tiles.light_variant(experts.variant, layer.spec.hidden)
    monkeypatch.setattr(tiles, "runs_singly", lambda *_: False)
    for batch in (
        layer.token_major(2, top_k=2),
        layer.token_major(20, top_k=2),
        layer.expert_major([5, 0, 12, 50], 50),
    ):
        monkeypatch.setattr(tiles, "LIGHT_PAIRS", 1000)
        light = real_rows(experts.forward(batch), batch)
        assert_close(light, layer.expected(batch), 0.08)
        monkeypatch.setattr(tiles, "LIGHT_PAIRS", 0)
        assert torch.equal(real_rows(experts.forward(batch), batch), light)


def test_more_pairs_than_are_sorted_in_one_round():
    layer = Layer.random(ExpertSpec(32, 32, torch.bfloat16), 9, DEVICE)
    layer.check(layer.build(HopperExperts), layer.token_major(1031, top_k=9, absent=0.97))


@pytest.mark.parametrize("most", [2, 3, 4])
def test_pairs_that_share_a_block_give_the_same_bits_as_lone_ones(most, monkeypatch):
    spec = ExpertSpec(352, 160, torch.bfloat16, Format.MXFP4, bias=True, weight_on_input=most == 3)
    layer = Layer.random(spec, 3, DEVICE)
    experts = layer.build(HopperExperts)
    monkeypatch.setattr(tiles, "runs_singly", lambda *_: True)
    for batch in (layer.token_major(16 if most == 4 else 5, top_k=2), layer.expert_major([5, 0, 3], 6)):
        monkeypatch.setattr(tiles.Variant, "most_mates", lambda *_: most)
        layer.check(experts, batch)
        shared = real_rows(experts.forward(batch), batch)
        monkeypatch.setattr(tiles.Variant, "most_mates", lambda *_: 1)
        assert torch.equal(real_rows(experts.forward(batch), batch), shared)
