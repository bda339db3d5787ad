"""A real all2all, through the process groups that ranks use."""

import time
from collections.abc import Sequence

import torch

from moray.comm.group import Group
from moray.doctor.blame import blame
from moray.doctor.checks import Finding
from moray.doctor.processes import JobProgress, RankState
from moray.errors import MorayError
from moray.messages.hardware import GroupHardware

ROW = 1024  # int32 values
ROWS = 256
ROUNDS = 5
NETWORK_FIX = (
    "Open all ports between the nodes. If they have several networks, name one in GLOO_SOCKET_IFNAME and "
    "NCCL_SOCKET_IFNAME. NCCL_DEBUG=INFO says more."
)


def exchange(group: Group, progress: JobProgress) -> None:
    """Sends each peer a little over 1 MiB, and checks every value received. Its results are the rounds' seconds."""
    rank, size, device = group.rank, group.size, group.device

    def block(source: int, target: int) -> torch.Tensor:
        rows = ROWS + source + 2 * target  # uneven, as routed tokens are
        return (torch.arange(rows * ROW, dtype=torch.int32, device=device) * size + source).view(rows, ROW) - target

    sent, expected = [block(rank, peer) for peer in range(size)], [block(peer, rank) for peer in range(size)]
    rows = torch.cat(sent)
    for _ in range(ROUNDS):
        progress.step("exchanging rows")
        began = time.perf_counter()
        received, work = group.all_to_all(rows, list(map(len, sent)), list(map(len, expected)))
        work.wait()
        if device.type == "cuda":
            torch.cuda.synchronize()
        progress.add(time.perf_counter() - began)
        for peer, part in enumerate(received.split(list(map(len, expected)))):
            if not torch.equal(part, expected[peer]):
                raise MorayError(f"the bytes from rank {peer} arrived changed")


def judge_exchange(states: Sequence[RankState], hardware: GroupHardware, timeout: float) -> Finding:
    if failure := blame(states, hardware, timeout):
        return Finding("all2all", "failed", failure, NETWORK_FIX)
    seconds = max(min(state.results) for state in states)  # the slowest rank's best round
    nodes = "1 node" if len(hardware.nodes) == 1 else f"{len(hardware.nodes)} nodes"
    library = "NCCL" if hardware.device == "cuda" else "Gloo"
    between = f"{len(states)} ranks on {nodes} over {library}"
    return Finding("all2all", "ok", f"{between}: 1 MiB to each peer in {seconds * 1e3:.1f} ms, every byte right")
