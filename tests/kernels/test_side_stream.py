"""Two branches of one CUDA graph."""

import pytest
import torch

from moray.engine.runner.graphs import GraphPool
from moray.kernels.side_stream import is_capturing, side_by_side

pytestmark = pytest.mark.gpu


def test_each_branch_sees_what_came_before_and_what_follows_sees_both():
    """Either branch is the slow one in turn, and each round reuses the memory of the one before."""
    start, captured = torch.zeros(1 << 20, device="cuda"), []

    def plus(x, count):
        for _ in range(count):
            x = x + 1
        return x

    def one_round(x, first, second):
        side, main = side_by_side(lambda: plus(x, first), lambda: plus(x, second), x.device)
        return side + main - x

    def step():
        captured.append(is_capturing(start.device))
        x = start + 1
        for counts in ((20, 1), (1, 20)) * 3:
            x = one_round(x, *counts)
        return x

    replay = GraphPool().capture(step)
    assert captured == [False, True]
    for value in range(3):
        start.fill_(value)
        assert (replay() == value + 1 + 6 * 21).all()


@pytest.mark.parametrize("failing", [0, 1])
def test_a_capture_that_fails_in_either_branch_leaves_no_stream_capturing(failing):
    x = torch.zeros(8, device="cuda")

    def fail():
        result = x + 1
        if is_capturing(x.device):
            raise ConnectionError
        return result

    branches = [lambda: x + 2] * 2
    branches[failing] = fail
    with pytest.raises(ConnectionError):
        GraphPool().capture(lambda: side_by_side(*branches, x.device))
    side, main = GraphPool().capture(lambda: side_by_side(lambda: x + 1, lambda: x + 2, x.device))()
    assert (side + main == 3).all()
