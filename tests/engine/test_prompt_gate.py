"""The ranks of a group begin their prompts together."""

import random
from collections import deque

from moray.engine.prompt_gate import HELD_STEPS, PromptGate
from moray.messages.plan import Vote


def run(ranks, chance, steps=2000, decoding=None):
    """The share of steps with a prompt, and how many steps each prompt waited. One comes to a rank by `chance`."""
    rng, gate, queues = random.Random(0), PromptGate(), [deque() for _ in range(ranks)]
    slow, waits = 0, []
    for step in range(steps):
        votes = []
        for rank, queue in enumerate(queues):
            decodes = decoding is None or rank in decoding
            queue += [step] * (decodes and rng.random() < chance)
            begun = [queue.popleft() for _ in range(len(queue) * gate.open)]
            waits += [step - arrived for arrived in begun]
            votes.append(Vote(step, 8 * decodes + 100 * len(begun), not begun, prompt_waits=bool(queue)))
        gate.follow(votes)
        slow += not all(vote.decoding for vote in votes)
    return slow / steps, waits


def test_a_busy_group_has_few_slow_steps_and_no_prompt_waits_long():
    share, waits = run(32, 0.05)  # left alone, four steps in five would have a prompt
    assert share <= 1 / (HELD_STEPS + 1)
    assert max(waits) == HELD_STEPS


def test_prompts_do_not_wait_where_that_would_spare_nobody():
    assert set(run(1, 0.5)[1]) == set(run(8, 0.5, decoding={3})[1]) == {0}
    rare = run(8, 0.001)[1]
    assert rare.count(0) >= 0.9 * len(rare) > 0


def test_most_ranks_waiting_or_an_unfinished_prompt_opens_the_gate():
    prompt, waiting, plain = Vote(0, 90, False), Vote(0, 8, True, prompt_waits=True), Vote(0, 8, True)
    for votes, is_open in (
        ([prompt, waiting, plain], False),
        ([prompt, waiting, waiting], True),
        ([prompt._replace(prompt_goes_on=True), plain, plain], True),
        ([waiting._replace(tokens=0)] * 2 + [plain._replace(tokens=0)] * 3, True),
    ):
        gate = PromptGate()
        gate.follow([prompt] * len(votes))
        gate.follow(votes)
        assert gate.open == is_open
