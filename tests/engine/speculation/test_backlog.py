"""The target's states that a draft model has yet to follow. A wrong one changes no token, and only spoils drafts."""

import torch

from moray.engine.speculation.backlog import StepBacklog
from moray.messages.plan import Vote
from moray.scheduler.sequence import Chunk


class Named:
    def __init__(self, number):
        self.number, self.tables = number, [[1]]


def add(backlog, *spans):
    """A state holds its sequence's number and its position."""
    states = torch.tensor([[one.number, at] for one, start, end in spans for at in range(start, end)])
    backlog.add([Chunk(*span, True) for span in spans], states, [Vote(0, len(states), False)], 0)


def take(backlog, most):
    return {one.number: (start, backlog.states[rows].tolist()) for one, (start, rows) in backlog.take(most).items()}


def test_each_sequence_gets_its_own_states_since_it_last_began():
    backlog, (first, again, ended) = StepBacklog(torch.zeros(16, 2, dtype=torch.int64), 1), map(Named, range(3))
    add(backlog, (first, 0, 3), (again, 7, 8), (ended, 4, 5))
    add(backlog, (again, 8, 9), (first, 3, 4))
    add(backlog, (first, 4, 5), (again, 0, 2))
    ended.tables = []
    assert [backlog.has_room([Vote(0, tokens, False)]) for tokens in (6, 7)] == [True, False]
    assert take(backlog, 8) == {0: (0, [[0, at] for at in range(5)]), 1: (0, [[1, 0], [1, 1]])}
    assert take(backlog, 8) == {} and backlog.has_room([Vote(0, 16, False)])


def test_the_sequences_of_the_last_step_are_kept_where_not_all_fit():
    backlog, (old, paused, new) = StepBacklog(torch.zeros(16, 2, dtype=torch.int64), 1), map(Named, range(3))
    add(backlog, (old, 0, 1), (paused, 0, 1))
    add(backlog, (old, 1, 2), (new, 0, 1))
    assert set(take(backlog, 2)) == {old.number, new.number}


def test_a_long_prompt_on_any_rank_does_not_wait():
    backlog = StepBacklog(torch.zeros(8192, 1), 2)
    waits = [backlog.may_wait([Vote(0, 1, True), Vote(0, tokens, False)]) for tokens in (2048, 2049)]
    assert waits == [True, False]
