"""Sparse attention on Hopper: calls into csrc/sparse/."""

import math
from ctypes import Structure, byref, c_char_p, c_void_p

import torch
from torch import Tensor

from moray.kernels import hopper
from moray.kernels.operands import ceil_div
from moray.kernels.sparse.fused import FusedSparseOps
from moray.kernels.sparse.operands import (
    GPU_INDEX_HEADS,
    GPU_KEY_DIM,
    HOPPER_MOST_CHOSEN,
    HOPPER_RANK,
    HOPPER_WIDTHS,
    SPAN,
    Chosen,
    RowContexts,
)

ATTEND, INDEXER = "sparse/attend.cu", "sparse/indexer.cu"
TILE_HEADS = 64  # that a block holds
MOST_PARTS = 16


class _ChosenCall(Structure):
    _fields_ = hopper.fields(
        "q cache slots counts sinks out partials weights", "rows heads most q_stride parts workers", "scale out_scale"
    )


class _Round(Structure):
    _fields_ = hopper.fields(
        "queries weights keys entries pages ranks slots counts",
        "rows line top_k page_shift workers query_stride weight_stride page_bytes",
    )


def attend_defines(width: int, fp8: bool) -> tuple[str, ...]:
    return f"CACHE_WIDTH={width}", f"FP8_CACHE={int(fp8)}"


def indexer_defines(heads: int, fp8: bool) -> tuple[str, ...]:
    return f"INDEX_HEADS={heads}", f"FP8_CACHE={int(fp8)}"


class HopperSparseOps(FusedSparseOps):
    def choose(self, queries: Tensor, weights: Tensor, keys: Tensor, contexts: RowContexts, top_k: int) -> Chosen:
        (_, heads, dim), device = queries.shape, queries.device
        if heads not in GPU_INDEX_HEADS or dim != GPU_KEY_DIM or top_k > HOPPER_MOST_CHOSEN:
            raise ValueError(f"no Hopper kernel chooses {top_k} keys with {heads} heads of size {dim}")
        _check_rows(queries, keys)
        chosen, ranks = Chosen.empty(contexts, top_k), contexts.entries.new_empty(contexts.scores)
        sizes = contexts.line(keys), top_k, keys.shape[1].bit_length() - 1, hopper.processors(device)
        strides = queries.stride(0), weights.stride(0), keys.stride(0) * keys.itemsize
        for first, count in contexts.rounds(keys):
            q, w, entries, slots, counts = (
                part.data_ptr() + first * part.stride(0) * part.itemsize
                for part in (queries, weights, contexts.entries, *chosen)
            )
            addresses = q, w, keys.data_ptr(), entries, contexts.pages.data_ptr(), ranks.data_ptr(), slots, counts
            call = _Round(*addresses, count, *sizes, *strides)
            _launch(INDEXER, indexer_defines(heads, keys.itemsize == 1), "moray_choose", call, device)
        return chosen

    def _parts(self, queries: Tensor, most_keys: int) -> int:
        """As many as give each a block of its own."""
        rows, heads, _ = queries.shape
        room = hopper.processors(queries.device) // (rows * ceil_div(heads, TILE_HEADS))
        return max(min(room, ceil_div(most_keys, SPAN), MOST_PARTS), 1)

    def _attend_parts(
        self,
        queries: Tensor,
        cache: Tensor,
        chosen: Chosen,
        scales: tuple[float, float],
        sinks: Tensor | None,
        results: Tensor,
        logs: Tensor | None,
    ) -> None:
        (parts, rows, heads, rank), width, device = results.shape, cache.shape[1], queries.device
        if rank != HOPPER_RANK or width not in HOPPER_WIDTHS or not cache.is_contiguous():
            raise ValueError(f"no Hopper kernel attends to rows of {width} with values of {rank}, or to strided ones")
        _check_rows(queries, cache)
        addresses = map(hopper.address, (queries, cache, *chosen, sinks, results, results, logs))
        sizes = rows, heads, chosen.slots.shape[1], queries.stride(0), parts, hopper.processors(device)
        call = _ChosenCall(*addresses, *sizes, scales[0] * math.log2(math.e), scales[1])
        _launch(ATTEND, attend_defines(width, cache.itemsize == 1), "moray_attend", call, device)


def _check_rows(queries: Tensor, cache: Tensor) -> None:
    if queries.dtype != torch.bfloat16 or cache.dtype not in (torch.bfloat16, torch.float8_e4m3fn):
        raise ValueError("queries must be bfloat16, and the cache that or E4M3")
    if any((part.data_ptr() | part.stride(0) * part.itemsize) % 16 for part in (queries, cache)):
        raise ValueError("the rows of the queries and of the cache must be aligned to 16 bytes")


def _launch(source: str, defines: tuple[str, ...], name: str, call: Structure, device: torch.device) -> None:
    function = getattr(hopper.open_library(source, defines, device), name)
    function.restype = c_char_p
    hopper.check(function(byref(call), c_void_p(hopper.stream(device))))
