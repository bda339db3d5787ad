"""The choice of attention kernels for an expert group."""

import torch
from torch import Tensor

from moray.attention.cache import AttentionBackend, AttentionSpec
from moray.attention.compressed import CompressedAttention, compressed_ops
from moray.attention.compressed_pages import CompressedCacheSpec
from moray.attention.hopper import HopperAttention
from moray.attention.mla import HopperMla
from moray.attention.reference import TorchAttention
from moray.attention.sparse import SparseAttention, hopper_obstacle, sparse_ops
from moray.config.engine import EngineConfig
from moray.errors import MorayError
from moray.messages.hardware import GroupHardware

HOPPER_MLA, FLASHINFER_MLA = "hopper_mla", "flashinfer_mla"
HOPPER_SPARSE, TRITON_SPARSE = "hopper_sparse", "triton_sparse"
GQA_COUNTERPARTS = {
    "torch": "torch",
    "triton": "triton",
    "hopper": "hopper",
    HOPPER_MLA: "hopper",
    FLASHINFER_MLA: "triton",
    HOPPER_SPARSE: "hopper",
    TRITON_SPARSE: "triton",
}
"""For each back end, the one for GQA that runs wherever it does."""


def choose_attention(
    config: EngineConfig, spec: AttentionSpec, hardware: GroupHardware, against_flashinfer: list[str]
) -> tuple[str, dict[str, str]]:
    """The back end's name; and the faster ones that were passed over, with the reasons."""
    if config.device != "cuda":
        return "torch", {}
    fp8_cache = config.kv_cache_dtype == "fp8"
    if fp8_cache and any(capability < 89 for capability in hardware.capabilities):
        raise MorayError("--kv-cache-dtype fp8 needs a GPU of compute capability 8.9 or later")
    not_hopper = []
    if others := hardware.capabilities - {90}:
        not_hopper.append(f"it needs compute capability 9.0, and a GPU has {min(others) / 10}")
    if sparsity := spec.index if isinstance(spec, CompressedCacheSpec) else spec.sparsity:
        if obstacle := hopper_obstacle(spec.latent or spec.head_dim, spec.head_dim, sparsity.top_k):
            not_hopper.append(obstacle)
        return (TRITON_SPARSE, {HOPPER_SPARSE: "; ".join(not_hopper)}) if not_hopper else (HOPPER_SPARSE, {})
    if not (HopperMla if spec.latent else HopperAttention).takes(spec):
        not_hopper.append(f"it takes no heads of size {spec.head_dim}")
    candidates = {HOPPER_MLA if spec.latent else "hopper": not_hopper}
    if spec.latent:
        candidates[FLASHINFER_MLA] = obstacles = list(against_flashinfer)
        if fp8_cache:
            obstacles.append("it takes no FP8 KV cache")
        if config.deterministic:
            obstacles.append("its bits depend on the batch, which --deterministic rules out")
        if FLASHINFER_MLA in hardware.failed:
            obstacles.append(hardware.failed[FLASHINFER_MLA])
    passed_over: dict[str, str] = {}
    for name, obstacles in candidates.items():
        if not obstacles:
            return name, passed_over
        passed_over[name] = "; ".join(obstacles)
    return "triton", passed_over


def gqa_beside(name: str, spec: AttentionSpec) -> str:
    """The back end for these GQA layers, on a rank that runs the named one."""
    counterpart = GQA_COUNTERPARTS[name]
    return "triton" if counterpart == "hopper" and not HopperAttention.takes(spec) else counterpart


def build_attention(
    name: str,
    spec: AttentionSpec,
    cache: Tensor,
    step_pages: int,
    dtype: torch.dtype,
    *,
    deterministic: bool,
    mla_head_dims: tuple[int, int] = (0, 0),
    max_length: int = 0,
) -> AttentionBackend:
    """`dtype` is that of the queries. A library is imported only when its back end is chosen."""
    if spec.sparsity or isinstance(spec, CompressedCacheSpec):
        hopper = name == HOPPER_SPARSE
        ops = sparse_ops(fused=name != "torch", hopper=hopper, deterministic=deterministic)
        if isinstance(spec, CompressedCacheSpec):
            own = compressed_ops(fused=name != "torch")
            return CompressedAttention(spec, cache, step_pages, max_length, dtype, ops, own, hopper=hopper)
        return SparseAttention(spec, cache, step_pages, max_length, ops)
    if name == "torch":
        return TorchAttention(spec, cache, deterministic=deterministic)
    if name == "hopper":
        return HopperAttention(spec, cache, step_pages, deterministic=deterministic)
    if name == HOPPER_MLA:
        return HopperMla(spec, cache, step_pages, mla_head_dims, deterministic=deterministic)
    if name == FLASHINFER_MLA:
        from moray.attention.flashinfer import FlashInferAttention

        return FlashInferAttention(spec, cache, step_pages)
    from moray.attention.triton import TritonAttention

    backend = TritonAttention(spec, cache, step_pages, deterministic=deterministic)
    backend.warm_up(dtype, cache.device)
    return backend
