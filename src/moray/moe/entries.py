"""What an entry of `table.py` can say about a back end, and whether given hardware meets it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch

from moray.comm.rdma import Fabric, Obstacle, fabric_obstacle, memlock_obstacle
from moray.errors import MorayError
from moray.messages.hardware import GroupHardware, NodeFacts
from moray.moe.transports.base import BatchLayout, TransportSpec
from moray.moe.transports.wire import WIRE_FORMATS
from moray.quant.tensor import Format

WHOLE_GROUP = 1024
"""As `node_ranks`: more than any group has, so all its ranks must share a node."""


class AutoContext(NamedTuple):
    """What `auto` knows when it lists the transports to try."""

    ranks: int
    top_k: int
    token_major: bool
    """The experts take token-major batches, and `--deterministic` does not rule those out."""
    graphs: bool = False
    """The ranks will capture CUDA graphs."""


class Library(NamedTuple):
    title: str
    """As its authors write it."""
    module: str
    distribution: str
    extra: str
    """Moray's extra that installs it; empty if it has no wheel."""
    has_other_builds: bool = False
    """Forks and source builds provide the same module, so the doctor warns if it is not from `distribution`."""

    def obstacles(self, hardware: GroupHardware) -> list[str]:
        if lacking := [node for node in hardware.nodes if self.module not in node.facts.modules]:
            origin = f"it comes with the `{self.extra}` extra" if self.extra else "no wheel of it exists"
            return [f"{self.module} is not installed{hardware.where(lacking)} ({origin})"]
        versions = {node.facts.versions.get(self.distribution, "another build") for node in hardware.nodes}
        if len(versions) > 1:
            return [f"the nodes have different versions of {self.module}: {', '.join(sorted(versions))}"]
        if self.module in hardware.failed:
            return [hardware.failed[self.module]]
        return []


@dataclass(frozen=True)
class MoeBackend:
    name: str
    path: str
    """`module:Class`, imported only when chosen."""
    layouts: tuple[BatchLayout, ...]
    """The preferred one first."""
    devices: tuple[str, ...] = ("cuda",)
    library: Library | None = None
    has_run: bool = True
    """On a real GPU. `auto` takes none that has not."""
    capabilities: range = range(90, 1000)
    """CUDA compute capabilities, as 10 * major + minor. Elsewhere a library may return garbage without an error."""
    nvcc: bool = False
    """It compiles CUDA C++ on first use."""
    graph_ranks: int | None = None
    """The largest group in which a CUDA graph can capture it: None for any, 0 for none."""
    waits: bool = False
    """Outside a graph, the host waits for the device in every layer."""
    deterministic: tuple[str, ...] = ()
    """The devices on which it can give a token the same bits in any batch and under any placement."""

    def load(self) -> Callable[..., Any]:
        return self._import(self.path)

    def _import(self, path: str) -> Callable[..., Any]:
        try:
            found: Callable[..., Any] = resolve_name(path)
        except (ImportError, OSError) as error:
            raise MorayError(f"the {self.name} back end is installed but does not load: {error}") from error
        return found

    def capturable(self, ranks: int) -> bool:
        return self.graph_ranks is None or ranks <= self.graph_ranks

    def deterministic_on(self, device: str) -> bool:
        """Of a back end that cannot use this device, on the one that it needs."""
        if device not in self.devices:
            device = self.devices[0]
        return device in self.deterministic

    def obstacles(self, hardware: GroupHardware) -> list[str]:
        """Why it cannot run on these ranks, whatever the model."""
        if hardware.device not in self.devices:
            return ["it needs GPUs, and the ranks run on CPUs"]
        found = self.library.obstacles(hardware) if self.library else []
        if unfit := sorted(hardware.capabilities - set(self.capabilities)):
            found.append(f"it needs compute capability {self.generations}, and a GPU has {unfit[0] / 10}")
        if self.nvcc and (lacking := [node for node in hardware.nodes if not node.facts.tools["nvcc"]]):
            found.append(f"it needs nvcc{hardware.where(lacking)} (install the CUDA toolkit, or set CUDA_HOME)")
        if self.name in hardware.failed:
            found.append(hardware.failed[self.name])
        return found

    @property
    def generations(self) -> str:
        """`capabilities`, for a message."""
        first, last = self.capabilities[0] / 10, self.capabilities[-1] / 10
        if first == last:
            return f"{first}"
        return f"{first} or later" if last > 99 else f"{first} to {last}"


