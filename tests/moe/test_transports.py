"""The conformance suite: every transport in the table, in every layout and wire format, with every kind of experts."""

import platform
import shutil
import subprocess
import threading
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from moray.comm.group import PeerLost
from moray.comm.tensor_parallel import TensorParallel
from moray.doctor.conformance import CASES, CheckedLayer, layouts_to_check, poisoned_memory, wire_for
from moray.doctor.transport_job import checked_placement
from moray.engine.runner.graphs import GraphPool
from moray.engine.runner.microbatch import halve
from moray.engine.runner.step_planner import StepPlanner
from moray.eplb.placement import initial_placement
from moray.errors import MorayError
from moray.kernels.nvcc import SOURCES
from moray.messages.plan import StepPlan, Vote
from moray.moe.backends import MoeChoice
from moray.moe.experts.base import ExpertSpec
from moray.moe.layer import MoeLayer, take_turns
from moray.moe.table import DEEPEP_BY_STEP, EXPERTS, LOCAL, TRANSPORTS
from moray.moe.transports.base import BatchLayout, TransportSpec
from moray.moe.transports.local import Local
from moray.moe.transports.probe import is_right, multiply, probe, sample
from moray.moe.transports.wire import WIRE_FORMATS, Wire, as_bytes
from moray.quant.quantise import quantise
from moray.quant.tensor import FP8, Format
from tests.hardware import need
from tests.moe.expert_specs import expert_specs
from tests.moe.standins import deepep, flashinfer, ipc, nvshmem, pplx
from tests.ranks import on_ranks

ALL = TRANSPORTS | {"deepep_by_step": DEEPEP_BY_STEP}
WAYS = [(name, layout) for name, one in ALL.items() for layout in layouts_to_check(one)]
COUNT = 8
FEW_CASES = ["uneven", "idle ranks", "a graph, padded with NaN"]
HOLES = np.array([[7, -1, 0, 3, 2], [0, 5, -1, -1, 2], [-1, 6, 4, 1, 0]])


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """A function that gives a rank's process the stand-ins, and our kernels built for the CPU."""
    if platform.machine() != "x86_64" or not shutil.which("g++") or torch.cuda.is_available():
        pytest.skip("the stand-ins are for x86-64 machines with g++ and no GPU")
    folder = tmp_path_factory.mktemp("standins")
    flags = ["-std=c++20", "-O1", "-w", "-fno-strict-aliasing", "-fcf-protection=none", "-shared", "-fPIC", "-xc++"]
    include = f"-I{Path(__file__).parents[1]}/kernels/emulation"
    subprocess.run(
        ["g++", *flags, include, f"-I{SOURCES}", SOURCES / "moe/exchange.cu", "-o", folder / "exchange.so"], check=True
    )

    def install(deepep_build=deepep.WITH_NVFP4, unreachable=()):
        deepep.install(deepep_build), pplx.install(), flashinfer.install(), nvshmem.install(folder, unreachable)
        nvshmem.emulate_kernels(str(folder / "exchange.so"))
        return ipc.install(folder)

    return install


def delivered(name, layout):
    return set(BatchLayout) if ALL[name].is_pair and layout is BatchLayout.TOKEN_MAJOR else {layout}


@poisoned_memory()
def conform(group, way, kinds, placement, widths, tp_group=None):
    """Every case at the first width with the first experts, and a few of them otherwise."""
    backend, layout, faults, runs = ALL[way[0]], way[1], [], 0
    dtype = torch.float32 if group.device.type == "cpu" and "cpu" in backend.devices else torch.bfloat16
    layouts = delivered(*way)
    for hidden in widths:
        models = [
            CheckedLayer(group, kind, spec, placement, GraphPool, tp_group)
            for kind in map(EXPERTS.get, kinds)
            if layouts <= set(kind.layouts) and (kind.name in ("torch", "moray") or hidden == widths[0])
            for spec in expert_specs(kind, ExpertSpec(hidden, 64, torch.bfloat16 if kind.library else dtype))
            if spec.weights is Format.PLAIN or hidden == widths[0]
        ]
        for format in backend.formats:
            if backend.lacks(format) or (hidden % 32 and format not in (Format.PLAIN, *FP8)):
                continue
            transports = {}
            for model in models:
                wire = wire_for(backend, model.spec, placement.shape[1], format, layout, timeout=20)
                if wire not in transports:
                    transports[wire] = backend.load()(wire, group)
                    probe(transports[wire], wire, group)
                every = model is models[0] and hidden == widths[0]
                cases, capturable = CASES if every else FEW_CASES, backend.capturable(group.size)
                found = model.check(transports[wire], wire, cases, capturable=capturable)
                faults += [f"{model.spec.weights} experts at {hidden}, {fault}" for fault in found]
                runs += 1
    assert runs
    return faults


