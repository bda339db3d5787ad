"""The time of a transport's dispatch and combine at DeepSeek-V3's shape, with no experts between them."""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from moray.comm.group import Group
from moray.doctor.conformance import Graphs
from moray.errors import MorayError
from moray.kernels.operands import ceil_div
from moray.messages.plan import StepPlan
from moray.moe.backends import BATCH_BYTES
from moray.moe.entries import TransportBackend
from moray.moe.transports.base import BatchLayout, Transport, TransportSpec
from moray.moe.transports.probe import is_right, multiply, sample
from moray.quant.tensor import Format

HIDDEN, EXPERTS, TOP_K = 7168, 256, 8
TOKENS = {"cuda": {"decode": 128, "prefill": 4096}, "cpu": {"decode": 16, "prefill": 512}}  # on each rank
MOST_TRIPS, BUDGET_SECONDS = 100, 0.3  # for each figure


class RoundTripTime(NamedTuple):
    step: str
    tokens: int
    rounds: int
    graph: bool
    trips: int
    microseconds: float
    """The mean of the trips, on the slowest rank."""


def timed_wire(backend: TransportBackend, ranks: int, device: str, timeout: float) -> TransportSpec:
    """A prefill step goes in rounds where the transport's buffers, or one batch, would be too large."""
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    format = Format.FP8_GROUP if device == "cuda" else Format.PLAIN
    slots = ceil_div(EXPERTS, ranks)
    layout = backend.layouts[0]
    # `fan_in` is the rows of a batch for each token that a rank sends.
    if layout is BatchLayout.EXPERT_MAJOR:
        fan_in = ranks * slots
    elif backend.waits:  # it knows the counts, so it needs no spare room
        fan_in = min(ranks, TOP_K)
    else:
        fan_in = ranks
    capacity = min(backend.round_tokens, default=TOKENS[device]["prefill"])
    while capacity > 1 and capacity * fan_in * HIDDEN * dtype.itemsize > BATCH_BYTES:
        capacity //= 2
    return TransportSpec(HIDDEN, TOP_K, slots, capacity, dtype, format, layout, backend.small_steps, timeout)


def time_transport(
    transport: Transport, wire: TransportSpec, group: Group, graphs: Callable[[], Graphs], *, capturable: bool
) -> Iterator[RoundTripTime]:
    """Collective. Unless the transport is `capturable`, only its small steps are."""
    for step, tokens in TOKENS[group.device.type].items():
        rows = min(tokens, wire.capacity)
        # In a graph, a batch has room for every rank's tokens.
        fits = group.size * rows * wire.hidden * wire.dtype.itemsize <= BATCH_BYTES
        in_graph = group.device.type == "cuda" and fits and (capturable or rows <= wire.small_steps)
        for graph in (False, True) if in_graph else (False,):
            plan = StepPlan((rows,) * group.size, wire.capacity, graph=graph)
            rounds = tokens // rows
            trip = _checked_trip(transport, wire, group, plan, rounds)
            trips, microseconds = _measure(graphs().capture(trip) if graph else trip, group)
            transport.check()
            yield RoundTripTime(step, tokens, rounds, graph, trips, microseconds)


def _checked_trip(
    transport: Transport, wire: TransportSpec, group: Group, plan: StepPlan, rounds: int
) -> Callable[[], Tensor]:
    """One round is checked here. The function sends its tokens and its results again, in every round."""
    x, routes = sample(wire, group.rank, group.size, plan.rows[group.rank], group.device)
    batch, handle = transport.dispatch(x, routes, plan)()
    results = multiply(batch, wire, group.rank)
    if not is_right(transport.combine(results, handle)(), x, routes, wire):
        raise MorayError(f"{len(x)} {wire.format} tokens of {wire.hidden} values came back wrong")

    def trip() -> Tensor:
        for _ in range(rounds):
            _, handle = transport.dispatch(x, routes, plan)()
            out = transport.combine(results, handle)()
        return out

    return trip


def _measure(trip: Callable[[], Tensor], group: Group) -> tuple[int, float]:
    def nanoseconds(trips: int) -> int:
        """The same on every rank."""
        group.share([0])
        began = time.perf_counter_ns()
        for _ in range(trips):
            trip()
        if group.device.type == "cuda":
            torch.cuda.synchronize()
        return max(taken for (taken,) in group.share([time.perf_counter_ns() - began]))

    trips = min(max(int(BUDGET_SECONDS * 1e9 / nanoseconds(1)), 2), MOST_TRIPS)
    return trips, round(nanoseconds(trips) / trips / 1e3, 1)
