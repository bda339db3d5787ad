"""A TP group. Its ranks split the heads within attention, and the rows everywhere else."""

from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch.distributed as dist
from torch import Tensor

from moray.comm.group import Group, all_gather, reduce_scatter

Value = TypeVar("Value")


class TPGroup(Protocol):
    """Its first rank, the leader, holds the requests. Row counts are multiples of `size`."""

    @property
    def index(self) -> int: ...

    @property
    def size(self) -> int: ...

    def announce(self, value: Value) -> Value:
        """The leader's value, through the host."""

    def own_rows(self, rows: Tensor) -> Tensor:
        """This rank's share of the leader's rows."""

    def gather(self, rows: Tensor) -> Tensor:
        """Every rank's share, in order."""

    def sum_own_rows(self, rows: Tensor) -> Tensor:
        """This rank's share of the sum over the ranks."""


@dataclass(frozen=True)
class SingleRank:
    """A TP group of one; or, in the warm-up, a leader that makes tensors of the real shapes without its peers."""

    size: int = 1
    index: int = 0

    def announce(self, value: Value) -> Value:
        return value

    def own_rows(self, rows: Tensor) -> Tensor:
        return rows if self.size == 1 else rows[: len(rows) // self.size]

    def gather(self, rows: Tensor) -> Tensor:
        return rows if self.size == 1 else rows.repeat(self.size, 1)

    sum_own_rows = own_rows


class TensorParallel:
    def __init__(self, group: Group, size: int) -> None:
        """Collective over the whole group, in which each run of `size` ranks is a TP group."""
        self.size, self.index = size, group.rank % size
        self._group, self._leader = group, group.rank - self.index
        group.split(size)

    def announce(self, value: Value) -> Value:
        box: list[Any] = [value]
        self._group.call(dist.broadcast_object_list, box, self._leader, self._group.tp_host)
        found: Value = box[0]
        return found

    def own_rows(self, rows: Tensor) -> Tensor:
        self._group.call(dist.broadcast, rows, self._leader, self._group.tp_data)
        return rows.chunk(self.size)[self.index]

    def gather(self, rows: Tensor) -> Tensor:
        out = rows.new_empty(len(rows) * self.size, rows.shape[1])
        self._group.call(all_gather, out, rows, group=self._group.tp_data)
        return out

    def sum_own_rows(self, rows: Tensor) -> Tensor:
        out = rows.new_empty(len(rows) // self.size, rows.shape[1])
        self._group.call(reduce_scatter, out, rows, group=self._group.tp_data)
        return out
