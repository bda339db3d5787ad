"""Under `--deterministic`, a token leaves the MoE layer with the bits that it gets from one rank in one large step."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from moray.config.engine import EngineConfig
from moray.doctor.facts import local_hardware
from moray.engine.runner.graphs import GraphPool
from moray.messages.plan import StepPlan
from moray.moe.backends import choose
from moray.moe.experts.base import ExpertSpec
from moray.moe.layer import MoeLayer
from moray.moe.routing import Router, RoutingSpec
from moray.moe.table import TRANSPORTS
from moray.quant.tensor import Format
from tests.hardware import need
from tests.kernels.cases import Layer
from tests.ranks import on_ranks

PLACEMENTS = {
    1: [[3, 7, 0, 1, 6, 2, 5, 4]],
    2: [[7, -1, 0, 3, 2, 5], [0, 6, 4, -1, 2, 1]],
    3: [[7, -1, 0, 3, 2], [0, 5, -1, -1, 2], [-1, 6, 4, 1, 0]],
}
RULES = [
    RoutingSpec(8, 4, "softmax_topk"),
    RoutingSpec(8, 3, "grouped", renormalise=True, groups=4, top_groups=2, scale=2.5),
    RoutingSpec(8, 4, "topk_softmax"),
]
# Weights, activations, --dispatch-format, and what else is special. On Hopper the last three run in Triton.
MODELS = [
    ("plain", "plain", "auto", {}),
    ("plain", "plain", "nvfp4", {}),
    ("fp8_block", "fp8_group", "auto", {}),
    ("fp8_row", "fp8_row", "auto", {"weight_on_input": True}),
    ("mxfp4", "plain", "auto", {"bias": True, "clamp": 7.0}),
    ("mxfp4", "fp8_row", "auto", {"bias": True, "clamp": 7.0}),
    ("nvfp4", "plain", "auto", {}),
    ("nvfp4", "fp8_row", "auto", {}),
    ("fp8_tensor", "fp8_tensor", "auto", {"static_scales": True}),
    ("fp8_block", "plain", "auto", {}),
    ("mxfp4", "mxfp8", "auto", {}),
]


class Stage:
    """A layer and its transport, as start-up would choose them."""

    def __init__(self, group, weights, routing, placement, **flags):
        device, slots = group.device, len(placement[0])
        flags |= {"model": "m", "device": device.type, "data_parallel_size": len(placement), "deterministic": True}
        config = EngineConfig.parse(flags).settle(0)
        choice, _ = choose(config, weights.spec, routing.top_k, local_hardware(device.type, config.group_size))
        self.capturable = choice.transport.capturable(len(placement))
        self.wire = choice.wire(config, choice.spec, routing.top_k, slots)
        self.transport = choice.connect(self.wire, group)
        experts = choice.experts.load()(choice.spec, slots, device)
        for slot, expert in enumerate(placement[group.rank % len(placement)]):
            if expert >= 0:
                experts.load({slot: weights.weights[expert]})
        torch.manual_seed(1)
        matrix = (torch.randn(8, choice.spec.hidden) * choice.spec.hidden**-0.5).to(device, choice.spec.dtype)
        router = Router(routing, matrix, torch.randn(8) * 0.1, np.array(placement), deterministic=True)
        self.layer = MoeLayer(router, experts)

    def run(self, x, rows, graph=False):
        real = torch.tensor(len(x), dtype=torch.int32, device=x.device)
        if not graph:
            return self.layer(x, real, self.transport, StepPlan(rows, self.wire.capacity))
        padded = torch.cat([x, x.new_full((max(rows) + 2 - len(x), x.shape[1]), torch.nan)])
        plan = StepPlan((len(padded),) * len(rows), self.wire.capacity, graph=True)
        step = partial(self.layer, padded, real, self.transport, plan)
        return (GraphPool().capture(step) if x.is_cuda and self.capturable else step)()[: len(x)]


def differences(group, transport, base, sizes, models=MODELS):
    found = []
    for index, (weights, activations, wire, special) in enumerate(models):
        if wire != "auto" and TRANSPORTS[transport].own_quantiser:
            continue
        spec = replace(base, weights=Format(weights), activations=Format(activations), **special)
        routing = RoutingSpec(8, 1, "sigmoid") if spec.weight_on_input else RULES[index % len(RULES)]
        stage = partial(Stage, group, Layer.random(spec, 8, group.device), routing, dispatch_format=wire)
        torch.set_num_threads(1)
        tokens = torch.randn(max(sizes), spec.hidden).to(group.device, spec.dtype)
        expected = stage([list(range(8))]).run(tokens, (len(tokens),))
        assert expected.isfinite().all() and expected.any(1).all()

        subject = stage(PLACEMENTS[group.size], all2all_backend=transport, all2all_max_tokens=sorted(sizes)[-2])
        torch.set_num_threads(1 + (group.rank == 0 and not tokens.is_cuda))
        for step, graph in (*((step, False) for step in range(len(sizes))), (0, True), (2, True)):
            rows = tuple(sizes[(step + rank) % len(sizes)] for rank in range(group.size))
            if not any(rows):
                continue
            chosen = torch.randperm(len(tokens))[: rows[group.rank]]
            if wrong := int((subject.run(tokens[chosen], rows, graph) != expected[chosen]).any(1).sum()):
                found.append(f"{weights}/{activations}/{wire}: {wrong} rows of {rows}{' in a graph' * graph}")
    return found


@pytest.mark.parametrize(("ranks", "dtype"), [(1, torch.float32), (2, torch.bfloat16), (3, torch.float32)])
def test_on_the_cpu(ranks, dtype):
    spec, sizes = ExpertSpec(160, 96, dtype), (1, 0, 5, 19, 45)
    assert on_ranks(ranks, lambda group: differences(group, "alltoall", spec, sizes)) == [[]] * ranks


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ranks", "transport"), [(1, "alltoall"), *((2, name) for name, one in TRANSPORTS.items() if one.deterministic)]
)
def test_on_a_gpu(ranks, transport):
    """The sizes reach the kernels for single pairs, for narrow and for wide jobs, and both of the router's ranges."""
    if ranks > 1:
        need(TRANSPORTS[transport], ranks=ranks)
    spec, sizes = ExpertSpec(2880, 416, torch.bfloat16), (1, 0, 2, 9, 30, 70, 150, 400, 1600)
    assert on_ranks(ranks, lambda group: differences(group, transport, spec, sizes), "cuda") == [[]] * ranks


@pytest.mark.gpu
def test_on_a_gpu_with_rows_shorter_than_a_stage():
    spec, sizes = ExpertSpec(96, 160, torch.bfloat16), (1, 2, 9, 70, 400, 2000)
    assert on_ranks(1, lambda group: differences(group, "alltoall", spec, sizes, MODELS[:-3]), "cuda") == [[]]
