"""Several residual streams in place of one, for any family: manifold-constrained hyper-connections (mHC).

A block reads a gated sum of the streams. Its result is added to each under another gate, while the streams are mixed
with each other. All the gates, and the mix, are projected from the streams themselves.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from moray.errors import MorayError
from moray.kernels.hopper import is_hopper
from moray.kernels.streams.twins import GPU_COLUMNS, GPU_STREAMS, StreamOps, StreamSpec, StreamWeights
from moray.models.loader.checkpoint import Source


class StoredGates(NamedTuple):
    projection: Tensor
    scales: Tensor  # for the reading gates, the writing gates and the mix, as far as it has them
    bias: Tensor


def read_gates(source: Source, prefix: str, spec: StreamSpec, hidden: int, *, writes: bool = True) -> StoredGates:
    """The final norm only reads."""
    logits = spec.logits if writes else spec.count
    return StoredGates(
        source.read(f"{prefix}fn", (logits, spec.count * hidden)),
        source.read(f"{prefix}scale", (3 if writes else 1,)),
        source.read(f"{prefix}base", (logits,)),
    )


def own_gates(stored: StoredGates, ops: StreamOps, device: torch.device) -> StreamWeights:
    """Gates that are not stored get zeros."""
    spec, given = ops.spec, len(stored.bias)
    projection = torch.zeros(spec.logits, stored.projection.shape[1], device=device)
    affine = torch.zeros(2, spec.logits, device=device)
    projection[:given], affine[1, :given] = stored.projection, stored.bias
    for scales, scale in zip(affine[0].tensor_split([spec.count, 2 * spec.count]), stored.scales, strict=False):
        scales.copy_(scale)
    return StreamWeights(ops.pack(projection), affine)


def stream_ops(spec: StreamSpec, device: torch.device, *, fused: bool, deterministic: bool) -> StreamOps:
    if not fused:
        return StreamOps(spec, deterministic)
    from moray.kernels.streams.fused import FusedStreamOps
    from moray.kernels.streams.hopper import HopperStreamOps

    if is_hopper(device) and not deterministic:
        return HopperStreamOps(spec, device)
    return FusedStreamOps(spec, deterministic)


def check_streams_for_gpus(spec: StreamSpec, hidden: int) -> None:
    if spec.count != GPU_STREAMS or hidden % GPU_COLUMNS:
        raise MorayError(
            f"GPUs take {GPU_STREAMS} residual streams of a multiple of {GPU_COLUMNS} columns, "
            f"not {spec.count} of {hidden}"
        )
