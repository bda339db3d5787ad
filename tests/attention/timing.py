"""Microseconds of attention for one layer on a Hopper GPU: `python -m tests.attention.timing`."""

import statistics
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch

from moray.attention.cache import FP8, AttentionMetadata, AttentionSpec, Heads, starts
from moray.attention.hopper import HopperAttention
from moray.engine.runner.graphs import GraphPool

LAYERS = {
    "gpt-oss": AttentionSpec(64, 8, 64, 0.125, (None,)),
    "gpt-oss, window": AttentionSpec(64, 8, 64, 0.125, (128,)),
    "Qwen3": AttentionSpec(32, 4, 128, 0.088, (None,)),
    "Qwen3.5": AttentionSpec(16, 2, 256, 0.0625, (None,)),
}
STEPS = {  # each sequence's first position, and its rows
    "1 x 640": [(639, 1)],
    "1 x 32,768": [(32767, 1)],
    "32 x 384": [(383, 1)] * 32,
    "256 x 768": [(767, 1)] * 256,
    "2 x 4,096 new": [(0, 4096)] * 2,
    "mixed": [(599, 1)] * 128 + [(0, 512)] * 15,
}
normal = partial(torch.randn, dtype=torch.bfloat16, device="cuda")


def scatter(sequences):
    positions, counts = (np.array(column, np.int32) for column in zip(*sequences, strict=True))
    bases = starts((positions + counts + 15) // 16)
    pages = np.random.default_rng(0).permutation(bases[-1]).astype(np.int32)
    return AttentionMetadata(starts(counts)[:-1], counts, positions, bases[None, :-1], pages)


def ours(spec, metadata, cache, qkv, **options):
    backend, graph = HopperAttention(spec, cache, 0, **options), len(metadata.rows) == qkv.shape[1]
    attention = backend.plan(metadata, torch.tensor(backend.describe(metadata, graph=graph)).cuda(), graph=graph)
    at = np.arange(qkv.shape[1]) + (metadata.positions - metadata.rows).repeat(metadata.counts)
    slots = metadata.pages[metadata.bases.repeat(metadata.counts, 1) + at // 16] * 16 + at % 16
    angles = 3 * normal(len(at), spec.head_dim // 2).float()
    heads = Heads(rotations=torch.stack([angles.cos(), angles.sin()], 1))
    dim = spec.head_dim
    heads = heads._replace(sinks=normal(64).float()) if dim == 64 else heads._replace(norms=normal(2, dim))
    slot_mapping = torch.tensor(slots, dtype=torch.int32).cuda()
    return lambda layer: attention(layer, qkv[layer], slot_mapping, heads)


def flashinfer_fa2(spec, metadata, cache, qkv):
    """Attention alone: no rotation, norms, cache write or sinks."""
    from flashinfer import BatchPrefillWithPagedKVCacheWrapper

    wrapper = BatchPrefillWithPagedKVCacheWrapper(torch.zeros(1 << 28, dtype=torch.uint8, device="cuda"), backend="fa2")
    ints, rows = partial(torch.tensor, dtype=torch.int32), qkv.shape[1]
    wrapper.plan(
        ints(np.append(metadata.rows, rows)), ints(np.append(metadata.bases, len(metadata.pages))),
        ints(metadata.pages).cuda(),
        ints((metadata.positions + metadata.counts - 1) % 16 + 1), spec.heads, spec.kv_heads, spec.head_dim, 16,
        causal=rows > len(metadata.rows), window_left=(spec.windows[0] or 0) - 1, q_data_type=torch.bfloat16,
    )  # fmt: skip
    return lambda layer: wrapper.run(qkv[layer, :, : spec.heads], cache[layer].unbind())


def measure(spec, sequences, prepare, cache_dtype=torch.bfloat16):
    """A graph of calls, each on a cache of its own, so that large steps do not find theirs in L2."""
    metadata = scatter(sequences)
    rows = metadata.counts.sum()
    layers = 48 if rows <= 32 else 8
    spec = replace(spec, windows=spec.windows * layers)
    cache = normal(spec.cache_shape(len(metadata.pages))).to(cache_dtype)
    call = prepare(spec, metadata, cache, normal(layers, rows, spec.heads + 2 * spec.kv_heads, spec.head_dim))
    replay, times = GraphPool().capture(lambda: [call(layer).shape for layer in range(layers)]), []
    for _ in range(7):
        replay()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1000 / layers)
    return statistics.median(times)


def main():
    ways = {"Moray": (ours,), "FP8 cache": (ours, FP8), "deterministic": (partial(ours, deterministic=True),)}
    ways |= {"FlashInfer fa2": (flashinfer_fa2,)} if find_spec("flashinfer") else {}
    print(torch.cuda.get_device_name(), "", *STEPS, sep=" | ")
    for name, spec in LAYERS.items():
        for label, way in ways.items():
            print(name, label, *(f"{measure(spec, step, *way):.1f}" for step in STEPS.values()), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
