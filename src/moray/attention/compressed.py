"""Compressed attention: a row attends to a window of tokens, and to entries that each stand for a group of tokens.

All that a compressor needs lies in pages, by position. So a chunk, a prefix hit or a draft may end anywhere within a
group. Prompts and decodes take the same kernels, and a step is described row by row, so any step suits a graph.
"""

from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor

from moray.attention.cache import AttentionMetadata, Heads, Ints
from moray.attention.compressed_pages import CompressedCacheSpec
from moray.attention.shifts import Shifts
from moray.attention.sparse import row_contexts, row_entries, row_shifts
from moray.kernels.compressed.operands import OVERLAPPING, CompressedCache, PagePart, StepPages
from moray.kernels.compressed.twins import CompressedOps
from moray.kernels.sparse.operands import ROW_WORDS, Chosen
from moray.kernels.sparse.twins import SparseOps
from moray.quant.rows import Activations, InputFormat

if TYPE_CHECKING:
    from moray.kernels.sparse.hopper import HopperSparseOps


class CompressedAttention:
    mixes = True

    def __init__(
        self, spec: CompressedCacheSpec, cache: Tensor, step_pages: int, max_length: int, dtype: torch.dtype,
        sparse: SparseOps, ops: CompressedOps, *, hopper: bool = False,
    ) -> None:  # fmt: skip
        self.spec, self.cache, self.sparse, self.ops = spec, cache, sparse, ops
        self._step_pages, self._max_length = step_pages, max_length
        self.hopper = cast("HopperSparseOps", sparse) if hopper else None
        """Hopper's kernel also does all that comes before attention and after it."""
        parts: list[dict[str, PagePart]] = [{} for _ in spec.ratios]
        for table, (_, items) in enumerate(spec.tables):
            first = 0
            for layer, kind, length, width, rows, _ in items:
                room = cache[:, first : first + rows].flatten(1).view(dtype if kind == "inputs" else cache.dtype)
                parts[layer][kind] = PagePart(table, first, room[:, : length * width].view(-1, length, width))
                first += rows
        self.layers = [CompressedCache(**kinds) for kinds in parts]

    def graph_words(self) -> int:
        return self._step_pages

    def describe(self, metadata: AttentionMetadata, *, graph: bool) -> Ints:
        tables, sequences = metadata.bases.shape
        owners = np.arange(0, sequences * tables, tables, dtype=np.int32).repeat(metadata.counts)
        unused = np.zeros(max(metadata.room - sequences, 0) * tables, np.int32)
        return np.concatenate([row_entries(metadata).ravel(), owners, metadata.bases.T.ravel(), unused, metadata.pages])

    def shifts(self, metadata: AttentionMetadata, words: Ints, moves: Ints, *, graph: bool) -> Shifts:
        return row_shifts(words, moves)

    def plan(self, metadata: AttentionMetadata, words: Tensor, *, graph: bool) -> "CompressedStep":
        (rows, room), (tables, sequences) = metadata.kind, metadata.bases.shape
        ends = np.cumsum([rows * ROW_WORDS, rows, max(room, sequences) * tables]).tolist()
        entries, owners, bases, pages = words.tensor_split(ends)
        contexts = row_contexts(metadata, entries, pages, self._max_length, graph=graph, ratio=OVERLAPPING)
        return CompressedStep(self, StepPages(contexts, owners, bases), max(self._max_length, rows))


class CompressedStep:
    """An `Attention` for queries alone: the layer has stored its rows and its entries, and has called `choose`."""

    def __init__(self, backend: CompressedAttention, pages: StepPages, bound: int) -> None:
        self.backend, self.pages, self._bound = backend, pages, bound
        self._picked: Chosen | None = None

    def choose(self, keys: PagePart, queries: Tensor, weights: Tensor) -> None:
        backend = self.backend
        self._picked = backend.sparse.choose(
            queries, weights, keys.values, self.pages.contexts, backend.spec.index.top_k
        )

    def __call__(self, layer: int, qkv: Tensor, slot_mapping: Tensor, heads: Heads) -> Tensor:
        results = self.attend(layer, qkv, heads, InputFormat())
        assert isinstance(results, Tensor)
        return results.view(qkv.shape)

    def attend(self, layer: int, queries: Tensor, heads: Heads, to: InputFormat) -> Activations:
        """From `[rows, heads, width]` before norm and RoPE, which it may overwrite, to `[rows, heads * width]`."""
        backend, picked, self._picked = self.backend, self._picked, None
        spec, ops, sparse, ratio = backend.spec, backend.ops, backend.sparse, backend.spec.ratios[layer]
        rotations, sinks, pool = heads.rotations, heads.sinks, backend.cache.view(-1, spec.head_dim)
        assert rotations is not None and sinks is not None and (picked is not None) == (ratio == OVERLAPPING)
        chosen = Chosen.empty(self.pages.contexts, spec.most_rows(ratio, self._bound))
        ops.list_rows(backend.layers[layer], self.pages, spec.window, ratio, picked, chosen)
        if backend.hopper:
            return backend.hopper.attend_turning(queries, pool, chosen, spec.scale, sinks, rotations, heads.eps, to)
        ops.turn_queries(queries, heads.eps, rotations)
        return ops.turn_back(
            sparse.attend(queries, pool, chosen, spec.head_dim, (spec.scale, 1.0), sinks), rotations, to
        )


def compressed_ops(*, fused: bool) -> CompressedOps:
    if not fused:
        return CompressedOps()
    from moray.kernels.compressed.fused import FusedCompressedOps

    return FusedCompressedOps()
