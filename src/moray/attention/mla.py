"""Latent attention (MLA) on Hopper, by the kernels in csrc/mla/. The cache is in an order of their own."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moray.attention import mla_plan, work
from moray.attention.cache import FP8, AttentionMetadata, AttentionSpec, Ints, LatentLayer, LatentStep, starts
from moray.attention.shifts import Shifts
from moray.kernels.mla import expanded
from moray.kernels.mla.absorbed import Absorbed
from moray.kernels.mla.layout import LATENT, WIDTH
from moray.kernels.mla.operands import PagedLatents, RowList
from moray.messages.requests import PAGE_SIZE
from moray.quant.rows import Activations, InputFormat


class _LaunchWords(NamedTuple):
    """One round's or one pass's part of the step's words."""

    items: Tensor  # a round's rows, or a pass's pages
    real: Tensor  # how many rows, or keys, are no padding
    words: Tensor  # for the attention kernel


class _Outline(NamedTuple):
    """Of a description, which has three parts for each round, three for each pass, and then the pages."""

    sizes: list[int]
    rounds: int
    resumes: bool  # some sequence has several passes


class HopperMla:
    mixes = True

    @staticmethod
    def takes(spec: AttentionSpec) -> bool:
        return (spec.latent, spec.head_dim) == (LATENT, WIDTH)

    @staticmethod
    def expands(head_dims: tuple[int, int], deterministic: bool) -> bool:
        """The two forms round differently, so a deterministic row always takes the absorbed one."""
        return head_dims == (expanded.DIM, expanded.DIM) and not deterministic

    def __init__(
        self, spec: AttentionSpec, cache: Tensor, step_pages: int, head_dims: tuple[int, int], *, deterministic: bool
    ) -> None:
        """`head_dims` are `qk_nope_head_dim` and `v_head_dim`."""
        self.spec, self.cache, self._step_pages = spec, cache, step_pages
        self.slabs = list(cache)
        self.absorbed = Absorbed(spec.heads, cache.dtype == FP8, cache.device, deterministic=deterministic)
        self.expanded = expanded.ExpandedKernel(cache.device) if self.expands(head_dims, deterministic) else None
        self._described = _Outline([], 0, False)
        self._graphs: dict[tuple[int, int], tuple[int, LatentStep]] = {}  # by kind: the words' address, and the plan

    def graph_words(self) -> int:
        return self._step_pages

    def suits_graph(self, counts: Ints, positions: Ints) -> bool:
        return self.expanded is None or mla_plan.suits_graph(counts, positions)

    def describe(self, metadata: AttentionMetadata, *, graph: bool) -> Ints:
        """In a graph, each part is padded to the most that any of its steps can need."""
        rows, room = metadata.kind
        most_keys = mla_plan.graph_keys(rows) if graph else mla_plan.PASS_KEYS
        rest, passes = metadata, []
        if self.expanded and (room or len(metadata.rows) < rows):
            chosen = mla_plan.choose_expanded(metadata.counts, metadata.positions, most_keys if graph else None)
            rest = work.select(metadata, ~chosen)
            passes = mla_plan.cut_passes(work.select(metadata, chosen), most_keys)
            if graph and not passes:
                passes = [mla_plan.no_pass()]
        rounds = []
        if graph or len(rest.rows):
            rounds = mla_plan.cut_rounds(rest, rows if graph else mla_plan.ROUND_ROWS)

        parts: list[Ints] = []
        for taken, counts, positions, bases in rounds:
            length = self.absorbed.words(rows, room or rows) if graph else 0
            words = self.absorbed.describe(starts(counts)[:-1], counts, positions, bases, length)
            parts += _padded(taken, rows if graph else 0), np.array([len(taken)], np.int32), words
        for spans, pages in passes:
            words = expanded.plan(spans, expanded.word_count(rows, room) if graph else 0)
            live = np.array([len(pages) * PAGE_SIZE], np.int32)
            parts += _padded(pages, most_keys // PAGE_SIZE if graph else 0), live, words
        resumes = any(spans.resumes.any() for spans, _ in passes)
        self._described = _Outline([len(part) for part in parts], len(rounds), resumes)
        return np.concatenate([*(_padded(part, _aligned(len(part))) for part in parts), metadata.pages])

    def shifts(self, metadata: AttentionMetadata, words: Ints, moves: Ints, *, graph: bool) -> Shifts:
        """A sequence with drafts has too few rows for the expanded form."""
        sizes, rounds, _ = self._described
        places, parts = starts(np.array([_aligned(size) for size in sizes], np.int32)), []
        for index in range(0, 3 * rounds, 3):
            taken, first = words[places[index] :][: sizes[index]], places[index + 2]
            indices, rows, values = self.absorbed.shifts(words[first:][: sizes[index + 2]], moves[taken])
            parts.append((first + indices, taken[rows], values))
        return Shifts._make(map(np.concatenate, zip(*parts, strict=True)))

    def plan(self, metadata: AttentionMetadata, words: Tensor, *, graph: bool) -> LatentStep:
        """Of the step that was described last."""
        if graph and (known := self._graphs.get(metadata.kind)) and known[0] == words.data_ptr():
            return known[1]
        sizes, rounds, resumes = self._described
        parts, start = [], 0
        for size in sizes:
            parts.append(words[start : start + size])
            start += _aligned(size)
        launches = [_LaunchWords(*parts[index : index + 3]) for index in range(0, len(parts), 3)]
        settled = graph and not metadata.room  # only decodes, so no row reads what another writes
        step = _MlaStep(self, launches[:rounds], launches[rounds:], words[start:], resumes=resumes, settled=settled)
        if graph:
            self._graphs[metadata.kind] = words.data_ptr(), step
        return step


class _MlaStep(LatentStep):
    def __init__(
        self,
        backend: HopperMla,
        rounds: list[_LaunchWords],
        passes: list[_LaunchWords],
        pages: Tensor,
        *,
        resumes: bool,
        settled: bool,
    ) -> None:
        self._slabs, self._scale = backend.slabs, backend.spec.scale
        self._absorbed, self._expanded = backend.absorbed, backend.expanded
        self._rounds, self._passes, self._pages = rounds, passes, pages
        self._resumes, self._settled = resumes, settled

    def latents(self, layer: LatentLayer) -> PagedLatents:
        return PagedLatents(self._slabs[layer.slab], layer.kv_scale)

    def attend(self, layer: LatentLayer, q: Tensor, rotations: Tensor, to: InputFormat) -> Activations:
        out = layer.weights.empty_values(q, to)
        for launch in self._rounds:
            self._absorb(layer, launch, q, rotations, out)
        if self._passes:
            self._expand(layer, q, rotations, out)
        return out

    def _absorb(self, layer: LatentLayer, launch: _LaunchWords, q: Tensor, rotations: Tensor, out: Activations) -> None:
        picked, (cache, cache_scale, _) = RowList(launch.items, launch.real), self.latents(layer)
        queries = q.new_empty(len(picked.rows), q.shape[1], WIDTH)
        layer.ops.absorb(q, layer.weights, rotations, queries, picked)
        scale = self._scale * cache_scale
        attended = self._absorbed(queries, cache, launch.words, self._pages, scale, cache_scale, self._settled)
        layer.ops.project(attended, layer.weights, out, picked)

    def _expand(self, layer: LatentLayer, q: Tensor, rotations: Tensor, out: Activations) -> None:
        assert self._expanded
        rows, heads, _ = q.shape
        layer.ops.rotate(q, rotations)
        lse = q.new_empty(rows, heads, dtype=torch.float32) if self._resumes else None
        plain: Tensor | None
        if isinstance(out, Tensor):
            plain, codes, scales = out, None, None
        else:
            plain, codes, scales = q.new_empty(out.codes.shape) if self._resumes else None, out.codes, out.scales
        room = q.new_empty(max(len(launch.items) for launch in self._passes) * PAGE_SIZE, heads * 2 * expanded.DIM)
        for pages, live, words in self._passes:
            latents, k_rot = layer.ops.gather(self.latents(layer), pages, live, layer.kv_b_proj.takes, q.dtype)
            kv = layer.kv_b_proj(latents, room[: len(k_rot)], live).view(len(k_rot), heads, -1)
            self._expanded.attend(words, q, kv, k_rot, self._scale, plain, lse, codes, scales)


def _aligned(words: int) -> int:
    """To 16 bytes."""
    return -(-words // 4) * 4


def _padded(part: Ints, size: int) -> Ints:
    return part if len(part) >= size else np.concatenate([part, np.zeros(size - len(part), np.int32)])