@pytest.mark.parametrize(("dp_size", "tp_size"), [(2, 1), (3, 1), (4, 1), (2, 2)])
def test_the_collectives_on_the_cpu(dp_size, tp_size):
    ranks = dp_size * tp_size
    ways = [way for way in WAYS if "cpu" in ALL[way[0]].devices]
    placement = HOLES if ranks == 3 else initial_placement(1, COUNT, ranks)[0]
    widths = (96, 2880, 100) if ranks == 2 else (96,)

    def main(group):
        tp_group = TensorParallel(group, tp_size) if tp_size > 1 else None
        return [fault for way in ways for fault in conform(group, way, ["torch"], placement, widths, tp_group)]

    assert on_ranks(ranks, main) == [[]] * ranks


@pytest.mark.parametrize(("name", "layout"), WAYS)
def test_libraries_through_their_stand_ins(stand_ins, name, layout):
    ranks = 3 if name in ("nvshmem", "pplx", "deepep_low_latency") else 2
    placement = HOLES if ranks == 3 else initial_placement(1, COUNT, ranks)[0]
    libraries = [kind for kind in EXPERTS if kind.startswith("flashinfer")]
    kinds, widths = (libraries, (96,)) if "cpu" in ALL[name].devices else (["torch", *libraries], (96, 2880, 100))
    assert (
        on_ranks(ranks, lambda group: stand_ins() or conform(group, (name, layout), kinds, placement, widths))
        == [[]] * ranks
    )


@pytest.mark.gpu
@pytest.mark.parametrize("kind", EXPERTS)
@pytest.mark.parametrize(("name", "layout"), WAYS)
def test_two_processes_on_a_gpu(name, layout, kind):
    for backend in (ALL[name], EXPERTS[kind]):
        need(backend)
    if not delivered(name, layout) <= set(EXPERTS[kind].layouts):
        pytest.skip("they share no layout")
    placement = np.array([[7, -1, 0, 3, 2, 5], [0, 6, 4, -1, 2, 1]])
    assert on_ranks(2, lambda group: conform(group, (name, layout), [kind], placement, (2880, 96)), "cuda") == [[], []]


@pytest.mark.parametrize("layout", BatchLayout)
def test_a_group_of_one(layout):
    def main(group):
        placement, faults = initial_placement(1, COUNT, 1)[0], []
        model = CheckedLayer(
            group, EXPERTS["torch"], ExpertSpec(96, 64, torch.float32, bias=True), placement, GraphPool
        )
        for format in WIRE_FORMATS:
            wire = wire_for(LOCAL, model.spec, COUNT, format, layout, timeout=20)
            faults += model.check(Local(Wire(wire, group.device)), wire, ["uneven", "one over", "a larger graph"])
        return faults

    assert on_ranks(1, lambda group: poisoned_memory()(main)(group)) == [[]]


def test_deepep_builds_without_nvfp4_take_the_same_calls(stand_ins):
    def main(group):
        stand_ins(deepep.WITHOUT_NVFP4)
        assert "has no NVFP4 dispatch" in DEEPEP_BY_STEP.lacks(Format.NVFP4)
        return conform(
            group, ("deepep_by_step", BatchLayout.TOKEN_MAJOR), ["torch"], initial_placement(1, COUNT, 2)[0], (96,)
        )

    assert on_ranks(2, main) == [[], []]


def test_the_largest_rank_decides_which_of_deepeps_kernels_all_use(stand_ins):
    def main(group):
        stand_ins()
        spec = TransportSpec(64, 2, 4, 600, torch.bfloat16, small_steps=512)
        transport = DEEPEP_BY_STEP.load()(spec, group)
        for rows in ((1, 0), (513, 1), (0, 512), (0, 600)):
            x, routes = sample(spec, group.rank, 2, rows[group.rank], group.device)
            batch, handle = transport.dispatch(x, routes, StepPlan(rows, 600))()
            transport.combine(multiply(batch, spec, group.rank), handle)()
        return transport.buffer.calls

    assert on_ranks(2, main) == [["low latency", "high throughput"] * 2] * 2


