"""The KV cache's shape, where one step's rows lie in it, and what every attention back end offers.

Layers with the same window form KV cache groups, and each group has its own page table (`table` is its index). A
`slab` is the storage of one layer of each group. A step's description for the kernels is an array of int32 `words`.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moray.kernels.mla.operands import HeadWeights, PagedLatents
from moray.kernels.mla.twins import LatentOps
from moray.messages.requests import PAGE_SIZE
from moray.quant.rows import Activations, InputFormat
from moray.scheduler.pages import ENDLESS, AttentionWindow

Ints = NDArray[np.int32]
NO_WORDS: Ints = np.zeros(0, np.int32)
FP8 = torch.float8_e4m3fn


def starts(counts: Ints) -> Ints:
    """Where each of these runs begins, and where the last one ends."""
    found = np.zeros(len(counts) + 1, np.int32)
    counts.cumsum(out=found[1:])
    return found


class AttentionMetadata(NamedTuple):
    """One step's sequences, on the host."""

    rows: Ints  # [sequences]: where each one's rows start among the step's
    counts: Ints  # [sequences]: its query length, which is 1 in decode
    positions: Ints  # [sequences]: the position of its first row
    bases: Ints  # [KV cache groups, sequences]: its page i is pages[base + i], if any of its rows sees that page
    pages: Ints  # all the page tables, end to end
    room: int = 0
    """In a CUDA graph of mixed prefill and decode: the most sequences that any of its steps has. Otherwise 0."""

    @property
    def kind(self) -> tuple[int, int]:
        """What the steps of one graph share: their number of rows, and their room."""
        return self.rows.item(-1) + self.counts.item(-1), self.room


class CacheLocation(NamedTuple):
    """Where a layer's keys and values are."""

    table: int  # its KV cache group
    slab: int  # its index within that group, and so along the cache's first dimension


