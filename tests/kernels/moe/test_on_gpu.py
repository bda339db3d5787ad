"""What only a real GPU can show: real sizes, graphs, and that nothing waits or compiles once serving."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from moray.kernels.hopper import is_hopper
from moray.kernels.moe import tiles
from moray.messages.plan import StepPlan
from moray.moe.batch import TokenMajor
from moray.moe.experts.base import ExpertSpec
from moray.moe.layer import MoeLayer
from moray.moe.routing import Router, RoutingSpec, choose
from moray.moe.transports.base import TransportSpec
from moray.moe.transports.local import Local
from moray.moe.transports.wire import Wire
from moray.quant.quantise import quantise
from moray.quant.tensor import Format, QuantTensor
from tests.kernels.cases import Layer, assert_close
from tests.kernels.devices import DEVICE

triton = pytest.importorskip("triton")
from moray.moe.experts.fused import FusedExperts  # noqa: E402
from moray.moe.experts.triton import TritonExperts  # noqa: E402

pytestmark = pytest.mark.gpu
PAIRINGS = ["plain plain", "fp8_block fp8_group", "mxfp4 plain", "mxfp4 fp8_row", "nvfp4 plain", "nvfp4 fp8_row"]
PAIRINGS += ["int4_g32 plain", "uint4_g128 plain"]


def random_layer(formats, hidden, inner, slots, **options):
    static = formats.endswith("fp8_tensor")
    spec = ExpertSpec(hidden, inner, torch.bfloat16, *map(Format, formats.split()), static_scales=static, **options)
    return Layer.random(spec, slots, DEVICE)


def random_router(experts, top_k, hidden):
    weight = (torch.randn(experts, hidden, device=DEVICE) * hidden**-0.5).bfloat16()
    return Router(RoutingSpec(experts, top_k, "topk_softmax"), weight, None, np.arange(experts)[None])


def scalar(value):
    return torch.tensor(value, dtype=torch.int32, device=DEVICE)


def spoil_free_memory(value):
    """Fill the blocks that the allocator will hand out next."""
    torch.cuda.empty_cache()
    blocks = [torch.full((size,), value, device=DEVICE) for size in (1 << 26, *[1 << 17] * 64)]
    del blocks


@pytest.mark.parametrize("formats", PAIRINGS)
def test_width_2880_with_stale_memory(formats):
    layer = random_layer(formats, 2880, 2880, 8, bias=True, clamp=7.0)
    experts = layer.build(FusedExperts)
    batches = [layer.token_major(tokens, top_k=4) for tokens in (1500, 64, 1)]
    for batch in (*batches, layer.expert_major([0, 300, 1, 0, 129, 64, 17, 0], 300)):
        layer.check(experts, batch)
    for batch in batches:
        results = []
        for stale in (0.0, math.nan):
            spoil_free_memory(stale)
            results.append(experts.forward(batch))
        assert torch.equal(*results)


@pytest.mark.parametrize("formats", ["fp8_block fp8_group", "fp8_row fp8_row"])
def test_clusters_that_share_weights_under_skewed_routing(formats):
    """A row has the same bits in whichever job it lands."""
    layer = random_layer(formats, 2048, 768, 8)
    experts = layer.build(FusedExperts)
    layer.check(experts, layer.expert_major([0, 1500, 1, 128, 129, 64, 257, 385], 1500))
    batch = layer.token_major(3000, top_k=4)
    layer.check(experts, batch)
    whole = experts.forward(batch)
    for rows in (1, 40, 700):
        part = TokenMajor(QuantTensor.plain(batch.x.codes[:rows]), batch.slots[:rows], batch.weights[:rows])
        assert torch.equal(experts.forward(part), whole[:rows])


@pytest.mark.parametrize("inner", [128, 256, 768])
def test_the_blocks_of_a_cluster_agree_on_their_jobs_however_short(inner, monkeypatch):
    layer = random_layer("fp8_block fp8_group", 8192, inner, 8)
    experts, batch = layer.build(FusedExperts), layer.token_major(8000, top_k=8, absent=0)
    with monkeypatch.context() as patch:
        patch.setattr(tiles.Variant, "cluster", lambda *_: 1)
        alone = experts.forward(batch)
    for _ in range(10):
        spoil_free_memory(math.nan)
        assert torch.equal(experts.forward(batch), alone)


@pytest.mark.parametrize("cls", [FusedExperts, TritonExperts])
@pytest.mark.parametrize("formats", PAIRINGS[:2])
def test_more_than_two_billion_elements(formats, cls):
    layer = random_layer(formats, 8192, 128, 8)
    experts, batch = layer.build(cls), layer.token_major(33_000, top_k=8, absent=0)
    ends = [*range(64), *range(-64, 0)]
    expected = layer.expected(
        TokenMajor(QuantTensor.plain(batch.x.codes[ends]), batch.slots[ends], batch.weights[ends])
    )
    tolerance = 0.01 if formats == PAIRINGS[0] else 0.08
    assert_close(experts.forward(batch)[ends], expected, tolerance)

    grouped = layer.expert_major([0] * 7 + [33_000], 33_000)
    expected = layer.expected(replace(grouped, x=QuantTensor.plain(grouped.x.codes[:, ends])))
    assert_close(experts.forward(grouped)[7, ends], expected, tolerance)


@pytest.mark.parametrize("tokens", [2, 40])
@pytest.mark.parametrize("formats", [*PAIRINGS[1:5], PAIRINGS[-1], "fp8_tensor fp8_tensor"])
def test_a_graph_follows_new_inputs_and_moved_experts(formats, tokens):
    layer = random_layer(formats, 160, 96, 8, bias=True)
    experts, router = layer.build(FusedExperts), random_router(8, 2, 160)
    x, rows = torch.zeros(tokens, 160, dtype=torch.bfloat16, device=DEVICE), scalar(tokens - 1)

    def block():
        routes = router(x, rows)
        return experts.forward(TokenMajor(QuantTensor.plain(x), routes.slots, routes.weights))

    block()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = block()
    x.normal_()[-1] = math.nan
    expected = block()
    records = [[part.clone() for part in experts.record(slot)] for slot in range(8)]
    for seed in range(20):
        placement = np.random.default_rng(seed).permutation(8)
        for slot, expert in enumerate(placement):
            for to, part in zip(experts.record(slot), records[expert], strict=True):
                to.copy_(part)
        router.place(placement[None])
        graph.replay()
        assert torch.equal(out, expected)
    assert expected[:-1].abs().sum() > 0 and (expected[-1] == 0).all()


@pytest.mark.parametrize("formats", [PAIRINGS[1], "fp8_block plain", "fp8_tensor fp8_tensor"])
def test_nothing_compiles_or_waits_after_the_warm_up(formats, monkeypatch):
    layer = random_layer(formats, 160, 96, 8)
    experts, router = layer.build(FusedExperts), random_router(8, 2, 160)
    x = torch.randn(4097, 160, device=DEVICE).bfloat16()
    for tokens in experts.warm_up_sizes(4096):
        router(x[:tokens], scalar(tokens))
    batches = [layer.token_major(tokens, top_k) for tokens in (1, 2, 16, 17, 300, 2048) for top_k in (1, 2, 8)]
    batches += [layer.expert_major([1] * 8, capacity) for capacity in (1, 32, 100)]
    wires = (Format.FP8_ROW, Format.FP8_GROUP, Format.FP8_TENSOR, Format.MXFP8, Format.NVFP4)
    batches += [replace(batch, x=quantise(batch.x.codes, wire)) for batch in batches[::4] for wire in wires]
    counts, compiled = scalar([5, 7]), []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for tokens in (0, 1, 16, 129, 257, 2048, 4096):
            router(x[1 : tokens + 1], counts[1])
        for batch in batches:
            experts.forward(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert compiled == []


@pytest.mark.parametrize(("tokens", "kernels"), [(1, "single_gemm " * 2), (32, "prepare " + "grouped_gemm " * 2)])
@pytest.mark.parametrize("formats", PAIRINGS[:3])
def test_on_one_rank_the_block_is_an_unbroken_chain_of_our_kernels(formats, tokens, kernels):
    """A memset or a torch kernel between them would end the overlap that dependent launch gives."""
    if not is_hopper(DEVICE):
        pytest.skip("needs a Hopper GPU")
    layer = MoeLayer(random_router(8, 2, 160), random_layer(formats, 160, 96, 8).build(FusedExperts))
    transport = Local(Wire(TransportSpec(160, 2, 8, tokens, torch.bfloat16), DEVICE))
    x, rows = torch.randn(tokens, 160, device=DEVICE).bfloat16(), scalar(tokens)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        layer(x, rows, transport, StepPlan((tokens,), tokens))
        torch.cuda.synchronize()
    launched = [event.name.split("(")[0] for event in profile.events() if event.device_type.name == "CUDA"]
    assert launched == ["route", *kernels.split(), "combine"]


@pytest.mark.parametrize("tokens", [1, 200, 600, 3000])
@pytest.mark.parametrize(
    ("experts", "top_k", "hidden"), [(32, 4, 2880), (128, 8, 2048), (256, 8, 7168), (512, 10, 2048)]
)
def test_routers_of_real_sizes(experts, top_k, hidden, tokens):
    torch.manual_seed(0)
    router, x = random_router(experts, top_k, hidden), torch.randn(tokens, hidden, device=DEVICE).bfloat16()
    routes, logits = router(x, scalar(tokens)), x.float() @ router.weight.float().T
    chosen, weights = choose(logits, None, router.spec)
    # By logit and not by id, since two of so many are bound to be all but equal.
    torch.testing.assert_close(logits.gather(1, routes.slots.long()), logits.gather(1, chosen), rtol=0, atol=1e-4)
    torch.testing.assert_close(routes.weights, weights, rtol=1e-3, atol=0)
    assert torch.equal(router.load, routes.slots.flatten().bincount(minlength=experts))