def exchange(transport, spec, group, plan):
    """A layer's rounds, in which each expert multiplies its tokens. It ends with whether the results are right."""
    x, routes = sample(spec, group.rank, group.size, plan.rows[group.rank], group.device)
    layer = MoeLayer(None, SimpleNamespace(forward=lambda batch: multiply(batch, spec, group.rank)))
    return is_right((yield from layer.exchange(x, routes, transport, plan)), x, routes, spec)


def test_deepep_changes_mode_between_steps_only_and_between_nodes_then_cleans_its_buffer(stand_ins):
    def main(group):
        stand_ins()
        spec = TransportSpec(64, 2, 1, 8, torch.bfloat16, Format.FP8_GROUP, small_steps=5)
        transport = DEEPEP_BY_STEP.load()(spec, group)
        for most in (9, 9, 5, 6):  # the second round of 9 has one row
            assert take_turns([exchange(transport, spec, group, StepPlan((most, *[1] * 15), 8))]) == [True]
        transport.before_replay(), transport.before_replay()
        return transport.buffer.calls, transport.buffer.queues

    calls = [*["high throughput"] * 4, "clean", "low latency", "high throughput", "clean"]
    assert on_ranks(16, main) == [(calls, 20)] * 16


def test_two_micro_batches_share_deepeps_buffer_in_one_mode(stand_ins):
    def main(group):
        stand_ins()
        spec = TransportSpec(64, 2, 4, 8, torch.bfloat16, small_steps=5)
        transport = DEEPEP_BY_STEP.load()(spec, group)
        for most in (10, 11):  # the halves of 11 lie on both sides of `small_steps`
            halves = halve(StepPlan((most, 3), 8))
            assert take_turns([exchange(transport, spec, group, half) for half in halves]) == [True, True]
        return transport.buffer.calls

    assert on_ranks(2, main) == [["low latency"] * 2 + ["high throughput"] * 2] * 2


@pytest.mark.parametrize(
    ("name", "layout"), [way for way in WAYS if way[0] in ("alltoall", "nvshmem", "deepep_by_step")]
)
def test_a_rank_may_fill_the_room_that_the_others_leave_in_a_round(stand_ins, name, layout):
    def main(group):
        stand_ins()
        spec = TransportSpec(64, 2, 4, 4, torch.bfloat16, layout=layout, small_steps=2, peak_capacity=12)
        votes = [Vote(0, tokens, decoding=False) for tokens in (1, 21, 0)]
        plan = StepPlanner(3, spec.capacity, spec.peak_capacity).plan(votes)
        return plan.rounds, take_turns([exchange(ALL[name].load()(spec, group), spec, group, plan)])

    assert on_ranks(3, main) == [(2, [True])] * 3


def test_the_check_takes_a_group_of_two_nodes(stand_ins):
    """There a graph cannot hold DeepEP's high-throughput mode."""

    def main(group):
        stand_ins()
        spec, placement = ExpertSpec(96, 64, torch.bfloat16, bias=True), checked_placement(16)
        wire = wire_for(DEEPEP_BY_STEP, spec, placement.shape[1], Format.FP8_GROUP, BatchLayout.TOKEN_MAJOR, timeout=20)
        layer = CheckedLayer(group, EXPERTS["torch"], spec, placement, GraphPool)
        with poisoned_memory():
            return layer.check(DEEPEP_BY_STEP.load()(wire, group), wire, capturable=DEEPEP_BY_STEP.capturable(16))

    assert on_ranks(16, main) == [[]] * 16


def test_pplx_goes_over_nvshmem_between_nodes(stand_ins):
    def main(group):
        import socket

        stand_ins()
        spec, kinds = TransportSpec(64, 2, 4, 8, torch.bfloat16, Format.FP8_ROW), []
        for host in ("node", f"node{group.rank}"):
            socket.gethostname = lambda host=host: host
            probe(transport := TRANSPORTS["pplx"].load()(spec, group), spec, group)
            kinds.append(transport.kernels.kind)
        return kinds

    assert on_ranks(2, main) == [["intranode", "internode"]] * 2


