"""The table of transports and experts, and the choice among them at start-up."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

from moray.comm.group import Group
from moray.config.engine import EngineConfig
from moray.errors import MorayError
from moray.moe.experts.base import ExpertSpec
from moray.moe.transports.base import Transport, TransportSpec
from moray.moe.transports.local import Local
from moray.moe.transports.rehearsal import Rehearsal


@dataclass(frozen=True)
class Backend:
    name: str
    path: str
    """`module:Class`, imported only when chosen."""
    devices: tuple[str, ...] = ("cpu", "cuda")
    package: tuple[str, str] | None = None
    """A module that it needs, and the extra that installs it."""
    capability: int = 0
    """The least CUDA compute capability, as 10 * major + minor."""
    rank_counts: tuple[int, ...] | None = None
    graph_ranks: int | None = None
    """The largest group in which a CUDA graph can capture it: None for any, 0 for none."""
    waits: bool = False
    """Outside a graph, the host waits for the device in every layer."""
    node_ranks: int | None = None
    """It needs each run of this many ranks to share a node."""

    def load(self) -> Callable[..., Any]:
        try:
            found: Callable[..., Any] = resolve_name(self.path)
        except (ImportError, OSError) as error:
            raise MorayError(f"the {self.name} back end is installed but does not load: {error}") from error
        return found

    def capturable(self, ranks: int) -> bool:
        return self.graph_ranks is None or ranks <= self.graph_ranks

    def obstacles(self, device: str, ranks: int, capability: int | None) -> list[str]:
        found = []
        if self.rank_counts and ranks not in self.rank_counts:
            found.append(f"it takes expert groups of {', '.join(map(str, self.rank_counts))} ranks, not {ranks}")
        if device not in self.devices:
            found.append("it needs GPUs, and the ranks run on CPUs")
        elif self.package and not find_spec(self.package[0]):
            found.append(f"{self.package[0]} is not installed (it comes with the `{self.package[1]}` extra)")
        elif capability is not None and capability < self.capability:
            found.append(f"it needs compute capability {self.capability / 10}, and this GPU has {capability / 10}")
        return found


def _table(*backends: Backend) -> dict[str, Backend]:
    return {backend.name: backend for backend in backends}


LOCAL = Backend("local", "moray.moe.transports.local:Local")
TRANSPORTS = _table(
    Backend("naive", "moray.moe.transports.naive:Naive"),
    Backend("alltoall", "moray.moe.transports.alltoall:AllToAll", waits=True),
    Backend(
        "deepep_high_throughput",
        "moray.moe.transports.deepep:DeepEPHighThroughput",
        devices=("cuda",),
        package=("deep_ep", "deepep"),
        capability=90,
        rank_counts=(2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160),
        graph_ranks=8,
        waits=True,
        node_ranks=8,
    ),
)
EXPERTS = _table(
    Backend("torch", "moray.moe.experts.reference:TorchExperts", graph_ranks=0, waits=True),
    Backend("moray", "moray.moe.experts.fused:FusedExperts", ("cuda",), ("triton", "cuda"), capability=90),
)


@dataclass(frozen=True)
class Choice:
    transport: Backend
    experts: Backend

    def wire(self, config: EngineConfig, experts: ExpertSpec, top_k: int, slots: int) -> TransportSpec:
        return TransportSpec(experts.hidden, top_k, slots, config.round_tokens, experts.dtype)

    def connect(self, wire: TransportSpec, group: Group) -> Transport:
        """Collective."""
        return self.transport.load()(wire, group) if group.size > 1 else Local()

    def rehearsal(self, wire: TransportSpec, ranks: int) -> Transport:
        """A stand-in for the warm-up, which needs no other rank."""
        return Rehearsal(wire, ranks)


def choose(config: EngineConfig, top_k: int, capability: int | None = None) -> Choice:
    """The back ends for a settled config. `capability` is None where the ranks' GPU is not in sight."""
    ranks = config.group_size

    def usable(flag: str, name: str, table: dict[str, Backend]) -> Backend:
        if name not in table:
            raise MorayError(f"{flag} {name} is not available. These are: {', '.join(table)}")
        if obstacles := table[name].obstacles(config.device, ranks, capability):
            others = [other for other in table if not table[other].obstacles(config.device, ranks, capability)]
            raise MorayError(f"{flag} {name} cannot run: {'; '.join(obstacles)}. These can: {', '.join(others)}")
        return table[name]

    # With no more ranks than choices, most tokens visit most ranks, and counting them first gains nothing.
    default = "naive" if ranks <= top_k else "alltoall"
    transport = usable("--all2all-backend", config.all2all_backend.replace("auto", default), TRANSPORTS)
    default = "moray" if config.device == "cuda" else "torch"
    experts = usable("--moe-backend", config.moe_backend.replace("auto", default), EXPERTS)
    return Choice(transport if ranks > 1 else LOCAL, experts)
