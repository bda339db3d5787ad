"""An expert group's collectives: Gloo for agreement, and Gloo or NCCL for tensors."""

import socket
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

# Renamed in torch 2.13, which warns about the old names.
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def host_store(address: str) -> tuple[dist.Store, str]:
    """A meeting point that listens on this address only, and its location. It lasts as long as the store object."""
    listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    port = listener.getsockname()[1]
    store = dist.TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    return store, f"{address}:{port}"


def find_store(location: str, timeout: float) -> dist.Store:
    """`location` comes from `host_store`, or is the absolute path of a new file that all ranks can reach."""
    if location.startswith("/"):
        return dist.FileStore(location, -1)
    address, _, port = location.rpartition(":")
    return dist.TCPStore(address, int(port), timeout=timedelta(seconds=timeout))


class Group:
    """A process is in one group at a time, and one thread issues all its collectives."""

    def __init__(self, store: dist.Store, rank: int, size: int, device: torch.device, timeout: float) -> None:
        """Collective; `timeout` bounds this call and every later collective."""
        self.rank, self.size, self.device = rank, size, device
        self.deadline = deadline = timedelta(seconds=timeout)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=deadline)
        self.host = dist.group.WORLD
        # NCCL connects at its first collective, so a transport that needs none pays nothing.
        self.data = (
            dist.new_group(backend="nccl", timeout=deadline) if device.type == "cuda" and size > 1 else self.host
        )

    def close(self) -> None:
        dist.destroy_process_group()

    def share(self, values: Sequence[int]) -> list[list[int]]:
        """Every rank's integers, equally many from each, through the host."""
        if self.size == 1:
            return [list(values)]
        mine = torch.tensor([values], dtype=torch.int64)
        everyone = torch.empty(self.size, len(values), dtype=torch.int64)
        all_gather(everyone, mine, group=self.host)
        return everyone.tolist()

    def all_gather(self, rows: Tensor) -> tuple[Tensor, dist.Work]:
        out = rows.new_empty(self.size * len(rows), *rows.shape[1:])
        return out, _started(all_gather(out, rows, group=self.data, async_op=True))

    def reduce_scatter(self, rows: Tensor) -> tuple[Tensor, dist.Work]:
        out = rows.new_empty(len(rows) // self.size, *rows.shape[1:])
        return out, _started(reduce_scatter(out, rows, group=self.data, async_op=True))

    def all_to_all(self, rows: Tensor, send: list[int], receive: list[int]) -> tuple[Tensor, dist.Work]:
        """`send[r]` consecutive rows go to rank r, and `receive[r]` come from it. Gloo takes no float8: send bytes."""
        out = rows.new_empty(sum(receive), *rows.shape[1:])
        return out, _started(dist.all_to_all_single(out, rows, receive, send, group=self.data, async_op=True))


def _started(work: dist.Work | None) -> dist.Work:
    assert work is not None
    return work


def meet(store: dist.Store, name: str, rank: int, size: int, timeout: float) -> None:
    """A barrier that needs no group, for waits far longer than a step's."""
    store.set(f"{name}/{rank}", "")
    store.wait([f"{name}/{peer}" for peer in range(size)], timedelta(seconds=timeout))
