"""What each transport and each kind of experts takes, and what it needs of the machine."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch

from moray.comm.rdma import Fabric, fabric_obstacle, memlock_obstacle
from moray.errors import MorayError
from moray.messages.hardware import GroupHardware
from moray.moe.transports.base import BatchLayout, TransportSpec
from moray.moe.transports.wire import WIRE_FORMATS
from moray.quant.tensor import Format

TOKEN_MAJOR, EXPERT_MAJOR, BOTH = (BatchLayout.TOKEN_MAJOR,), (BatchLayout.EXPERT_MAJOR,), tuple(BatchLayout)
DISPATCH_FORMATS = {"bf16": Format.PLAIN, "fp8": Format.FP8_GROUP} | {one.value: one for one in WIRE_FORMATS[1:]}
"""By `--dispatch-format`. `fp8` is the experts' own FP8 where the transport carries that."""
WHOLE_GROUP = 1024
"""As `node_ranks`: more than any group has."""


class Library(NamedTuple):
    module: str
    distribution: str
    extra: str
    """The one that installs it; empty if it has no wheel."""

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


TRITON = Library("triton", "triton", "cuda")
FLASHINFER = Library("flashinfer", "flashinfer-python", "cuda")
NVSHMEM = Library("nvshmem", "nvshmem4py-cu13", "cuda")
DEEPEP = Library("deep_ep", "sgl-deep-ep", "deepep")
PPLX = Library("pplx_kernels", "pplx-kernels", "")
LIBRARIES = (TRITON, FLASHINFER, NVSHMEM, DEEPEP, PPLX)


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
        try:
            found: Callable[..., Any] = resolve_name(self.path)
        except (ImportError, OSError) as error:
            raise MorayError(f"the {self.name} back end is installed but does not load: {error}") from error
        return found

    def capturable(self, ranks: int) -> bool:
        return self.graph_ranks is None or ranks <= self.graph_ranks

    def deterministic_on(self, device: str) -> bool:
        """Of a back end that cannot use this device, on the one that it needs."""
        return (device if device in self.devices else self.devices[0]) in self.deterministic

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
        first, last = self.capabilities[0] / 10, self.capabilities[-1] / 10
        return f"{first}" if first == last else f"{first} or later" if last > 99 else f"{first} to {last}"


