"""Paged attention in plain torch: the CPU back end, and the reference for the GPU's."""

import torch
from torch import Tensor

from moray.attention.cache import AttentionSpec, Layout
from moray.messages.requests import PAGE_SIZE

MAX_SCORES = 1 << 24  # elements at once, which bounds memory on long contexts


class TorchAttention:
    def __init__(self, spec: AttentionSpec, cache: Tensor) -> None:
        self.spec, self.cache = spec, cache
        self._plans: dict[int | None, tuple[int | None, list[tuple[int, int, Tensor, int]]]] = {}

    def plan(self, layout: Layout, *, graph: bool) -> None:
        for size, (seen, window) in self.spec.views(layout).items():
            pages = torch.tensor(seen.pages, device=self.cache.device).tensor_split(seen.page_starts[1:-1].tolist())
            rows = seen.row_starts.tolist()
            self._plans[size] = window, list(zip(rows[:-1], rows[1:], pages, seen.lengths.tolist(), strict=True))

    def __call__(self, layer: int, queries: Tensor, sinks: Tensor | None) -> Tensor:
        window, sequences = self._plans[self.spec.windows[layer]]
        width = self.spec.latent or self.spec.head_dim
        out = queries.new_empty(len(queries), self.spec.heads, width)
        for first, last, pages, length in sequences:
            tile = max(MAX_SCORES // (length * self.spec.heads), 1)
            for start in range(first, last, tile):
                end = min(start + tile, last)
                stop = length - (last - end)  # the tile's last query sees the keys before this
                skipped = max(stop - (end - start) + 1 - window, 0) // PAGE_SIZE if window else 0
                parts = [
                    part.index_select(0, pages[skipped:]).flatten(0, 1)[: stop - skipped * PAGE_SIZE].transpose(0, 1)
                    for part in self.cache[layer]
                ]
                keys, values = parts[0].float(), parts[-1][..., :width].float()
                out[start:end] = self._attend(queries[start:end], keys, values, window, sinks)
        return out

    def _attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, window: int | None, sinks: Tensor | None
    ) -> Tensor:
        """The queries are the last rows of `[kv_heads, length, head_dim]`."""
        (rows, heads, dim), (kv_heads, length, _) = queries.shape, keys.shape
        grouped = (queries.float() * self.spec.scale).transpose(0, 1).reshape(kv_heads, -1, dim)
        scores = (grouped @ keys.mT).view(heads, rows, length)
        if rows > 1 or (window and length > window):
            positions = torch.arange(length, device=keys.device)
            age = positions[-rows:, None] - positions
            scores.masked_fill_((age < 0) | (age >= (window or length)), -torch.inf)
        if sinks is None:
            weights = scores.softmax(-1)
        else:
            weights = torch.cat([scores, sinks[:, None, None].expand(-1, rows, 1)], -1).softmax(-1)[..., :-1]
        return (weights.reshape(kv_heads, -1, length) @ values).view(heads, rows, -1).transpose(0, 1)
