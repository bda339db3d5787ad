"""Microseconds of one gated delta net of Qwen3.5-35B-A3B on a GPU: `python -m tests.kernels.gdn.timing`."""

import statistics

import torch

from moray.engine.runner.graphs import GraphPool
from moray.kernels.gdn.fused import gated_delta_net
from moray.kernels.gdn.operands import MOST_PENDING
from moray.quant.rows import InputFormat
from moray.quant.tensor import Format
from tests.kernels.gdn.steps import plan, random_layer, random_rows

STEPS = {  # each sequence's rows
    "1 decoding": [1],
    "32 decoding": [1] * 32,
    "256 decoding": [1] * 256,
    "1 x 128": [128],
    "16 x 512": [512] * 16,
    "2 x 4,096": [4096] * 2,
    "1 x 8,192": [8192],
}


def measure(counts, deterministic=False):
    """A graph of calls, each on slots of its own, so that none finds its state in L2."""
    calls, size = 32 if sum(counts) <= 32 else 2, len(counts)
    spec, weights, cache = random_layer(16, 32, 1 + calls * size)
    cache.deterministic = deterministic
    rows, to = random_rows(spec, sum(counts)), InputFormat(Format.FP8_GROUP)
    works = [
        plan(cache, [(count, slot, slot) for slot, count in enumerate(counts, 1 + call * size)])
        for call in range(calls)
    ]
    replay = GraphPool().capture(lambda: [len(gated_delta_net(*rows, weights, *cache.layers, w, to)) for w in works])
    times = []
    for _ in range(7):
        replay()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(MOST_PENDING + 1):  # decoding writes the states in one of these
            replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1000 / calls / (MOST_PENDING + 1))
    return statistics.median(times)


def main():
    print(torch.cuda.get_device_name(), *STEPS, sep=" | ")
    for label, deterministic in (("Moray", False), ("deterministic", True)):
        print(label, *(f"{measure(counts, deterministic):.1f}" for counts in STEPS.values()), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
