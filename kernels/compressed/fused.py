"""Compressed attention's own steps on a GPU. `twins` says what each does. No launch depends on a device's value."""

import math

import triton
from torch import Tensor

from moray.kernels.chain import chained
from moray.kernels.compressed import cache as writers
from moray.kernels.compressed import heads
from moray.kernels.compressed.operands import OVERLAPPING, CompressedCache, Compressor, PagePart, StepPages
from moray.kernels.compressed.twins import CompressedOps
from moray.kernels.dense.rows import destination
from moray.kernels.operands import ceil_div, raw
from moray.kernels.sparse.operands import Chosen
from moray.quant.rows import Activations, Fp8Rows, InputFormat
from moray.quant.tensor import Format

HEAD_BLOCK = 8
POOLING = (32, 4), (128, 1)
"""Columns and warps of a program: for long groups, and for overlapping ones."""


class FusedCompressedOps(CompressedOps):
    def store(
        self, latents: Tensor, gains: tuple[Tensor, Tensor], eps: float, rotations: Tensor, cache: CompressedCache,
        slot_mapping: Tensor, to: InputFormat,
    ) -> Activations:  # fmt: skip
        (rows, width), (rank, dim), window, kept = latents.shape, map(len, gains), cache.window, cache.inputs
        out = Fp8Rows.empty(rows, rank, to.format, latents.device) if to.quantised else latents.new_empty(rows, rank)
        places = (kept.values, slot_mapping[kept.table]) if kept else (None, None)
        sizes = (kept.values.shape[2], kept.values.stride(0)) if kept else (0, 0)
        writers.store_rows[rows, 2 + ceil_div(sizes[0], writers.COPIED.value)](
            latents, *gains, rotations, raw(window.values), slot_mapping[window.table], *places,
            None if to.quantised else out, *destination(out, to), eps, rank,
            triton.next_power_of_2(ceil_div(rank, 128)), dim, *_turns(rotations), window.values.stride(0), width,
            *sizes, num_warps=4, **chained(latents.device),
        )  # fmt: skip
        return out

    def pool(self, compressors: list[Compressor], inputs: PagePart, step: StepPages) -> Tensor:
        (main, *indexer), rows = compressors, len(step.owners)
        ratio, dim, key_dim = len(main.bias), len(main.gain), sum(len(one.gain) for one in indexer)
        pooled, (columns, warps) = main.gain.new_empty(rows, dim + key_dim), POOLING[ratio == OVERLAPPING]
        writers.pool_groups[(rows * (dim + key_dim) // columns,)](
            inputs.values, inputs.table, *_tables(step), main.bias, compressors[-1].bias, pooled, ratio, dim, key_dim,
            columns, inputs.values.shape[2], inputs.values.stride(0), num_warps=warps, **chained(pooled.device),
        )  # fmt: skip
        return pooled

    def store_entries(
        self, pooled: Tensor, compressors: list[Compressor], eps: float, cache: CompressedCache, step: StepPages,
        index_queries: Tensor | None, rotations: Tensor,
    ) -> None:  # fmt: skip
        entries, main = cache.entries, compressors[0]
        assert entries
        indexer: tuple[Tensor | None, ...] = None, None, None
        sizes = 0, 0, 0
        if cache.keys and index_queries is not None:
            indexer = raw(cache.keys.values), compressors[1].gain, index_queries
            sizes = index_queries.shape[2], index_queries.shape[1], index_queries.stride(0)
        writers.store_entries[len(pooled), 3 if cache.keys else 1](
            pooled, *_tables(step)[:2], raw(entries.values), main.gain, main.frequencies, *indexer, rotations, eps,
            len(main.bias), len(main.gain), *_turns(rotations), entries.values.stride(0), *sizes, num_warps=4,
            **chained(pooled.device),
        )  # fmt: skip

    def turn_queries(self, queries: Tensor, eps: float, rotations: Tensor) -> None:
        rows, count, dim = queries.shape
        block = math.gcd(count, HEAD_BLOCK)
        heads.turn_queries[(rows * (count // block),)](
            queries, rotations, eps, queries.stride(0), count // block, block, dim, *_turns(rotations), num_warps=4,
            **chained(queries.device),
        )  # fmt: skip

    def list_rows(
        self, cache: CompressedCache, step: StepPages, window: int, ratio: int, picked: Chosen | None, out: Chosen
    ) -> None:
        heads.list_rows[(len(out.counts),)](
            *_tables(step), cache.window.table, cache.window.first, cache.entries.first if cache.entries else 0,
            picked and picked.slots, *out, out.slots.shape[1], window, triton.next_power_of_2(window), ratio,
            picked.slots.shape[1] if picked else 0, cache.page_rows, num_warps=4, **chained(out.slots.device),
        )  # fmt: skip

    def turn_back(self, results: Tensor, rotations: Tensor, to: InputFormat) -> Activations:
        assert to.format in (Format.PLAIN, Format.FP8_GROUP)
        rows, count, dim = results.shape
        block = math.gcd(count, HEAD_BLOCK)
        out = Fp8Rows.empty(rows, count * dim, to.format, results.device) if to.quantised else results.flatten(1)
        heads.turn_back[(rows * (count // block),)](
            results, rotations, *destination(out, to), count // block, block, dim, *_turns(rotations), num_warps=4,
            **chained(results.device),
        )  # fmt: skip
        return out


def _turns(rotations: Tensor) -> tuple[int, int]:
    """They may be some columns of a wider table."""
    return rotations.shape[2], rotations.stride(1)


def _tables(step: StepPages) -> tuple[Tensor, ...]:
    return step.contexts.entries, step.contexts.pages, step.owners, step.bases
