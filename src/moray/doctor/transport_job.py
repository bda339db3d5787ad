"""What each rank does with one transport under `moray doctor --full`."""

from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, NamedTuple

from torch import Tensor

from moray.comm.group import Group
from moray.doctor.conformance import MATRIX_SETS, TOP_K, CheckedLayer, Graphs, poisoned_memory
from moray.doctor.processes import JobProgress
from moray.doctor.timing import time_transport
from moray.eplb.placement import Placement, initial_placement
from moray.messages.plan import StepPlan
from moray.moe.batch import Batch, Routes
from moray.moe.experts.base import ExpertSpec
from moray.moe.table import EXPERTS
from moray.moe.transports.base import Transport, TransportSpec


class Checked(NamedTuple):
    wire: TransportSpec
    faults: list[str]
    lacking: str | None = None
    """Why the installed library cannot carry this format, which was then left out."""


def checked_placement(ranks: int) -> Placement:
    """Every rank holds enough experts to be a token's only destination."""
    placement: Placement = initial_placement(1, max(MATRIX_SETS, TOP_K * ranks), ranks)[0]
    return placement


@dataclass(frozen=True)
class TransportJob:
    """Its results are a `Checked` for each wire, and then `RoundTripTime`s if all ranks got every answer right."""

    path: str
    """Of the transport's class."""
    capturable: bool
    experts: str
    spec: ExpertSpec
    graphs: Callable[[], Graphs]
    wires: tuple[TransportSpec, ...] = ()
    timed: TransportSpec | None = None
    build_check: str | None = None
    """As in the transport's entry."""

    def __call__(self, group: Group, progress: JobProgress) -> None:
        progress.step("loading the transport's library")
        kind = resolve_name(self.path)
        right = not self.wires or self._check(kind, group, progress)
        progress.step("waiting for the other ranks")
        if all(passed for (passed,) in group.share([right])) and self.timed:
            progress.step("opening the transport to time it")
            transport = _open(kind, self.timed, group)
            progress.step("timing")
            for timing in time_transport(transport, self.timed, group, self.graphs, capturable=self.capturable):
                progress.add(timing)
                progress.step("timing")

    def _check(self, kind: Any, group: Group, progress: JobProgress) -> bool:
        right = True
        with poisoned_memory():
            progress.step("building the experts")
            layer = CheckedLayer(group, EXPERTS[self.experts], self.spec, checked_placement(group.size), self.graphs)
            for wire in self.wires:
                if self.build_check and (reason := resolve_name(self.build_check)(wire.format)):
                    progress.add(Checked(wire, [], reason))
                    continue
                name = f"{wire.layout} {wire.format}"
                progress.step(f"opening the transport ({name})")
                faults = layer.check(
                    _Traced(_open(kind, wire, group), name, progress), wire, capturable=self.capturable
                )
                progress.add(Checked(wire, faults))
                right = right and not faults
        return right


_opened: list[Transport] = []
"""Kept until the process is killed: a peer may still use their memory, and freeing it can wait for that peer."""


def _open(kind: Any, wire: TransportSpec, group: Group) -> Transport:
    _opened.append(kind(wire, group))
    return _opened[-1]


class _Traced(Transport):
    """Counts each send and receive as a step, so that after a hang the ranks' counts show who held up the rest."""

    def __init__(self, transport: Transport, name: str, progress: JobProgress) -> None:
        self._transport, self._name, self._progress = transport, name, progress

    def dispatch(
        self, x: Tensor, routes: Routes, plan: StepPlan, scale: Tensor | None = None
    ) -> Callable[[], tuple[Batch, Any]]:
        self._step("sending tokens")
        return self._traced(self._transport.dispatch(x, routes, plan, scale), "receiving tokens", "running the experts")

    def combine(self, y: Tensor, handle: Any) -> Callable[[], Tensor]:
        self._step("sending results")
        return self._traced(self._transport.combine(y, handle), "receiving results", "reading the layer's output")

    def check(self) -> None:
        self._transport.check()

    def _traced(self, receive: Callable[[], Any], during: str, after: str) -> Callable[[], Any]:
        def call() -> Any:
            self._step(during)
            received = receive()
            self._step(after)
            return received

        return call

    def _step(self, doing: str) -> None:
        self._progress.step(f"{doing} ({self._name})")
