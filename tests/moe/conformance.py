"""One rank's part in the conformance suite: a layer over a transport, against a dense float32 layer."""

from dataclasses import replace

import torch

from moray.comm.replica import Alone
from moray.engine.graphs import GraphPool
from moray.messages.plan import StepPlan
from moray.moe.experts.base import ExpertWeights
from moray.moe.layer import MoeLayer
from moray.moe.routing import Router, RoutingSpec
from moray.moe.transports.base import TransportSpec
from moray.quant.quantise import quantise
from moray.quant.tensor import Format

COUNT, TOP_K, CAPACITY, SCALE = 8, 2, 8, 0.03
# Rows on the first four ranks, how many of them are real, and the experts that every token is sent to.
CASES = {
    "uneven": ((5, 2, 7, 1), None, None),
    "idle ranks": ((0, 3, 0, 0), None, None),
    "all to rank 0": ((3, 4, 1, 2), None, (0, 1)),
    "all to the last rank": ((3, 0, 1, 0), None, (6, 7)),
    "exactly one round": ((8, 1, 0, 8), None, (2, 3)),
    "one over": ((9, 1, 0, 0), None, (2, 3)),
    "four rounds": ((0, 25, 9, 1), None, (2, 3)),
    "a graph, padded with NaN": ((4, 4, 4, 4), (3, 0, 4, 1), None),
    "a larger graph": ((8, 8, 8, 8), (0, 7, 0, 0), None),
    "after all that": ((1, 1, 1, 1), None, None),
}
ACTIVATION_ERRORS = {Format.PLAIN: 0, Format.FP8_GROUP: 0.1, Format.MXFP8: 0.1, Format.NVFP4: 0.4}


def poison_new_tensors():
    """From now on, memory that this process has not written holds NaN, or -1."""

    def poisoned(allocate):
        def call(*arguments, **keywords):
            tensor = allocate(*arguments, **keywords)
            if tensor.is_contiguous() and tensor.numel():
                tensor.view(-1).view(torch.uint8).fill_(255)
            return tensor

        return call

    for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
        setattr(owner, name, poisoned(getattr(owner, name)))


def wire_for(spec, placement, **fields):
    return TransportSpec(spec.hidden, TOP_K, placement.shape[1], CAPACITY, spec.dtype, timeout=20, **fields)


class Model:
    def __init__(self, group, backend, spec, placement, replica=None):
        self.replica = replica or Alone()
        self.group, self.spec, self.placement, self.capturable = group, spec, placement, backend.capturable(group.size)
        torch.manual_seed(0)
        shapes = ((spec.inner, spec.hidden), (spec.inner, spec.hidden), (spec.hidden, spec.inner))
        self.matrices = [quantise(self.normal(COUNT, *shape, std=shape[1] ** -0.5), spec.weights) for shape in shapes]
        self.biases = [self.normal(COUNT, rows) * spec.bias for rows, _ in shapes]
        self.shared = self.normal(spec.hidden, std=0.25)
        self.experts = backend.load()(spec, placement.shape[1], group.device)
        for slot, expert in enumerate(placement[group.rank].tolist()):
            if expert >= 0:
                biases = [bias[expert] for bias in self.biases if spec.bias]
                self.experts.load(slot, ExpertWeights(*(matrix.select(expert) for matrix in self.matrices), *biases))
        self.matrices = [matrix.dequantise() for matrix in self.matrices]

    def normal(self, *shape, std=1.0):
        return (torch.randn(shape) * std).to(self.spec.dtype)

    def dense(self, x, wire):
        """Tokens are rounded to the wire's format, so even NVFP4 leaves no room for a wrong scale."""
        fixed = torch.tensor(SCALE) if wire.format in (Format.FP8_TENSOR, Format.NVFP4) else None
        rounded, (weights, chosen) = quantise(x, wire.format, fixed).dequantise(), x[:, :COUNT].float().topk(TOP_K)
        gate, up = (rounded @ self.matrices[i].mT + self.biases[i][:, None] for i in (0, 1))
        every = (torch.nn.functional.silu(gate) * up) @ self.matrices[2].mT + self.biases[2][:, None]
        routed = (every[chosen, torch.arange(len(x))[:, None]] * weights.softmax(1)[..., None]).sum(1)
        return 2.5 * routed + x.float() * self.shared

    def run(self, transport, wire, cases=CASES):
        """The faults found. Replica 1's tokens are far smaller than the others', so a scale that strays shows.

        As in the decoder, a replica's rows are padded and split among its ranks, and gathered again afterwards.
        """
        replica, parts = self.replica, self.replica.size
        mine, replicas = self.group.rank // parts, self.group.size // parts
        group, spec, device, faults = self.group, self.spec, self.group.device, []
        tolerance = (1e-5 if spec.dtype == torch.float32 else 0.02) + ACTIVATION_ERRORS[spec.activations]
        weight = torch.eye(COUNT, spec.hidden, dtype=spec.dtype, device=device)
        for name in cases:
            rows, real, forced = CASES[name]
            # The router reads the first columns, which hold distinct values, so rounding cannot change the choice.
            shares = [-(-length // parts) for length in rows[:replicas]]
            logits = torch.rand(32, replicas, COUNT).argsort(-1)[: shares[mine] * parts, mine] / 4
            logits[:, list(forced or ())] += 4
            x = self.normal(32, replicas, spec.hidden)[: len(logits), mine] * (0.125 if mine == 1 else 1)
            x[:, :COUNT] = logits
            count = (real or rows)[mine]
            own = min(max(count - replica.index * shares[mine], 0), shares[mine])
            expected = self.dense(x[:count], wire)
            x[count:] = torch.nan

            router = Router(RoutingSpec(COUNT, TOP_K, "topk_softmax", scale=2.5), weight, None, self.placement)
            layer = MoeLayer(router, self.experts, torch.tensor(SCALE, device=device))
            plan = StepPlan(tuple(share for share in shares for _ in range(parts)), CAPACITY, graph=real is not None)
            x = x.to(device)
            y = self.step(layer, replica.own_rows(x) if len(x) else x, own, transport, plan)
            y = replica.gather(y) if len(y) else y
            transport.check()
            assert (y.shape, y.dtype, y.is_contiguous()) == (x.shape, spec.dtype, True), name
            errors = (y[:count].float().cpu() - expected).norm(dim=1) / expected.norm(dim=1)
            if not (errors <= tolerance).all() or router.load.sum() != own * TOP_K:
                faults.append(f"{name}, rank {group.rank}, {wire.format} at {spec.hidden}, {spec.weights}: {errors}")
        return faults

    def step(self, layer, x, count, transport, plan):
        real = torch.tensor(count, dtype=torch.int32, device=x.device)
        shared = self.shared.to(x.device).mul
        if not (plan.graph and x.is_cuda and self.capturable):
            return layer(x, real, transport, plan, shared)
        given, rows = torch.ones_like(x), torch.zeros_like(real)
        replay = GraphPool().capture(lambda: layer(given, rows, transport, plan, shared))
        rows.fill_(len(x)), replay()
        given.copy_(x), rows.copy_(real), layer.router.load.zero_()
        return replay().clone()


def expert_specs(backend, spec):
    """One for each pair of formats that a back end lists."""
    pairs = backend.formats or [(Format.PLAIN, Format.PLAIN), (Format.FP8_BLOCK, Format.FP8_GROUP)]
    bias = not backend.plain_swiglu
    return [replace(spec, weights=w, activations=a, bias=bias and w is not Format.FP8_BLOCK) for w, a in pairs]
