"""`python -m tests.kernels.moe.timing_sparse`: 32 rows in a small buffer, and in DeepSeek-R1's at EP 32."""

import statistics

import torch

from moray.bench.ceilings import seconds
from moray.kernels.quantise import quantise
from moray.moe.batch import ExpertMajor
from moray.moe.experts.base import ExpertSpec
from moray.moe.experts.hopper import HopperExperts
from moray.moe.experts.triton import TritonExperts
from moray.quant.tensor import Format
from tests.kernels.cases import Layer

COUNTS, CALLS = [4, 3, 5, 4, 4, 2, 6, 4, 0], 4


def microseconds(experts, batch):
    experts.forward(batch)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS):
            experts.forward(batch)
    return statistics.median(seconds(graph.replay) for _ in range(20)) * 1e6 / CALLS


def main():
    spec = ExpertSpec(7168, 2048, torch.bfloat16, Format.FP8_BLOCK, Format.FP8_GROUP)
    layer = Layer.random(spec, len(COUNTS), torch.device("cuda"))
    for cls in (HopperExperts, TritonExperts):
        experts = layer.build(cls)
        for capacity in (8, 8192):
            batch = layer.expert_major(COUNTS, capacity)
            for arrives in (Format.PLAIN, Format.FP8_GROUP):
                time = microseconds(experts, ExpertMajor(quantise(batch.x.codes, arrives), batch.counts))
                print(f"{cls.__name__}, {len(COUNTS) * capacity} rows of {arrives}: {time:.1f} us")


if __name__ == "__main__":
    main()
