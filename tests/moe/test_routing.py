"""The torch router and the routing kernels against each rule written out for one token."""

import math
from functools import partial

import numpy as np
import pytest
import torch

from moray.errors import MorayError
from moray.kernels.moe import tiles
from moray.kernels.moe.hopper import HopperRouter
from moray.moe.batch import Routes
from moray.moe.routing import Router, RoutingSpec, bfloat16_terms
from tests.kernels.devices import DEVICE, DTYPE
from tests.kernels.emulation import hopper_or_emulation

SPECS = [
    RoutingSpec(128, 8, "softmax_topk", renormalise=True),
    RoutingSpec(60, 6, "softmax_topk"),
    RoutingSpec(32, 4, "topk_softmax"),
    RoutingSpec(8, 1, "sigmoid"),
    RoutingSpec(256, 8, "grouped", renormalise=True, groups=8, top_groups=4, scale=2.5),
    RoutingSpec(24, 3, "grouped", groups=4, top_groups=1),
    RoutingSpec(384, 8, "grouped", renormalise=True, scale=2.827),
    RoutingSpec(500, 10, "softmax_topk", renormalise=True),
    RoutingSpec(384, 6, "sqrt_softplus", renormalise=True, scale=2.5),
]
BY_BEST_EXPERT = RoutingSpec(160, 6, "softmax_topk", groups=8, top_groups=3, scale=16)


@pytest.fixture(params=["torch", "triton", "hopper"])
def build(request, monkeypatch):
    """`build(spec, placement)` gives a router, and a function that routes with it by one implementation."""

    def make(spec, placement=None, hidden=96, table=None):
        torch.manual_seed(0)
        device, dtype = ("cpu", torch.float32) if request.param == "torch" else (DEVICE, DTYPE)
        dtype = torch.bfloat16 if request.param == "hopper" else dtype
        weight = (torch.randn(spec.experts, hidden) * hidden**-0.5).bfloat16().to(device, dtype)
        placement = np.arange(spec.experts)[None] if placement is None else np.array(placement)
        table = None if table is None else table.to(device)
        router = Router(spec, weight, torch.randn(spec.experts) * 0.1, placement, table=table)
        if request.param == "torch":
            call = router
        else:
            pytest.importorskip("triton")
            from moray.kernels.moe.route import route

            kernel = partial(route, state=router.state())
            if request.param == "hopper":
                hopper_or_emulation(monkeypatch)
                if not HopperRouter.takes(router.state()):
                    assert spec is BY_BEST_EXPERT
                    pytest.skip("Triton's router takes this rule")
                kernel = HopperRouter(router.state())

            def call(x, rows, ids):
                return Routes(*kernel(x, rows, ids=ids))

        def run(x, rows=None, ids=None):
            rows = torch.tensor(len(x) if rows is None else rows, dtype=torch.int32, device=device)
            routes = call(x.to(device, dtype), rows, None if ids is None else ids.to(device))
            assert (routes.slots.dtype, routes.weights.dtype) == (torch.int32, torch.float32)
            return routes.slots.cpu(), routes.weights.cpu()

        return router, run

    return make


