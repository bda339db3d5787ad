"""The scheduler against a model of recurrent state, in which each slot remembers the tokens that it has seen."""

import random

import pytest

from moray.scheduler import states
from moray.scheduler.pages import pages_for
from moray.scheduler.scheduler import Scheduler
from tests.scheduler.test_scheduler import Simulation


class StateSimulation(Simulation):
    def __init__(self, scheduler, ahead=True):
        super().__init__(scheduler, ahead)
        self.slots = {}

    def attend(self, chunks, *group):
        super().attend(chunks, *group)
        if not self.scheduler.states:
            return
        written, readers = {}, {}
        for sequence, start, end, _ in chunks:
            salt, tokens = sequence.request.salt, self.truth[sequence]
            readers.setdefault(sequence.state_at(start), []).append(sequence)
            if start and self.lost is None:
                assert self.slots[sequence.state_at(start)] == (salt, tokens[:start])
            for position in [*(at for at in sequence.snapshots if start < at < end), end]:
                slot = sequence.state_at(position)
                assert slot and slot not in written
                written[slot] = sequence
                self.slots[slot] = (salt, tokens[:position]) if self.lost is None else "rubbish"
        assert all(readers.get(slot, [writer]) == [writer] for slot, writer in written.items())


def hybrid(pages=4096, budget=512, sequences=8, slots=64):
    return StateSimulation(Scheduler(pages, budget, sequences, prefix_caching=True, state_slots=slots))


@pytest.mark.parametrize("seed", range(80))
def test_every_state_read_is_of_the_right_tokens_and_every_slot_returns(seed, monkeypatch):
    monkeypatch.setattr(states, "SNAPSHOT_EVERY", 48)
    monkeypatch.setattr(states, "STEP_SNAPSHOTS", 3)
    rng = random.Random(seed)
    pages, budget = pages_for(160) + rng.choice([1, 5, 25, 100]), rng.choice([1, 7, 16, 64, 200])
    slots = rng.choice([4, 5, 8, 40])
    scheduler = Scheduler(pages, budget, rng.randint(1, 9), prefix_caching=seed % 8 > 0, state_slots=slots)
    simulation, stem = StateSimulation(scheduler, ahead=seed % 2), rng.choices(range(3), k=90)
    sequences, aborted = [], set()
    for number in range(8):
        if sequences and rng.random() < 0.4:  # a later turn
            stem = simulation.truth[rng.choice(sequences)][:90]
        prompt, client = stem[: rng.randint(0, 120)] + rng.choices(range(3), k=rng.randint(1, 20)), rng.choice("aaab")
        fields = {"client": client, "salt": client.encode(), "parent": str(number), "priority": rng.choice([0, 0, 1])}
        sequences += [simulation.add(prompt, rng.randint(1, 42), **fields) for _ in range(rng.choice([1, 1, 2, 8]))]
        for _ in range(rng.choice([0, 1, 3, 30])):
            simulation.step()
        if rng.random() < 0.4:
            simulation.lose(rng.randint(1, 2))
        if rng.random() < 0.2:
            aborted.add(victim := rng.choice(sequences))
            scheduler.remove(victim.request.id)
    simulation.finish()
    for sequence in set(sequences) - aborted:
        assert len(sequence.tokens) == sequence.request.prompt_len + sequence.request.max_tokens
    scheduler.schedule()
    assert (scheduler.load, scheduler.states.pool.free) == ((0, 0, 0), slots - 1)


class Counting(StateSimulation):
    """Without the checks, whose cost grows with the square of a length."""

    def attend(self, *_):
        pass


def hit_rate(state_slots, drops_reasoning):
    """24 conversations of six turns under one system prompt, eight at a time."""
    rng = random.Random(0)
    simulation = Counting(Scheduler(1 << 14, 2048, 8, prefix_caching=True, state_slots=state_slots), ahead=True)

    def text(least, most):
        return rng.choices(range(3, 1000), k=rng.randint(least, most))

    system = text(300, 300)
    histories, turns = [system] * 24, []
    for _ in range(6):
        prompts = [history + text(20, 200) for history in histories]
        sequences = [simulation.add([*prompt, 1000, 1001], rng.randint(30, 150)) for prompt in prompts]  # <think>\n
        simulation.finish()
        turns += sequences
        histories = [prompt + text(20, 60) for prompt in prompts] if drops_reasoning else [s.tokens for s in sequences]
    return sum(turn.cached_tokens for turn in turns) / sum(turn.request.prompt_len for turn in turns)


@pytest.mark.parametrize("drops_reasoning", [False, True])
def test_conversations_hit_nearly_as_often_as_with_pages_alone(drops_reasoning):
    paged, with_states = (hit_rate(slots, drops_reasoning) for slots in (0, 100))
    print(f"hit rates: {paged:.3f} with pages alone, {with_states:.3f} with states")
    assert paged > 0.7 and with_states >= 0.95 * paged


def test_the_choices_of_a_prompt_wait_one_step_for_its_snapshot():
    simulation = hybrid()
    for _ in range(3):
        simulation.add([1] * 100, 5, parent="one")
    steps = [[(chunk.start, chunk.end) for chunk in simulation.step()] for _ in range(2)]
    assert steps == [[(0, 100)], [(100, 101), (80, 100), (80, 100)]]


def test_a_shared_prefix_is_reused_from_its_third_request_on():
    simulation = hybrid()
    sequences = [simulation.add([1] * 70 + [last] * 50, 1) for last in (2, 3, 4)]
    simulation.finish()
    assert [sequence.cached_tokens for sequence in sequences] == [0, 0, 64]


def test_a_failed_step_goes_back_to_the_last_page_and_a_reply_keeps_one_snapshot():
    simulation = hybrid()
    sequence = simulation.add([1] * 40, 100)
    while sequence.computed < 120:
        simulation.step()
    simulation.lose(2)
    assert [(chunk.start, chunk.end) for chunk in simulation.step()] == [(112, 121)]
    assert len(simulation.slots) == 3  # its own, its prompt's, and its reply's


def test_no_more_sequences_run_than_have_a_state():
    simulation = hybrid(slots=6)
    for token in range(8):
        simulation.add([token], 5)
    assert len(simulation.step()) == 3
    simulation.finish()
