"""The host's work for a step, from the scheduler to the words that the GPU gets. `pytest -s` prints the figures."""

import time
import tracemalloc
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from moray.attention import hopper
from moray.attention.cache import AttentionSpec
from moray.comm.tensor_parallel import SingleRank
from moray.engine.runner.inputs import Inputs
from moray.messages.requests import Request
from moray.messages.sampling import SamplingParams
from moray.scheduler.scheduler import Scheduler
from moray.scheduler.sequence import Sequence

pytestmark = pytest.mark.alone

SPEC = AttentionSpec(64, 8, 64, 0.125, (128, None) * 12)  # gpt-oss-20b
STEPS = 16  # so that every sequence fills a page
ROUNDS = 5
NOISE = 1.5


class Load(NamedTuple):
    running: int = 256
    waiting: int = 256
    context: int = 128
    schedulers: int = 1  # each has all of the above


BASE, BATCH, QUEUE, CONTEXT = Load(), Load(running=2560), Load(waiting=2560), Load(context=1280)
TEN_BASES = Load(schedulers=10)


def filled(load):
    pages = load.running * (load.context // 8 + 20)
    scheduler = Scheduler(pages, 1 << 20, load.running, prefix_caching=True, attention_windows=SPEC.attention_windows)
    params = SamplingParams()
    for index in range(load.running + load.waiting):
        tokens = [index] * (load.context + index % 16)
        scheduler.add(Sequence(Request(str(index), tokens, len(tokens), 1000, 0, frozenset(), params)))
    return scheduler


def serve(load):
    """A function that makes the next decode step. All schedulers finish one phase before any begins the next."""
    schedulers = [filled(load) for _ in range(load.schedulers)]
    inputs = Inputs(hopper.HopperAttention(SPEC, torch.zeros(12, 1), 1 << 20), SingleRank())

    def step(*, stage=True):
        batches = [scheduler.schedule() for scheduler in schedulers]
        for chunks in batches:
            assert len(chunks) == load.running
            if stage:
                inputs.stage(chunks, load.running, graph=True)
        for chunks in batches:
            for chunk in chunks:
                chunk.sequence.tokens.append(0)
                chunk.sequence.unknown = 0

    step(stage=False)  # the prompts
    return step


@pytest.fixture(scope="module")
def costs():
    """By load, the CPU's seconds for a step and the bytes held. The loads take turns, as a host's speed drifts."""
    steps, memory = {}, {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hopper, "Kernels", lambda *_: SimpleNamespace(processors=132, tile=128))
        for load in (BASE, BATCH, TEN_BASES, QUEUE, CONTEXT):
            tracemalloc.start()
            steps[load] = serve(load)
            memory[load] = tracemalloc.get_traced_memory()[0]
            tracemalloc.stop()
    times = {load: [] for load in steps}
    for _ in range(ROUNDS):
        for load, step in steps.items():
            began = time.thread_time()
            for _ in range(STEPS):
                step()
            times[load].append((time.thread_time() - began) / STEPS)
    for load in steps:
        print(f"\n{load}: {min(times[load]) * 1e3:.2f} ms, {memory[load] / 2**20:.1f} MiB")
    return {load: SimpleNamespace(seconds=min(times[load]), memory=memory[load]) for load in steps}


def test_a_batch_costs_no_more_than_its_tenths_together(costs):
    """Both step as many sequences, so the host's caches should favour neither."""
    assert costs[BATCH].seconds < NOISE * costs[TEN_BASES].seconds


@pytest.mark.slow
def test_ten_times_the_batch_takes_at_most_ten_times_as_long(costs):
    """It fails on some shared hosts, probably because only the smaller batch fits in a core's own cache."""
    assert costs[BATCH].seconds < 10 * costs[BASE].seconds


@pytest.mark.parametrize("load", [QUEUE, CONTEXT], ids=["queue", "context"])
def test_ten_times_the_queue_or_the_context_adds_little_time(costs, load):
    assert costs[load].seconds < 3 * costs[BASE].seconds


@pytest.mark.parametrize("load", [BATCH, QUEUE, CONTEXT], ids=["batch", "queue", "context"])
def test_ten_times_the_load_takes_at_most_ten_times_the_memory(costs, load):
    assert costs[load].memory < 10 * costs[BASE].memory
