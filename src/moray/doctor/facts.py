"""Reading a node. Nothing here judges, creates a CUDA context or changes anything."""

import os
import platform
import re
import resource
import shutil
import sysconfig
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch

from moray.kernels.nvcc import find_nvcc

MODULES = {"moray": "moray-serve", "ray": "ray", "torch": "torch", "transformers": "transformers", "triton": "triton"}
MODULES |= {"flashinfer": "flashinfer-python", "deep_ep": "sgl-deep-ep", "nvshmem": "nvshmem4py-cu13"}
MODULES |= {"pplx_kernels": "pplx-kernels"}
"""Each with the distribution that usually provides it."""
CAP_IPC_LOCK = 14


class Gpu(NamedTuple):
    name: str
    capability: int
    """10 * major + minor."""
    peers: int
    """How many of the node's other GPUs it can address."""


class Nic(NamedTuple):
    name: str
    driver: str
    active: bool
    device: str
    """Its verbs device, as a path under /dev."""
    access: str
    """`open`, `denied` or `missing`."""


@dataclass(frozen=True)
class Facts:
    gpus: tuple[Gpu, ...]
    """Those that torch can use."""
    gpu_devices: int
    """Those under /dev, whether or not torch can use them."""
    driver: str | None
    torch_cuda: str | None
    """The CUDA version that torch was built for."""
    gpu_doorbells: bool
    """A GPU, or GDRCopy on its behalf, may ring a NIC's doorbell, as IBGDA does."""
    tools: dict[str, str | None]
    versions: dict[str, str]
    """Of Python, and of the modules that are installed."""
    nics: tuple[Nic, ...]
    shm: int
    memlock: int | None
    """None without a limit."""


def gather(root: Path = Path("/")) -> Facts:
    """`root` holds dev, proc and sys."""
    driver = re.search(r"\s(\d{3,}\.\d+(?:\.\d+)?)\s", _text(root / "proc/driver/nvidia/version"))
    header = Path(sysconfig.get_path("include"), "Python.h")
    return Facts(
        gpus=_gpus(),
        gpu_devices=len(list(root.glob("dev/nvidia[0-9]*"))),
        driver=driver[1] if driver else None,
        torch_cuda=torch.version.cuda,
        gpu_doorbells="PeerMappingOverride=1" in _text(root / "proc/driver/nvidia/params")
        or (root / "dev/gdrdrv").exists(),
        tools={
            "nvcc": find_nvcc(),
            "g++": shutil.which(os.environ.get("CXX", "g++")) or shutil.which("c++"),
            "Python.h": str(header) if header.exists() else None,
        },
        versions={"python": platform.python_version()} | {name: _version(name) for name in MODULES if find_spec(name)},
        nics=tuple(_nic(folder, root) for folder in sorted(root.glob("sys/class/infiniband/*"))),
        shm=shutil.disk_usage(root / "dev/shm").total if (root / "dev/shm").is_dir() else 0,
        memlock=_memlock(root),
    )


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _version(module: str) -> str:
    for name in (MODULES[module], module):
        for distribution in metadata.distributions(name=name):
            return distribution.version
    return "unknown"


def _gpus() -> tuple[Gpu, ...]:
    cards = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    found = []
    for card in cards:
        properties = torch.cuda.get_device_properties(card)
        peers = sum(torch.cuda.can_device_access_peer(card, other) for other in cards if other != card)
        found.append(Gpu(properties.name, 10 * properties.major + properties.minor, peers))
    return tuple(found)


def _nic(folder: Path, root: Path) -> Nic:
    """A container sees all the host's NICs under /sys, and under /dev only those that it was given."""
    verbs = next((path.name for path in folder.glob("device/infiniband_verbs/uverbs*")), "uverbs")
    device = root / "dev/infiniband" / verbs
    access = "missing" if not device.exists() else "open" if os.access(device, os.R_OK | os.W_OK) else "denied"
    active = any("ACTIVE" in _text(state) for state in folder.glob("ports/*/state"))
    return Nic(folder.name, (folder / "device/driver").resolve().name, active, f"/dev/infiniband/{verbs}", access)


def _memlock(root: Path) -> int | None:
    held = re.search(r"^CapEff:\s*(\w+)", _text(root / "proc/self/status"), re.MULTILINE)
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return None if limit == resource.RLIM_INFINITY or (held and int(held[1], 16) >> CAP_IPC_LOCK & 1) else limit
