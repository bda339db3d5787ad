"""The adapter for FlashInfer's paged attention."""

from typing import Any

import flashinfer
import torch
from torch import Tensor

from moray.attention.cache import AttentionSpec, Layout
from moray.kernels.sinks import apply_sinks
from moray.messages.requests import PAGE_SIZE

WORKSPACE_BYTES = 256 << 20


class FlashInferAttention:
    """One wrapper for each window and kind of step, since a wrapper holds one plan."""

    def __init__(self, spec: AttentionSpec, cache: Tensor, max_step_pages: int) -> None:
        self.spec, self.cache = spec, cache
        self._layers = [(keys, values) for keys, values in cache]
        self._workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=cache.device)
        self._pages = torch.zeros(max_step_pages, dtype=torch.int32, device=cache.device)
        self._windows = list(dict.fromkeys(spec.windows))
        self._eager = {
            window: flashinfer.BatchPrefillWithPagedKVCacheWrapper(self._workspace, backend="fa2")
            for window in self._windows
        }
        self._graphs: dict[int, dict[int | None, Any]] = {}
        self._current = self._eager
        self._planned = torch.cuda.Event()

    def plan(self, layout: Layout, *, graph: bool) -> None:
        # A wrapper stages its plan in one pinned buffer, which the device must have read before it is reused.
        self._planned.synchronize()
        page_starts, last_page, pages = (
            torch.from_numpy(part).pin_memory()
            for part in (layout.page_starts, (layout.lengths - 1) % PAGE_SIZE + 1, layout.pages)
        )
        on_device = pages.to(self.cache.device, non_blocking=True)
        shape = self.spec.heads, self.spec.kv_heads, self.spec.head_dim, PAGE_SIZE
        self._current = self._for_graph(len(layout.lengths)) if graph else self._eager
        for window, wrapper in self._current.items():
            options = {
                "sm_scale": self.spec.scale,
                "window_left": window - 1 if window else -1,
                "q_data_type": self.cache.dtype,
                "seq_lens": torch.from_numpy(layout.lengths),
            }
            if graph:
                wrapper.plan(page_starts, on_device, last_page, *shape, **options)
            else:
                row_starts = torch.from_numpy(layout.row_starts)
                wrapper.plan(row_starts, page_starts, on_device, last_page, *shape, causal=True, **options)
        self._planned.record()

    def __call__(self, layer: int, queries: Tensor, sinks: Tensor | None) -> Tensor:
        wrapper = self._current[self.spec.windows[layer]]
        out = torch.empty(queries.shape, dtype=queries.dtype, device=queries.device)
        if sinks is None:
            wrapper.run(queries, self._layers[layer], out=out)
        else:  # FlashInfer's own `sinks` argument is ignored or refused on Hopper, by version
            _, log2_sums = wrapper.run(queries, self._layers[layer], out=out, return_lse=True)
            apply_sinks(out, log2_sums, sinks)
        return out

    def _for_graph(self, rows: int) -> dict[int | None, Any]:
        if rows not in self._graphs:
            self._graphs[rows] = {
                window: flashinfer.BatchDecodeWithPagedKVCacheWrapper(
                    self._workspace,
                    use_cuda_graph=True,
                    use_tensor_cores=True,
                    paged_kv_indptr_buffer=self._pages.new_zeros(rows + 1),
                    paged_kv_indices_buffer=self._pages,
                    paged_kv_last_page_len_buffer=self._pages.new_zeros(rows),
                    backend="fa2",
                )
                for window in self._windows
            }
        return self._graphs[rows]
