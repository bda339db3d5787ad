"""How the host's work for a step grows, from the scheduler to the GPU's inputs. `pytest -s` prints the figures.

The tests count work. The benchmarks, under `-m slow`, time it, and so also see loops inside C that allocate nothing.
"""

import time
import tracemalloc
from functools import cache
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
from tests.work import counting_work

SPEC = AttentionSpec(64, 8, 64, 0.125, (128, None) * 12)  # gpt-oss-20b
STEPS = 16  # so that every sequence fills a page
ROUNDS = 5


class Load(NamedTuple):
    running: int = 256
    waiting: int = 256
    context: int = 128
    schedulers: int = 1  # each has all of the above


BASE, BATCH, QUEUE, CONTEXT = Load(), Load(running=2560), Load(waiting=2560), Load(context=1280)
TEN_BASES = Load(schedulers=10)
SMALL = Load(running=64)  # counting slows every line down


class ComparedSequence(Sequence):
    """Compares in Python, so that a search through a list of sequences counts as lines."""

    __hash__ = Sequence.__hash__

    def __eq__(self, other):
        return self is other


class ComparedId(str):
    """The same for a list of request ids."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return str.__eq__(self, other)


def filled(load):
    pages = load.running * (load.context // 8 + 20)
    scheduler = Scheduler(pages, 1 << 20, load.running, prefix_caching=True, attention_windows=SPEC.attention_windows)
    params = SamplingParams()
    for index in range(load.running + load.waiting):
        tokens = [index] * (load.context + index % 16)
        scheduler.add(ComparedSequence(Request(ComparedId(index), tokens, len(tokens), 1000, 0, frozenset(), params)))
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


@pytest.fixture(scope="module", autouse=True)
def without_a_gpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hopper, "Kernels", lambda *_: SimpleNamespace(processors=132, tile=128))
        yield


@cache
def work(load):
    """Of `STEPS` decode steps."""
    step = serve(load)
    step()  # the first allocates the buffers
    with counting_work() as counted:
        for _ in range(STEPS):
            step()
    print(f"\n{load}: {counted}")
    return counted


@cache
def memory(load):
    """The bytes that the scheduler and its sequences hold."""
    tracemalloc.start()
    try:
        _step = serve(load)  # keeps them alive
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    print(f"\n{load}: {held / 2**20:.1f} MiB")
    return held


def test_ten_times_the_batch_is_ten_times_the_work():
    small, large = work(SMALL), work(SMALL._replace(running=10 * SMALL.running))
    assert large.lines <= 10 * small.lines
    assert large.allocated < 11 * small.allocated  # Python allocates no integer up to 256, which favours the smaller


def test_a_hundred_times_the_queue_adds_no_work():
    short, long = work(SMALL), work(SMALL._replace(waiting=100 * SMALL.waiting))
    assert long.lines < 1.01 * short.lines
    assert long.allocated < 1.1 * short.allocated


def test_ten_times_the_context_adds_only_longer_page_tables():
    short, long = work(SMALL), work(SMALL._replace(context=10 * SMALL.context))
    assert long.lines < 1.1 * short.lines
    assert long.allocated < 3 * short.allocated


@pytest.mark.parametrize("load", [BATCH, QUEUE, CONTEXT], ids=["batch", "queue", "context"])
def test_ten_times_the_load_takes_at_most_ten_times_the_memory(load):
    assert memory(load) < 10 * memory(BASE)


@pytest.fixture(scope="module")
def seconds():
    """By load, the CPU's seconds for a step. The loads take turns, as a host's speed drifts."""
    steps = {load: serve(load) for load in (BASE, BATCH, TEN_BASES, QUEUE, CONTEXT)}
    times = {load: [] for load in steps}
    for _ in range(ROUNDS):
        for load, step in steps.items():
            began = time.thread_time()
            for _ in range(STEPS):
                step()
            times[load].append((time.thread_time() - began) / STEPS)
    for load in steps:
        print(f"\n{load}: {min(times[load]) * 1e3:.2f} ms")
    return {load: min(times[load]) for load in steps}


@pytest.mark.slow
def test_a_batch_takes_no_longer_than_its_tenths_together(seconds):
    """Both step as many sequences, so the host's caches should favour neither."""
    assert seconds[BATCH] < 1.5 * seconds[TEN_BASES]


@pytest.mark.slow
def test_ten_times_the_batch_takes_at_most_ten_times_as_long(seconds):
    """It fails on some shared hosts, probably because only the smaller batch fits in a core's own cache."""
    assert seconds[BATCH] < 10 * seconds[BASE]


@pytest.mark.slow
@pytest.mark.parametrize("load", [QUEUE, CONTEXT], ids=["queue", "context"])
def test_ten_times_the_queue_or_the_context_adds_little_time(seconds, load):
    assert seconds[load] < 3 * seconds[BASE]
