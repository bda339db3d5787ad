"""The KV cache's storage, and where one step's rows lie in it."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moray.messages.requests import PAGE_SIZE

Ints = NDArray[np.int32]


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    windows: tuple[int | None, ...]
    """For each layer, how many tokens a query sees, itself included; None for all."""

    def page_bytes(self, dtype: torch.dtype) -> int:
        return len(self.windows) * 2 * PAGE_SIZE * self.kv_heads * self.head_dim * dtype.itemsize


def allocate_cache(spec: AttentionSpec, pages: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`[layers, keys or values, pages, PAGE_SIZE, kv_heads, head_dim]`. Rows are read only once written."""
    return torch.empty(len(spec.windows), 2, pages, PAGE_SIZE, spec.kv_heads, spec.head_dim, dtype=dtype, device=device)


@dataclass(frozen=True)
class Layout:
    """One step's sequences, on the host. A sequence's rows are the last of its `lengths` tokens."""

    row_starts: Ints  # [sequences + 1]
    page_starts: Ints  # [sequences + 1], into `pages`
    pages: Ints
    lengths: Ints  # [sequences]


class Attention(Protocol):
    cache: Tensor

    def plan(self, layout: Layout, *, graph: bool) -> None:
        """Prepare for a step. With `graph`, every step of as many rows uses the same device buffers."""

    def __call__(self, layer: int, queries: Tensor, sinks: Tensor | None) -> Tensor:
        """Causal attention of `[rows, heads, head_dim]` over the cache, which already holds these rows.

        `sinks` is a float32 logit for each head, which joins the softmax and has no value.
        """
