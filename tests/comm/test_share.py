"""The exchange of votes. The slow test prints its times under `-s`."""

import statistics
import time

import pytest
import torch

from moray.comm.group import all_gather
from moray.messages.plan import Vote
from tests.ranks import on_ranks


@pytest.mark.parametrize(("size", "hops"), [(2, 1), (3, 2), (7, 3)])
def test_every_rank_learns_every_vote_in_order_in_a_logarithmic_number_of_hops(size, hops):
    def main(group):
        hop, taken = group._hop, []
        group._hop = lambda *arguments: taken.append(hop(*arguments))
        return [group.share([step, group.rank, -(1 << 60)]) for step in range(5)], len(taken)

    votes = [[[step, rank, -(1 << 60)] for rank in range(size)] for step in range(5)]
    assert on_ranks(size, main) == [(votes, 5 * hops)] * size


@pytest.mark.slow
@pytest.mark.parametrize("size", [4, 16, 64])
def test_the_time_of_a_vote(size):
    """With fewer cores than ranks, the clock shows the work of all ranks, and not the latency."""

    def main(group):
        def ring(vote):
            everyone = torch.empty(size, len(vote), dtype=torch.int64)
            all_gather(everyone, torch.tensor([vote]), group=group.host)
            return everyone.tolist()

        found = []
        for share in (group.share, ring):
            times, cpu, count = [], time.process_time(), 2000 // size
            for step in range(count):
                began = time.perf_counter()
                votes = share(Vote(step, group.rank, decoding=True))
                times.append(time.perf_counter() - began)
                assert [vote[:2] for vote in votes] == [[step, rank] for rank in range(size)]
            found.append((statistics.median(times), (time.process_time() - cpu) / count))
        return found

    for name, ranks in zip(("Moray", "Gloo's ring"), zip(*on_ranks(size, main), strict=True), strict=True):
        clock, cpu = (1000 * statistics.median(column) for column in zip(*ranks, strict=True))
        print(f"{size} ranks, {name}: {clock:.2f} ms on the clock, {cpu:.2f} ms of a rank's CPU")
