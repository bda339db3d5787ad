"""`moray doctor --full`: which runs a transport gets on a group of ranks, and what they showed."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Literal

import torch

from moray.doctor.blame import blame, name_ranks
from moray.doctor.checks import Finding
from moray.doctor.conformance import Graphs, layouts_to_check, wire_for
from moray.doctor.processes import Job, RankState
from moray.doctor.timing import RoundTripTime, timed_wire
from moray.doctor.transport_job import Checked, TransportJob, checked_placement
from moray.messages.hardware import GroupHardware
from moray.moe.backends import DEADLINE_SHARE
from moray.moe.entries import TransportBackend
from moray.moe.experts.base import ExpertSpec
from moray.moe.table import ALL_TRANSPORTS, EXPERTS
from moray.moe.transports.base import TransportSpec

HIDDEN, INNER = 2880, 64  # gpt-oss's width, which the libraries' adapters have to pad
SHARED_CARD = "ranks take turns on a card, so these times say nothing of a link"
FAILURE_FIX = (
    "Serve with another --all2all-backend, and attach the report to a bug. "
    "If kernels were still compiling, raise --timeout."
)


@dataclass
class Outcome:
    transport: str
    result: Literal["passed", "failed", "not run"] = "passed"
    reason: str | None = None
    seconds: float = 0
    """That all its runs took."""
    experts: str | None = None
    graphs: bool = False
    """Whether some of the conformance check's steps are CUDA graphs."""
    passed: list[str] = field(default_factory=list)
    """Layouts and wire formats."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Those that these GPUs or the installed library lack, with the reason."""
    wrong_answers: dict[int, list[str]] = field(default_factory=dict)
    timed_wire: TransportSpec | None = None
    times: list[RoundTripTime] = field(default_factory=list)
    times_note: str | None = None
    ranks: dict[int, RankState] = field(default_factory=dict)
    """As a run that hung or crashed left them."""

    def finding(self, *, required: bool) -> Finding:
        if self.result == "not run":
            return Finding(self.transport, "failed" if required else "warning", f"not run: {self.reason}")
        if self.result == "failed":
            return Finding(self.transport, "failed", self.reason or "", FAILURE_FIX)
        modes = "eager and in CUDA graphs" if self.graphs else "eager"
        parts = [f"right in {len(self.passed)} pairs of layout and format, {modes}"]
        parts += dict.fromkeys(self.left_out.values())
        for one in self.times:
            mode = " in a graph" if one.graph else ""
            parts.append(f"{one.tokens} tokens{mode}: {one.microseconds:,.0f} us")
        return Finding(self.transport, "ok", "; ".join(parts) + (f" ({self.times_note})" if self.times_note else ""))


def transports_named(name: str) -> list[TransportBackend]:
    return [one for one in ALL_TRANSPORTS.values() if name in ("auto", one.name) and not one.single_rank]


def examine_transport(
    backend: TransportBackend,
    hardware: GroupHardware,
    run: Callable[[Job], list[RankState]],
    graphs: Callable[[], Graphs],
    timeout: float,
) -> Outcome:
    """`run` does a job in fresh processes on these ranks. A run that hangs or crashes is the transport's last."""
    if obstacles := backend.obstacles(hardware):
        return Outcome(backend.name, "not run", "; ".join(obstacles))
    began = time.monotonic()
    whole = _whole_job(backend, hardware, graphs, DEADLINE_SHARE * timeout)
    in_graphs = whole.experts == "moray" and (whole.capturable or backend.is_pair)
    outcome = Outcome(backend.name, experts=whole.experts, graphs=in_graphs, timed_wire=whole.timed)
    outcome.times_note = SHARED_CARD if shares_cards(hardware) else None
    for layout, format in product(layouts_to_check(backend), backend.formats):
        if reason := backend.format_obstacle(format, hardware.capabilities):
            outcome.left_out[f"{layout} {format}"] = reason
    failure = None
    for job in _split(whole, backend, hardware):
        if job.wires or not outcome.wrong_answers:
            states = run(job)
            _collect(states, outcome)
            if failure := blame(states, hardware, timeout):
                outcome.ranks = dict(enumerate(states))
                break
    reasons = [failure] if failure else []
    if wrong := sorted(outcome.wrong_answers):
        reasons.insert(0, f"wrong answers on {name_ranks(wrong, hardware)}: {outcome.wrong_answers[wrong[0]][0]}")
    if reasons:
        outcome.result, outcome.reason = "failed", "; then ".join(reasons)
    outcome.seconds = round(time.monotonic() - began, 1)
    return outcome


def shares_cards(hardware: GroupHardware) -> bool:
    return hardware.device == "cuda" and _places(hardware) < len(hardware.ranks)


def _places(hardware: GroupHardware) -> int:
    return len({(rank.node_id, rank.card) for rank in hardware.ranks})


def _whole_job(
    backend: TransportBackend, hardware: GroupHardware, graphs: Callable[[], Graphs], timeout: float
) -> TransportJob:
    ranks = len(hardware.ranks)
    spec = ExpertSpec(HIDDEN, INNER, torch.bfloat16 if hardware.device == "cuda" else torch.float32, bias=True)
    spec = replace(spec, hopper=hardware.capabilities == {90})
    slots = checked_placement(ranks).shape[1]
    experts = "torch" if EXPERTS["moray"].obstacles(hardware) else "moray"
    wires = tuple(
        wire_for(backend, spec, slots, format, layout, timeout)
        for layout in layouts_to_check(backend)
        for format in backend.formats
        if not backend.format_obstacle(format, hardware.capabilities)
    )
    timed = timed_wire(backend, ranks, hardware.device, timeout)
    return TransportJob(
        backend.path, backend.capturable(ranks), experts, spec, graphs, wires, timed, backend.build_check
    )


def _split(job: TransportJob, backend: TransportBackend, hardware: GroupHardware) -> list[TransportJob]:
    """A transport that maps its peers gets new processes for each wire. Within one card it can be opened again."""
    if not backend.maps_peers or (hardware.device == "cuda" and _places(hardware) == 1):
        return [job]
    checks = [replace(job, wires=(wire,), timed=None) for wire in job.wires]
    timing = replace(job, wires=())
    return [*checks, timing]


def _collect(states: list[RankState], outcome: Outcome) -> None:
    checks = [[one for one in state.results if isinstance(one, Checked)] for state in states]
    for rank, own in enumerate(checks):
        if faults := [fault for one in own for fault in one.faults]:
            outcome.wrong_answers.setdefault(rank, []).extend(faults)
    for by_rank in zip(*checks, strict=False):  # the wires that every rank finished
        wire, _, lacking = by_rank[0]
        if lacking:
            outcome.left_out[f"{wire.layout} {wire.format}"] = lacking
        elif not any(one.faults for one in by_rank):
            outcome.passed.append(f"{wire.layout} {wire.format}")
    outcome.times += [one for one in states[0].results if isinstance(one, RoundTripTime)]
