"""What each transport and each kind of experts takes, and what it needs of the machine."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

import torch

from moray.errors import MorayError
from moray.kernels.nvcc import find_nvcc
from moray.moe.experts.base import ExpertSpec
from moray.moe.transports.base import Layout
from moray.moe.transports.wire import WIRE_FORMATS
from moray.quant.tensor import Format

TOKEN_MAJOR, EXPERT_MAJOR, BOTH = (Layout.TOKEN_MAJOR,), (Layout.EXPERT_MAJOR,), tuple(Layout)
DISPATCH_FORMATS = {"bf16": Format.PLAIN, "fp8": Format.FP8_GROUP} | {one.value: one for one in WIRE_FORMATS[1:]}
"""By `--dispatch-format`. `fp8` is the experts' own FP8 where the transport carries that."""


@dataclass(frozen=True)
class Backend:
    name: str
    path: str
    """`module:Class`, imported only when chosen."""
    layouts: tuple[Layout, ...]
    """The preferred one first."""
    devices: tuple[str, ...] = ("cuda",)
    package: tuple[str, str] | None = None
    """A module that it needs, and the extra that installs it, if any does."""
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

    def obstacles(self, device: str, ranks: int, capability: int | None) -> list[str]:
        """`capability` is None where the ranks' GPU is not in sight."""
        if device not in self.devices:
            return ["it needs GPUs, and the ranks run on CPUs"]
        found = []
        if self.package and not find_spec(self.package[0]):
            module, extra = self.package
            origin = f"it comes with the `{extra}` extra" if extra else "no wheel of it exists"
            found.append(f"{module} is not installed ({origin})")
        if device == "cuda" and capability is not None:
            if capability not in self.capabilities:
                found.append(f"it needs compute capability {self.generations}, and this GPU has {capability / 10}")
            if self.nvcc and not find_nvcc():
                found.append("it needs nvcc (install the CUDA toolkit, or set CUDA_HOME)")
        return found

    @property
    def capability(self) -> int:
        return self.capabilities[0]

    @property
    def generations(self) -> str:
        first, last = self.capabilities[0] / 10, self.capabilities[-1] / 10
        return f"{first}" if first == last else f"{first} or later" if last > 99 else f"{first} to {last}"


@dataclass(frozen=True)
class TransportBackend(Backend):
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

    def limits(self, hidden: int, top_k: int) -> list[str]:
        """What it cannot take of a model."""
        sizes = (("experts", top_k, self.max_top_k), ("values", hidden, self.max_hidden))
        return [f"it takes at most {most} {what} a token, not {n}" for what, n, most in sizes if most and n > most]

    def lacks(self, format: Format) -> str | None:
        """Why the installed build of its library cannot carry one of `formats`. This imports the library."""
        reason: str | None = getattr(self.load(), "lacks", lambda format: None)(format)
        return reason

    def obstacles(self, device: str, ranks: int, capability: int | None) -> list[str]:
        found = super().obstacles(device, ranks, capability)
        if self.rank_counts and ranks not in self.rank_counts:
            found.insert(0, f"it takes expert groups of {', '.join(map(str, self.rank_counts))} ranks, not {ranks}")
        return found


@dataclass(frozen=True)
class ExpertsBackend(Backend):
    """All of them take every wire format, and convert those in which they do not compute."""

    formats: tuple[tuple[Format, Format], ...] | None = None
    """Of weights and activations. None is every pair."""
    plain_swiglu: bool = False
    """It has no biases and no clamp."""

    def fails(self, spec: ExpertSpec, device: torch.device) -> str | None:
        """Why a library's experts did not pass the check against the reference that building them makes."""
        try:
            self.load()(spec, 2, device)
        except Exception as error:  # it compiles and downloads kernels, and either can fail in any way
            return str(error)
        return None


_CPU, _GPU = ("cpu",), ("cuda",)
_ANY_DEVICE: dict[str, Any] = {"devices": _CPU + _GPU, "capabilities": range(1000)}
_DEEPEP = ("deep_ep", "deepep")
_FLASHINFER = ("flashinfer", "cuda")
_DEEPEP_RANKS = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160)
_HOPPER, _BLACKWELL = range(90, 91), range(100, 104)
_TRANSPORTS, _EXPERTS = "moray.moe.transports", "moray.moe.experts"
_LOW_LATENCY: dict[str, Any] = {"package": _DEEPEP, "max_top_k": 11, "max_hidden": 8192, "own_quantiser": True}
_HIGH_THROUGHPUT: dict[str, Any] = {"rank_counts": _DEEPEP_RANKS, "graph_ranks": 8, "waits": True, "overlaps": True}

LOCAL = TransportBackend("local", f"{_TRANSPORTS}.local:Local", BOTH, overlaps=True, **_ANY_DEVICE)
DEEPEP_BY_STEP = TransportBackend(
    "deepep_low_latency+deepep_high_throughput",
    f"{_TRANSPORTS}.deepep:DeepEPByStep",
    BOTH,
    formats=(Format.PLAIN, Format.FP8_GROUP, Format.NVFP4),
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
            package=_DEEPEP,
            max_top_k=32,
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
            **_LOW_LATENCY,
        ),
        TransportBackend(
            "nvshmem",
            f"{_TRANSPORTS}.nvshmem:Nvshmem",
            EXPERT_MAJOR,
            package=("nvshmem", "cuda"),
            capabilities=_HOPPER,
            nvcc=True,
            deterministic=_GPU,
            max_top_k=32,
        ),
        TransportBackend(
            "pplx",
            f"{_TRANSPORTS}.pplx:Pplx",
            EXPERT_MAJOR,
            package=("pplx_kernels", ""),
            formats=(Format.PLAIN, Format.FP8_TENSOR, Format.FP8_ROW, Format.FP8_GROUP),
            round_tokens=256,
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
        ExpertsBackend("moray", f"{_EXPERTS}.fused:FusedExperts", BOTH, package=("triton", "cuda"), deterministic=_GPU),
        ExpertsBackend(
            "flashinfer_cutlass",
            f"{_EXPERTS}.flashinfer:CutlassExperts.checked",
            TOKEN_MAJOR,
            package=_FLASHINFER,
            capabilities=_HOPPER,
            nvcc=True,
            formats=((Format.PLAIN, Format.PLAIN), (Format.FP8_BLOCK, Format.FP8_GROUP), (Format.MXFP4, Format.PLAIN)),
        ),
        ExpertsBackend(
            "flashinfer_trtllm",
            f"{_EXPERTS}.flashinfer:TrtllmExperts.checked",
            TOKEN_MAJOR,
            package=_FLASHINFER,
            capabilities=_BLACKWELL,
            nvcc=True,
            formats=((Format.MXFP4, Format.PLAIN), (Format.MXFP4, Format.MXFP8)),
        ),
        ExpertsBackend(
            "flashinfer_cutedsl",
            f"{_EXPERTS}.flashinfer:CutedslExperts.checked",
            EXPERT_MAJOR,
            package=_FLASHINFER,
            capabilities=_BLACKWELL,
            nvcc=True,
            formats=((Format.NVFP4, Format.NVFP4),),
            plain_swiglu=True,
        ),
    )
}