@dataclass(frozen=True)
class TransportBackend(MoeBackend):
    has_flag: bool = True
    """`--all2all-backend` takes its name."""
    auto_order: int = 0
    """`auto` tries lower numbers first. With 0, it never tries this one."""
    auto_if: Callable[[AutoContext], bool] = lambda context: True
    """Whether `auto` tries it at all, for this group and model."""
    single_rank: bool = False
    """It serves a group of one rank: nothing is sent, and every expert is local."""
    small_steps: int = 0
    """If set, it is a pair: steps of up to this many tokens a rank go expert-major, and larger ones token-major."""
    formats: tuple[Format, ...] = WIRE_FORMATS
    build_check: str | None = None
    """`module:function`. Given one of `formats`, it says why the installed library cannot carry it, or gives None."""
    rank_counts: tuple[int, ...] | None = None
    """The group sizes that it takes; None for any."""
    round_tokens: tuple[int, ...] = ()
    """For a transport with large buffers: the default sizes of a round, in rising order. The largest that fits wins."""
    max_round_tokens: int | None = None
    """Its kernels take no more, whatever --all2all-max-tokens allows."""
    max_top_k: int | None = None
    max_hidden: int | None = None
    overlaps: bool = False
    """Two batches may be on their way at once. Of a pair of transports, this is about the one for large steps."""
    splits_decodes: bool = True
    """If it `overlaps`, it does so in the graph of a decode step too."""
    same_graph: bool = False
    """All ranks must replay the graphs that they captured together, as NCCL asks. So all pad to the fullest."""
    worst_case_rows: Callable[[TransportSpec, int], int] = lambda wire, ranks: 512
    """If it `waits`, a graph makes it take the worst case. Beyond so many rows a rank, the wait costs less."""
    peak_rows: Callable[[TransportSpec, int], int] = lambda wire, ranks: 0
    """For a wire and a number of ranks: how many rows one may send at once, if the others leave it their room."""
    own_quantiser: bool = False
    """Its library quantises tokens, not always to the bits that a group of one would."""
    nvfp4_capability: int = 0
    """Below this compute capability, that quantiser's NVFP4 is biased: it makes 0 of 0.49, and 3 of 3.9."""
    maps_peers: bool = False
    """Its ranks map each other's memory. So they need peer access, and try it before they load any weight."""
    reopens: bool = True
    """A rank that waits for a lost peer can be freed, and its process can open the transport again."""
    node_ranks: int | None = None
    """Each run of this many ranks must share a node. From one run to the next it goes over `fabric`."""
    fabric: Fabric = Fabric.TCP
    network_bug: Callable[[NodeFacts], Obstacle | None] = lambda facts: None
    """What keeps it from crossing nodes even though a node has `fabric`."""
    buffer_rows: Callable[[TransportSpec, int], int] = lambda wire, ranks: 0
    """For a wire and a number of ranks: about how many token rows its buffers hold on each rank."""

    @property
    def title(self) -> str:
        """What messages call it when the user has not named it."""
        return self.library.title if self.library else self.name

    @property
    def is_pair(self) -> bool:
        """It delivers both layouts over one buffer, by the size of the step. The experts must take both."""
        return self.small_steps > 0

    @property
    def needs_both_layouts(self) -> bool:
        """A pair that can be deterministic can also keep every step expert-major."""
        return self.is_pair and not self.deterministic

    @property
    def crosses_nodes(self) -> bool:
        return self.node_ranks != WHOLE_GROUP

    def limits(self, hidden: int, top_k: int) -> list[str]:
        """What it cannot take of a model."""
        found = []
        if self.max_top_k and top_k > self.max_top_k:
            found.append(f"it takes at most {self.max_top_k} experts a token, not {top_k}")
        if self.max_hidden and hidden > self.max_hidden:
            found.append(f"it takes at most {self.max_hidden} values a token, not {hidden}")
        return found

    def network_obstacle(self, facts: NodeFacts) -> Obstacle | None:
        """Why it cannot reach other nodes from this one."""
        return fabric_obstacle(facts, self.fabric) or self.network_bug(facts)

    def format_obstacle(self, format: Format, capabilities: Iterable[int]) -> str | None:
        """Why it cannot carry one of `formats` between GPUs of these compute capabilities."""
        if format is Format.NVFP4 and any(capability < self.nvfp4_capability for capability in capabilities):
            return f"below compute capability {self.nvfp4_capability / 10}, its NVFP4 dispatch rounds towards zero"
        return None

    def lacks(self, format: Format) -> str | None:
        """Why it cannot carry one of `formats` on this machine's GPU and build of its library, which this imports."""
        if self.library and torch.cuda.is_available():
            major, minor = torch.cuda.get_device_capability()
            if reason := self.format_obstacle(format, [10 * major + minor]):
                return reason
        return self._import(self.build_check)(format) if self.build_check else None

    def obstacles(self, hardware: GroupHardware) -> list[str]:
        found, ranks = super().obstacles(hardware), len(hardware.ranks)
        if self.rank_counts and ranks not in self.rank_counts:
            found.insert(0, f"it takes expert groups of {', '.join(map(str, self.rank_counts))} ranks, not {ranks}")
        if self.maps_peers and hardware.device == "cuda":
            found += self._layout_obstacles(hardware) or self._fabric_obstacles(hardware)
        return found

    def _layout_obstacles(self, hardware: GroupHardware) -> list[str]:
        ranks = hardware.ranks
        if size := self.node_ranks:
            runs = [ranks[first : first + size] for first in range(0, len(ranks), size)]
            if any(rank.node_id != run[0].node_id for run in runs for rank in run):
                needed = "all ranks on one node" if len(ranks) <= size else f"{size} ranks a node"
                return [f"it needs {needed}, and they are spread as {' + '.join(map(str, hardware.ranks_per_node))}"]
        for rank in ranks:
            if rank.gpu and (unreached := hardware.cards(rank.node_id) - rank.gpu.peers - {rank.card}):
                where = hardware.where([rank])
                return [f"it needs peer access, and GPU {rank.card} cannot address GPU {min(unreached)}{where}"]
        return []

    def _fabric_obstacles(self, hardware: GroupHardware) -> list[str]:
        if len(hardware.nodes) == 1 and len(hardware.ranks) <= (self.node_ranks or WHOLE_GROUP):
            return []
        found = [(node, self.network_obstacle(node.facts) or memlock_obstacle(node.facts)) for node in hardware.nodes]
        for _, obstacle in found:
            if obstacle:
                where = hardware.where([node for node, other in found if other == obstacle])
                return [f"it needs RDMA between nodes, and {obstacle.detail}{where}"]
        return []


@dataclass(frozen=True)
class ExpertsBackend(MoeBackend):
    """All of them take every wire format, and convert those in which they do not compute."""

    formats: tuple[tuple[Format, Format], ...] | None = None
    """Of weights and activations. None is every pair."""
    plain_swiglu: bool = False
    """It has no biases and no clamp."""
