"""What the ranks make of their votes."""

import random

from moray.engine.runner.graphs import DECODE_ROWS, MIXED_TOKENS
from moray.engine.runner.step_planner import StepPlanner
from moray.messages.plan import Buckets, Vote


def up_to(most, sizes):
    return sorted({min(size, most) for size in sizes})


def test_every_step_of_up_to_2048_tokens_has_a_captured_graph_that_holds_it():
    rng = random.Random(0)
    for _ in range(300):
        tp_size, replicas, sequences = rng.choice([1, 1, 2, 3]), rng.randint(1, 5), rng.choice([1, 24, 37, 256, 900])
        mixed = [-(-tokens // tp_size) for tokens in MIXED_TOKENS]
        planner = StepPlanner(
            ranks=tp_size * replicas,
            capacity=rng.choice([16, 128, 200, 256, 4096]),
            tp_size=tp_size,
            buckets=Buckets(up_to(-(-sequences // tp_size), DECODE_ROWS), mixed),
            whole_rows=rng.choice([0, 200, 256, 512, 8192]),
            same_graph=rng.random() < 0.3,
            split_decodes=rng.choice([None, 2, 100]) if sequences <= 512 else None,
        )
        captured = set(planner.all_shapes())
        for _ in range(30):
            votes = []
            for _ in range(replicas):
                decoding = rng.random() < 0.7
                tokens = round((sequences if decoding else 2048) ** rng.random()) - (decoding and bool(votes))
                votes += [Vote(0, tokens, decoding), *[Vote(0, 0, True)] * (tp_size - 1)]
            plan = planner.plan(votes)
            assert len(plan.shapes) == len(votes) and set(plan.shapes) <= captured
            assert len({(shape.reach, shape.split) for shape in plan.shapes}) == 1
            assert not (plan.graph and planner.same_graph) or len(set(plan.shapes)) == 1
            for first in range(0, len(votes), tp_size):
                vote, (shape,) = votes[first], set(plan.shapes[first : first + tp_size])
                assert shape.rows * tp_size >= vote.tokens and (shape.mixed or vote.decoding)
                if plan.graph:
                    assert shape.rows <= shape.reach == plan.rows[first]
                else:
                    sent = sum(sum(part.rows[first : first + tp_size]) for part in plan.halves or [plan])
                    assert sent == vote.tokens
            assert plan.rounds <= -(-max(shape.rows for shape in plan.shapes) // planner.capacity)


def test_a_prompt_on_one_rank_leaves_the_others_in_small_decode_graphs():
    buckets = Buckets(up_to(256, DECODE_ROWS), list(MIXED_TOKENS))
    votes = [Vote(0, 1500, False), Vote(0, 40, True), Vote(0, 0, True)]
    for whole_rows, expected in ((8192, [1536, 64, 16]), (256, [1536, 48, 1])):
        planner = StepPlanner(3, 2048, buckets=buckets, whole_rows=whole_rows)
        shapes = planner.plan(votes).shapes
        assert [shape.rows for shape in shapes] == expected
        assert [shape.mixed for shape in shapes] == [True, False, False]
        assert len(planner.all_shapes()) <= 51


def test_rounds_follow_the_tokens_of_the_whole_group():
    def plan(*tokens):
        return StepPlanner(32, 1024, 8192).plan([Vote(0, count, False) for count in tokens])

    assert plan(8192, *[256] * 31).rounds == 1
    assert plan(*[8192] * 32).rounds == 8
    rng = random.Random(0)
    for _ in range(200):
        step = plan(*(round(8192 ** rng.random()) for _ in range(32)))
        rounds = [step.round(index).rows for index in range(step.rounds)]
        assert max(map(sum, rounds)) <= 32 * 1024
        assert tuple(map(sum, zip(*rounds, strict=True))) == step.rows
