"""How compressed attention shares one pool of pages among things of different sizes and lifetimes.

A page is a run of rows, each as wide as a key. The first KV cache group lasts: its page has every layer's entries that
end within 16 tokens, and the indexers' keys for them. That sets the size of all pages. The other groups have windows,
and each takes as many layers as fit: of recent keys, or of the compressors' inputs.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch

from moray.attention.cache import AttentionSpec, Sparsity
from moray.kernels.compressed.operands import OVERLAPPING, pooled_tokens
from moray.kernels.operands import ceil_div
from moray.messages.requests import PAGE_SIZE
from moray.scheduler.pages import AttentionWindow

LASTING = AttentionWindow()


class Item(NamedTuple):
    """One layer's part of a page."""

    layer: int
    kind: str  # a field of `CompressedCache`
    length: int
    width: int
    rows: int
    window: AttentionWindow


@dataclass(frozen=True)
class CompressedCacheSpec(AttentionSpec):
    ratios: tuple[int, ...] = ()
    """For each layer, the tokens to an entry; 0 if it has only its window."""
    index: Sparsity = field(kw_only=True)
    input_size: int = 1
    """A compressor's input takes the room of so many values of the cache, which is more than one in FP8."""
    lasting_window: bool = False
    """The keys of the window lie in the first group too, as a draft model's must."""
    page_axis = 0

    def joined(self, layers: list[AttentionSpec]) -> "CompressedCacheSpec":
        ratios = tuple(ratio for layer in layers if isinstance(layer, CompressedCacheSpec) for ratio in layer.ratios)
        return replace(self, windows=self.windows * len(layers), ratios=ratios)

    def in_cache(self, dtype: torch.dtype, cache_dtype: torch.dtype) -> "CompressedCacheSpec":
        return replace(self, input_size=dtype.itemsize // cache_dtype.itemsize)

    @property
    def window(self) -> int:
        assert self.windows[0]
        return self.windows[0]

    def _items(self, layer: int) -> list[Item]:
        ratio, dim = self.ratios[layer], self.head_dim

        def item(kind: str, count: int, width: int, window: AttentionWindow, size: int = 1) -> Item:
            return Item(layer, kind, count, width, ceil_div(count * width * size, dim), window)

        items = [
            item("window", PAGE_SIZE, dim, LASTING if self.lasting_window else AttentionWindow(self.window, bulky=True))
        ]
        if ratio:
            indexed, entries = ratio == OVERLAPPING, ceil_div(PAGE_SIZE, ratio)
            recent = AttentionWindow(pooled_tokens(ratio), blocks=not indexed, bulky=True)
            width = 4 * (dim + self.index.key_dim) if indexed else 2 * dim
            items += item("inputs", PAGE_SIZE, width, recent, self.input_size), item("entries", entries, dim, LASTING)
            if indexed:
                items.append(item("keys", entries, self.index.key_dim, LASTING))
        return items

    @cached_property
    def page_rows(self) -> int:
        items = [item for layer in range(len(self.ratios)) for item in self._items(layer)]
        return max(sum(item.rows for item in items if item.window == LASTING), *(item.rows for item in items))

    @cached_property
    def tables(self) -> list[tuple[AttentionWindow, list[Item]]]:
        """By KV cache group, with what its pages hold in order."""
        tables: list[tuple[AttentionWindow, list[Item]]] = [(LASTING, [])]
        for layer in range(len(self.ratios)):
            for item in self._items(layer):
                for window, items in tables:
                    if window == item.window and sum(other.rows for other in items) + item.rows <= self.page_rows:
                        items.append(item)
                        break
                else:
                    tables.append((item.window, [item]))
        return tables

    @cached_property
    def attention_windows(self) -> tuple[AttentionWindow, ...]:
        return tuple(window for window, _ in self.tables)

    def cache_shape(self, pages: int) -> tuple[int, ...]:
        return pages, self.page_rows, self.head_dim

    def most_rows(self, ratio: int, length: int) -> int:
        """That a query attends to, in a sequence of that length. The kernels take them in runs of 64."""
        entries = length // ratio if ratio else 0
        return ceil_div(self.window + (min(entries, self.index.top_k) if ratio == OVERLAPPING else entries), 64) * 64
