"""Every transport and every kind of experts: what it takes, what it needs of the machine, and when `auto` tries it.

Other code asks an entry for its fields, which `entries.py` explains, and never asks which entry it is.
"""

import re
from typing import Any

from moray.comm.rdma import Fabric, Obstacle
from moray.messages.hardware import NodeFacts
from moray.moe.entries import WHOLE_GROUP, ExpertsBackend, Library, TransportBackend
from moray.moe.transports.base import BatchLayout, TransportSpec
from moray.moe.transports.wire import WIRE_FORMATS
from moray.quant.tensor import Format

DISPATCH_FORMATS = {"bf16": Format.PLAIN, "fp8": Format.FP8_GROUP}
"""By `--dispatch-format`. `fp8` is the experts' own FP8 where the transport carries that."""
DISPATCH_FORMATS |= {format.value: format for format in WIRE_FORMATS if format is not Format.PLAIN}

TRITON = Library("Triton", "triton", "triton", extra="cuda")
FLASHINFER = Library("FlashInfer", "flashinfer", "flashinfer-python", extra="cuda")
NVSHMEM = Library("NVSHMEM", "nvshmem", "nvshmem4py-cu13", extra="cuda")
DEEPEP = Library("DeepEP", "deep_ep", "sgl-deep-ep", extra="deepep", has_other_builds=True)
PPLX = Library("pplx-kernels", "pplx_kernels", "pplx-kernels", extra="")
LIBRARIES = (TRITON, FLASHINFER, NVSHMEM, DEEPEP, PPLX)

TOKEN_MAJOR = (BatchLayout.TOKEN_MAJOR,)
EXPERT_MAJOR = (BatchLayout.EXPERT_MAJOR,)
BOTH = TOKEN_MAJOR + EXPERT_MAJOR

_CPU, _GPU = ("cpu",), ("cuda",)
_ANY_DEVICE: dict[str, Any] = {"devices": _CPU + _GPU, "capabilities": range(1000)}
_HOPPER, _BLACKWELL = range(90, 91), range(100, 104)
_TRANSPORTS, _EXPERTS = "moray.moe.transports", "moray.moe.experts"

DEEPEP_NODE_RANKS = 8
"""DeepEP takes each run of this many ranks for one NVLink node."""
_LOW_LATENCY_TOKENS = 256
_NODE_GPUS = 8
_NVSHMEM_WITH_NEW_QUEUE_PAIRS = (3, 5, 19)


def _deepep_queue_pair_bug(facts: NodeFacts) -> Obstacle | None:
    """Newer NVSHMEM lays its queue pairs out differently from what DeepEP's kernels assume."""
    version = facts.versions.get("nvidia-nvshmem-cu13", "")
    if tuple(map(int, re.findall(r"\d+", version))) < _NVSHMEM_WITH_NEW_QUEUE_PAIRS:
        return None
    detail = f"DeepEP picks the wrong queue pairs under NVSHMEM {version}"
    return Obstacle(detail, "Install the supported versions: pip install -c constraints.txt '.[cuda,deepep]'.")


def _low_latency_rows(wire: TransportSpec, ranks: int) -> int:
    """Two buffers each way, with room for every token at every expert."""
    return 4 * wire.expert_major_rows(ranks)


def _high_throughput_rows(wire: TransportSpec, ranks: int) -> int:
    """A queue for each peer on the node, and one for each node."""
    queues = min(ranks, DEEPEP_NODE_RANKS) + ranks // DEEPEP_NODE_RANKS
    return 4096 * queues