@dataclass(frozen=True)
class TransportBackend(MoeBackend):
    formats: tuple[Format, ...] = WIRE_FORMATS
    rank_counts: tuple[int, ...] | None = None
    round_tokens: int | None = None
    """By default, where a rank's buffers must be small."""
    max_top_k: int | None = None
    max_hidden: int | None = None
    overlaps: bool = False
    """Two batches may be on their way at once. Of a pair of transports, this is about the one for large steps."""
    own_quantiser: bool = False
    """Its library quantises tokens, not always to the bits that a group of one would."""
    nvfp4_capability: int = 0
    """Below this compute capability, that quantiser's NVFP4 is biased: it makes 0 of 0.49, and 3 of 3.9."""
    maps_peers: bool = False
    """Its ranks map each other's memory. So they need peer access, and a process can open it only once."""
    node_ranks: int | None = None
    """Each run of this many ranks must share a node. From one run to the next it goes over `fabric`."""
    fabric: Fabric = Fabric.TCP
    buffer_rows: Callable[[TransportSpec, int], int] = lambda wire, ranks: 0
    """For a wire and a number of ranks: about how many token rows its buffers hold on each rank."""

    def limits(self, hidden: int, top_k: int) -> list[str]:
        """What it cannot take of a model."""
        sizes = (("experts", top_k, self.max_top_k), ("values", hidden, self.max_hidden))
        return [f"it takes at most {most} {what} a token, not {n}" for what, n, most in sizes if most and n > most]

    def format_obstacle(self, format: Format, capabilities: Iterable[int]) -> str | None:
        """Why it cannot carry one of `formats` between GPUs of these compute capabilities."""
        if format is Format.NVFP4 and any(capability < self.nvfp4_capability for capability in capabilities):
            return f"below compute capability {self.nvfp4_capability / 10}, its NVFP4 dispatch rounds towards zero"
        return None

    def lacks(self, format: Format) -> str | None:
        """Why it cannot carry one of `formats` on this machine's GPU and build of its library, which this imports."""
        here = [torch.cuda.get_device_capability()] if self.library and torch.cuda.is_available() else []
        in_build = getattr(self.load(), "lacks", lambda format: None)
        return self.format_obstacle(format, [10 * major + minor for major, minor in here]) or in_build(format)

    def obstacles(self, hardware: GroupHardware) -> list[str]:
        found, ranks = super().obstacles(hardware), len(hardware.ranks)
        if self.rank_counts and ranks not in self.rank_counts:
            found.insert(0, f"it takes expert groups of {', '.join(map(str, self.rank_counts))} ranks, not {ranks}")
        if self.maps_peers and hardware.device == "cuda":
            found += self._layout_obstacles(hardware) or self._fabric_obstacles(hardware)
        return found

    def _layout_obstacles(self, hardware: GroupHardware) -> list[str]:
        ranks = hardware.ranks
        if self.node_ranks and any(
            rank.node_id != ranks[index - index % self.node_ranks].node_id for index, rank in enumerate(ranks)
        ):
            needed = "all ranks on one node" if len(ranks) <= self.node_ranks else f"{self.node_ranks} ranks a node"
            return [f"it needs {needed}, and they are spread as {' + '.join(map(str, hardware.ranks_per_node))}"]
        for rank in ranks:
            if rank.gpu and (unreached := hardware.cards(rank.node_id) - rank.gpu.peers - {rank.card}):
                where = hardware.where([rank])
                return [f"it needs peer access, and GPU {rank.card} cannot address GPU {min(unreached)}{where}"]
        return []

    def _fabric_obstacles(self, hardware: GroupHardware) -> list[str]:
        if len(hardware.nodes) == 1 and len(hardware.ranks) <= (self.node_ranks or WHOLE_GROUP):
            return []
        found = [
            (node, fabric_obstacle(node.facts, self.fabric) or memlock_obstacle(node.facts)) for node in hardware.nodes
        ]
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


def _low_latency_rows(wire: TransportSpec, ranks: int) -> int:
    """Two buffers each way, with room for every token at every expert."""
    return 4 * wire.expert_major_rows(ranks)


def _high_throughput_rows(wire: TransportSpec, ranks: int) -> int:
    """A queue for each peer on the node, and one for each node."""
    return 4096 * (min(ranks, 8) + ranks // 8)


_CPU, _GPU = ("cpu",), ("cuda",)
_ANY_DEVICE: dict[str, Any] = {"devices": _CPU + _GPU, "capabilities": range(1000)}
_DEEPEP: dict[str, Any] = {"library": DEEPEP, "maps_peers": True, "node_ranks": 8, "fabric": Fabric.IBGDA}
_DEEPEP_RANKS = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160)
_HOPPER, _BLACKWELL = range(90, 91), range(100, 104)
_TRANSPORTS, _EXPERTS = "moray.moe.transports", "moray.moe.experts"
_LOW_LATENCY: dict[str, Any] = {"max_top_k": 11, "max_hidden": 8192, "own_quantiser": True, "nvfp4_capability": 100}
_HIGH_THROUGHPUT: dict[str, Any] = {"rank_counts": _DEEPEP_RANKS, "graph_ranks": 8, "waits": True, "overlaps": True}

LOCAL = TransportBackend(
    "local", f"{_TRANSPORTS}.local:Local", BOTH, overlaps=True, deterministic=_CPU + _GPU, **_ANY_DEVICE
)
DEEPEP_BY_STEP = TransportBackend(
    "deepep_low_latency+deepep_high_throughput",
    f"{_TRANSPORTS}.deepep:DeepEPByStep",
    BOTH,
    formats=(Format.PLAIN, Format.FP8_GROUP, Format.NVFP4),
    buffer_rows=lambda wire, ranks: _low_latency_rows(wire, ranks) + _high_throughput_rows(wire, ranks),
    **_DEEPEP,
    **_LOW_LATENCY,
    **_HIGH_THROUGHPUT,
)
"""What `auto` makes of DeepEP. The experts must take both layouts."""

