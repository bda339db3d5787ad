"""MLA by FlashInfer: over a compressed cache, with queries that have absorbed the keys' projection."""

import math
from functools import partial

import numpy as np
import torch
from flashinfer.mla import BatchMLAPagedAttentionWrapper, MLAPlanMetadata
from torch import Tensor

from moray.attention.cache import NO_WORDS, Attention, AttentionMetadata, AttentionSpec, Heads, Ints, starts, write_rows
from moray.messages.requests import PAGE_SIZE

WORKSPACE_BYTES = 256 << 20
PLAN_ROWS = 8192
"""A larger step gets several plans. One holds 16,384 work items: at most one a row, and one an SM for split keys."""
TILE_HEADS = 128
"""FlashInfer's causal mask is wrong where a tile of this many queries ends inside a row, so it refuses such plans."""


class FlashInferAttention:
    """A wrapper holds one plan. Each graph keeps its wrappers and plans them again; other steps get new ones."""

    mixes = False

    def __init__(self, spec: AttentionSpec, cache: Tensor, step_pages: int) -> None:
        assert spec.latent
        self.spec, self.cache, self._step_pages = spec, cache, step_pages
        self._latent = spec.latent
        self._heads = math.gcd(spec.heads, TILE_HEADS)  # in one launch
        self._layers = [self._split(slab[0, :, :, 0]) for slab in cache]
        self._workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=cache.device)
        # Graphs run one at a time, so those whose inputs lie in one place share their pages. Two micro-batches do not.
        self._graph_pages: dict[tuple[int, int], Tensor] = {}  # by that place and the first row
        self._graph_wrappers: dict[tuple[int, int, int], BatchMLAPagedAttentionWrapper] = {}  # and by the end

    def graph_words(self) -> int:
        return 0

    def describe(self, metadata: AttentionMetadata, *, graph: bool) -> Ints:
        """Nothing: FlashInfer reads the page numbers on the host, and would wait for any that are on the device."""
        return NO_WORDS

    def plan(self, metadata: AttentionMetadata, words: Tensor, *, graph: bool) -> Attention:
        rows, wrappers = int(metadata.counts.sum()), []
        for first in range(0, rows, PLAN_ROWS):
            end = min(first + PLAN_ROWS, rows)
            if graph:
                wrapper = self._graph_wrapper(words.untyped_storage().data_ptr(), first, end)
            else:
                wrapper = BatchMLAPagedAttentionWrapper(self._workspace, backend="fa2")
            wrapper.plan(
                metadata=MLAPlanMetadata.csr(*map(self._on_host, _page_table(metadata, first, end))),
                num_heads=self._heads,
                head_dim_ckv=self._latent,
                head_dim_kpe=self.spec.head_dim - self._latent,
                page_size=PAGE_SIZE,
                causal=not graph,
                sm_scale=self.spec.scale,
                q_data_type=self.cache.dtype,
                kv_data_type=self.cache.dtype,
                query_layout="split",
                kv_cache_layout="split",
            )
            wrappers.append(wrapper)
        return partial(self._attend, wrappers)

    def _attend(
        self, wrappers: list[BatchMLAPagedAttentionWrapper], layer: int, qkv: Tensor, slot_mapping: Tensor, heads: Heads
    ) -> Tensor:
        write_rows(self.cache[layer], slot_mapping[0], qkv[:, -1:, None])
        out = qkv.new_empty(len(qkv), self.spec.heads, self._latent)
        for index, wrapper in enumerate(wrappers):
            for head in range(0, self.spec.heads, self._heads):
                part = slice(index * PLAN_ROWS, (index + 1) * PLAN_ROWS), slice(head, head + self._heads)
                wrapper.run(query=self._split(qkv[part]), kv_cache=self._layers[layer], out=out[part])
        return out

    def _graph_wrapper(self, place: int, first: int, end: int) -> BatchMLAPagedAttentionWrapper:
        ints = partial(torch.zeros, dtype=torch.int32, device=self.cache.device)
        if (place, first) not in self._graph_pages:
            self._graph_pages[place, first] = ints(self._step_pages)
        if (place, first, end) not in self._graph_wrappers:
            self._graph_wrappers[place, first, end] = BatchMLAPagedAttentionWrapper(
                self._workspace,
                use_cuda_graph=True,
                qo_indptr=ints(end - first + 1),
                kv_indptr=ints(end - first + 1),
                kv_indices=self._graph_pages[place, first],
                kv_len_arr=ints(end - first),
                backend="fa2",
            )
        return self._graph_wrappers[place, first, end]

    def _on_host(self, array: Ints) -> Tensor:
        """Pinned, so that FlashInfer's copy to the device does not wait."""
        tensor = torch.from_numpy(array.astype(np.int32, copy=False))
        return tensor.pin_memory() if self.cache.is_cuda else tensor

    def _split(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x[..., : self._latent], x[..., self._latent :]


def _page_table(metadata: AttentionMetadata, first: int, end: int) -> tuple[Ints, Ints, Ints, Ints]:
    """FlashInfer's `qo_indptr`, `kv_indptr`, `kv_indices` and `kv_len_arr` for a range of the step's rows.

    A sequence holds pages for its whole prompt, but FlashInfer must get only those that its rows here can see.
    """
    ends = np.minimum(metadata.rows + metadata.counts, end)
    counts = ends - np.maximum(metadata.rows, first)
    inside = counts > 0
    lengths = (metadata.positions + ends - metadata.rows)[inside]
    page_counts = (lengths + PAGE_SIZE - 1) // PAGE_SIZE
    page_starts = starts(page_counts)
    shifts = (metadata.bases[0, inside] - page_starts[:-1]).repeat(page_counts)
    pages = metadata.pages[np.arange(page_starts[-1], dtype=np.int32) + shifts]
    return starts(counts[inside]), page_starts, pages, lengths
