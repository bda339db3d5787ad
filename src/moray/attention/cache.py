"""The KV cache's storage, and where one step's rows lie in it."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moray.messages.requests import PAGE_SIZE

Ints = NDArray[np.int32]


def starts(counts: Ints) -> Ints:
    """Where each of these runs begins, and where the last one ends."""
    found = np.zeros(len(counts) + 1, np.int32)
    np.cumsum(counts, out=found[1:])
    return found


@dataclass(frozen=True)
class Layout:
    """One step's sequences, on the host. A sequence's rows are the last of its `lengths` tokens."""

    row_starts: Ints  # [sequences + 1]
    page_starts: Ints  # [sequences + 1], into `pages`
    pages: Ints
    lengths: Ints  # [sequences]

    def in_blocks(self, size: int) -> "Layout":
        """The same rows, with each block of `size` tokens that has any as a sequence of its own."""
        counts, lengths, pages = [], [], []
        for first_page, rows, end in zip(self.page_starts, np.diff(self.row_starts), self.lengths, strict=False):
            for block in range((end - rows) // size * size, end, size):
                stop = min(block + size, end)
                counts.append(stop - max(block, end - rows))
                lengths.append(stop - block)
                pages.append(self.pages[first_page + block // PAGE_SIZE : first_page - (-stop // PAGE_SIZE)])
        sizes = np.array(lengths, np.int32)
        return Layout(starts(np.array(counts)), starts(-(-sizes // PAGE_SIZE)), np.concatenate(pages), sizes)


class View(NamedTuple):
    """What some layers attend to in one step."""

    layout: Layout
    window: int | None


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    windows: tuple[int | None, ...]
    """For each layer, how many tokens a query sees, itself included; None for all."""
    blocks: bool = False
    """The windows do not slide: they are fixed blocks of whole pages, and a query sees its own block."""
    latent: int | None = None
    """The cache holds no values: they are the first so many columns of the keys."""

    def shard(self, ranks: int) -> "AttentionSpec":
        """One tensor-parallel rank's share. With more ranks than KV heads, neighbours hold the same one."""
        return replace(self, heads=self.heads // ranks, kv_heads=max(self.kv_heads // ranks, 1))

    def cache_shape(self, pages: int) -> tuple[int, ...]:
        """`[layers, keys and values, pages, PAGE_SIZE, kv_heads, head_dim]`."""
        return len(self.windows), 1 if self.latent else 2, pages, PAGE_SIZE, self.kv_heads, self.head_dim

    def page_bytes(self, dtype: torch.dtype) -> int:
        return int(np.prod(self.cache_shape(1))) * dtype.itemsize

    def views(self, layout: Layout) -> dict[int | None, View]:
        """By each distinct entry of `windows`."""
        return {
            size: View(layout.in_blocks(size), None) if size and self.blocks else View(layout, size)
            for size in dict.fromkeys(self.windows)
        }


def allocate_cache(spec: AttentionSpec, pages: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Not cleared: rows are read only once written."""
    return torch.empty(spec.cache_shape(pages), dtype=dtype, device=device)


class Attention(Protocol):
    cache: Tensor

    def plan(self, layout: Layout, *, graph: bool) -> None:
        """Prepare for a step. With `graph`, every step of as many rows uses the same device buffers."""

    def __call__(self, layer: int, queries: Tensor, sinks: Tensor | None) -> Tensor:
        """Causal attention of `[rows, heads, head_dim]` over the cache, which already holds these rows.

        `sinks` is a float32 logit for each head, which joins the softmax and has no value.
        """


Backend = Attention
