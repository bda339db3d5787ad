"""An expert group's collectives: Gloo for agreement, and Gloo or NCCL for tensors."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

# Renamed in torch 2.13, which warns about the old names.
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
CONNECT_SECONDS = 15


class PeerLost(RuntimeError):
    """A collective failed or was aborted. The group is of no more use, but this rank may be sound."""


@contextmanager
def _blaming_peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # Gloo has no class of its own for a closed connection or a timeout
        raise PeerLost(str(error).strip().partition("\n")[0]) from None


def host_store(address: str) -> tuple[dist.Store, str]:
    """A rendezvous store that listens on this address only, and its location. It lasts as long as the store object."""
    listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    port = listener.getsockname()[1]
    store = dist.TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    return store, f"{address}:{port}"


def find_store(location: str, timeout: float) -> dist.Store:
    """`location` comes from `host_store`, or is the absolute path of a new file that all ranks can reach."""
    with _blaming_peers():
        store: dist.Store
        if location.startswith("/"):
            store = dist.FileStore(location, -1)
        else:  # it listens already, so a long wait would mean that its host is lost
            address, _, port = location.rpartition(":")
            store = dist.TCPStore(address, int(port), timeout=timedelta(seconds=min(timeout, CONNECT_SECONDS)))
        store.set_timeout(timedelta(seconds=timeout))
        return store


class Pending(NamedTuple):
    """A collective under way."""

    group: "Group"
    work: dist.Work

    def wait(self) -> None:
        """On a GPU the stream waits, not the host."""
        self.group.call(self.work.wait)


class Group:
    """A process is in one group at a time, and one thread issues all its collectives."""

    def __init__(self, store: dist.Store, rank: int, size: int, device: torch.device, timeout: float) -> None:
        """Collective; `timeout` bounds this call and every later collective."""
        self.rank, self.size, self.device = rank, size, device
        self.deadline = timedelta(seconds=timeout)
        self.aborted = False
        self.shared_memory = ExitStack()
        """Gives back what peers can write to. Close it once they have all left the group or are lost."""
        self._nccl: list[Any] = []
        self._aborts: list[threading.Thread] = []
        self._on_abort: list[Callable[[], None]] = []
        self._aborting = threading.Lock()
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"  # or torch ends the process that has lost a peer
        # If its watchdog sees the loss before our abort, it would halt for a minute a collective, to dump traces.
        os.environ.update(TORCH_NCCL_DUMP_ON_TIMEOUT="0", TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="1")
        # It would also halt for seconds to name the failed collective's callers, and `close` waits for it.
        os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "0")
        if device.type == "cuda":
            # From torch 2.15, NCCL binds to this card, or without it to `rank % cards`, whatever `set_device` said.
            # Passing `device_id` would say the same, but would make NCCL connect at once.
            os.environ["LOCAL_RANK"] = str(torch.cuda.current_device() if device.index is None else device.index)
        dist.distributed_c10d._world.group_count = 0  # it names the group, and a failed attempt leaves it raised
        self.call(dist.init_process_group, "gloo", store=store, rank=rank, world_size=size, timeout=self.deadline)
        self.host = self.data = self.tp_host = self.tp_data = dist.group.WORLD
        if device.type == "cuda" and size > 1:
            self.use_nccl()

    def use_nccl(self) -> None:
        """Collective. NCCL connects at its first collective, so a transport that needs none pays nothing."""
        if self.data is self.host:
            self.data = dist.new_group(backend="nccl", timeout=self.deadline)
            self._nccl.append(self.data)

    def split(self, size: int) -> None:
        """Collective: make each run of `size` ranks a TP group."""
        self.tp_host, _ = self.call(dist.new_subgroups, size, timeout=self.deadline, backend="gloo")
        self.tp_data = self.tp_host
        if self.device.type == "cuda":
            self.tp_data, _ = self.call(dist.new_subgroups, size, timeout=self.deadline, backend="nccl")
            self._nccl.append(self.tp_data)

    def call(self, collective: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self.check()
        with _blaming_peers():
            return collective(*arguments, **options)

    def check(self) -> None:
        """After an abort, NCCL's kernels end without their data: nothing that the device has computed may be used."""
        if self.aborted:
            raise PeerLost("the group was called off")

    def abort(self) -> None:
        """From any thread: fail every later collective, and free a device that waits for a lost peer."""
        with self._aborting:
            self.aborted = True
            while self._on_abort:
                self._on_abort.pop()()
            while self._nccl:  # each abort lasts until the graphs that use its communicator are gone
                self._aborts.append(threading.Thread(target=self._nccl.pop().abort, daemon=True))
                self._aborts[-1].start()

    def on_abort(self, function: Callable[[], None]) -> None:
        """Have `abort` call it, for waits that are not the group's own."""
        with self._aborting:
            self._on_abort.append(function)
        if self.aborted:
            self.abort()

    def close(self) -> None:
        """Drop the group's CUDA graphs first. Peers that still wait for this rank get `PeerLost`."""
        self.abort()
        for thread in self._aborts:
            thread.join()
        dist.destroy_process_group()
        # Gloo keeps its connections open for as long as anything refers to them.
        self.host = self.data = self.tp_host = self.tp_data = None

    def share(self, values: Sequence[int]) -> list[list[int]]:
        """Every rank's integers, equally many from each, through the host."""
        if self.size == 1:
            return [list(values)]
        # Gloo's own all-gather is a ring. This is Bruck's: each hop doubles the rows that a rank knows.
        # Row i is that of the i-th rank after this one.
        table, known = torch.tensor(values, dtype=torch.int64).repeat(self.size, 1), 1
        while known < self.size:
            count = min(known, self.size - known)
            self.call(self._hop, table[:count], table[known : known + count], known)
            known += count
        rows: list[list[int]] = table.tolist()
        return rows[-self.rank :] + rows[: -self.rank]

    def _hop(self, outgoing: Tensor, incoming: Tensor, distance: int) -> None:
        assert self.host is not None
        receive = self.host.recv([incoming], (self.rank + distance) % self.size, 0)
        send = self.host.send([outgoing], (self.rank - distance) % self.size, 0)
        receive.wait()
        send.wait()

    def all_gather(self, rows: Tensor) -> tuple[Tensor, Pending]:
        out = rows.new_empty(self.size * len(rows), *rows.shape[1:])
        return out, self._start(all_gather, out, rows)

    def reduce_scatter(self, rows: Tensor) -> tuple[Tensor, Pending]:
        out = rows.new_empty(len(rows) // self.size, *rows.shape[1:])
        return out, self._start(reduce_scatter, out, rows)

    def all_to_all(self, rows: Tensor, send: list[int], receive: list[int]) -> tuple[Tensor, Pending]:
        """`send[r]` consecutive rows go to rank r, and `receive[r]` come from it. Gloo takes no float8: send bytes."""
        out = rows.new_empty(sum(receive), *rows.shape[1:])
        return out, self._start(dist.all_to_all_single, out, rows, receive, send)

    def _start(self, collective: Callable[..., Any], *arguments: Any) -> Pending:
        return Pending(self, self.call(collective, *arguments, group=self.data, async_op=True))


def meet(store: dist.Store, rank: int, size: int, aborted: Callable[[], bool]) -> None:
    """A barrier that needs no group, for waits far longer than a step's. It ends early only when it is aborted."""
    names = [f"here/{peer}" for peer in range(size)]
    pause = 0.001
    with _blaming_peers():
        store.set(names[rank], "")
        while not aborted():
            if store.check(names):
                return
            pause = min(2 * pause, 0.05)
            time.sleep(pause)
    raise PeerLost("the group was called off")
