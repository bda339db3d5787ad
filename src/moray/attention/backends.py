"""The choice of attention kernels for an expert group."""

import torch
from torch import Tensor

from moray.attention.cache import AttentionBackend, AttentionSpec
from moray.attention.hopper import HopperAttention
from moray.attention.reference import TorchAttention
from moray.config.engine import EngineConfig
from moray.errors import MorayError
from moray.messages.hardware import GroupHardware

FLASHINFER_MLA = "flashinfer_mla"


def choose_attention(
    config: EngineConfig, spec: AttentionSpec, hardware: GroupHardware, against_flashinfer: list[str]
) -> tuple[str, dict[str, str]]:
    """The back end's name; and if that is Triton, the faster one that was passed over, with the reason."""
    if config.device != "cuda":
        return "torch", {}
    fp8_cache = config.kv_cache_dtype == "fp8"
    if fp8_cache and any(capability < 89 for capability in hardware.capabilities):
        raise MorayError("--kv-cache-dtype fp8 needs a GPU of compute capability 8.9 or later")
    if spec.latent:
        best, obstacles = FLASHINFER_MLA, list(against_flashinfer)
        if fp8_cache:
            obstacles.append("it takes no FP8 KV cache")
        if config.deterministic:
            obstacles.append("its bits depend on the batch, which --deterministic rules out")
        if best in hardware.failed:
            obstacles.append(hardware.failed[best])
    else:
        best, obstacles = "hopper", []
        if others := hardware.capabilities - {90}:
            obstacles.append(f"it needs compute capability 9.0, and a GPU has {min(others) / 10}")
        if not HopperAttention.takes(spec):
            obstacles.append(f"it takes no heads of size {spec.head_dim}")
    if obstacles:
        return "triton", {best: "; ".join(obstacles)}
    return best, {}


def build_attention(
    name: str, spec: AttentionSpec, cache: Tensor, step_pages: int, dtype: torch.dtype, *, deterministic: bool
) -> AttentionBackend:
    """`dtype` is that of the queries. A library is imported only when its back end is chosen."""
    if name == "torch":
        return TorchAttention(spec, cache, deterministic=deterministic)
    if name == "hopper":
        return HopperAttention(spec, cache, step_pages, deterministic=deterministic)
    if name == FLASHINFER_MLA:
        from moray.attention.flashinfer import FlashInferAttention

        return FlashInferAttention(spec, cache, step_pages)
    from moray.attention.triton import TritonAttention

    backend = TritonAttention(spec, cache, step_pages, deterministic=deterministic)
    backend.warm_up(dtype, cache.device)
    return backend