class Sparsity(NamedTuple):
    """Each row attends only to the tokens that an indexer scores highest."""

    top_k: int
    key_dim: int  # of the key that each indexer caches for a token


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    windows: tuple[int | None, ...]
    """For each layer, how many tokens a query sees, itself included; None for all."""
    blocks: bool = False
    """Chunked attention: the windows are fixed blocks of whole pages, and a query sees its own block."""
    latent: int | None = None
    """MLA's `kv_lora_rank`. The cache then holds no values: they are that many first columns of the keys."""
    sparsity: Sparsity | None = None
    indexers: int = 0
    """The layers that have one."""
    page_axis: ClassVar[int] = 2
    """Of `cache_shape`."""

    def shard(self, ranks: int) -> "AttentionSpec":
        """One tensor-parallel rank's share. With more ranks than KV heads, neighbours hold the same one."""
        return replace(self, heads=self.heads // ranks, kv_heads=max(self.kv_heads // ranks, 1))

    def joined(self, layers: list["AttentionSpec"]) -> "AttentionSpec":
        """For all these layers, which are like this one except in their windows, and in having an indexer."""
        (shape,) = {replace(layer, windows=(), indexers=0) for layer in layers}
        windows = tuple(layer.windows[0] for layer in layers)
        return replace(shape, windows=windows, indexers=sum(layer.indexers for layer in layers))

    def in_cache(self, dtype: torch.dtype, cache_dtype: torch.dtype) -> "AttentionSpec":
        """For rows of one type in a cache of the other."""
        return self

    @property
    def group(self) -> int:
        """GQA's query heads for each KV head."""
        return self.heads // self.kv_heads

    @property
    def slabs(self) -> int:
        """The layers in a KV cache group. They share pages and a window, so they can free a page together."""
        return min(Counter(self.windows).values())

    @cached_property
    def cache_locations(self) -> list[CacheLocation]:
        """By layer. The layers of each window fill one KV cache group after another."""
        tables: dict[tuple[int | None, int], int] = {}
        found = []
        for layer, window in enumerate(self.windows):
            earlier_with_window = self.windows[:layer].count(window)
            run, slab = divmod(earlier_with_window, self.slabs)
            table = tables.setdefault((window, run), len(tables))
            found.append(CacheLocation(table, slab))
        return found

    @cached_property
    def attention_windows(self) -> tuple[AttentionWindow, ...]:
        """By KV cache group."""
        sizes = {location.table: window for location, window in zip(self.cache_locations, self.windows, strict=True)}
        return tuple(AttentionWindow(size or ENDLESS, self.blocks and size is not None) for size in sizes.values())

    def cache_shape(self, pages: int) -> tuple[int, ...]:
        """`[slabs, keys and values, pages, PAGE_SIZE, kv_heads, head_dim]`."""
        return self.slabs, 1 if self.latent else 2, pages, PAGE_SIZE, self.kv_heads, self.head_dim

    def page_bytes(self, dtype: torch.dtype) -> int:
        index_keys = self.indexers * PAGE_SIZE * self.sparsity.key_dim if self.sparsity else 0
        return (math.prod(self.cache_shape(1)) + index_keys) * dtype.itemsize


def allocate_cache(spec: AttentionSpec, pages: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Not cleared: rows count only once written."""
    return torch.empty(spec.cache_shape(pages), dtype=dtype, device=device)


def write_rows(slab: Tensor, slot_mapping: Tensor, rows: Tensor) -> None:
    """Put `[rows, keys and values, kv_heads, head_dim]` in a slab. FP8 saturates."""
    if slab.dtype == FP8:
        limit = torch.finfo(FP8).max
        slab, rows = slab.view(torch.uint8), rows.clamp(-limit, limit).to(FP8).view(torch.uint8)
    slab.flatten(1, 2)[:, slot_mapping] = rows.transpose(0, 1)


class Heads(NamedTuple):
    """What one layer does to its queries and keys, in this order: QK norm, RoPE, a scale, and attention sinks."""

    norms: Tensor | None = None  # [query or key, head_dim]
    eps: float = 0.0
    rotations: Tensor | None = None  # float32 [rows, cos or sin, head_dim / 2]
    query_scales: Tensor | None = None  # float32, one for each row
    sinks: Tensor | None = None  # a float32 logit for each head, which joins the softmax and has no value
    k_scale: float = 1.0  # an FP8 cache holds key / k_scale
    v_scale: float = 1.0


class Attention(Protocol):
    """Of one step."""

    def __call__(self, layer: int, qkv: Tensor, slot_mapping: Tensor, heads: Heads) -> Tensor:
        """Add the rows to the cache, and give their causal attention over it as `[rows, heads, value size]`.

        `qkv` is a contiguous `[rows, query, key and value heads, head_dim]`, and may be overwritten; MLA has no value
        head. `slot_mapping` is `[KV cache groups, rows]`.
        """


class Expansion(Protocol):
    """`kv_b_proj` as a dense layer."""

    @property
    def takes(self) -> InputFormat: ...

    def __call__(self, x: Activations, out: Tensor | None = None, live: Tensor | None = None) -> Tensor: ...


class LatentLayer(NamedTuple):
    """The parts of an MLA layer that lie between its queries and `o_proj`."""

    slab: int
    ops: LatentOps
    kv_b_proj: Expansion
    weights: HeadWeights  # the same projection
    kv_scale: float  # an FP8 cache holds latent / kv_scale


class LatentStep(ABC):
    """MLA of one step, by a back end that chooses between the absorbed and the expanded form itself."""

    @abstractmethod
    def latents(self, layer: LatentLayer) -> PagedLatents:
        """Where the layer must store the step's rows first."""

    @abstractmethod
    def attend(self, layer: LatentLayer, q: Tensor, rotations: Tensor, to: InputFormat) -> Activations:
        """From `[rows, heads, qk_head_dim]` before RoPE, which it may overwrite, to `[rows, heads * v_head_dim]`.

        The result is in the format `to` where that saves a kernel, and plain otherwise.
        """


StepAttention = Attention | LatentStep


class AttentionBackend(Protocol):
    cache: Tensor
    mixes: bool
    """Whether a CUDA graph can hold a mixed step, which has prefills as well as decodes."""

    @property
    def spec(self) -> AttentionSpec: ...

    def graph_words(self) -> int:
        """The most int32 values by which two descriptions of a graph's step can differ."""

    def describe(self, metadata: AttentionMetadata, *, graph: bool) -> Ints:
        """What the kernels need to know of a step."""

    def plan(self, metadata: AttentionMetadata, words: Tensor, *, graph: bool) -> StepAttention:
        """`words` is the description, on the device. Two plans outside graphs can be in use at once.

        With `graph`, what a plan launches suits every step of as many rows and as much room whose description arrives
        at the same address. Without room, each sequence then has one row.
        """
