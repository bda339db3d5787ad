"""Compressed attention's kernels against their twins, over the steps of a real scheduler."""

import pytest
import torch

from moray.attention.cache import FP8, Sparsity
from moray.attention.compressed import CompressedAttention
from moray.attention.compressed_pages import CompressedCacheSpec
from moray.comm.tensor_parallel import SingleRank
from moray.engine.runner.inputs import Inputs
from moray.kernels.compressed.operands import Compressor
from moray.kernels.compressed.twins import CompressedOps
from moray.kernels.sparse.operands import Chosen
from moray.kernels.sparse.twins import SparseOps
from moray.quant.rows import InputFormat
from moray.quant.tensor import Format
from moray.scheduler.scheduler import Scheduler
from moray.scheduler.sequence import Sequence
from tests.kernels.devices import DEVICE, DTYPE, ON_GPU
from tests.ranks import request

pytest.importorskip("triton")
from moray.kernels.compressed.fused import FusedCompressedOps

HEADS, DIM, RANK, INDEX_HEADS, KEY_DIM, PAGES = 16 if ON_GPU else 4, 512, 384, 16, 128, 260


def normal(*shape, dtype=DTYPE):
    return torch.randn(shape).to(DEVICE, dtype)


def layer(ops, backend, staged, to):
    """Every result of one layer's kernels, from the same random inputs for the same seed."""
    (ratio,), (cache,), step, rows = backend.spec.ratios, backend.layers, staged.attention.pages, staged.size
    angles = normal(rows, 64, dtype=torch.float32)
    rotations = torch.stack([angles.cos(), angles.sin()], 1)[:, :, 32:]
    inputs = cache.inputs.values.shape[2] + INDEX_HEADS if ratio else 0
    gains, slots = (normal(RANK, dtype=torch.float32), normal(DIM, dtype=torch.float32)), staged.rows(None).slot_mapping
    latents = ops.store(normal(rows, RANK + DIM + inputs), gains, 1e-6, rotations, cache, slots, to)
    both, picked = normal(rows, HEADS * DIM + INDEX_HEADS * KEY_DIM), None
    queries, index_queries = both[:, : HEADS * DIM].view(rows, -1, DIM), both[:, HEADS * DIM :].view(rows, -1, KEY_DIM)
    if ratio:
        frequencies, sides = 0.9 ** torch.arange(32.0, device=DEVICE), 1 + (ratio == 4)
        compressors = [
            Compressor(normal(ratio, sides * width).float(), normal(width).float(), frequencies)
            for width in (DIM, KEY_DIM)[:sides]
        ]
        pooled = ops.pool(compressors, cache.inputs, step)
        ops.store_entries(pooled, compressors, 1e-6, cache, step, index_queries if cache.keys else None, rotations)
    if cache.keys:
        counts = ((step.contexts.entries[:, 1] + 1) // 4).clamp(max=5)
        picked = Chosen(torch.randint(4 * PAGES, (rows, 5), dtype=torch.int32).to(DEVICE), counts)
    chosen = Chosen.empty(step.contexts, 64)
    chosen.slots.fill_(-1)
    ops.turn_queries(queries, 1e-6, rotations)
    ops.list_rows(cache, step, backend.spec.window, ratio, picked, chosen)
    results = ops.turn_back(normal(rows, HEADS, DIM), rotations, to)
    return [x.dequantise() if to.quantised else x for x in (latents, results)], both, chosen


def assert_near(found, expected, tolerance):
    found, expected = found.float().flatten(0, -2), expected.float().flatten(0, -2)
    assert ((found - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all()


@pytest.mark.parametrize(
    ("ratio", "lengths", "cache_dtype", "format"),
    [
        (0, (3, 27), DTYPE, Format.FP8_GROUP),
        (4, (9, 30), FP8, Format.PLAIN),
        (4, (21,), DTYPE, Format.FP8_GROUP),
        (128, (130,), DTYPE, Format.PLAIN),
        *[(ratio, (1, 400, 129, 256), dtype, Format.FP8_GROUP) for ratio in (4, 128) for dtype in (DTYPE, FP8)]
        * ON_GPU,
    ],
)
def test_against_the_twins(ratio, lengths, cache_dtype, format):
    spec = CompressedCacheSpec(HEADS, 1, DIM, 1.0, (20,), ratios=(ratio,), index=Sparsity(5, KEY_DIM))
    spec, every = spec.in_cache(DTYPE, cache_dtype), (FusedCompressedOps(), CompressedOps())
    caches = [torch.zeros(spec.cache_shape(PAGES), device=DEVICE).to(cache_dtype) for _ in every]
    backends = [CompressedAttention(spec, cache, 0, 400, DTYPE, SparseOps(False), every[1]) for cache in caches]
    scheduler = Scheduler(PAGES, 19, 4, prefix_caching=False, attention_windows=spec.attention_windows)
    for length in lengths:
        scheduler.add(Sequence(request([0] * length, 1)))
    scheduler.pool.release = lambda pages: None  # so that no page holds leftovers of another kind
    steps, exact = 0, 5e-3 if ON_GPU else 1e-4
    while chunks := scheduler.schedule():
        results, rows, steps = [], sum(chunk.end - chunk.start for chunk in chunks), steps + 1
        for ops, backend in zip(every, backends, strict=True):
            torch.manual_seed(steps)
            staged = Inputs(backend, SingleRank()).stage(chunks, rows, graph=False)
            results.append(layer(ops, backend, staged, InputFormat(format)))
        (outputs, queries, chosen), (their_outputs, their_queries, their_chosen) = results
        for pair in zip(outputs, their_outputs, strict=True):
            assert_near(*pair, exact if format is Format.PLAIN else 0.02)
        assert_near(queries.view(rows, -1, KEY_DIM), their_queries.view(rows, -1, KEY_DIM), exact)
        assert all(map(torch.equal, chosen, their_chosen))
    assert steps > 1
    for table, (_, items) in enumerate(spec.tables):
        held = [page for sequence in scheduler.running.values() for page in sequence.tables[table]]
        for item in items:
            found, expected = (getattr(backend.layers[0], item.kind).values.float()[held] for backend in backends)
            assert expected.any()
            assert_near(found.flatten(1), expected.flatten(1), 0.02 if cache_dtype == FP8 else exact)
