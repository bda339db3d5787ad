"""What every implementation of Experts must do, above all with padding, scales and odd sizes."""

import math
from dataclasses import replace

import pytest
import torch

from moray.errors import MorayError
from moray.moe.batch import ExpertMajor, TokenMajor
from moray.moe.experts.base import ExpertSpec, ExpertWeights
from moray.moe.experts.formats import resolve_formats
from moray.moe.experts.reference import TorchExperts
from moray.quant.quantise import quantise
from moray.quant.tensor import Format, QuantTensor
from tests.kernels.cases import Layer, assert_close, decode, random_expert, real_rows
from tests.kernels.devices import DEVICE, DTYPE, ON_GPU
from tests.kernels.emulation import hopper_or_emulation

CPU = torch.device("cpu")
PAIRINGS = [
    (Format.PLAIN, Format.PLAIN),
    (Format.FP8_BLOCK, Format.FP8_GROUP),
    (Format.MXFP4, Format.FP8_ROW),
    (Format.NVFP4, Format.PLAIN),
]


@pytest.fixture(params=["torch", "triton", "hopper"])
def build(request, monkeypatch):
    """`build(weights, activations, ...)` gives a random layer, and its experts in one implementation."""
    cls, device, dtype = TorchExperts, CPU, torch.float32
    if request.param != "torch":
        pytest.importorskip("triton")
        from moray.moe.experts.hopper import HopperExperts
        from moray.moe.experts.triton import TritonExperts

        cls, device, dtype = TritonExperts, DEVICE, DTYPE
        if request.param == "hopper":
            hopper_or_emulation(monkeypatch)
            cls, dtype = HopperExperts, torch.bfloat16

    def make(weights, activations, slots=3, size=96, **options):
        spec = ExpertSpec(size, size, dtype, weights, activations, **{"bias": True} | options)
        if request.param == "hopper" and not spec.takes_hopper_kernels(slots):
            pytest.skip("these formats run in Triton")
        layer = Layer.random(spec, slots, device)
        return layer, layer.build(cls)

    return make


@pytest.mark.parametrize("formats", PAIRINGS[:2])
def test_no_rows_and_no_routes(build, formats):
    layer, experts = build(*formats)
    for batch in (layer.token_major(0), layer.expert_major([0, 0, 0], 0), layer.expert_major([0, 0, 0], 2)):
        out = experts.forward(batch)
        assert (out.shape, out.dtype) == (batch.x.shape, layer.spec.dtype)
    for tokens in (2, 9):
        batch = layer.token_major(tokens)
        batch.slots[:], batch.x.codes[:] = -1, math.nan
        assert (experts.forward(batch) == 0).all()
    layer.check(experts, layer.token_major(3))


@pytest.mark.parametrize("counts", [[0, 2, 1], [2, 0, 1], [2, 1, 0]])
def test_an_empty_first_middle_or_last_expert(build, counts):
    layer, experts = build(*PAIRINGS[1])
    layer.check(experts, layer.expert_major(counts, 2))
    batch = layer.token_major(9, absent=0)
    batch.slots[batch.slots == counts.index(0)] = -1
    layer.check(experts, batch)


