"""Sparse latent attention: an indexer chooses each row's tokens, and later layers may reuse its choice.

The indexers' keys are a second tensor under the latents' page table, so they are cached, shared and freed with them.
Prompts and decodes take the same kernels, and a step is described row by row, so any step suits a graph.
"""

import numpy as np
from torch import Tensor

from moray.attention.cache import FP8, AttentionMetadata, AttentionSpec, Ints, LatentLayer, LatentStep
from moray.attention.shifts import Shifts
from moray.config.speculation import MOST_DRAFTS
from moray.kernels.mla.operands import PagedLatents
from moray.kernels.sparse.operands import (
    HOPPER_MOST_CHOSEN,
    HOPPER_RANK,
    HOPPER_WIDTHS,
    ROW_WORDS,
    TILE_ROWS,
    Chosen,
    RowContexts,
    most_scores,
)
from moray.kernels.sparse.twins import SparseOps
from moray.messages.requests import PAGE_SIZE
from moray.quant.rows import Activations, InputFormat


def row_entries(metadata: AttentionMetadata) -> Ints:
    """Those of a `RowContexts`, for the first KV cache group."""
    firsts, counts = metadata.rows.repeat(metadata.counts), metadata.counts
    rows, ends = np.arange(len(firsts)), firsts + counts.repeat(counts)
    entries = np.zeros((len(rows), ROW_WORDS), np.int32)
    entries[:, 0] = metadata.bases[0].repeat(counts)
    entries[:, 1] = metadata.positions.repeat(counts) + rows - firsts
    begins_tile = (rows == firsts) | (rows % TILE_ROWS == 0)
    entries[:, 2] = begins_tile * np.minimum(ends - rows, TILE_ROWS - rows % TILE_ROWS)
    return entries


def row_shifts(words: Ints, moves: Ints) -> Shifts:
    """Of a description that begins with those entries."""
    rows = np.arange(len(moves), dtype=np.int32)
    positions = rows * ROW_WORDS + 1
    return Shifts(positions, rows, words[positions, None] + moves)


def row_contexts(
    metadata: AttentionMetadata, entries: Tensor, pages: Tensor, max_length: int, *, graph: bool, ratio: int = 1
) -> RowContexts:
    """For an indexer with a key for every `ratio` tokens. `pages` are the end of the step's description.

    Every step takes the memory for scores that the longest request would, so that the warm-up measures it.
    """
    rows, longest = metadata.kind[0], int((metadata.positions + metadata.counts).max())
    bound = max(max_length, rows)  # a graph's padding can be longer than any request
    assert longest <= bound
    longest = min(longest + MOST_DRAFTS, bound)  # its rows may have been shifted
    if graph:  # its later steps may have more pages, and longer contexts
        room = pages.untyped_storage().nbytes() // pages.itemsize - int(pages.storage_offset())
        pages, longest = pages.as_strided([room], [1]), bound
    return RowContexts(entries.view(-1, ROW_WORDS), pages, longest, most_scores(rows, bound // ratio))


class SparseAttention:
    mixes = True

    def __init__(self, spec: AttentionSpec, cache: Tensor, step_pages: int, max_length: int, ops: SparseOps) -> None:
        assert spec.sparsity
        self.spec, self.cache, self.ops = spec, cache, ops
        self._step_pages, self._max_length = step_pages, max_length
        self.slabs = list(cache.view(len(cache), -1, spec.head_dim))
        self.keys = cache.new_empty(spec.indexers, cache.shape[2], PAGE_SIZE, spec.sparsity.key_dim)

    def graph_words(self) -> int:
        return self._step_pages

    def describe(self, metadata: AttentionMetadata, *, graph: bool) -> Ints:
        return np.concatenate([row_entries(metadata).ravel(), metadata.pages])

    def shifts(self, metadata: AttentionMetadata, words: Ints, moves: Ints, *, graph: bool) -> Shifts:
        return row_shifts(words, moves)

    def plan(self, metadata: AttentionMetadata, words: Tensor, *, graph: bool) -> "SparseStep":
        entries, pages = words.tensor_split([metadata.kind[0] * ROW_WORDS])
        return SparseStep(self, row_contexts(metadata, entries, pages, self._max_length, graph=graph))


class SparseStep(LatentStep):
    """In the absorbed form, over the tokens that its latest `choose` found."""

    def __init__(self, backend: SparseAttention, contexts: RowContexts) -> None:
        self._backend, self._contexts = backend, contexts
        self._chosen: Chosen | None = None

    def store_keys(self, indexer: int, raw: Tensor, norm: Tensor, rotations: Tensor, slot_mapping: Tensor) -> None:
        keys = self._backend.keys[indexer].flatten(0, 1)
        self._backend.ops.store_keys(raw, norm, rotations, slot_mapping[0], keys)

    def choose(self, indexer: int, queries: Tensor, weights: Tensor) -> None:
        backend, self._chosen = self._backend, None  # so that the new choice can take its memory
        assert backend.spec.sparsity
        top_k = backend.spec.sparsity.top_k
        self._chosen = backend.ops.choose(queries, weights, backend.keys[indexer], self._contexts, top_k)

    def latents(self, layer: LatentLayer) -> PagedLatents:
        slab = self._backend.slabs[layer.slab]
        return PagedLatents(slab, layer.kv_scale if slab.dtype == FP8 else 1.0, by_rows=True)

    def attend(self, layer: LatentLayer, q: Tensor, rotations: Tensor, to: InputFormat) -> Activations:
        spec, chosen, (slab, scale, _) = self._backend.spec, self._chosen, self.latents(layer)
        assert chosen is not None and spec.latent
        if layer.slab == spec.slabs - 1:  # or each graph would keep its own
            self._chosen = None
        queries, out = q.new_empty(len(q), spec.heads, spec.head_dim), layer.weights.empty_values(q, to)
        layer.ops.absorb(q, layer.weights, rotations, queries, None)
        attended = self._backend.ops.attend(queries, slab, chosen, spec.latent, (spec.scale * scale, scale))
        layer.ops.project(attended, layer.weights, out, None)
        return out


def hopper_obstacle(rank: int, width: int, top_k: int) -> str | None:
    """Why Hopper's kernels do not take cached rows of that width whose first `rank` columns are the values."""
    if rank != HOPPER_RANK or width not in HOPPER_WIDTHS:
        return f"it takes no heads of size {width} with values of {rank}"
    if top_k > HOPPER_MOST_CHOSEN:
        return f"it chooses at most {HOPPER_MOST_CHOSEN} tokens"
    return None


def sparse_ops(*, fused: bool, deterministic: bool, hopper: bool = False) -> SparseOps:
    if not fused:
        return SparseOps(deterministic)
    from moray.kernels.sparse.fused import FusedSparseOps
    from moray.kernels.sparse.hopper import HopperSparseOps

    return HopperSparseOps(deterministic) if hopper else FusedSparseOps(deterministic)
