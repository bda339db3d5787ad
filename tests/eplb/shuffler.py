"""Driving the movers of `tests.ranks.Engines` through random placements, and looking into their slots."""

import zlib
from itertools import cycle, islice

import numpy as np
import torch

from moray.eplb.migration import Migration, plan_rounds
from tests.eplb.tables import random_placement
from tests.ranks import request


class Shuffler:
    """A background task that hands the engine's mover another seeded random placement whenever it has none."""

    def __init__(self, engine, placements):
        self.engine, self.mover, self.left = engine, engine.background_task, placements
        self.rng = np.random.default_rng(0)
        self.decode_steps = []
        """For each migration, the steps in which this rank had a request running."""

    @property
    def state(self):
        return self.mover.state

    def vote(self):
        if self.left and not self.mover.vote():
            state = self.state
            assert state.failure is None
            table = random_placement(self.rng, len(state.table), state.table.max() + 1, *state.table.shape[1:])
            rounds = plan_rounds(state.table, table, state.staging)
            self.mover.propose(Migration(state.settled + 1, state.version, rounds))
            self.left -= 1
            self.decode_steps.append(0)
        return self.mover.vote()

    def run(self, step, votes):
        if self.decode_steps:
            self.decode_steps[-1] += bool(self.engine.scheduler.running)
        self.mover.run(step, votes)


def state_of(group, rank=0):
    return group.call(lambda engine: engine.background_task.state, rank)


def generate_while_shuffling(group, prompts, max_tokens, placements):
    """Yields (index of prompt, result), going round `prompts` until the group has been through that many placements.

    Long requests run behind them, so that no rank is out of work between two batches.
    """
    ranks, goal = len(group.pids), state_of(group).settled + placements

    def submit(indices, length):
        wave = [request(prompts[index], length) for index in indices]
        for rank in range(ranks):
            group.submit(wave[rank::ranks], rank)
        return wave

    backdrop = submit(range(ranks), 2000)
    for item in backdrop:
        group.outputs(item, 1)
    for rank in range(ranks):
        group.call(lambda engine: setattr(engine, "background_task", Shuffler(engine, placements)), rank)
    turns = cycle(range(len(prompts)))
    while state_of(group).settled < goal:
        indices = list(islice(turns, 3 * ranks))
        yield from zip(indices, map(group.outputs, submit(indices, max_tokens)), strict=True)
    for rank in range(ranks):
        group.abort([item.id for item in backdrop[rank::ranks]], rank)
    assert state_of(group).failure is None


def _slot_sums(engine):
    def crc(record):
        return zlib.crc32(b"".join(part.reshape(-1).view(torch.uint8).cpu().numpy().tobytes() for part in record))

    slots = range(engine.background_task.state.table.shape[2])
    return [[crc(layer.moe.experts.record(slot)) for slot in slots] for layer in engine.runner.decoder.layers]


def fingerprints(group, table):
    """The CRCs that are found for each (layer, expert)."""
    found = {}
    for rank in range(table.shape[1]):
        for (layer, slot), crc in np.ndenumerate(group.call(_slot_sums, rank)):
            if table[layer, rank, slot] >= 0:
                found.setdefault((layer, table[layer, rank, slot]), set()).add(crc)
    return found


def assert_slots_hold(group, experts):
    assert fingerprints(group, state_of(group).table) == experts
