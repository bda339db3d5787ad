"""A real all2all, through the process groups that ranks use."""

import time

import torch

from moray.comm.group import Group, find_store
from moray.errors import MorayError

ROW = 1024  # 32-bit words
ROWS = 256
ROUNDS = 5


def exchange(location: str, rank: int, size: int, device: str, timeout: float) -> float:
    """Collective. Sends each peer a little over 1 MiB, checks every word received, and gives the best time."""
    if device != "cpu":
        torch.cuda.set_device(device)

    def block(source: int, target: int) -> torch.Tensor:
        rows = ROWS + source + 2 * target  # uneven, as routed tokens are
        return (torch.arange(rows * ROW, dtype=torch.int32, device=device) * size + source).view(rows, ROW) - target

    sent, expected = [block(rank, peer) for peer in range(size)], [block(peer, rank) for peer in range(size)]
    rows, times = torch.cat(sent), []
    group = Group(find_store(location, timeout), rank, size, torch.device(device), timeout)
    for _ in range(ROUNDS):
        began = time.perf_counter()
        received, work = group.all_to_all(rows, list(map(len, sent)), list(map(len, expected)))
        work.wait()
        if device != "cpu":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
        for peer, part in enumerate(received.split(list(map(len, expected)))):
            if not torch.equal(part, expected[peer]):
                raise MorayError(f"the bytes from rank {peer} arrived changed")
    group.share([0])  # nobody leaves while a peer still reads
    group.close()
    return min(times)
