"""Paged attention in plain torch: the CPU back end, and the reference for the GPU's."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moray.attention.cache import FP8, NO_WORDS, Attention, AttentionMetadata, AttentionSpec, Heads, Ints, write_rows
from moray.kernels.ops import rms_norm, rotate
from moray.messages.requests import PAGE_SIZE
from moray.scheduler.pages import AttentionWindow

MAX_SCORES = 1 << 22  # elements at once, which bounds memory on long contexts
BATCH_ELEMENTS = 1 << 19  # of the keys gathered for several decodes at once, so that they stay in the CPU's cache


class _DecodeBatch(NamedTuple):
    """Sequences with one row each, padded to the longest."""

    rows: Tensor
    lines: Tensor  # [sequences * kv_heads * tokens], into the slab's heads
    bias: Tensor | None  # [sequences * kv_heads, 1, tokens]: -inf on the padding


class _Run(NamedTuple):
    """One sequence's rows."""

    row: int
    positions: range
    lines: Tensor  # [kv_heads * tokens], from the first token that its first row sees


class TorchAttention:
    mixes = True

    def __init__(self, spec: AttentionSpec, cache: Tensor, *, deterministic: bool = False) -> None:
        self.spec, self.cache, self.deterministic = spec, cache, deterministic
        self._graphs: dict[tuple[int, ...], list[list[_DecodeBatch | _Run]]] = {}

    def graph_words(self) -> int:
        return 0

    def describe(self, metadata: AttentionMetadata, *, graph: bool) -> Ints:
        return NO_WORDS

    def plan(self, metadata: AttentionMetadata, words: Tensor, *, graph: bool) -> Attention:
        place = words.untyped_storage().data_ptr()  # two micro-batches may be of one kind
        work = self._graphs.setdefault((*metadata.kind, place), []) if graph else []
        work[:] = (self._split(metadata, table) for table in range(len(self.spec.attention_windows)))
        return partial(self._attend, work)

    def _split(self, metadata: AttentionMetadata, table: int) -> list[_DecodeBatch | _Run]:
        spec, device = self.spec, self.cache.device
        firsts = spec.attention_windows[table].first(metadata.positions)
        sizes = metadata.positions + metadata.counts - firsts

        def lines(sequences: list[int]) -> Tensor:
            """Where their keys lie in a slab's `[slots * kv_heads, head_dim]`. Shorter sequences repeat their last."""
            longest = sizes[sequences[0]]
            tokens = firsts[sequences, None] + np.minimum(np.arange(longest), sizes[sequences, None] - 1)
            pages = metadata.pages[metadata.bases[table, sequences, None] + tokens // PAGE_SIZE]
            slots = pages * PAGE_SIZE + tokens % PAGE_SIZE
            by_head = slots[:, None] * spec.kv_heads + np.arange(spec.kv_heads)[:, None]
            return torch.tensor(by_head.ravel(), device=device)

        is_decode = (metadata.counts == 1) & (not self.deterministic)
        work: list[_DecodeBatch | _Run] = []
        for index in np.flatnonzero(~is_decode).tolist():
            start = int(metadata.positions[index])
            work.append(_Run(int(metadata.rows[index]), range(start, start + metadata.counts[index]), lines([index])))
        left = sorted(np.flatnonzero(is_decode).tolist(), key=lambda index: -sizes[index])
        while left:
            count = max(BATCH_ELEMENTS // (int(sizes[left[0]]) * spec.kv_heads * spec.head_dim), 1)
            sequences, left = left[:count], left[count:]
            bias = None
            if sizes[sequences[0]] > sizes[sequences[-1]]:
                padding = np.arange(sizes[sequences[0]]) >= sizes[sequences, None, None].repeat(spec.kv_heads, 0)
                bias = torch.tensor(np.where(padding, -np.inf, 0), dtype=torch.float32, device=device)
            work.append(_DecodeBatch(torch.tensor(metadata.rows[sequences], device=device), lines(sequences), bias))
        return work

    def _attend(
        self, work: list[list[_DecodeBatch | _Run]], layer: int, qkv: Tensor, slot_mapping: Tensor, heads: Heads
    ) -> Tensor:
        spec = self.spec
        table, index = spec.cache_locations[layer]
        slab, width = self.cache[index], spec.latent or spec.head_dim
        _norm_and_rotate(qkv[:, : spec.heads + spec.kv_heads], spec.heads, heads)
        fresh = qkv[:, spec.heads :].unflatten(1, (-1, spec.kv_heads))
        if slab.dtype == FP8:
            scaled = zip(fresh.unbind(1), (heads.k_scale, heads.v_scale), strict=False)  # MLA has keys alone
            fresh = torch.stack([half.float() * (1 / scale) for half, scale in scaled], 1)
        write_rows(slab, slot_mapping[table], fresh)
        queries = (qkv[:, : spec.heads].float() * (spec.scale * heads.k_scale)).unflatten(1, (spec.kv_heads, -1))
        sinks = None if heads.sinks is None else heads.sinks.view(spec.kv_heads, -1, 1)
        out = qkv.new_empty(len(qkv), spec.kv_heads, spec.group, width)
        for part in work[table]:
            count = spec.kv_heads * (len(part.rows) if isinstance(part, _DecodeBatch) else 1)
            found = [_gather(half, part.lines).view(count, -1, spec.head_dim) for half in slab]
            keys, values = found[0], found[-1][..., :width]
            if slab.dtype == FP8:
                values = values * heads.v_scale
            if isinstance(part, _DecodeBatch):
                logits = None if sinks is None else sinks.repeat(len(part.rows), 1, 1)
                mixed = _softmax_attention(queries[part.rows].flatten(0, 1), keys, values, part.bias, logits)
                out[part.rows] = mixed.view(-1, *out.shape[1:]).to(out.dtype)
            else:
                rows = slice(part.row, part.row + len(part.positions))
                run = _row_by_row if self.deterministic else _in_tiles
                window = spec.attention_windows[table]
                run(_SequenceRows(queries[rows], keys, values, sinks, part.positions, window), out[rows])
        return out.flatten(1, 2)


def _norm_and_rotate(both: Tensor, query_heads: int, heads: Heads) -> None:
    """QK norm, RoPE and the queries' scale, in place. `both` has the query heads and then the key heads."""
    wide = both.float()
    if heads.norms is not None:
        parts = zip(wide.tensor_split([query_heads], 1), heads.norms, strict=True)
        wide = torch.cat([rms_norm(part, weight, heads.eps) for part, weight in parts], 1)
    if heads.rotations is not None:
        wide = rotate(wide, heads.rotations)
    if heads.query_scales is not None:
        wide[:, :query_heads] *= heads.query_scales.view(-1, 1, 1)
    both.copy_(wide)


def _gather(half: Tensor, lines: Tensor) -> Tensor:
    flat = half.flatten(0, 2)
    if half.dtype == FP8:
        return flat.view(torch.uint8).index_select(0, lines).view(FP8).float()
    return flat.index_select(0, lines).float()


def _softmax_attention(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, sinks: Tensor | None
) -> Tensor:
    """Batches of `[queries, dim]` over `[tokens, dim]`."""
    scores = torch.bmm(queries, keys.mT)
    if bias is not None:
        scores += bias
    weights = scores.softmax(2) if sinks is None else torch.cat([scores, sinks], 2).softmax(2)[..., :-1]
    return torch.bmm(weights, values)


class _SequenceRows(NamedTuple):
    queries: Tensor  # [rows, kv_heads, group, dim]
    keys: Tensor  # [kv_heads, tokens, dim], from the first token that the first row sees
    values: Tensor
    sinks: Tensor | None  # [kv_heads, group, 1]
    positions: range
    attention_window: AttentionWindow

    def seen(self, first: int, last: int) -> tuple[Tensor, Tensor]:
        """The keys and values for the rows at these positions."""
        origin = self.attention_window.first(self.positions[0])
        tokens = slice(self.attention_window.first(first) - origin, last + 1 - origin)
        return self.keys[:, tokens], self.values[:, tokens]


def _in_tiles(sequence: _SequenceRows, out: Tensor) -> None:
    _, kv_heads, group, _ = sequence.queries.shape
    tile = min(max(MAX_SCORES // (sequence.keys.shape[1] * kv_heads * group), 1), 256)
    for row in range(0, len(out), tile):
        span = sequence.positions[row : row + tile]
        positions = np.array(span, np.int32).repeat(group)[:, None]
        tokens = np.arange(sequence.attention_window.first(span[0]), span.stop)
        hidden = (tokens > positions) | (tokens < sequence.attention_window.first(positions))
        bias = torch.from_numpy(np.where(hidden, np.float32("-inf"), np.float32(0))).to(out.device)
        queries = sequence.queries[row : row + tile].transpose(0, 1).flatten(1, 2)
        sinks = None if sequence.sinks is None else sequence.sinks.repeat(1, len(span), 1)
        mixed = _softmax_attention(queries, *sequence.seen(span[0], span[-1]), bias, sinks)
        out[row : row + tile] = mixed.unflatten(1, (-1, group)).transpose(0, 1)


def _row_by_row(sequence: _SequenceRows, out: Tensor) -> None:
    """BLAS picks its order of summation by shape, alignment and thread count: here all follow from the position."""
    threads, aligned = torch.get_num_threads(), sequence.keys.stride(1) % 16 == 0
    try:
        torch.set_num_threads(1)
        for row, position in enumerate(sequence.positions):
            keys, values = (part if aligned else part.clone() for part in sequence.seen(position, position))
            out[row] = _softmax_attention(sequence.queries[row].clone(), keys, values, None, sequence.sinks)
    finally:
        torch.set_num_threads(threads)