def one_token(spec, logits, bias):
    steered = spec.rule in ("grouped", "sqrt_softplus")
    if not steered:
        logits = [logit + b for logit, b in zip(logits, bias, strict=True)]
    scores = [math.exp(v) if "softmax" in spec.rule else 1 / (1 + math.exp(-v)) for v in logits]
    if spec.rule == "sqrt_softplus":
        scores = [math.log1p(math.exp(v)) ** 0.5 for v in logits]
    keys = [s + b for s, b in zip(scores, bias, strict=True)] if steered else logits
    size, best = spec.experts // spec.groups, 2 if spec.rule == "grouped" else 1
    groups = sorted(range(spec.groups), key=lambda g: -sum(sorted(keys[g * size : (g + 1) * size])[-best:]))
    eligible = [e for e in range(spec.experts) if e // size in groups[: spec.top_groups]]
    chosen = sorted(eligible, key=lambda e: -keys[e])[: spec.top_k]
    if spec.renormalise or spec.rule == "topk_softmax":
        total = sum(scores[e] for e in chosen)
    else:
        total = sum(scores) if spec.rule == "softmax_topk" else 1
    return chosen, [scores[e] / total * spec.scale for e in chosen]


@pytest.mark.parametrize("tokens", [1, 137])
@pytest.mark.parametrize("spec", [*SPECS, BY_BEST_EXPERT], ids=lambda spec: f"{spec.rule}-{spec.experts}")
def test_each_rule(build, spec, tokens):
    router, run = build(spec, hidden=352)
    x = torch.randn(tokens, 352).bfloat16()
    slots, weights = run(x)
    logits = x.double() @ router.weight.cpu().double().T
    chosen, expected = zip(*(one_token(spec, row, router.bias.tolist()) for row in logits.tolist()), strict=True)
    assert slots.tolist() == list(chosen)
    torch.testing.assert_close(weights, torch.tensor(expected), rtol=1e-4, atol=1e-6)
    assert router.load.tolist() == slots.flatten().bincount(minlength=spec.experts).tolist()


@pytest.mark.parametrize("spec", SPECS[1:], ids=lambda spec: f"{spec.rule}-{spec.experts}")
def test_padding_is_neither_routed_nor_counted_and_nan_stays_in_its_row(build, spec):
    router, run = build(spec)
    x = torch.randn(8, 96)
    clean = run(x[:3])
    x[1], x[3:6], x[6:] = torch.nan, torch.nan, torch.inf
    slots, weights = run(x, rows=3)
    assert (slots[3:] == -1).all() and (weights[3:] == 0).all()
    assert torch.equal(slots[[0, 2]], clean[0][[0, 2]])
    torch.testing.assert_close(weights[[0, 2]], clean[1][[0, 2]])
    assert len(set(slots[1].tolist()) & set(range(spec.experts))) == spec.top_k
    assert router.load.sum() == 6 * spec.top_k


@pytest.mark.parametrize("spec", SPECS[1:], ids=lambda spec: f"{spec.rule}-{spec.experts}")
def test_hoppers_two_launches_give_the_bits_of_its_one(spec, monkeypatch):
    hopper_or_emulation(monkeypatch)
    torch.manual_seed(0)
    weight, x = (torch.randn(rows, 1120, device=DEVICE).bfloat16() / 6 for rows in (spec.experts, 35))
    router = HopperRouter(Router(spec, weight, torch.randn(spec.experts), np.arange(spec.experts)[None]).state())
    rows = torch.tensor(34, dtype=torch.int32, device=DEVICE)
    expected = router(x, rows)
    monkeypatch.setattr(tiles, "ROUTER_CLUSTER_TOKENS", 0)
    assert all(map(torch.equal, router(x, rows), expected))


def test_hoppers_router_gives_float32_results_over_bfloat16_terms(monkeypatch):
    hopper_or_emulation(monkeypatch)
    torch.manual_seed(0)
    spec, weight, x = SPECS[1], torch.randn(60, 96, device=DEVICE) / 10, torch.randn(9, 96, device=DEVICE).bfloat16()
    terms = bfloat16_terms(weight)
    assert terms.double().view(60, 3, 96).sum(1).equal(weight.double())
    assert bfloat16_terms(weight.bfloat16().float()).equal(weight.bfloat16())
    kernel = HopperRouter(Router(spec, terms, None, np.arange(60)[None]).state())
    slots, weights = kernel(x.repeat(1, 3), torch.tensor(9, dtype=torch.int32, device=DEVICE))
    logits = (x.double() @ weight.double().T).tolist()
    chosen, expected = zip(*(one_token(spec, row, [0] * 60) for row in logits), strict=True)
    assert slots.tolist() == list(chosen)
    torch.testing.assert_close(weights.cpu(), torch.tensor(expected), rtol=2e-5, atol=0)


def test_no_rows(build):
    router, run = build(SPECS[2])
    assert [part.shape for part in run(torch.zeros(0, 96))] == [(0, 4), (0, 4)]
    assert (run(torch.zeros(3, 96), rows=-1)[0] == -1).all()
    assert router.load.sum() == 0


def test_single_tokens_take_turns_among_replicas_and_follow_a_new_placement(build):
    router, run = build(RoutingSpec(2, 2, "topk_softmax"), [[0, 1], [-1, 0]])
    x = torch.randn(1, 96)
    assert sorted(sorted(run(x)[0][0].tolist()) for _ in range(4)) == [[0, 1], [0, 1], [1, 3], [1, 3]]
    router.place(np.array([[-1, -1], [1, 0]]))
    assert sorted(run(x)[0][0].tolist()) == [2, 3]


def test_a_batch_spreads_over_replicas(build):
    _, run = build(RoutingSpec(2, 2, "topk_softmax"), [[0, 1], [-1, 0]])
    counts = run(torch.randn(64, 96))[0].flatten().bincount().tolist()
    assert counts[1:3] == [64, 0] and counts[0] + counts[3] == 64 and abs(counts[0] - counts[3]) <= 8


@pytest.mark.parametrize(
    "spec",
    [
        RoutingSpec(8, 9, "sigmoid"),
        RoutingSpec(8, 2, "grouped", groups=3),
        RoutingSpec(8, 3, "grouped", groups=4),
        RoutingSpec(8, 2, "topk_softmax", groups=2),
        RoutingSpec(9, 2, "sigmoid"),
    ],
)
def test_impossible_routers_are_refused(spec):
    with pytest.raises(MorayError):
        Router(spec, torch.zeros(8, 4), None, np.arange(8)[None])


def test_a_table_gives_the_experts_and_the_logits_their_weights_however_low(build):
    spec = RoutingSpec(40, 6, "sqrt_softplus", renormalise=True, scale=1.5)
    table = torch.rand(50, 40).argsort(1)[:, :6].int().contiguous()
    router, run = build(spec, table=table)
    x, ids = (8 * torch.randn(21, 96)).bfloat16(), torch.randint(50, (21,), dtype=torch.int32)
    slots, weights = (part[:19] for part in run(x, 19, ids))
    scores = (x.double() @ router.weight.cpu().double().T).exp().log1p().sqrt().gather(1, table[ids].long())[:19]
    assert torch.equal(slots, table[ids[:19]])
    torch.testing.assert_close(weights, (1.5 * scores / scores.sum(1, keepdim=True)).float(), rtol=1e-3, atol=0)
    assert router.load.tolist() == slots.flatten().bincount(minlength=40).tolist()
