"""Latent attention by FlashInfer: over a compressed cache, with queries that have absorbed the keys' projection."""

from functools import partial
from typing import Any

import flashinfer
import numpy as np
import torch
from torch import Tensor

from moray.attention.cache import Attention, AttentionSpec, Heads, Ints, Layout, write_rows
from moray.messages.requests import PAGE_SIZE

WORKSPACE_BYTES = 256 << 20


class FlashInferAttention:
    """A wrapper holds one plan, so there is one for each graph, and two that take turns at the other steps."""

    mixes = False

    def __init__(self, spec: AttentionSpec, cache: Tensor, step_pages: int) -> None:
        self.spec, self.cache = spec, cache
        self._layers = [self._split(slab[0, :, :, 0]) for slab in cache]
        self._workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=cache.device)
        self._step_pages, self._pages = step_pages, self._ints(step_pages)
        self._eager = [self._make(None), self._make(None)]
        self._graphs: dict[int, tuple[Any, torch.cuda.Event]] = {}

    def graph_words(self) -> int:
        return self._step_pages

    def describe(self, layout: Layout, *, graph: bool) -> Ints:
        return layout.pages

    def plan(self, layout: Layout, words: Tensor, *, graph: bool) -> Attention:
        spec, rows, dtype = self.spec, int(layout.counts.sum()), self.cache.dtype
        assert spec.latent
        if graph and rows not in self._graphs:
            self._graphs[rows] = self._make(rows)
        self._eager.reverse()
        wrapper, planned = self._graphs[rows] if graph else self._eager[0]
        planned.synchronize()  # a wrapper stages its plan in one pinned buffer, which the device must have read
        bases = layout.bases[0]
        arrays = np.append(layout.rows, rows), np.append(bases, len(words)), layout.positions + layout.counts
        row_starts, page_starts, lengths = (torch.from_numpy(array.astype(np.int32)).pin_memory() for array in arrays)
        shape = spec.heads, spec.latent, spec.head_dim - spec.latent, PAGE_SIZE
        wrapper.plan(row_starts, page_starts, words, lengths, *shape, not graph, spec.scale, dtype, dtype)
        planned.record()
        return partial(self._attend, wrapper)

    def _attend(self, wrapper: Any, layer: int, qkv: Tensor, cache_rows: Tensor, heads: Heads) -> Tensor:
        write_rows(self.cache[layer], cache_rows[0], qkv[:, -1:, None])
        out: Tensor = wrapper.run(*self._split(qkv[:, :-1]), *self._layers[layer])
        return out

    def _ints(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.int32, device=self.cache.device)

    def _split(self, x: Tensor) -> tuple[Tensor, ...]:
        return x[..., : self.spec.latent], x[..., self.spec.latent :]

    def _make(self, rows: int | None) -> tuple[Any, torch.cuda.Event]:
        fixed = (True, self._ints(rows + 1), self._ints(rows + 1), self._pages, self._ints(rows)) if rows else ()
        return flashinfer.mla.BatchMLAPagedAttentionWrapper(self._workspace, *fixed, backend="fa2"), torch.cuda.Event()
