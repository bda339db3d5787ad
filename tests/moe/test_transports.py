"""Every transport in the table, with every kind of experts, against a dense float32 layer."""

import numpy as np
import pytest
import torch

from moray.eplb.placement import initial_placement
from moray.messages.plan import StepPlan
from moray.moe.backends import EXPERTS, TRANSPORTS
from moray.moe.experts.base import ExpertSpec, ExpertWeights
from moray.moe.layer import MoeLayer
from moray.moe.routing import Router, RoutingSpec
from moray.moe.transports.base import TransportSpec
from moray.quant.tensor import QuantTensor
from tests.ranks import on_ranks

COUNT, TOP_K, INNER, CAPACITY = 8, 2, 32, 8
# Rows on the first three ranks, how many of them are real, and the experts that every token is sent to.
CASES = {
    "uneven": ((5, 2, 7), None, None),
    "idle ranks": ((0, 3, 0), None, None),
    "all to rank 0": ((3, 4, 1), None, (0, 1)),
    "all to the last rank": ((3, 0, 1), None, (6, 7)),
    "exactly one round": ((8, 1, 0), None, (2, 3)),
    "one over": ((9, 1, 0), None, (2, 3)),
    "four rounds": ((0, 25, 9), None, (2, 3)),
    "padded with NaN": ((8, 8, 8), (3, 0, 8), None),
    "after all that": ((1, 1, 1), None, None),
}


def combinations():
    for transport in TRANSPORTS.values():
        for experts in EXPERTS.values():
            for device, counts in (("cpu", (2, 3)), ("cuda", (2,))):
                for ranks in counts:
                    if device in set(transport.devices) & set(experts.devices):
                        marks = [pytest.mark.gpu] * (device == "cuda")
                        yield pytest.param(transport.name, experts.name, device, ranks, marks=marks)


def run_cases(group, transport_name, experts_name, hidden, placement):
    device, dtype = group.device, torch.bfloat16 if group.device.type == "cuda" else torch.float32
    torch.manual_seed(0)

    def normal(*shape, std=1.0):
        return (torch.randn(shape) * std).to(dtype)

    gate, up = normal(2, COUNT, INNER, hidden, std=hidden**-0.5)
    down, biases = normal(COUNT, hidden, INNER, std=INNER**-0.5), normal(COUNT, 2 * INNER + hidden)
    gate_bias, up_bias, down_bias = biases.tensor_split([INNER, 2 * INNER], 1)
    experts = EXPERTS[experts_name].load()(ExpertSpec(hidden, INNER, dtype, bias=True), placement.shape[1], device)
    for slot, e in enumerate(placement[group.rank].tolist()):
        if e >= 0:
            matrices = (QuantTensor.plain(part[e]) for part in (gate, up, down))
            experts.load(slot, ExpertWeights(*matrices, gate_bias[e], up_bias[e], down_bias[e]))
    wire = TransportSpec(hidden, TOP_K, placement.shape[1], CAPACITY, dtype)
    transport = TRANSPORTS[transport_name].load()(wire, group)

    results = {}
    for name, (rows, real, forced) in CASES.items():
        # The router reads the first columns, which hold distinct values, so rounding cannot change the choice.
        logits = torch.rand(32, group.size, COUNT).argsort(-1)[: rows[group.rank], group.rank] / 4
        logits[:, list(forced or ())] += 4
        x = normal(32, group.size, hidden)[: len(logits), group.rank].contiguous()
        x[:, :COUNT] = logits
        count = (real or rows)[group.rank]
        wide, (weights, chosen) = x[:count].float(), logits[:count].topk(TOP_K)
        inner = torch.nn.functional.silu(wide @ gate.float().mT + gate_bias[:, None])
        every = (inner * (wide @ up.float().mT + up_bias[:, None])) @ down.float().mT + down_bias[:, None]
        expected = (every[chosen, torch.arange(count)[:, None]] * weights.softmax(1)[..., None]).sum(1)

        x[count:] = torch.nan
        weight = torch.eye(COUNT, hidden, dtype=dtype, device=device)
        layer = MoeLayer(Router(RoutingSpec(COUNT, TOP_K, "topk_softmax"), weight, None, placement), experts)
        plan = StepPlan(rows[: group.size], CAPACITY, graph=real is not None)
        y = layer(x.to(device), torch.tensor(count, dtype=torch.int32, device=device), transport, plan)
        assert (y.shape, y.dtype, y.is_contiguous()) == (x.shape, dtype, True), name
        assert layer.router.load.sum() == count * TOP_K, name
        results[name] = y[:count].float().cpu(), expected
    return results


def check(results, tolerance):
    for rank, cases in enumerate(results):
        for name, (y, expected) in cases.items():
            assert ((y - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all(), f"{name}, rank {rank}"


@pytest.mark.parametrize(("transport", "experts", "device", "ranks"), list(combinations()))
def test_equals_the_dense_layer(transport, experts, device, ranks):
    if obstacles := TRANSPORTS[transport].obstacles(device, ranks, None):
        pytest.skip("; ".join(obstacles))
    placement = initial_placement(1, COUNT, ranks)[0]

    def both_widths(group):
        cases = {hidden: run_cases(group, transport, experts, hidden, placement) for hidden in (96, 2880)}
        return {f"{name} at {hidden}": pair for hidden, found in cases.items() for name, pair in found.items()}

    check(on_ranks(ranks, both_widths, device), 0.02 if device == "cuda" else 1e-5)


@pytest.mark.parametrize("transport", ["naive", "alltoall"])
def test_any_table_with_replicas_and_holes_gives_each_contribution_once(transport):
    placement = np.array([[7, -1, 0, 3, 2], [0, 5, -1, -1, 2], [-1, 6, 4, 1, 0]])
    check(on_ranks(3, lambda group: run_cases(group, transport, "torch", 96, placement)), 1e-5)
