"""`python -m tests.kernels.sampling.timing_refine`: the microseconds of a step's draws in a CUDA graph, on Hopper."""

import statistics
from types import SimpleNamespace

import torch

from moray.engine.runner.graphs import GraphPool
from moray.engine.sampling.draws import Draws
from moray.kernels.ops import Ops
from moray.scheduler.sequence import Chunk
from tests.kernels.sampling.test_refine import sequence

DEVICE, CALLS = torch.device("cuda"), 8
USUAL = {"temperature": 0.6, "top_p": 0.95, "top_k": 20}
SETTINGS = {
    "none": {},
    "usual": USUAL,
    "usual, penalty": USUAL | {"presence_penalty": 1.5},
    "top_p=0.9": {"top_p": 0.9},
    "top_p=0.1": {"top_p": 0.1},
    "top_k=1000": {"top_k": 1000},
    "penalty": {"presence_penalty": 1.5},
    "logprobs=5": {"logprobs": 5},
    "logprobs=20": {"logprobs": 20},
}


def microseconds(step):
    replay, times = GraphPool().capture(lambda: [step() for _ in range(CALLS)]), []
    for _ in range(9):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record(), replay(), end.record(), end.synchronize()
        times.append(start.elapsed_time(end) * 1000 / CALLS)
    return statistics.median(times)


def time_draws(vocab, rows, params):
    decoder = SimpleNamespace(
        ops=Ops.on(DEVICE), spec=SimpleNamespace(vocab=vocab), embedding=torch.empty(0, device=DEVICE)
    )
    draws, logits = Draws(decoder, rows), (2 * torch.randn(rows, vocab, device=DEVICE)).bfloat16()
    chunks = [Chunk(sequence(**params), row, row + 1, True) for row in range(rows)]
    packed = torch.from_numpy(draws.pack(chunks, rows)).to(DEVICE)
    return microseconds(lambda: draws.draw(logits, packed))


def main(vocabs=(151936, 201088, 248320)):
    for vocab in vocabs:
        for name, params in SETTINGS.items():
            times = [f"{rows}: {time_draws(vocab, rows, params):6.1f}" for rows in (1, 32, 64, 256)]
            print(f"{vocab} {name:15}", *times, sep="   ", flush=True)


if __name__ == "__main__":
    main()
