"""The adapter for FlashInfer's paged attention."""

from typing import Any

import flashinfer
import torch
from torch import Tensor

from moray.attention.cache import AttentionSpec, Layout, View
from moray.kernels.sinks import apply_sinks
from moray.messages.requests import PAGE_SIZE

WORKSPACE_BYTES = 256 << 20


class FlashInferAttention:
    """One wrapper for each window and kind of step, since a wrapper holds one plan."""

    def __init__(self, spec: AttentionSpec, cache: Tensor, max_step_pages: int) -> None:
        self.spec, self.cache = spec, cache
        self._layers = [self._parts(layer) for layer in cache]
        self._workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=cache.device)
        self._pages = {size: self._ints(max_step_pages) for size in set(spec.windows)}
        self._wrappers: dict[tuple[int | None, int | None], Any] = {}  # by a graph's rows or None, and by window
        self._rows: int | None = None
        self._planned = torch.cuda.Event()

    def plan(self, layout: Layout, *, graph: bool) -> None:
        # A wrapper stages its plan in one pinned buffer, which the device must have read before it is reused.
        self._planned.synchronize()
        self._rows = rows = len(layout.lengths) if graph else None
        for size, view in self.spec.views(layout).items():
            if (rows, size) not in self._wrappers:
                self._wrappers[rows, size] = self._make(rows, self._pages[size])
            pages = torch.from_numpy(view.layout.pages).pin_memory().to(self.cache.device, non_blocking=True)
            self._plan(self._wrappers[rows, size], view, pages)
        self._planned.record()

    def __call__(self, layer: int, queries: Tensor, sinks: Tensor | None) -> Tensor:
        wrapper = self._wrappers[self._rows, self.spec.windows[layer]]
        out = torch.empty(queries.shape, dtype=queries.dtype, device=queries.device)
        if sinks is None:
            wrapper.run(queries, self._layers[layer], out=out)
        else:  # FlashInfer's own `sinks` argument is ignored or refused on Hopper, by version
            _, log2_sums = wrapper.run(queries, self._layers[layer], out=out, return_lse=True)
            apply_sinks(out, log2_sums, sinks)
        return out

    def _ints(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.int32, device=self.cache.device)

    def _parts(self, layer: Tensor) -> tuple[Tensor, ...]:
        return layer.unbind()

    def _make(self, rows: int | None, pages: Tensor) -> Any:
        if rows is None:
            return flashinfer.BatchPrefillWithPagedKVCacheWrapper(self._workspace, backend="fa2")
        return flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            self._workspace,
            use_cuda_graph=True,
            use_tensor_cores=True,
            paged_kv_indptr_buffer=self._ints(rows + 1),
            paged_kv_indices_buffer=pages,
            paged_kv_last_page_len_buffer=self._ints(rows),
            backend="fa2",
        )

    def _plan(self, wrapper: Any, view: View, pages: Tensor) -> None:
        spec, (layout, window) = self.spec, view
        page_starts, last_page = _pinned(layout.page_starts, (layout.lengths - 1) % PAGE_SIZE + 1)
        arguments = page_starts, pages, last_page, spec.heads, spec.kv_heads, spec.head_dim, PAGE_SIZE
        options = {
            "sm_scale": spec.scale,
            "window_left": window - 1 if window else -1,
            "q_data_type": self.cache.dtype,
            "seq_lens": torch.from_numpy(layout.lengths),
        }
        if self._rows is None:
            wrapper.plan(*_pinned(layout.row_starts), *arguments, causal=True, **options)
        else:
            wrapper.plan(*arguments, **options)


class FlashInferLatentAttention(FlashInferAttention):
    """Over a compressed cache, with queries that have absorbed the keys' projection."""

    def __call__(self, layer: int, queries: Tensor, sinks: Tensor | None) -> Tensor:
        out: Tensor = self._wrappers[self._rows, None].run(*self._split(queries), *self._layers[layer])
        return out

    def _split(self, x: Tensor) -> tuple[Tensor, ...]:
        return x[..., : self.spec.latent], x[..., self.spec.latent :]

    def _parts(self, layer: Tensor) -> tuple[Tensor, ...]:
        return self._split(layer[0, :, :, 0])

    def _make(self, rows: int | None, pages: Tensor) -> Any:
        fixed = (True, self._ints(rows + 1), self._ints(rows + 1), pages, self._ints(rows)) if rows else ()
        return flashinfer.mla.BatchMLAPagedAttentionWrapper(self._workspace, *fixed, backend="fa2")

    def _plan(self, wrapper: Any, view: View, pages: Tensor) -> None:
        spec, layout, dtype = self.spec, view.layout, self.cache.dtype
        assert spec.latent
        row_starts, page_starts, lengths = _pinned(layout.row_starts, layout.page_starts, layout.lengths)
        shape = spec.heads, spec.latent, spec.head_dim - spec.latent, PAGE_SIZE
        wrapper.plan(row_starts, page_starts, pages, lengths, *shape, self._rows is None, spec.scale, dtype, dtype)


def _pinned(*arrays: Any) -> list[Tensor]:
    return [torch.from_numpy(array).pin_memory() for array in arrays]
