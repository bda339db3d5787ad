"""From a step's chunks to the arrays that the model and the attention back end read, in one upload."""

from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moray.attention.cache import NO_WORDS, AttentionBackend, AttentionMetadata, Ints, StepAttention
from moray.attention.state import StateCache, StateMetadata, StepStates
from moray.comm.tensor_parallel import TPGroup
from moray.messages.requests import PAGE_SIZE
from moray.models.decoder import Rows
from moray.scheduler.pages import PADDING_PAGE, pages_for
from moray.scheduler.sequence import Chunk

# The lines of a step's table, which has a column for each row of the batch.
TOKENS = 0
POSITIONS = 1
REAL = 2  # its first column says how many rows are not padding
SLOT_MAPPING = 3  # from here on, a line for each KV cache group
_PADDING = array("i", [PADDING_PAGE])


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """Without waiting for the device, which a copy from pageable memory would do."""
    tensor = torch.from_numpy(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def pack(chunks: Sequence[Chunk], rows: int, tables: int, room: int = 0) -> tuple[Ints, AttentionMetadata]:
    """The table of a `Staged`, and the attention metadata.

    `tables` counts the KV cache groups. Each row beyond the chunks' is a padding sequence. With `room`, which is the
    number of sequences that a mixed graph takes, the padding rows all make one.
    """
    tokens: list[int] = []
    numbers: list[int] = []  # for each sequence: its first row, its rows, its position, and its dropped pages
    held: list[array[int]] = []

    def pad(count: int) -> None:
        size = max(count, 1) if room else 1
        for row in range(len(tokens), len(tokens) + count, size):
            numbers.extend([row, size, 0] + [0] * tables)
        held.extend([_PADDING * pages_for(size)] * (count // size * tables))
        tokens.extend([0] * count)

    for sequence, start, end, _ in chunks:
        if sequence.done:  # the last step's token ended it after this step was scheduled, and its pages are gone
            pad(end - start)
            continue
        numbers += len(tokens), end - start, start
        numbers += sequence.dropped
        held += sequence.tables
        # A token that is still on the device stands as -1 - (its row among the last step's samples).
        tokens += sequence.tokens[start:end] or [-1 - sequence.sample_row]
    real = len(tokens)
    pad(rows - real)
    columns = np.array(numbers, np.int32).reshape(-1, 3 + tables).T
    offsets = np.array([0, *accumulate(map(len, held))], np.int32)[:-1].reshape(-1, tables).T
    pages = np.frombuffer(b"".join(held), np.int32)
    metadata = AttentionMetadata(columns[0], columns[1], columns[2], offsets - columns[3:], pages, room)

    positions, bases = metadata.positions, metadata.bases
    if len(positions) < rows:  # some sequence has several rows, so go from one entry a sequence to one a row
        positions = np.arange(rows) + (positions - metadata.rows).repeat(metadata.counts)
        bases = bases.repeat(metadata.counts, 1)
    table = np.zeros((SLOT_MAPPING + tables, rows // 4 * 4 + 4), np.int32)  # lines on 16-byte bounds
    table[TOKENS, :rows] = tokens
    table[POSITIONS, :rows] = positions
    indices, offsets = divmod(positions, PAGE_SIZE)
    table[SLOT_MAPPING:, :rows] = metadata.pages[bases + indices] * PAGE_SIZE + offsets
    table[REAL, 0] = real
    return table, metadata


def pack_states(chunks: Sequence[Chunk], metadata: AttentionMetadata) -> StateMetadata:
    """For the metadata that `pack` made of these chunks. Padding has the null slot."""
    real: list[int] = []  # for each sequence: its first row, its source and its target
    snapshots: list[int] = []
    row = 0
    for sequence, start, end, _ in chunks:
        if not sequence.done:
            real += row, sequence.state_at(start), sequence.state_at(end)
            for position, slot in sequence.snapshots.items():
                if start < position < end:
                    snapshots += row + position - start - 1, slot
        row += end - start
    columns = np.array(real, np.int32).reshape(-1, 3).T
    slots = np.zeros((2, len(metadata.rows)), np.int32)
    slots[:, np.searchsorted(metadata.rows, columns[0])] = columns[1:]
    return StateMetadata(slots[0], slots[1], np.array(snapshots, np.int32).reshape(-1, 2))


class Staged(NamedTuple):
    """One step's inputs on the device."""

    table: Tensor
    size: int  # the TP group's rows
    attention: StepAttention
    extra: Tensor  # what `Inputs.stage` was given to send along
    states: StepStates | None = None

    def rows(self, sampled: Tensor) -> Rows:
        """`sampled` holds the last step's tokens."""
        lines = self.table[:, : self.size]
        return Rows(lines[TOKENS], sampled, lines[POSITIONS], lines[SLOT_MAPPING:], self.table[REAL, 0], self.states)


class Inputs:
    def __init__(self, backend: AttentionBackend, tp_group: TPGroup, states: StateCache | None = None) -> None:
        self._backend, self._tp_group, self._states = backend, tp_group, states
        self._newest = backend.cache.new_empty(0, dtype=torch.int32)
        self._fixed: dict[tuple[int, ...], Tensor] = {}

    def stage(
        self, chunks: Sequence[Chunk], rows: int, *, graph: bool, extra: Ints | None = None, room: int = 0
    ) -> Staged:
        """Collective in the TP group, each of whose ranks takes `rows`. `extra` travels along, to a 16-byte bound.

        With `graph`, all steps of as many rows, extra values and `room` land at the same addresses.
        """
        backend, tp_group = self._backend, self._tp_group
        if extra is None:
            extra = NO_WORDS
        table, metadata = pack(chunks, rows * tp_group.size, len(backend.spec.attention_windows), room)
        slots = pack_states(chunks, metadata) if self._states and rows else None
        if rows:
            table, metadata, slots = tp_group.announce((table, metadata, slots))
        table[REAL, 0] = min(max(table[REAL, 0] - tp_group.index * rows, 0), rows)  # among this rank's share
        head = [table.ravel(), extra, np.zeros(-len(extra) % 4, np.int32)]
        states_start = sum(map(len, head))
        state_lists = self._states.describe(metadata, slots) if self._states and slots else []
        head += [entries.ravel() for entries in state_lists]
        packed = np.concatenate([*head, backend.describe(metadata, graph=graph) if rows else NO_WORDS])
        sent = self._send_fixed(packed, (rows, len(extra), room)) if graph else upload(packed, backend.cache.device)
        attention_start = sum(map(len, head))
        attention = backend.plan(metadata, sent[attention_start:], graph=graph) if rows else _no_rows
        sent_table = sent[: table.size].view(table.shape)
        sent_extra = sent[table.size : table.size + len(extra)]
        states = self._states.plan(state_lists, sent[states_start:attention_start]) if self._states and slots else None
        return Staged(sent_table, rows * tp_group.size, attention, sent_extra, states)

    def _send_fixed(self, packed: Ints, kind: tuple[int, ...]) -> Tensor:
        if kind not in self._fixed:  # graphs run one at a time, so they share a buffer that is large enough
            size = len(packed) + self._backend.graph_words()
            if len(self._newest) < size:
                self._newest = self._newest.new_empty(size)
            self._fixed[kind] = self._newest
        source = torch.from_numpy(packed)
        target = self._fixed[kind][: len(packed)]
        return target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)


def _no_rows(*_: object, **__: object) -> Tensor:
    raise AssertionError("a step without rows does not attend")
