"""The scheduler against a model of the KV cache, in which each row remembers the tokens that produced it."""

import random

import pytest

from moray.messages.requests import PAGE_SIZE
from moray.scheduler.scheduler import Scheduler
from moray.scheduler.sequence import Sequence
from tests.ranks import request


def next_token(history):
    return hash(tuple(history)) % 3


class Simulation:
    """With `ahead`, each step is scheduled before the tokens of the one before are known, as on a GPU."""

    def __init__(self, scheduler, ahead):
        self.scheduler, self.ahead = scheduler, ahead
        self.cache, self.owed, self.truth = {}, [], {}

    def add(self, prompt, max_tokens):
        sequence = Sequence(request(prompt, max_tokens))
        self.truth[sequence] = list(prompt)
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        chunks = self.scheduler.schedule()
        assert sum(chunk.end - chunk.start for chunk in chunks) <= self.scheduler.token_budget
        assert len(chunks) <= self.scheduler.max_sequences

        def row(sequence, position):
            return sequence.pages[position // PAGE_SIZE], position % PAGE_SIZE

        for sequence, start, end, _ in chunks:
            assert start < end
            assert end <= len(sequence.tokens) or end - start == 1, "only a lone token may be unknown"
            for position in range(start, end):
                self.cache[row(sequence, position)] = self.truth[sequence][: position + 1]
        for sequence, _, end, _ in chunks:
            for position in range(end):
                assert self.cache[row(sequence, position)] == self.truth[sequence][: position + 1]
        self.settle()
        for sequence in (chunk.sequence for chunk in chunks if chunk.samples):
            self.truth[sequence].append(next_token(self.truth[sequence]))
            self.owed.append((sequence, self.truth[sequence][-1]))
        if not self.ahead:
            self.settle()
        return chunks

    def settle(self):
        for sequence, token in self.owed:
            sequence.unknown -= 1
            if not sequence.done:
                sequence.tokens.append(token)
                if len(sequence.tokens) - sequence.request.prompt_len == sequence.request.max_tokens:
                    self.scheduler.remove(sequence.request.id)
        self.owed = []

    def finish(self):
        for _ in range(5000):
            if not (self.scheduler.running or self.scheduler.waiting):
                return
            self.step()
        raise AssertionError("no progress")


@pytest.mark.parametrize("seed", range(40))
def test_every_row_read_holds_the_right_tokens_and_every_page_returns(seed):
    rng = random.Random(seed)
    scheduler = Scheduler(rng.randint(8, 20), rng.choice([1, 7, 64]), rng.randint(1, 9), prefix_caching=seed % 4 > 0)
    simulation, stem = Simulation(scheduler, ahead=seed % 2), rng.choices(range(3), k=50)
    sequences, aborted = [], set()
    for _ in range(20):
        prompt = stem[: rng.randint(0, 50)] + rng.choices(range(3), k=rng.randint(1, 20))
        sequences.append(simulation.add(prompt, rng.randint(1, 42)))
        for _ in range(rng.randint(0, 6)):
            simulation.step()
        if rng.random() < 0.2:
            aborted.add(victim := rng.choice(sequences))
            scheduler.remove(victim.request.id)
    simulation.finish()
    for sequence in set(sequences) - aborted:
        assert len(sequence.tokens) == sequence.request.prompt_len + sequence.request.max_tokens
        assert sequence.tokens == simulation.truth[sequence]
    assert scheduler.load == (0, 0, 0)


def test_a_long_prompt_is_chunked_beside_running_decodes():
    simulation = Simulation(Scheduler(64, 10, 4, prefix_caching=True), ahead=False)
    simulation.add([1], 50)
    simulation.step()
    simulation.add([2] * 20, 1)
    sizes = [[chunk.end - chunk.start for chunk in simulation.step()] for _ in range(4)]
    assert sizes == [[1, 9], [1, 9], [1, 2], [1]]


def test_the_newest_sequence_is_preempted_and_resumes_from_its_cached_pages():
    simulation = Simulation(Scheduler(6, 64, 4, prefix_caching=True), ahead=False)
    older, newer = simulation.add([1] * 30, 10), simulation.add([2] * 30, 10)
    while not simulation.scheduler.preemptions:
        simulation.step()
    assert list(simulation.scheduler.running.values()) == [older]
    while not (resumed := [chunk for chunk in simulation.step() if chunk.sequence is newer]):
        pass
    assert resumed[0].start == 32


def test_requests_in_one_step_share_their_prefix_but_compute_their_last_token():
    simulation = Simulation(Scheduler(64, 500, 4, prefix_caching=True), ahead=False)
    sequences = [simulation.add([1] * length, 1) for length in (48, 48, 49)]
    assert [chunk.start for chunk in simulation.step()] == [0, 32, 48]
    assert [sequence.cached_tokens for sequence in sequences] == [0, 32, 48]
