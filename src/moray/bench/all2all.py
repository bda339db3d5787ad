"""The cost of a transport's own kernels: dispatch and combine with no experts between them, on one GPU.

No byte crosses a link, so this says nothing of a network. Each round trip is checked before it is timed.
"""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from moray.bench.ceilings import seconds
from moray.comm.group import Group
from moray.doctor.facts import local_hardware
from moray.errors import MorayError
from moray.messages.plan import StepPlan
from moray.moe.batch import Routes
from moray.moe.table import DISPATCH_FORMATS, TRANSPORTS
from moray.moe.transports.base import BatchLayout, Transport, TransportSpec
from moray.moe.transports.nvshmem import PeerMemory
from moray.moe.transports.probe import is_right, multiply, sample
from moray.quant.tensor import Format, check_width

TRIPS = 20  # in each graph
REPLAYS = 15
OURS, PEER = "nvshmem", "deepep_low_latency"
Rows = dict[str, list[float]]


class All2allWorkload(NamedTuple):
    hidden: int
    experts: int
    top_k: int
    dispatch_format: str
    tokens: tuple[int, ...]

    def spec(self, ranks: int) -> TransportSpec:
        shape = (self.hidden, self.top_k, self.experts // ranks, max(self.tokens), torch.bfloat16)
        return TransportSpec(*shape, DISPATCH_FORMATS[self.dispatch_format], BatchLayout.EXPERT_MAJOR, timeout=5)


def bench_all2all(work: All2allWorkload, streams: int) -> dict[str, Any]:
    spec = work.spec(1)
    check_width(spec.format, work.hidden)
    if not torch.cuda.is_available():
        raise MorayError("this benchmark needs a GPU, and torch sees none on this machine")
    rows: Rows = {}
    left_out = {}
    # A process can start NVSHMEM only once, so each library gets its own.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    for name in (OURS, PEER):
        backend = TRANSPORTS[name]
        obstacles = backend.obstacles(local_hardware("cuda", 1)) + backend.limits(work.hidden, work.top_k)
        if spec.format not in backend.formats:
            obstacles.append(f"it does not carry {work.dispatch_format}")
        try:
            if obstacles:
                raise _Unfit("; ".join(obstacles))
            with ProcessPoolExecutor(1, context) as pool:
                rows |= pool.submit(_measure, name, work, streams).result()
        except _Unfit as reason:
            left_out[name] = str(reason)
        except BrokenProcessPool:
            raise MorayError(f"the process that timed {name} died") from None
    if not rows:
        raise MorayError("; ".join(f"{name} cannot run: {why}" for name, why in left_out.items()))
    ratio = None
    if not left_out:
        peers = zip(*(times for name, times in rows.items() if name.startswith(PEER)), strict=True)
        ratio = [ours / min(theirs) for ours, theirs in zip(rows[OURS], peers, strict=True)]
    facts = {"device": torch.cuda.get_device_name(), "microseconds": rows, "ratio": ratio, "left_out": left_out}
    return work._asdict() | facts


class _Unfit(Exception):
    """A transport cannot run this workload here."""


@torch.inference_mode()
def _measure(name: str, work: All2allWorkload, streams: int) -> Rows:
    os.dup2(2, 1)  # the libraries print, and the standard output is for the result
    device, spec = torch.device("cuda", 0), work.spec(1)
    if reason := TRANSPORTS[name].lacks(spec.format):
        raise _Unfit(reason)
    transport = TRANSPORTS[name].load()(spec, Group(dist.HashStore(), 0, 1, device, 60))
    rows = {name: [_time([transport], spec, tokens, _round_trip) for tokens in work.tokens]}
    if name == PEER and spec.hidden == transport.shape[1] and spec.format is not Format.NVFP4:
        rows[f"{name}, library calls only"] = [_time([transport], spec, tokens, _bare) for tokens in work.tokens]
    if name == OURS and streams > 1:
        spec = work.spec(streams)
        heaps = torch.zeros(streams, PeerMemory.heap_bytes(spec, streams, device), dtype=torch.uint8, device=device)
        ranks = [PeerMemory(spec, rank, heaps.unbind(), sharers=streams) for rank in range(streams)]
        rows[f"{name}, {streams} ranks as streams"] = [_time(ranks, spec, n, _round_trip) for n in work.tokens]
    return rows


def _round_trip(transport: Transport, x: Tensor, routes: Routes, plan: StepPlan, y: Tensor) -> None:
    transport.combine(y, transport.dispatch(x, routes, plan)()[1])()


def _bare(transport: Any, x: Tensor, routes: Routes, plan: StepPlan, y: Tensor) -> None:
    """DeepEP at its best: one kernel each way, and none of the adapter's conversions."""
    tokens, _, slots = transport.shape
    fp8 = transport.spec.format is not Format.PLAIN
    layout = transport.buffer.low_latency_dispatch(x, routes.slots, tokens, slots, use_fp8=fp8)[2]
    transport.buffer.low_latency_combine(y, routes.slots, routes.weights, layout)


def _time(ranks: Sequence[Any], spec: TransportSpec, tokens: int, trip: Callable[..., None]) -> float:
    """The median microseconds of a round trip, each rank replaying its graph on a stream of its own."""
    plan = StepPlan((tokens,) * len(ranks), spec.capacity, graph=True)
    inputs = [sample(spec, rank, len(ranks), tokens, torch.device("cuda", 0)) for rank in range(len(ranks))]
    receives = [transport.dispatch(*given, plan) for transport, given in zip(ranks, inputs, strict=True)]
    batches = [receive() for receive in receives]
    results = [multiply(batch, spec, rank) for rank, (batch, _) in enumerate(batches)]
    sums = [transport.combine(y, handle) for transport, y, (_, handle) in zip(ranks, results, batches, strict=True)]
    if not all(is_right(receive(), *given, spec) for receive, given in zip(sums, inputs, strict=True)):
        raise MorayError(f"{type(ranks[0]).__name__} gave a wrong result for {tokens} tokens")

    graphs = []
    for transport, (x, routes), y in zip(ranks, inputs, results, strict=True):
        given = routes
        if trip is _bare:
            from moray.moe.transports.deepep import ID_TYPE

            given = Routes(routes.slots.to(ID_TYPE), routes.weights)
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.cuda.graph(graph, stream=stream):
            for _ in range(TRIPS):
                trip(transport, x, given, plan, y)
        graphs.append((graph, stream, given))

    def replay() -> None:
        main = torch.cuda.current_stream()
        for graph, stream, _ in graphs:
            stream.wait_stream(main)
            with torch.cuda.stream(stream):
                graph.replay()
        for _, stream, _ in graphs:
            main.wait_stream(stream)

    timed = partial(seconds, replay, before=replay)  # the first replay hides the second's launch
    times = []
    for _ in range(REPLAYS):
        times.append(timed())
        for transport in ranks:
            transport.check()
    return median(times) / TRIPS * 1e6
