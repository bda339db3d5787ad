"""How rows reach the ranks that hold their experts, and how the results return."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from moray.messages.plan import StepPlan
from moray.moe.batch import Batch, Routes, TokenMajor
from moray.quant.tensor import QuantTensor


@dataclass(frozen=True)
class TransportSpec:
    hidden: int
    top_k: int
    slots: int
    """On each rank."""
    capacity: int
    """The most rows that a rank sends in one round."""
    dtype: torch.dtype


class Transport(Protocol):
    """Built as `cls(spec, group)`, once for all layers. Every rank makes every call, with or without rows.

    Each method sends, and returns the function that receives, so that other work can run in between.
    """

    def dispatch(self, x: Tensor, routes: Routes, plan: StepPlan) -> Callable[[], tuple[Batch, Any]]:
        """Yields the rows for this rank's experts, and the handle that `combine` needs."""

    def combine(self, y: Tensor, handle: Any) -> Callable[[], Tensor]:
        """Yields `[tokens, hidden]`: for each token sent, the weighted sum over all its experts."""


def own_slots(slots: Tensor, rank: int, per_rank: int) -> Tensor:
    """Slots of the group as slots of this rank, with -1 for those elsewhere."""
    local = slots - rank * per_rank
    return torch.where((local >= 0) & (local < per_rank), local, -1)


def pack_rows(x: Tensor, routes: Routes) -> Tensor:
    """Each token's slots, weights and values as one row of bytes, so that one collective carries them."""
    return torch.cat([part.contiguous().view(torch.uint8) for part in (routes.slots, routes.weights, x)], 1)


def unpack_rows(rows: Tensor, spec: TransportSpec, rank: int) -> TokenMajor:
    slots, weights, x = rows.tensor_split([4 * spec.top_k, 8 * spec.top_k], 1)

    def typed(part: Tensor, dtype: torch.dtype) -> Tensor:
        return part.clone(memory_format=torch.contiguous_format).view(dtype)

    local = own_slots(typed(slots, torch.int32), rank, spec.slots)
    return TokenMajor(QuantTensor.plain(typed(x, spec.dtype)), local, typed(weights, torch.float32))
