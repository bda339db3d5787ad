"""Recurrent state: its shape, its slots on the device, and a step's work on them.

A layer with a state keeps one a sequence, however long that is. A slot holds that of every such layer.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moray.attention.cache import AttentionMetadata, Ints, starts
from moray.attention.shifts import Shifts, is_short
from moray.kernels.gdn.operands import BLOCK_ROWS, ENTRY_WORDS, NULL_SLOT, DeltaStates, DeltaWork, pending_words
from moray.scheduler.states import STEP_SNAPSHOTS


@dataclass(frozen=True)
class StateSpec:
    """Of a model's gated delta nets."""

    layers: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    def shard(self, ranks: int) -> "StateSpec":
        """One tensor-parallel rank's share."""
        return replace(self, key_heads=self.key_heads // ranks, value_heads=self.value_heads // ranks)

    @property
    def channels(self) -> int:
        """Of the convolution: the queries, the keys and the values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of one layer's slot, as in `DeltaStates`."""
        conv = self.value_heads, self.taps - 1, 2 * self.key_dim + self.value_dim
        pending = self.value_heads, pending_words(self.key_dim, self.value_dim)
        return conv, (self.value_heads, self.key_dim, self.value_dim), pending

    def slot_bytes(self, dtype: torch.dtype) -> int:
        conv, *wide = map(math.prod, self.shapes)
        return self.layers * (conv * dtype.itemsize + sum(wide) * torch.float32.itemsize)


class StateMetadata(NamedTuple):
    """One step's slots, on the host. The sequences are those of its `AttentionMetadata`."""

    sources: Ints  # [sequences]: the state before the first row
    targets: Ints  # [sequences]: for the state after the last row
    snapshots: Ints  # [count, 2]: a row that is no sequence's last, and a slot for the state after it


class StepStates(NamedTuple):
    layers: list[DeltaStates]
    work: DeltaWork


class StateCache:
    def __init__(
        self, spec: StateSpec, slots: int, dtype: torch.dtype, device: torch.device, *, deterministic: bool = False
    ) -> None:
        """Not cleared: a slot is read only once written."""
        conv, *wide = spec.shapes
        convs = torch.empty(spec.layers, slots, *conv, dtype=dtype, device=device)
        others = [torch.empty(spec.layers, slots, *shape, dtype=torch.float32, device=device) for shape in wide]
        self.layers = [DeltaStates(*parts) for parts in zip(convs, *others, strict=True)]
        self.deterministic = deterministic

    def describe(self, metadata: AttentionMetadata, slots: StateMetadata) -> list[Ints]:
        """The lists of a `DeltaWork`. Their lengths are the same for all steps of a graph."""
        if is_short(metadata):
            return _row_by_row(metadata, slots)
        is_single = (metadata.counts == 1) & (not self.deterministic)
        singles = _entries(metadata.rows[is_single], slots.sources[is_single], slots.targets[is_single])
        runs = blocks = singles[:0]
        if len(singles) < len(is_single):
            runs, blocks = _cut(metadata, slots, ~is_single)
        if not metadata.room:
            return [singles, runs, blocks]
        rows, room = metadata.kind
        most_runs = room if self.deterministic else min(room, rows // 2)
        most_blocks = min(rows // BLOCK_ROWS + most_runs + STEP_SNAPSHOTS, rows)
        return [
            _padded(singles, 0 if self.deterministic else room, -1),
            _padded(runs, most_runs, 0),
            _padded(blocks, most_blocks, 0),
        ]

    def shifts(self, lists: list[Ints], sources: Ints) -> Shifts:
        """`sources` is `[rows, accepted drafts]`. At a sequence's first row, all but null slots replace its source."""
        singles, runs, _ = lists
        entries = np.arange(len(singles) + len(runs), dtype=np.int32)
        indices = entries * ENTRY_WORDS + np.where(entries < len(singles), 1, 2)
        rows = np.concatenate([singles[:, 0], np.where(runs[:, 1] > 0, runs[:, 3], -1)])
        used = (rows >= 0) & (sources[rows, 0] != NULL_SLOT)
        return Shifts(indices[used], rows[used], sources[rows[used]])

    def plan(self, lists: list[Ints], words: Tensor, *, short: bool = False) -> StepStates:
        """`words` has those lists on the device, end to end. `short` is what `is_short` says of the step."""
        singles, runs, blocks = words.view(-1, ENTRY_WORDS).split([len(entries) for entries in lists])
        return StepStates(self.layers, DeltaWork(singles, runs, blocks, self.deterministic, short))


def _row_by_row(metadata: AttentionMetadata, slots: StateMetadata) -> list[Ints]:
    """Every sequence is a run, and every row a block."""
    rows, room = metadata.kind
    entries, count = np.zeros((room + rows, ENTRY_WORDS), np.int32), len(metadata.rows)
    runs, blocks = entries[:room], entries[room:]
    runs[:count, 0] = runs[:count, 3] = metadata.rows
    runs[:count, 1], runs[:count, 2] = metadata.counts, slots.sources
    blocks[:, 0], blocks[:, 1], blocks[:, 3] = np.arange(rows), 1, np.arange(count).repeat(metadata.counts)
    blocks[metadata.rows + metadata.counts - 1, 2] = slots.targets
    blocks[slots.snapshots[:, 0], 2] = slots.snapshots[:, 1]
    return [entries[:0], runs, blocks]


def _cut(metadata: AttentionMetadata, slots: StateMetadata, chosen: NDArray[np.bool_]) -> tuple[Ints, Ints]:
    """Those sequences as runs and blocks. Snapshots cut a run into stretches, and each stretch begins a block."""
    firsts = metadata.rows[chosen]
    ends = np.concatenate([firsts + metadata.counts[chosen], slots.snapshots[:, 0] + 1])
    order = np.argsort(ends)
    ends, targets = ends[order], np.concatenate([slots.targets[chosen], slots.snapshots[:, 1]])[order]
    begins = np.sort(np.concatenate([firsts, slots.snapshots[:, 0] + 1]))
    counts = (ends - begins + BLOCK_ROWS - 1) // BLOCK_ROWS
    stretch = np.arange(len(counts)).repeat(counts)
    rows = begins[stretch] + BLOCK_ROWS * (np.arange(len(stretch)) - starts(counts)[stretch])
    left = ends[stretch] - rows
    owners = np.searchsorted(firsts, rows, "right") - 1
    stores = np.where(left <= BLOCK_ROWS, targets[stretch], NULL_SLOT)
    runs = _entries(np.searchsorted(rows, firsts), np.bincount(owners), slots.sources[chosen], firsts)
    return runs, _entries(rows, np.minimum(left, BLOCK_ROWS), stores, owners)


def _entries(*columns: np.ndarray) -> Ints:
    found = np.zeros((len(columns[0]), ENTRY_WORDS), np.int32)
    for index, column in enumerate(columns):
        found[:, index] = column
    return found


def _padded(entries: Ints, count: int, unused: int) -> Ints:
    found = np.full((count, ENTRY_WORDS), unused, np.int32)
    found[: len(entries)] = entries
    return found