def test_a_transport_that_is_wrong_on_one_rank_fails_its_check_on_all():
    def main(group):
        spec = TransportSpec(64, 2, 4, 8, torch.float32)
        transport = TRANSPORTS["naive"].load()(spec, group)
        combine = transport.combine
        transport.combine = lambda y, handle: lambda: combine(y, handle)() * (1 + 0.05 * group.rank)
        with pytest.raises(MorayError, match=r"came back wrong on ranks \[1\]"):
            probe(transport, spec, group)

    on_ranks(2, main)


def test_a_library_is_connected_only_if_it_passes_its_check(stand_ins):
    def main(group):
        stand_ins(deepep.WITHOUT_NVFP4)
        wire, kind = TransportSpec(64, 2, 4, 8, torch.bfloat16, layout=BatchLayout.EXPERT_MAJOR), TRANSPORTS["pplx"]
        choice = MoeChoice(kind, EXPERTS["torch"], ExpertSpec(64, 64, torch.bfloat16), wire.format, wire.layout, 2)
        probe(choice.connect(wire, group), wire, group)
        with pytest.raises(MorayError, match="has no NVFP4 dispatch"):
            replace(choice, transport=DEEPEP_BY_STEP).connect(replace(wire, format=Format.NVFP4), group)
        combine = kind.load().combine
        kind.load().combine = lambda self, y, handle: combine(self, y * (1 + group.rank), handle)
        with pytest.raises(MorayError, match="came back wrong"):
            choice.connect(wire, group)

    on_ranks(2, main)


def test_nvshmem_refuses_ranks_that_cannot_map_each_other(stand_ins):
    def main(group):
        stand_ins(unreachable=[1])
        with pytest.raises(MorayError, match="can map each other's memory"):
            TRANSPORTS["nvshmem"].load()(TransportSpec(64, 2, 4, 8, torch.bfloat16), group)

    on_ranks(2, main)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def with_peers(request):
    """Runs `function(make, device)` in a new process. `make(spec, ranks)` gives all of a group's transports."""
    install = request.getfixturevalue("stand_ins") if request.param == "cpu" else lambda: None
    if request.param == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")

    def run(function):
        def main(group):
            install()
            from moray.moe.transports.nvshmem import PeerMemory

            def make(spec, ranks):
                size = PeerMemory.heap_bytes(spec, ranks, group.device)
                heaps = torch.zeros(ranks, size, dtype=torch.uint8, device=group.device).unbind()
                return [PeerMemory(spec, rank, heaps) for rank in range(ranks)]

            with poisoned_memory():
                function(make, group.device)

        on_ranks(1, main, request.param)

    return run


def test_nvshmem_quantises_to_the_bits_of_the_torch_quantiser(with_peers):
    def main(make, device):
        for format in WIRE_FORMATS:
            for hidden in (96, 8352, *[50] * (format in FP8)):
                spec = TransportSpec(hidden, 1, 6, 6, torch.bfloat16, format, BatchLayout.EXPERT_MAJOR)
                x, routes = sample(spec, 0, 1, 6, device)
                x *= torch.logspace(-3, 2, hidden, device=device)
                x[0], x[1], x[2, ::7], x[3, 5], x[4, 9] = 0, 1e-38, torch.finfo(x.dtype).max, 1e4, torch.inf
                routes.slots[:, 0] = torch.arange(6)
                (transport,), scale = make(spec, 1), torch.tensor(0.07, device=device)
                batch, _ = transport.dispatch(x, routes, StepPlan((6,), 6), scale)()
                expected = quantise(
                    x.cpu(), format, scale.cpu() if format in (Format.FP8_TENSOR, Format.NVFP4) else None
                )
                for got, part in zip(batch.x.parts, expected.parts, strict=True):
                    got = got[:, 0] if got.dim() == 3 else got
                    assert torch.equal(as_bytes(got).cpu(), as_bytes(part)), (format, hidden)

    with_peers(main)