@pytest.mark.parametrize("formats", PAIRINGS[1:])
def test_padding_never_reaches_real_rows_and_the_batch_is_left_alone(build, formats):
    layer, experts = build(*formats)
    results = []
    for poison in (0, math.nan, 1e30):
        torch.manual_seed(1)
        batches = (layer.token_major(9, absent=0.6, poison=poison), layer.expert_major([1, 1, 1], 8, poison))
        before = [batch.x.codes.clone() for batch in batches]
        results.append(torch.cat([real_rows(experts.forward(batch), batch) for batch in batches]))
        torch.testing.assert_close([batch.x.codes for batch in batches], before, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


@pytest.mark.parametrize("tokens", [3, 9])
@pytest.mark.parametrize("formats", PAIRINGS[:3])
def test_a_wild_row_does_not_disturb_its_neighbours(build, formats, tokens):
    layer, experts = build(*formats, clamp=7.0)
    batch = layer.token_major(tokens, absent=0)
    calm = experts.forward(batch)
    batch.x.codes[0] = math.nan
    batch.x.codes[1] *= 1000
    wild = experts.forward(batch)
    assert torch.equal(wild[2:], calm[2:])
    assert wild[1].isfinite().all()
    if ON_GPU or formats is not PAIRINGS[1]:  # Triton's interpreter multiplies e4m3's NaN as 480
        assert wild[0].isnan().all()


@pytest.mark.parametrize("formats", PAIRINGS[1:3])
def test_dormant_rows_stay_finite(build, formats):
    layer, experts = build(*formats, bias=False)
    for tokens in (3, 9):
        batch = layer.token_major(tokens, absent=0)
        batch.x.codes[0], batch.x.codes[1] = 0, 1e-38
        out = experts.forward(batch)
        assert (out[:2] == 0).all() and out.isfinite().all()


WIRES = [Format.FP8_TENSOR, Format.FP8_ROW, Format.FP8_GROUP, Format.MXFP8, Format.NVFP4]
CROSSINGS = [(formats, wire) for formats in PAIRINGS[1:] for wire in WIRES]


@pytest.mark.parametrize(("formats", "wire"), CROSSINGS if ON_GPU else [CROSSINGS[i] for i in (0, 2, 4, 6, 13)])
def test_rows_in_any_wire_format(build, formats, wire):
    layer, experts = build(*formats)
    many = 129 if (formats, wire) == (PAIRINGS[3], Format.MXFP8) else 9
    for batch in (
        layer.token_major(2, poison=0),
        layer.token_major(many, poison=0),
        layer.expert_major([2, 0, 3], 3, 0),
    ):
        values = batch.x.codes.float()
        values *= 2.0 ** torch.randint_like(values[..., ::32], -2, 2).repeat_interleave(32, -1)
        layer.check(experts, replace(batch, x=quantise(values, wire)))


@pytest.mark.parametrize("formats", PAIRINGS)
def test_copying_a_record_moves_the_whole_expert(build, formats):
    layer, experts = build(*formats)
    batch = layer.token_major(3)
    before, addresses = experts.forward(batch), [part.data_ptr() for part in experts.record(0)]
    records = [[part.clone() for part in experts.record(slot)] for slot in range(3)]
    for slot, record in enumerate(records):
        for to, part in zip(experts.record((slot + 1) % 3), record, strict=True):
            assert to.is_contiguous()
            to.copy_(part)
    moved = replace(batch, slots=torch.where(batch.slots < 0, -1, (batch.slots + 1) % 3))
    torch.testing.assert_close(experts.forward(moved), before)
    assert addresses == [part.data_ptr() for part in experts.record(0)]


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(
    "formats",
    [
        *PAIRINGS,
        (Format.FP8_ROW, Format.FP8_ROW),
        (Format.FP8_TENSOR, Format.FP8_ROW),
        (Format.MXFP4, Format.PLAIN),
        (Format.NVFP4, Format.FP8_ROW),
        (Format.INT4_G32, Format.PLAIN),
        (Format.UINT4_G128, Format.PLAIN),
    ],
)
def test_experts_that_are_loaded_together_hold_the_same_bytes(build, formats, bias):
    layer, experts = build(*formats, 4, size=160, bias=bias)

    def held():
        return [[part.flatten().view(torch.uint8).tolist() for part in experts.record(slot)] for slot in range(4)]

    singly = held()
    if formats[0] is Format.FP8_TENSOR:  # its one scale may have any shape
        layer.weights = [replace(one, down=replace(one.down, scales=one.down.scales.view(()))) for one in layer.weights]
    experts.load({3: layer.weights[0], 0: layer.weights[2], 2: layer.weights[3]})
    assert held() == [singly[2], singly[1], singly[3], singly[0]]


@pytest.mark.parametrize("format", [Format.FP8_BLOCK, Format.MXFP4, Format.NVFP4])
def test_plain_strided_weights_are_quantised_on_load(build, format):
    layer, experts = build(format, Format.FP8_GROUP if format is Format.FP8_BLOCK else Format.PLAIN, 1, bias=False)
    plain = [(torch.randn(96, 192) * 0.1).T[::2] for _ in range(3)]
    experts.load({0: ExpertWeights(*map(QuantTensor.plain, plain))})
    layer.weights[0] = ExpertWeights(*(quantise(matrix, format).to(layer.device) for matrix in plain))
    layer.check(experts, layer.token_major(3, top_k=1))


@pytest.mark.parametrize("activations", [Format.PLAIN, Format.FP8_ROW])
@pytest.mark.parametrize("format", [Format.MXFP4, Format.NVFP4])
def test_block_scales_over_their_whole_range(build, format, activations):
    layer, experts = build(format, activations, 1, bias=False)
    scales = layer.weights[0].down.scales.view(torch.uint8)
    scales[:, 1] = torch.arange(96) if format is Format.NVFP4 else scales[:, 0] - torch.arange(96).byte().to(scales)
    scales[5] = 0
    experts.load({0: layer.weights[0]})
    layer.check(experts, layer.token_major(3, top_k=1))


def test_static_scales_belong_to_each_expert(build):
    layer, experts = build(Format.FP8_TENSOR, Format.FP8_TENSOR, 2, static_scales=True)
    batch = layer.expert_major([4, 4], 4)
    before = experts.forward(batch)
    experts.load({1: replace(layer.weights[1], input_scale=torch.tensor(0.5 / 448))})
    after = experts.forward(batch)
    assert torch.equal(after[0], before[0])
    batch.x.codes[1].clamp_(-0.5, 0.5)
    assert_close(after[1], layer.expected(batch)[4:], 0.08)


def test_mislabelled_tensors_are_refused(build):
    layer, experts = build(Format.MXFP4, Format.PLAIN)
    batch, good = layer.token_major(5, poison=0), layer.weights[0]
    x = quantise(batch.x.codes, Format.MXFP8)
    for wrong in (
        replace(x, scales=x.scales.T), replace(x, scales=x.scales.flatten()), replace(x, scales=x.scales.float()),
        replace(x, format=Format.NVFP4), replace(x, format=Format.PLAIN), QuantTensor.plain(batch.x.codes[:, :64]),
    ):  # fmt: skip
        with pytest.raises(MorayError):
            experts.forward(replace(batch, x=wrong))
    for wrong in (TokenMajor(x, batch.slots[:4], batch.weights[:4]), ExpertMajor(x, batch.slots[:3, 0])):
        with pytest.raises(MorayError):
            experts.forward(wrong)
    for wrong in (
        replace(good, up=quantise(decode(good.up), Format.NVFP4)),
        replace(good, down=QuantTensor.plain(decode(good.down)[:64])),
        replace(good, gate_bias=None),
    ):
        with pytest.raises(MorayError):
            experts.load({0: wrong})


@pytest.mark.parametrize(
    "options",
    [
        {"weights": Format.MXFP4}, {"activations": Format.MXFP8}, {"activations": Format.NVFP4},
        {"weights": Format.NVFP4, "hidden": 40}, {"static_scales": True}, {"activations": Format.FP8_TENSOR},
    ],
)  # fmt: skip
def test_impossible_experts_are_refused_when_built(options):
    with pytest.raises(MorayError):
        TorchExperts(replace(ExpertSpec(64, 48, torch.float32), **options), 1, CPU)


def test_static_scales_must_be_given():
    spec = ExpertSpec(32, 32, torch.float32, Format.FP8_TENSOR, Format.FP8_TENSOR, static_scales=True)
    with pytest.raises(MorayError, match="positive scale"):
        TorchExperts(spec, 1, CPU).load({0: replace(random_expert(spec, CPU), inner_scale=torch.tensor(0.0))})


@pytest.mark.parametrize(
    "case",
    [
        "plain plain - auto = plain plain",
        "plain plain fp8 auto = fp8_block fp8_group",
        "plain plain fp8 bf16 = fp8_block plain",
        "plain plain nvfp4 fp8 = nvfp4 fp8_row",
        "mxfp4 plain mxfp4 auto = mxfp4 plain",
        "mxfp4 plain - fp8 = mxfp4 fp8_row",
        "nvfp4 nvfp4 - auto = nvfp4 plain",
        "fp8_tensor fp8_tensor fp8 fp8 = fp8_tensor fp8_tensor",
        "fp8_block plain - fp8 = fp8_block fp8_group",
        "plain plain - fp8 =",
        "mxfp4 plain fp8 auto =",
        "plain plain int4 auto =",
        "plain plain - int8 =",
    ],
)
def test_flags_choose_formats(case):
    stored, declared, quantization, activations, _, *expected = case.split()
    arguments = (Format(stored), Format(declared), None if quantization == "-" else quantization, activations)
    if expected:
        assert list(resolve_formats(*arguments)) == expected
    else:
        with pytest.raises(MorayError, match="--"):
            resolve_formats(*arguments)


@pytest.mark.parametrize("formats", PAIRINGS[1:3])
def test_a_clamp_on_plain_swiglu(build, formats):
    layer, experts = build(*formats, clamp=2.0, slope=1.0, offset=0.0)
    for tokens in (2, 9):
        layer.check(experts, layer.token_major(tokens))
