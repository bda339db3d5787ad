"""The host's work for a step, from the scheduler to the words that the GPU gets. `pytest -s` prints the figures."""

import time
import tracemalloc
from functools import cache
from types import SimpleNamespace

import pytest
import torch

from moray.attention import hopper
from moray.attention.cache import AttentionSpec
from moray.comm.replica import Alone
from moray.engine.inputs import Inputs
from moray.messages.requests import Request
from moray.messages.sampling import SamplingParams
from moray.scheduler.scheduler import Scheduler
from moray.scheduler.sequence import Sequence

SPEC = AttentionSpec(64, 8, 64, 0.125, (128, None) * 12)  # gpt-oss-20b
STEPS = 16  # so that every sequence fills a page
NOISE = 1.5


def serve(running, waiting, context):
    """A function that makes the next decode step."""
    scheduler = Scheduler(running * (context // 8 + 20), 1 << 20, running, prefix_caching=True, reaches=SPEC.reaches)
    params, backend = SamplingParams(), hopper.HopperAttention(SPEC, torch.zeros(12, 1), 1 << 20)
    for index in range(running + waiting):
        tokens = [index] * (context + index % 16)
        scheduler.add(Sequence(Request(str(index), tokens, len(tokens), 1000, 0, frozenset(), params)))
    inputs = Inputs(backend, Alone())

    def step(*, stage=True):
        chunks = scheduler.schedule()
        assert len(chunks) == running
        if stage:
            inputs.stage(chunks, running, graph=True)
        for chunk in chunks:
            chunk.sequence.tokens.append(0)
            chunk.sequence.unknown = 0

    step(stage=False)  # the prompts
    return step


@cache
def cost(running=256, waiting=256, context=128):
    """The CPU's seconds for a step, and the bytes held."""
    tracemalloc.start()
    step = serve(running, waiting, context)
    memory = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    times = []
    for _ in range(3):
        began = time.thread_time()
        for _ in range(STEPS):
            step()
        times.append((time.thread_time() - began) / STEPS)
    print(f"\n{running} running, {waiting} waiting, {context} tokens: {min(times) * 1e3:.2f} ms, {memory >> 10} KiB")
    return min(times), memory


@pytest.mark.parametrize(
    ("larger", "most"), [({"running": 2560}, 10 * NOISE), ({"waiting": 2560}, 3), ({"context": 1280}, 3)]
)
def test_ten_times_the_load_costs_at_most_ten_times_as_much(larger, most, monkeypatch):
    monkeypatch.setattr(hopper, "Kernels", lambda *_: SimpleNamespace(processors=132, tile=128))
    (seconds, memory), (more_seconds, more_memory) = cost(), cost(**larger)
    assert more_seconds < most * seconds
    assert more_memory < 10 * memory
