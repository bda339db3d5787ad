"""The host's side of decode steps, from the scheduler to the GPU's inputs, without a GPU."""

import tracemalloc
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch

from moray.attention import hopper
from moray.attention.cache import AttentionSpec
from moray.comm.tensor_parallel import SingleRank
from moray.engine.runner.inputs import Inputs
from moray.messages.requests import Request
from moray.messages.sampling import SamplingParams
from moray.scheduler.scheduler import Scheduler
from moray.scheduler.sequence import Sequence

SPEC = AttentionSpec(64, 8, 64, 0.125, (128, None) * 12)  # gpt-oss-20b
STEPS = 16  # so that every sequence fills a page


class Load(NamedTuple):
    running: int = 256
    waiting: int = 256
    context: int = 128
    schedulers: int = 1  # each has all of the above


BASE, BATCH, QUEUE, CONTEXT = Load(), Load(running=2560), Load(waiting=2560), Load(context=1280)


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
    with mock.patch.object(hopper, "Kernels", lambda *_: SimpleNamespace(processors=132, tile=128)):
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


@cache
def memory(load):
    """The bytes that the scheduler and its sequences hold."""
    tracemalloc.start()
    try:
        _step = serve(load)  # keeps them alive
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    return held
