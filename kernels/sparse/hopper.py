"""Sparse attention on Hopper: calls into csrc/sparse/."""

import math
from ctypes import Structure, byref, c_char_p, c_void_p

import torch
from torch import Tensor

from moray.kernels import hopper
from moray.kernels.operands import ceil_div
from moray.kernels.sparse.fused import FusedSparseOps, merge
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
from moray.quant.rows import Activations, Fp8Rows, InputFormat
from moray.quant.tensor import Format

ATTEND, INDEXER = "sparse/attend.cu", "sparse/indexer.cu"
TILE_HEADS = 64  # that a block holds
MOST_PARTS = 16
TURNED_PAIRS = 32


class _Rotations(Structure):
    _fields_ = hopper.fields("table codes scales", "stride scale_stride", "eps")


class _ChosenCall(Structure):
    _fields_ = (
        *hopper.fields("q cache slots counts sinks out partials weights", "rows heads most q_stride parts workers"),
        *hopper.fields(floats="scale out_scale"),
        ("rotations", _Rotations),
    )


class _IndexerCall(Structure):
    _fields_ = hopper.fields(
        "queries weights keys entries pages ranks slots counts",
        "rows line top_k page_shift workers query_stride weight_stride page_bytes",
    )


def attend_defines(width: int, fp8: bool, turning: bool = False) -> tuple[str, ...]:
    return f"CACHE_WIDTH={width}", f"FP8_CACHE={int(fp8)}", f"ROTATING={int(turning)}"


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
            call = _IndexerCall(*addresses, count, *sizes, *strides)
            _launch(INDEXER, indexer_defines(heads, keys.itemsize == 1), "moray_choose", call, device)
        return chosen

    def attend_turning(
        self, queries: Tensor, cache: Tensor, chosen: Chosen, scale: float, sinks: Tensor, rotations: Tensor,
        eps: float, to: InputFormat,
    ) -> Activations:  # fmt: skip
        """`attend` to whole rows, with an RMS norm and RoPE on each query before it, and the inverse RoPE after it.

        The results are `[rows, heads * width]`, plain or in `fp8_group`. `rotations` may be columns of a wider table.
        """
        rows, heads, width = queries.shape
        aligned = not (rotations.data_ptr() % 16 or rotations.stride(1) % 4)
        if rotations.shape[2] != TURNED_PAIRS or not aligned or to.format not in (Format.PLAIN, Format.FP8_GROUP):
            raise ValueError(f"no Hopper kernel takes these {rotations.shape[2]} rotations to {to.format}")
        turns = _Rotations(rotations.data_ptr(), None, None, rotations.stride(1), 0, eps)
        out: Activations
        if to.quantised:
            out = Fp8Rows.empty(rows, heads * width, to.format, queries.device)
            turns.codes, turns.scales = out.codes.data_ptr(), out.scales.data_ptr()
            turns.scale_stride = out.scales.stride(0)
        else:
            out = queries.new_empty(rows, heads * width)
        parts = self._parts(queries, chosen.slots.shape[1])
        if parts == 1:
            whole = (out if isinstance(out, Tensor) else out.codes).view(1, rows, heads, width)
            self._attend_parts(queries, cache, chosen, (scale, 1.0), sinks, whole, None, turns)
        else:
            results = queries.new_empty(parts, rows, heads, width)
            logs = queries.new_empty(parts, rows, heads, dtype=torch.float32)
            self._attend_parts(queries, cache, chosen, (scale, 1.0), sinks, results, logs, turns)
            merge(results, logs, out, rotations)
        return out

    def _parts(self, queries: Tensor, most_keys: int) -> int:
        """As many as give each a block of its own."""
        rows, heads, _ = queries.shape
        room = hopper.processors(queries.device) // (rows * ceil_div(heads, TILE_HEADS))
        return 1 if self.deterministic else max(min(room, ceil_div(most_keys, SPAN), MOST_PARTS), 1)

    def _attend_parts(
        self,
        queries: Tensor,
        cache: Tensor,
        chosen: Chosen,
        scales: tuple[float, float],
        sinks: Tensor | None,
        results: Tensor,
        logs: Tensor | None,
        turns: _Rotations | None = None,
    ) -> None:
        (parts, rows, heads, rank), width, device = results.shape, cache.shape[1], queries.device
        if rank != HOPPER_RANK or width not in HOPPER_WIDTHS or not cache.is_contiguous():
            raise ValueError(f"no Hopper kernel attends to rows of {width} with values of {rank}, or to strided ones")
        _check_rows(queries, cache)
        addresses = map(hopper.address, (queries, cache, *chosen, sinks, results, results, logs))
        sizes = rows, heads, chosen.slots.shape[1], queries.stride(0), parts, hopper.processors(device)
        call = _ChosenCall(*addresses, *sizes, scales[0] * math.log2(math.e), scales[1], turns or _Rotations())
        _launch(ATTEND, attend_defines(width, cache.itemsize == 1, bool(turns)), "moray_attend", call, device)


def _check_rows(queries: Tensor, cache: Tensor) -> None:
    if queries.dtype != torch.bfloat16 or cache.dtype not in (torch.bfloat16, torch.float8_e4m3fn):
        raise ValueError("queries must be bfloat16, and the cache that or E4M3")
    if any((part.data_ptr() | part.stride(0) * part.itemsize) % 16 for part in (queries, cache)):
        raise ValueError("the rows of the queries and of the cache must be aligned to 16 bytes")


def _launch(source: str, defines: tuple[str, ...], name: str, call: Structure, device: torch.device) -> None:
    function = getattr(hopper.open_library(source, defines, device), name)
    function.restype = c_char_p
    hopper.check(function(byref(call), c_void_p(hopper.stream(device))))
