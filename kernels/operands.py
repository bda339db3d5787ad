"""What the kernels' wrappers share. Importing this loads neither Triton nor CUDA."""

from typing import NamedTuple

import torch
from torch import Tensor


class RouterState(NamedTuple):
    """See `moray.moe.routing`, whose torch code is the twin of the kernels."""

    weight: Tensor  # [experts, hidden]
    bias: Tensor | None  # float32 [experts]
    replicas: Tensor  # int32 [experts, ranks]
    replica_counts: Tensor  # int32 [experts]
    load: Tensor | None  # int64 [experts]; None counts nothing
    top_k: int
    rule: str
    renormalise: bool
    groups: int
    top_groups: int
    scale: float
    table: Tensor | None = None  # int32 [vocabulary, top_k]


def aligned(tensor: Tensor) -> Tensor:
    """Contiguous and on a 16-byte boundary. Triton would compile again for a pointer that is not."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def raw(tensor: Tensor) -> Tensor:
    """FP8 as bytes: the kernels decode it themselves."""
    return tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn else tensor


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)
