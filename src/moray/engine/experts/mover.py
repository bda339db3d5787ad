"""Moves experts between ranks while they serve.

Each round of a migration is sent a few bytes a step into a staging buffer, checked against its senders' checksums, and
then committed by every rank before the same step. All of it happens on the engine thread and its stream, as the
votes in the step plan dictate, so ranks cannot disagree about the order of their collectives.
"""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moray.comm.group import Group
from moray.config.eplb import EplbConfig
from moray.engine.experts.records import byte_range, record_bytes, scatter
from moray.eplb.migration import Failure, Migration, MoverState, Piece, Round, plan_steps
from moray.eplb.placement import Placement
from moray.moe.layer import MoeLayer

SUM_BYTES = 8
LINE_WORDS = 512  # a checksum reads an expert as lines of this many 64-bit integers
ODD = 0x2545F4914F6CDD1D  # the hash's multiplier
WAITING_STEP_SECONDS = 0.001  # a group with no tokens would otherwise spin while it waits for a rank


class Stage(IntEnum):
    """A vote is the migration's number times `len(Stage)`, plus one of these."""

    WORKING = 0
    READY = 1
    CORRUPT = 2
    LATE = 3


def checksums(rows: Tensor, salts: Tensor) -> Tensor:
    """One int64 for each row of bytes: the sums of its words by line and by column, each hashed with its position."""
    words = rows.view(torch.int64).unflatten(1, (-1, LINE_WORDS))
    sums = torch.cat([words.sum(1), words.sum(2), salts[:, None]], 1)
    mixed = (sums * ODD + torch.arange(sums.shape[1], device=rows.device)) * ODD
    return ((mixed ^ (mixed >> 29)) * ODD).sum(1)


