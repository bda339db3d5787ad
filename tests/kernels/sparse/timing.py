"""Microseconds of sparse attention for one layer on a Hopper GPU: `python -m tests.kernels.sparse.timing`."""

import statistics
from functools import partial

import torch

from moray.attention.cache import FP8
from moray.bench.ceilings import seconds
from moray.engine.runner.graphs import GraphPool
from moray.kernels.sparse.hopper import HopperSparseOps
from moray.kernels.sparse.operands import Chosen
from tests.kernels.sparse.steps import contexts_of, moved

TOP_K, CUDA = 2048, torch.device("cuda")
STEPS = {  # rows and first positions
    "1 x 32,768": [(1, 32767)],
    "32 x 32,768": [(1, 32767)] * 32,
    "128 x 4,096": [(1, 4095)] * 128,
    "2,048 rows on 2,048": [(2048, 2048)],
    "2,048 rows on 30,720": [(2048, 30720)],
    "2,048 rows on 129,024": [(2048, 129024)],
}
normal = partial(torch.randn, dtype=torch.bfloat16, device=CUDA)


def microseconds(calls):
    """For one, of a graph of them all."""
    replay = GraphPool().capture(lambda: [call() is None for call in calls])
    return statistics.median(seconds(replay, before=replay) for _ in range(5)) * 1e6 / len(calls)


def caches(contexts, width, fp8):
    """One for each call, so that a decode step does not find its own in L2."""
    slots = 16 * len(contexts.pages)
    count = min(max((1 << 28) // (slots * width), 1), 8 if len(contexts.entries) < 1024 else 2)
    return [normal(slots, width).to(FP8 if fp8 else torch.bfloat16) for _ in range(count)]


def time_choice(ops, step, heads, fp8):
    (contexts,) = moved(CUDA, contexts_of(step))
    queries, weights = normal(len(contexts.entries), heads, 128), normal(len(contexts.entries), heads)
    keys = [cache.view(-1, 16, 128) for cache in caches(contexts, 128, fp8)]
    return microseconds([partial(ops.choose, queries, weights, one, contexts, TOP_K) for one in keys] * 2)


def time_attention(ops, step, heads, fp8):
    """Over the choices of indexers with random weights, which scatter more than real ones."""
    (contexts,) = moved(CUDA, contexts_of(step))
    rows, keys = len(contexts.entries), normal(len(contexts.pages), 16, 128)

    def choice() -> Chosen:
        return HopperSparseOps(False).choose(normal(rows, 32, 128), normal(rows, 32), keys, contexts, TOP_K)

    queries, latents = normal(rows, heads, 576), caches(contexts, 576, fp8)
    latents *= 4 if rows < 1024 else 1
    return microseconds([partial(ops.attend, queries, cache, choice(), 512, (0.06, 1.0)) for cache in latents])


def main():
    print(torch.cuda.get_device_name(), "", *STEPS, sep=" | ")
    for name, measure, sizes in (("Indexer", time_choice, (32, 64)), ("Attention", time_attention, (64, 128))):
        for heads in sizes:
            ways = {"BF16": (False, False), "FP8 cache": (True, False)}
            if measure is time_attention:
                ways["deterministic"] = (False, True)
            for label, (fp8, deterministic) in ways.items():
                times = (measure(HopperSparseOps(deterministic), step, heads, fp8) for step in STEPS.values())
                print(f"{name}, {heads} heads", label, *(f"{time:.1f}" for time in times), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
