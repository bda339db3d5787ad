"""Reading a node. Nothing here judges, creates a CUDA context or changes anything."""

import os
import platform
import re
import resource
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import torch

from moray.doctor.versions import installed
from moray.kernels.nvcc import find_nvcc
from moray.messages.hardware import Gpu, GroupHardware, Nic, NodeFacts, RankHardware
from moray.moe.table import LIBRARIES

CAP_IPC_LOCK = 14
PEER_MEMORY_FILES = (
    "sys/module/nvidia_peermem/version",
    "sys/kernel/mm/memory_peers/nvidia-peermem/version",
    "sys/kernel/mm/memory_peers/nv_mem/version",
)
FIRST_LINUX_WITH_RDMA_DMA_BUF = (5, 12)


def gather(root: Path = Path("/")) -> NodeFacts:
    """`root` holds dev, proc and sys."""
    driver = re.search(r"\s(\d{3,}\.\d+(?:\.\d+)?)\s", _text(root / "proc/driver/nvidia/version"))
    header = Path(sysconfig.get_path("include"), "Python.h")
    return NodeFacts(
        gpus=_gpus(),
        gpu_devices=len(list(root.glob("dev/nvidia[0-9]*"))),
        driver=driver[1] if driver else None,
        torch_cuda=torch.version.cuda,
        tools={
            "nvcc": find_nvcc(),
            "g++": shutil.which(os.environ.get("CXX", "g++")) or shutil.which("c++"),
            "Python.h": str(header) if header.exists() else None,
        },
        modules=frozenset(library.module for library in LIBRARIES if find_spec(library.module)),
        versions={"python": platform.python_version()} | installed(),
        nics=tuple(_nic(folder, root) for folder in sorted(root.glob("sys/class/infiniband/*"))),
        gpudirect_rdma=any((root / name).exists() for name in PEER_MEMORY_FILES) or _has_dma_buf(root),
        peer_mapping_override="PeerMappingOverride=1" in _text(root / "proc/driver/nvidia/params"),
        shm=shutil.disk_usage(root / "dev/shm").total if (root / "dev/shm").is_dir() else 0,
        memlock=_memlock(root),
    )


def local_hardware(device: str, ranks: int) -> GroupHardware:
    """An expert group whose ranks share this machine's GPUs, or its CPUs."""
    facts = gather()
    cards = [rank % max(len(facts.gpus), 1) if device == "cuda" else None for rank in range(ranks)]
    return GroupHardware(tuple(RankHardware("0", "this machine", card, facts) for card in cards))


def typical_node(gpus: int = 8, capability: int = 90, *, rdma: bool = True) -> NodeFacts:
    """For planning: a node whose GPUs share NVLink, with every library that Moray's extras install."""
    cards = frozenset(range(gpus))
    return NodeFacts(
        gpus=tuple(Gpu("a GPU", capability, cards - {card}) for card in range(gpus)),
        gpu_devices=gpus,
        driver=None,
        torch_cuda=None,
        tools={tool: tool for tool in ("nvcc", "g++", "Python.h")},
        modules=frozenset(library.module for library in LIBRARIES if library.extra),
        versions={},
        nics=(Nic("mlx5_0", "mlx5_core", True, "/dev/infiniband/uverbs0", "open"),) if rdma else (),
        gpudirect_rdma=rdma,
        peer_mapping_override=rdma,
        shm=1 << 30,
        memlock=None,
    )


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _has_dma_buf(root: Path) -> bool:
    """Only NVIDIA's open kernel modules export GPU memory that way."""
    linux = tuple(map(int, re.findall(r"\d+", _text(root / "proc/sys/kernel/osrelease"))[:2]))
    return "Open Kernel Module" in _text(root / "proc/driver/nvidia/version") and linux >= FIRST_LINUX_WITH_RDMA_DMA_BUF


def _gpus() -> tuple[Gpu, ...]:
    cards = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    found = []
    for card in cards:
        properties = torch.cuda.get_device_properties(card)
        peers = frozenset(other for other in cards if other != card and torch.cuda.can_device_access_peer(card, other))
        found.append(Gpu(properties.name, 10 * properties.major + properties.minor, peers))
    return tuple(found)


def _nic(folder: Path, root: Path) -> Nic:
    """A container sees all the host's NICs under /sys, and under /dev only those that it was given."""
    verbs = next((path.name for path in folder.glob("device/infiniband_verbs/uverbs*")), "uverbs")
    device = root / "dev/infiniband" / verbs
    access = "missing"
    if device.exists():
        access = "open" if os.access(device, os.R_OK | os.W_OK) else "denied"
    active = any("ACTIVE" in _text(state) for state in folder.glob("ports/*/state"))
    return Nic(folder.name, (folder / "device/driver").resolve().name, active, f"/dev/infiniband/{verbs}", access)


def _memlock(root: Path) -> int | None:
    held = re.search(r"^CapEff:\s*(\w+)", _text(root / "proc/self/status"), re.MULTILINE)
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    capabilities = int(held[1], 16) if held else 0
    may_exceed_limit = capabilities & (1 << CAP_IPC_LOCK)
    return None if limit == resource.RLIM_INFINITY or may_exceed_limit else limit