class HostCopy:
    """A device tensor on its way to the host, for which the engine thread does not wait."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.to("cpu", non_blocking=True)
        self._done = torch.cuda.Event() if tensor.is_cuda else None
        if self._done is not None:
            self._done.record()

    def ready(self) -> bool:
        return self._done is None or bool(self._done.query())

    def wait(self) -> Tensor:
        """For other threads."""
        if self._done is not None:
            self._done.synchronize()
        return self.tensor


@dataclass
class _Transfer:
    """A round under way."""

    round: Round
    steps: deque[list[Piece]]
    rows: dict[int, int]
    """The row of the staging buffer for each copy that this rank receives."""
    sums: dict[int, Tensor] = field(default_factory=dict)
    """The checksum of each copy that this rank has begun to send."""
    intact: HostCopy | None = None


class Mover:
    """The engine's background task. All methods run on the engine thread; any thread may read `state`."""

    def __init__(self, layers: Sequence[MoeLayer], table: Placement, group: Group, config: EplbConfig) -> None:
        self.layers, self.group, self.config = layers, group, config
        self._sizes = [sum(len(part) for part in self._record(layer, 0)) for layer in range(len(layers))]
        self.state = MoverState(table, 0, max(self._sizes))
        self._load: HostCopy | None = None
        self._proposed: Migration | None = None
        self._active: Migration | None = None
        self._transfer: _Transfer | None = None
        self._waiting: tuple[float, float] | None = None  # when the first and the last vote found a rank not ready

    def reserve(self) -> int:
        """Collective, and needed before any migration: take the staging buffer, and connect to every rank.

        Returns the bytes that a step's transfer allocates beyond that.
        """
        group, (layers, _, slots) = self.group, self.state.table.shape
        line_bytes = 8 * LINE_WORDS
        width = -(-max(self._sizes) // line_bytes) * line_bytes  # the largest expert's bytes, rounded up to whole lines
        staging = min(max(self.config.staging_bytes // width, 1), layers * slots)
        # A record is summed with zeros after it. The extra row is where outgoing records are summed.
        memory = torch.zeros(staging + 1, width, dtype=torch.uint8, device=group.device)
        self._staged, self._outgoing = memory[:-1], memory[-1:]
        self._staged_sums = torch.zeros(staging, 1, dtype=torch.int64, device=group.device)
        self.state = replace(self.state, staging=staging)
        ones = [1] * group.size
        group.all_to_all(self._sum(0, 0, 0).repeat(group.size), ones, ones)[1].wait()
        return 2 * min(self.config.bytes_per_step, staging * width * group.size)

    def read_load(self) -> NDArray[np.int64] | None:
        """The routers' counts `[layers, experts]`; or None, and ask again, while the device has yet to send them."""
        copy = self._load or HostCopy(torch.stack([layer.router.load for layer in self.layers]))
        if not copy.ready():
            self._load = copy
            return None
        self._load = None
        return copy.tensor.numpy().copy()

    def propose(self, migration: Migration) -> None:
        """It begins once every rank has it."""
        assert self.state.staging, "no staging buffer has been reserved"
        if migration.number > self.state.settled:
            self._proposed = migration

    def vote(self) -> int:
        migration = self._active or self._proposed
        return migration.number * len(Stage) + self._stage(migration) if migration else 0

    def _stage(self, migration: Migration) -> Stage:
        if self._waiting and self._waiting[1] - self._waiting[0] > self.config.transfer_timeout:
            return Stage.LATE
        if self._transfer is None:
            return Stage.READY if migration.base_version == self.state.version else Stage.LATE
        intact = self._transfer.intact
        if intact is None or not intact.ready():
            return Stage.WORKING
        return Stage.READY if intact.tensor else Stage.CORRUPT

    def run(self, step: int, votes: list[int]) -> None:
        number = max(votes) // len(Stage)
        # A rank that votes on an older migration, or on none, has yet to be given this one.
        stages = {vote % len(Stage) if vote // len(Stage) == number else Stage.WORKING for vote in votes}
        if Stage.CORRUPT in stages or Stage.LATE in stages:
            self._settle(number, "corrupt" if Stage.CORRUPT in stages else "late")
        elif stages == {Stage.READY}:
            self._advance()
        elif not (self._transfer and self._transfer.steps):
            self._wait()
        if self._transfer and self._transfer.steps:
            self._exchange(self._transfer)

    def _wait(self) -> None:
        now = time.monotonic()
        first, last = self._waiting or (now, 0.0)
        time.sleep(max(last + WAITING_STEP_SECONDS - now, 0))
        self._waiting = first, time.monotonic()

    def _advance(self) -> None:
        """Every rank has the migration, or has verified the round: commit that, and begin the next."""
        if self._transfer:
            self._commit(self._transfer)
        else:
            self._active, self._proposed = self._proposed, None
        assert self._active is not None
        self._waiting = None
        committed = self.state.version - self._active.base_version
        if committed == len(self._active.rounds):
            self._settle(self._active.number, None)
            return
        round_ = self._active.rounds[committed]
        mine = [index for index, copy in enumerate(round_.copies) if copy.target == self.group.rank]
        for row, index in enumerate(mine):
            self._staged[row, self._sizes[round_.copies[index].layer] :] = 0
        sizes = [size + SUM_BYTES for size in self._sizes]
        steps = deque(plan_steps(round_.copies, sizes, self.config.bytes_per_step))
        self._transfer = _Transfer(round_, steps or deque([[]]), {index: row for row, index in enumerate(mine)})

    def _settle(self, number: int, failure: Failure | None) -> None:
        self._active = self._transfer = self._waiting = None
        if self._proposed and self._proposed.number <= number:
            self._proposed = None
        self.state = replace(self.state, settled=number, failure=failure)

    def _exchange(self, transfer: _Transfer) -> None:
        pieces, copies, rank = transfer.steps.popleft(), transfer.round.copies, self.group.rank
        outgoing: list[list[Tensor]] = [[] for _ in range(self.group.size)]
        incoming: list[list[Tensor]] = [[] for _ in range(self.group.size)]
        for piece in pieces:
            copy = copies[piece.copy]
            if copy.source == rank:
                if piece.start == 0:
                    transfer.sums[piece.copy] = self._sum(copy.layer, copy.source_slot, piece.copy)
                parts = [*self._record(copy.layer, copy.source_slot), transfer.sums[piece.copy].view(torch.uint8)]
                outgoing[copy.target] += byte_range(parts, piece.start, piece.stop)
            if copy.target == rank:
                row = transfer.rows[piece.copy]
                parts = [self._staged[row, : self._sizes[copy.layer]], self._staged_sums[row].view(torch.uint8)]
                incoming[copy.source] += byte_range(parts, piece.start, piece.stop)
        send = [sum(map(len, parts)) for parts in outgoing]
        receive = [sum(map(len, parts)) for parts in incoming]
        if pieces:
            nothing = self._outgoing[0, :0]  # torch.cat needs a tensor even when this rank only receives
            wire = torch.cat([nothing, *(part for parts in outgoing for part in parts)])
            arrived, work = self.group.all_to_all(wire, send, receive)
            work.wait()  # on a GPU the stream waits, not the host
            scatter(arrived, [part for parts in incoming for part in parts])
        self.state = replace(
            self.state,
            bytes=self.state.bytes + sum(piece.stop - piece.start for piece in pieces),
            peak_step_bytes=max(self.state.peak_step_bytes, sum(send), sum(receive)),
        )
        if not transfer.steps:
            count = len(transfer.rows)
            salts = torch.tensor(list(transfer.rows), dtype=torch.int64).to(self.group.device, non_blocking=True)
            found = checksums(self._staged[:count], salts) if count else salts
            transfer.intact = HostCopy((found == self._staged_sums[:count, 0]).all())

    def _commit(self, transfer: _Transfer) -> None:
        """In place, so captured graphs stay valid; and on the stream, so steps already queued see the old experts.

        A slot is out of its router's table while it is written, for a standby that reads those after a sudden end.
        """
        emptied = self.state.table.copy()
        written = [transfer.round.copies[index] for index in transfer.rows]
        for copy in written:
            emptied[copy.layer, self.group.rank, copy.target_slot] = -1
        for layer in {copy.layer for copy in written}:
            self.layers[layer].router.place(emptied[layer])
        for index, row in transfer.rows.items():
            copy = transfer.round.copies[index]
            scatter(self._staged[row, : self._sizes[copy.layer]], self._record(copy.layer, copy.target_slot))
        table = self.state.table.copy()
        for layer, rows in transfer.round.tables.items():
            table[layer] = rows
            self.layers[layer].router.place(rows)
        moves = self.state.moves + len(transfer.round.copies)
        self.state = replace(self.state, table=table, version=self.state.version + 1, moves=moves)

    def _record(self, layer: int, slot: int) -> list[Tensor]:
        return record_bytes(self.layers[layer].experts, slot)

    def _sum(self, layer: int, slot: int, salt: int) -> Tensor:
        """Salted with the copy's place in its round, so that a whole record in the wrong place fails too."""
        torch.cat(self._record(layer, slot), out=self._outgoing[0, : self._sizes[layer]])
        self._outgoing[0, self._sizes[layer] :] = 0
        return checksums(self._outgoing, torch.full((1,), salt, device=self.group.device))
