"""The start-up check of a transport: one round trip whose right answer each rank can work out alone."""

import torch
from torch import Tensor

from moray.comm.group import Group
from moray.errors import MorayError
from moray.messages.plan import StepPlan
from moray.moe.batch import Batch, ExpertMajor, Routes
from moray.moe.transports.base import Transport, TransportSpec
from moray.moe.transports.wire import Wire
from moray.quant.tensor import Format, QuantTensor

TOKENS = 5


def probe(transport: Transport, spec: TransportSpec, group: Group) -> None:
    """Collective; raises on every rank if any gets a wrong answer."""
    sizes = {min(TOKENS, spec.capacity), min(spec.small_steps + 1, spec.capacity)}  # one for each of two transports
    right = [_round_trip(transport, spec, group, tokens) for tokens in sorted(sizes, reverse=True)]
    if wrong := [rank for rank, (passed,) in enumerate(group.share([all(right)])) if not passed]:
        raise MorayError(f"{spec.format} tokens came back wrong on ranks {wrong}")


def sample(spec: TransportSpec, rank: int, ranks: int, tokens: int, device: torch.device) -> tuple[Tensor, Routes]:
    """Seeded tokens, spread evenly over the slots."""
    generator = torch.Generator().manual_seed(rank)
    x = torch.randn(tokens, spec.hidden, generator=generator).to(device, spec.dtype)
    weights, slots = torch.rand(tokens, ranks * spec.slots, generator=generator).topk(spec.top_k)
    return x, Routes(slots.to(device, torch.int32), weights.to(device))


def multiply(batch: Batch, spec: TransportSpec, rank: int) -> Tensor:
    """Experts that multiply a token by a number which tells their slot. Only rows in use are read."""
    x, first = batch.x, rank * spec.slots
    if not isinstance(batch, ExpertMajor):
        factors = torch.where(batch.slots < 0, 0, _factor(first + batch.slots) * batch.weights).sum(1, keepdim=True)
        return torch.where(factors == 0, 0, x.dequantise() * factors).to(spec.dtype)
    y = torch.empty(x.shape, dtype=spec.dtype, device=x.codes.device)
    used = int(batch.counts.max())
    rows = QuantTensor(x.format, *(part[:, :used] if part.dim() == 3 else part for part in x.parts))
    for slot in batch.counts.nonzero().flatten().tolist():
        one = QuantTensor(x.format, *(part[slot] if part.dim() == 3 else part for part in rows.parts))
        y[slot, :used] = one.dequantise() * _factor(torch.tensor(first + slot))
    return y


def is_right(out: Tensor, x: Tensor, routes: Routes, spec: TransportSpec) -> bool:
    """A library's own quantiser may break ties differently, which costs more the coarser the format is."""
    wire = Wire(spec, x.device)
    factors = (_factor(routes.slots) * routes.weights).sum(1, keepdim=True)
    expected = wire.assemble(wire.encode(x, None), None).dequantise() * factors
    tolerance = 0.05 if spec.format is Format.NVFP4 else 0.015
    return bool(((out - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all())


def _factor(slots: Tensor) -> Tensor:
    return 1 + slots % 7 * 0.75


def _round_trip(transport: Transport, spec: TransportSpec, group: Group, tokens: int) -> bool:
    x, routes = sample(spec, group.rank, group.size, tokens, group.device)
    batch, handle = transport.dispatch(x, routes, StepPlan((tokens,) * group.size, spec.capacity))()
    right = is_right(transport.combine(multiply(batch, spec, group.rank), handle)(), x, routes, spec)
    transport.check()
    return right
