"""What torch does by itself when a collective fails must not hold up a survivor."""

import os
import pickle
import time

import pytest
import torch

from tests.ranks import on_ranks


def exchange(group):
    _, work = group.all_to_all(torch.ones(2, 4, device=group.device), [1, 1], [1, 1])
    work.wait()


def test_torch_keeps_no_tracebacks_of_collectives():
    def main(group):
        exchange(group)
        return pickle.loads(torch._C._distributed_c10d._dump_fr_trace()).get("entries", [])

    assert on_ranks(2, main) == [[], []]


@pytest.mark.gpu
def test_a_watchdog_that_sees_the_loss_first_names_no_callers(tmp_path):
    log = tmp_path / "stderr"

    def main(group):
        exchange(group)
        torch.cuda.synchronize()
        if group.rank == 0:
            os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
            exchange(group)
        group.share([0])
        deadline = time.monotonic() + 30
        while group.rank == 0 and "Stack trace" not in log.read_text() and time.monotonic() < deadline:
            time.sleep(0.05)
        group.close()
        return torch.ones(1, device=group.device).item()

    assert on_ranks(2, main, "cuda") == [1, 1]
    assert "Stack trace of the failed collective not found" in log.read_text()