def _alltoall_graph_rows(wire: TransportSpec, ranks: int) -> int:
    """As many as send 32 MiB a layer. At 25 GB/s, that takes as long as the host's turn between two graphs."""
    returned = wire.top_k if wire.layout is BatchLayout.EXPERT_MAJOR else 1
    return min((32 << 20) // (ranks * (1 + returned) * wire.hidden * wire.dtype.itemsize), 512)


def _all_room(wire: TransportSpec, ranks: int) -> int:
    return ranks * wire.capacity


_DEEPEP: dict[str, Any] = {
    "library": DEEPEP,
    "maps_peers": True,
    "reopens": False,
    "overlaps": True,
    "node_ranks": DEEPEP_NODE_RANKS,
    "fabric": Fabric.IBGDA,
    "network_bug": _deepep_queue_pair_bug,
}
_LOW_LATENCY: dict[str, Any] = {
    "formats": (Format.PLAIN, Format.FP8_GROUP, Format.NVFP4),
    "build_check": f"{_TRANSPORTS}.deepep:low_latency_lacks",
    "max_top_k": 11,
    "max_hidden": 8192,
    "own_quantiser": True,
    "nvfp4_capability": 100,
}
_HIGH_THROUGHPUT: dict[str, Any] = {
    "rank_counts": (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160),
    "graph_ranks": DEEPEP_NODE_RANKS,
    "waits": True,
    "peak_rows": _all_room,
}

LOCAL = TransportBackend(
    "local",
    f"{_TRANSPORTS}.local:Local.from_spec",
    BOTH,
    has_flag=False,
    single_rank=True,
    same_graph=True,
    overlaps=True,
    deterministic=_CPU + _GPU,
    **_ANY_DEVICE,
)
DEEPEP_BY_STEP = TransportBackend(
    "deepep_low_latency+deepep_high_throughput",
    f"{_TRANSPORTS}.deepep:DeepEPByStep",
    BOTH,
    has_flag=False,
    auto_order=10,
    small_steps=_LOW_LATENCY_TOKENS,
    buffer_rows=lambda wire, ranks: _low_latency_rows(wire, ranks) + _high_throughput_rows(wire, ranks),
    **_DEEPEP,
    **_LOW_LATENCY,
    **_HIGH_THROUGHPUT,
)
ALL_TRANSPORTS = {
    backend.name: backend
    for backend in (
        LOCAL,
        TransportBackend(
            "naive",
            f"{_TRANSPORTS}.naive:Naive",
            TOKEN_MAJOR,
            auto_order=40,
            # With no more ranks than top-k, most tokens visit most ranks, and counting them first gains nothing.
            # On a node's GPUs, it gains less than a wait for the counts in every layer costs.
            auto_if=lambda context: (
                context.token_major and context.ranks <= max(context.top_k, _NODE_GPUS if context.graphs else 0)
            ),
            same_graph=True,
            overlaps=True,
            **_ANY_DEVICE,
        ),
        TransportBackend(
            "alltoall",
            f"{_TRANSPORTS}.alltoall:AllToAll",
            BOTH,
            auto_order=50,
            same_graph=True,
            worst_case_rows=_alltoall_graph_rows,
            peak_rows=lambda wire, ranks: _all_room(wire, ranks) // min(ranks, wire.top_k),  # it packs every copy
            waits=True,
            overlaps=True,
            deterministic=_CPU + _GPU,
            **_ANY_DEVICE,
        ),
        TransportBackend(
            "deepep_high_throughput",
            f"{_TRANSPORTS}.deepep:DeepEPHighThroughput",
            TOKEN_MAJOR,
            auto_order=20,
            auto_if=lambda context: context.token_major,
            max_top_k=32,
            splits_decodes=False,
            buffer_rows=_high_throughput_rows,
            **_DEEPEP,
            **_HIGH_THROUGHPUT,
        ),
        TransportBackend(
            "deepep_low_latency",
            f"{_TRANSPORTS}.deepep:DeepEPLowLatency",
            EXPERT_MAJOR,
            auto_order=20,
            auto_if=lambda context: not context.token_major,
            rank_counts=(*range(1, DEEPEP_NODE_RANKS), *range(DEEPEP_NODE_RANKS, 161, DEEPEP_NODE_RANKS)),
            round_tokens=(_LOW_LATENCY_TOKENS, 512, 1024),
            max_round_tokens=1024,  # an expert's count of sent tokens shares a word with a tag of this value
            deterministic=_GPU,
            buffer_rows=_low_latency_rows,
            **_DEEPEP,
            **_LOW_LATENCY,
        ),
        TransportBackend(
            "nvshmem",
            f"{_TRANSPORTS}.nvshmem:Nvshmem",
            BOTH,
            small_steps=256,
            library=NVSHMEM,
            maps_peers=True,
            node_ranks=WHOLE_GROUP,
            buffer_rows=lambda wire, ranks: wire.most_sent * (ranks + wire.top_k),
            peak_rows=lambda wire, ranks: min(_all_room(wire, ranks), 32768 // (ranks + wire.top_k)),
            capabilities=_HOPPER,
            nvcc=True,
            deterministic=_GPU,
            max_top_k=32,
        ),
        TransportBackend(
            "pplx",
            f"{_TRANSPORTS}.pplx:Pplx",
            EXPERT_MAJOR,
            auto_order=30,
            library=PPLX,
            maps_peers=True,
            reopens=False,
            fabric=Fabric.GPUDIRECT,
            buffer_rows=lambda wire, ranks: 3 * wire.expert_major_rows(ranks),
            formats=(Format.PLAIN, Format.FP8_TENSOR, Format.FP8_ROW, Format.FP8_GROUP),
            round_tokens=(128,),  # on one node, its kernels take no more tokens than the card has SMs
        ),
        DEEPEP_BY_STEP,
    )
}
TRANSPORTS = {name: backend for name, backend in ALL_TRANSPORTS.items() if backend.has_flag}
"""By `--all2all-backend`."""
AUTO_TRANSPORTS = sorted(
    (backend for backend in ALL_TRANSPORTS.values() if backend.auto_order), key=lambda backend: backend.auto_order
)
"""Those that `auto` may try for a group of several ranks, best first."""
FIRST_CHOICE = AUTO_TRANSPORTS[0]
"""The doctor and the chart warn where this one cannot run."""
LAST_RESORT = AUTO_TRANSPORTS[-1]
"""It runs anywhere, so error messages suggest it, and it stands in for one that a group cannot use at present."""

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
