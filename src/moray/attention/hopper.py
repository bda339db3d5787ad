"""GQA on Hopper, by the kernels in csrc/attention/attention.cu. The cache is in an order of their own."""

import math
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moray.attention import work
from moray.attention.cache import FP8, Attention, AttentionMetadata, AttentionSpec, Heads, Ints
from moray.attention.shifts import Shifts, is_short
from moray.kernels.attention.hopper import DECODE_HEADS, DECODE_WARPS, LARGEST_CLUSTER, SHAPES, AttentionCall, Kernels
from moray.kernels.hopper import address
from moray.kernels.operands import ceil_div
from moray.scheduler.pages import AttentionWindow, pages_for

LEAST_TURNS = 8  # pages for each warp, below which merging pieces costs more than it saves


class _Split(NamedTuple):
    """How decodes spread over the GPU. It depends on their number alone, so a CUDA graph can hold it."""

    cluster: int  # thread blocks that share a piece of a sequence
    spare: int  # entries of work beyond one a sequence, for splitting the long ones
    least: int  # pages that a sequence must exceed to be split


@cache
def _split(sequences: int, units: int, attention_window: AttentionWindow, processors: int) -> _Split:
    """`units` is the number of blocks, or clusters, that share a sequence's heads."""
    pages = pages_for(attention_window.tokens) + 1
    most = min(processors // max(4 * sequences * units, 1), pages // DECODE_WARPS, LARGEST_CLUSTER)
    cluster = 1 << (max(most, 1).bit_length() - 1)  # rounded down to a power of two
    least = cluster * DECODE_WARPS * LEAST_TURNS
    spare = ceil_div(processors, units * cluster) if pages > least else 0
    return _Split(cluster, spare, least)


class HopperAttention:
    mixes = True

    @staticmethod
    def takes(spec: AttentionSpec) -> bool:
        return not spec.latent and spec.head_dim in SHAPES

    def __init__(self, spec: AttentionSpec, cache: Tensor, step_pages: int, *, deterministic: bool = False) -> None:
        """With `deterministic`, the prefill kernel takes every row, in spans of keys at fixed positions."""
        self.spec, self.cache, self.deterministic, self._step_pages = spec, cache, deterministic, step_pages
        self._kernels = Kernels(spec.head_dim, cache.dtype == FP8, cache.device)
        self._slabs = [slab.data_ptr() for slab in cache]
        self._units = spec.kv_heads * ceil_div(spec.group, DECODE_HEADS)
        slots = 2 * ceil_div(self._kernels.processors, self._units) * spec.heads  # two for each spare piece
        self._partials = cache.new_empty(slots, spec.head_dim + 4, dtype=torch.float32)
        self._arrivals = cache.new_zeros(slots, dtype=torch.int32)
        self._graphs: dict[tuple[int, int], tuple[int, Attention]] = {}  # by kind: the words' address, and the plan

    def graph_words(self) -> int:
        return self._step_pages

    def describe(self, metadata: AttentionMetadata, *, graph: bool) -> Ints:
        """The prefill tiles of every KV cache group, and then the decode pieces of each."""
        decodes, count, prefills, tiles = self._sort(metadata, graph)
        lists = []
        if tiles:
            lists.append(work.tiles(prefills, self.spec.group, self._kernels.tile, tiles))
        if count:
            for table, attention_window in enumerate(self.spec.attention_windows):
                _, spare, least = _split(count, self._units, attention_window, self._kernels.processors)
                lists.append(work.pieces(decodes, table, attention_window, spare, least, count))
        return work.join(lists, metadata)

    def shifts(self, metadata: AttentionMetadata, words: Ints, moves: Ints, *, graph: bool) -> Shifts:
        entries = work.entries_of(words, metadata)
        parts = [work.position_shifts(entries, moves)]
        if entries[:, 6].any():  # some sequence is in several pieces
            _, count, _, tiles = self._sort(metadata, graph)
            first = tiles * len(self.spec.attention_windows)
            for attention_window in self.spec.attention_windows:
                end = first + count + _split(count, self._units, attention_window, self._kernels.processors).spare
                parts.append(work.piece_shifts(entries[first:end], first, attention_window, moves))
                first = end
            return Shifts._make(map(np.concatenate, zip(*parts, strict=True)))
        return parts[0]

    def plan(self, metadata: AttentionMetadata, words: Tensor, *, graph: bool) -> Attention:
        start = words.data_ptr()
        if graph and (known := self._graphs.get(metadata.kind)):
            planned_at, plan = known
            if planned_at == start:
                return plan
        spec, kernels = self.spec, self._kernels
        entry = 4 * work.ENTRY_WORDS  # in bytes
        _, count, _, tiles = self._sort(metadata, graph)
        pieces = start + len(spec.attention_windows) * tiles * entry
        gathers = self._gathers(metadata)
        settled = gathers or (graph and not metadata.room)  # a decode reads nothing that another row writes
        calls = []
        for table, attention_window in enumerate(spec.attention_windows):
            split = _split(count, self._units, attention_window, kernels.processors)
            call = AttentionCall(
                pages=start + 4 * (len(words) - len(metadata.pages)),
                pieces=pieces,
                tiles=start + table * tiles * entry,
                partials=self._partials.data_ptr(),
                arrivals=self._arrivals.data_ptr(),
                heads=spec.heads,
                kv_heads=spec.kv_heads,
                window=attention_window.tokens,
                blocks=attention_window.blocks,
                tile_count=tiles,
                piece_count=count + split.spare if count else 0,
                cluster=split.cluster,
                settled=settled,
                gathers=gathers,
                aligned=self.deterministic,
                processors=kernels.processors,
            )
            calls.append(call)
            pieces += call.piece_count * entry
        attention = partial(self._attend, calls, words)  # which keeps the words alive
        if graph:
            self._graphs[metadata.kind] = start, attention
        return attention

    def _gathers(self, metadata: AttentionMetadata) -> bool:
        """The decode kernel takes every row, and the keys of the step's other rows with it."""
        return is_short(metadata) and not self.deterministic

    def _sort(self, metadata: AttentionMetadata, graph: bool) -> tuple[AttentionMetadata, int, AttentionMetadata, int]:
        """The sequences for the decode kernel and how many it is launched for; then the rest, and their tiles."""
        group, tile = self.spec.group, self._kernels.tile
        if graph and not (metadata.room or self.deterministic):
            return metadata, len(metadata.rows), metadata, 0
        if self._gathers(metadata):
            return work.by_row(metadata), metadata.kind[0], metadata, 0
        is_decode = (metadata.counts == 1) & (not self.deterministic)
        decodes, prefills = work.select(metadata, is_decode), work.select(metadata, ~is_decode)
        if not metadata.room:
            return decodes, len(decodes.rows), prefills, int(work.count_tiles(prefills.counts, group, tile).sum())
        # A mixed graph is launched for the most that any of its steps can need.
        rows, room = metadata.kind
        most_decodes = 0 if self.deterministic else room
        most_tiles = rows * group // tile + room
        return decodes, most_decodes, prefills, most_tiles

    def _attend(
        self, calls: list[AttentionCall], _words: Tensor, layer: int, qkv: Tensor, slot_mapping: Tensor, heads: Heads
    ) -> Tensor:
        table, slab = self.spec.cache_locations[layer]
        out = qkv.new_empty(qkv.shape[0], self.spec.heads, self.spec.head_dim)
        call = calls[table]
        call.qkv = qkv.data_ptr()
        call.out = out.data_ptr()
        call.rows = qkv.shape[0]
        call.cache = self._slabs[slab]
        call.slot_mapping = slot_mapping.data_ptr() + 4 * table * slot_mapping.stride(0)
        call.scale = self.spec.scale * heads.k_scale * math.log2(math.e)
        call.k_inverse, call.v_inverse, call.v_scale = 1 / heads.k_scale, 1 / heads.v_scale, heads.v_scale
        call.eps = heads.eps
        call.norms = address(heads.norms)
        call.rotations = address(heads.rotations)
        call.query_scales = address(heads.query_scales)
        call.sinks = address(heads.sinks)
        self._kernels.launch(call)
        return out