TRANSPORTS = {
    backend.name: backend
    for backend in (
        TransportBackend("naive", f"{_TRANSPORTS}.naive:Naive", TOKEN_MAJOR, overlaps=True, **_ANY_DEVICE),
        TransportBackend(
            "alltoall",
            f"{_TRANSPORTS}.alltoall:AllToAll",
            BOTH,
            waits=True,
            overlaps=True,
            deterministic=_CPU + _GPU,
            **_ANY_DEVICE,
        ),
        TransportBackend(
            "deepep_high_throughput",
            f"{_TRANSPORTS}.deepep:DeepEPHighThroughput",
            TOKEN_MAJOR,
            max_top_k=32,
            buffer_rows=_high_throughput_rows,
            **_DEEPEP,
            **_HIGH_THROUGHPUT,
        ),
        TransportBackend(
            "deepep_low_latency",
            f"{_TRANSPORTS}.deepep:DeepEPLowLatency",
            EXPERT_MAJOR,
            formats=DEEPEP_BY_STEP.formats,
            rank_counts=(*range(1, 8), *range(8, 161, 8)),
            round_tokens=256,
            deterministic=_GPU,
            buffer_rows=_low_latency_rows,
            **_DEEPEP,
            **_LOW_LATENCY,
        ),
        TransportBackend(
            "nvshmem",
            f"{_TRANSPORTS}.nvshmem:Nvshmem",
            EXPERT_MAJOR,
            library=NVSHMEM,
            maps_peers=True,
            node_ranks=WHOLE_GROUP,
            buffer_rows=lambda wire, ranks: wire.capacity * (ranks + wire.top_k),
            capabilities=_HOPPER,
            nvcc=True,
            deterministic=_GPU,
            max_top_k=32,
        ),
        TransportBackend(
            "pplx",
            f"{_TRANSPORTS}.pplx:Pplx",
            EXPERT_MAJOR,
            library=PPLX,
            maps_peers=True,
            fabric=Fabric.GPUDIRECT,
            buffer_rows=lambda wire, ranks: 3 * wire.expert_major_rows(ranks),
            formats=(Format.PLAIN, Format.FP8_TENSOR, Format.FP8_ROW, Format.FP8_GROUP),
            round_tokens=128,  # on one node, its kernels take no more tokens than the card has SMs
        ),
    )
}
EXPERTS = {
    backend.name: backend
    for backend in (
        ExpertsBackend(
            "torch",
            f"{_EXPERTS}.reference:TorchExperts",
            BOTH,
            graph_ranks=0,
            waits=True,
            deterministic=_CPU,
            **_ANY_DEVICE,
        ),
        ExpertsBackend("moray", f"{_EXPERTS}.fused:FusedExperts", BOTH, library=TRITON, deterministic=_GPU),
        ExpertsBackend(
            "flashinfer_cutlass",
            f"{_EXPERTS}.flashinfer:CutlassExperts.checked",
            TOKEN_MAJOR,
            library=FLASHINFER,
            capabilities=_HOPPER,
            nvcc=True,
            formats=((Format.PLAIN, Format.PLAIN), (Format.FP8_BLOCK, Format.FP8_GROUP), (Format.MXFP4, Format.PLAIN)),
        ),
        ExpertsBackend(
            "flashinfer_trtllm",
            f"{_EXPERTS}.flashinfer:TrtllmExperts.checked",
            TOKEN_MAJOR,
            library=FLASHINFER,
            has_run=False,
            capabilities=_BLACKWELL,
            nvcc=True,
            formats=((Format.MXFP4, Format.PLAIN), (Format.MXFP4, Format.MXFP8)),
        ),
        ExpertsBackend(
            "flashinfer_cutedsl",
            f"{_EXPERTS}.flashinfer:CutedslExperts.checked",
            EXPERT_MAJOR,
            library=FLASHINFER,
            has_run=False,
            capabilities=_BLACKWELL,
            nvcc=True,
            formats=((Format.NVFP4, Format.NVFP4),),
            plain_swiglu=True,
        ),
    )
}