def test_nvshmem_puts_the_rows_that_arrive_first_and_counts_them(with_peers):
    def main(make, device):
        spec, plan = TransportSpec(64, 1, 2, 8, torch.bfloat16), StepPlan((8, 8, 8), 8)
        given = [sample(spec, rank, 3, tokens, device) for rank, tokens in enumerate((8, 0, 5))]
        receives = [one.dispatch(*tokens, plan) for one, tokens in zip(make(spec, 3), given, strict=True)]
        for rank, receive in enumerate(receives):
            batch, _ = receive()
            count = sum(int((routes.slots // 2 == rank).sum()) for _, routes in given)
            assert int(batch.live) == count > 0
            assert (batch.slots[:, 0] >= 0).tolist() == [True] * count + [False] * (24 - count)

    with_peers(main)


def test_nvshmem_gives_the_same_bits_for_any_number_of_ranks(with_peers):
    def main(make, device):
        outputs = []
        for ranks in (1, 2, 5):
            spec = TransportSpec(160, 10, 20 // ranks, 4, torch.bfloat16, Format.MXFP8, BatchLayout.EXPERT_MAJOR)
            transports, plan = make(spec, ranks), StepPlan((3,) * ranks, 4)
            receives = [
                one.dispatch(*sample(spec, rank, ranks, 3, device), plan) for rank, one in enumerate(transports)
            ]
            batches = [receive() for receive in receives]
            sums = [
                transports[r].combine(multiply(batch, spec, r), handle) for r, (batch, handle) in enumerate(batches)
            ]
            outputs.append(sums[0]())
        assert outputs[0].isfinite().all() and all(torch.equal(output, outputs[0]) for output in outputs)

    with_peers(main)


@pytest.mark.parametrize("phase", ["dispatch", "combine"])
@pytest.mark.parametrize("layout", BatchLayout)
def test_nvshmem_names_the_silent_rank_and_returns_no_partial_sum(with_peers, layout, phase):
    def main(make, device):
        spec, plan = TransportSpec(64, 3, 1, 4, torch.bfloat16, layout=layout, timeout=0.2), StepPlan((2, 2, 2), 4)
        transports = make(spec, 3)
        senders = [0, 1] if phase == "dispatch" else [0, 1, 2]
        receives = [transports[rank].dispatch(*sample(spec, rank, 3, 2, device), plan) for rank in senders]
        batches = [receive() for receive in receives[:2]]
        sums = [transports[r].combine(multiply(batch, spec, r), handle) for r, (batch, handle) in enumerate(batches)]
        assert sums[0]().isnan().all()
        with pytest.raises(RuntimeError, match=f"rank 2 was silent for 0.2 s in {phase}"):
            transports[0].check()

    with_peers(main)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_nvshmem_is_aborted_while_it_waits_and_then_opened_again(request, device):
    install = request.getfixturevalue("stand_ins") if device == "cpu" else lambda: None
    if device == "cuda":
        need(TRANSPORTS["nvshmem"])

    def main(group):
        install()
        spec = TransportSpec(64, 2, 2, 4, torch.bfloat16, timeout=3600)
        for _ in range(3):
            transport = TRANSPORTS["nvshmem"].load()(spec, group)
            probe(transport, spec, group)
            if group.rank == 0:  # the other stays away
                receive = transport.dispatch(*sample(spec, 0, 2, 3, group.device), StepPlan((3, 3), 4))
                threading.Timer(0.1, transport.abort).start()
                batch, handle = receive()
                assert transport.combine(multiply(batch, spec, 0), handle)().isnan().all()
                with pytest.raises(PeerLost, match="called off"):
                    transport.check()
            group.share([0])
            transport.close()

    on_ranks(2, main, device)


@pytest.mark.parametrize("collective", [1, 2, None])
def test_nvshmem_leaves_no_heap_behind_when_a_peer_is_lost_while_it_connects(stand_ins, collective):
    def main(group):
        held, share, calls = stand_ins(), group.share, count(1)

        def share_until_lost(values):
            if next(calls) == collective:
                raise PeerLost
            return share(values)

        group.share = share_until_lost
        spec = TransportSpec(64, 2, 2, 4, torch.bfloat16, streams_wait=True)
        with suppress(PeerLost):
            TRANSPORTS["nvshmem"].load()(spec, group)
        taken = len(held)
        group.shared_memory.close()
        return taken, len(held)

    assert on_ranks(2, main) == [(0 if collective == 1 else 2, 0)] * 2
