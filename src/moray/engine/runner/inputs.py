"""From a step's chunks to the arrays that the model and the attention back end read, in one upload."""

from array import array
from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import NamedTuple, cast

import numpy as np
from torch import Tensor

from moray.attention.cache import NO_WORDS, AttentionBackend, AttentionMetadata, Ints, StepAttention
from moray.attention.shifts import ShiftingBackend, Shifts, is_short
from moray.attention.state import StateCache, StateMetadata, StepStates
from moray.attention.work import by_row
from moray.comm.tensor_parallel import TPGroup
from moray.engine.runner.lags import NO_LAGS, Lags, RowLags
from moray.engine.runner.uploads import Uploader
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

    each = by_row(metadata) if len(metadata.rows) < rows else metadata
    table = np.zeros((SLOT_MAPPING + tables, rows // 4 * 4 + 4), np.int32)  # lines on 16-byte bounds
    table[TOKENS, :rows] = tokens
    table[POSITIONS, :rows] = each.positions
    indices, offsets = divmod(each.positions, PAGE_SIZE)
    table[SLOT_MAPPING:, :rows] = metadata.pages[each.bases + indices] * PAGE_SIZE + offsets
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


class Extra(NamedTuple):
    """Words that travel with a step, and that are one rank's own."""

    words: Ints = NO_WORDS
    choices: Ints | None = None
    """As `RowLags.choices` gives them, with indices among these words."""


NO_EXTRA = Extra()


class Inputs:
    def __init__(
        self,
        backend: AttentionBackend,
        tp_group: TPGroup,
        states: StateCache | None = None,
        accepted: Tensor | None = None,
    ) -> None:
        """`accepted` is for steps with lags."""
        self._backend, self._tp_group, self._states = backend, tp_group, states
        self._uploader = Uploader(backend.cache.device, accepted)
        self._in_graphs: dict[Hashable, Staged] = {}

    def stage(
        self,
        chunks: Sequence[Chunk],
        rows: int,
        *,
        graph: bool,
        extra: Extra = NO_EXTRA,
        room: int = 0,
        lags: Lags = NO_LAGS,
    ) -> Staged:
        """Collective in the TP group, each of whose ranks takes `rows`. `extra` travels along, to a 16-byte bound.

        With `graph`, all steps of as many rows, extra values and `room` land at the same addresses.
        """
        backend, tp_group, size = self._backend, self._tp_group, rows * self._tp_group.size
        table, metadata = pack(chunks, size, len(backend.spec.attention_windows), room)
        slots = pack_states(chunks, metadata) if self._states and rows else None
        lagging = RowLags.of(chunks, size, lags)
        sources = _state_sources(chunks, lags, lagging) if slots and lagging else None
        if rows:
            table, metadata, slots, lagging, sources = tp_group.announce((table, metadata, slots, lagging, sources))
        table[REAL, 0] = min(max(table[REAL, 0] - tp_group.index * rows, 0), rows)  # among this rank's share
        head = [table.ravel(), extra.words, np.zeros(-len(extra.words) % 4, np.int32)]
        states_start = sum(map(len, head))
        state_lists = self._states.describe(metadata, slots) if self._states and slots else []
        head += [entries.ravel() for entries in state_lists]
        attention_start = sum(map(len, head))
        described = backend.describe(metadata, graph=graph) if rows else NO_WORDS

        choices = None
        if lagging:
            shifts = cast(ShiftingBackend, backend).shifts(metadata, described, lagging.moves, graph=graph)
            parts = [(0, _table_shifts(table, metadata, lagging.moves)), (attention_start, shifts)]
            if self._states and sources is not None:
                parts.append((states_start, self._states.shifts(state_lists, sources)))
            choices = lagging.choices(parts)
        if extra.choices is not None:
            choices = _joined(choices, extra.choices, table.size)

        kind = (rows, len(extra.words), room) if graph else None
        sent = self._uploader.send(np.concatenate([*head, described]), choices, kind, backend.graph_words())
        attention = backend.plan(metadata, sent[attention_start:], graph=graph) if rows else _no_rows
        if kind in self._in_graphs:  # each view is a call into torch
            return self._in_graphs[kind]._replace(attention=attention)
        sent_table = sent[: table.size].view(table.shape)
        sent_extra = sent[table.size : table.size + len(extra.words)]
        states = None
        if self._states and slots:
            states = self._states.plan(state_lists, sent[states_start:attention_start], short=is_short(metadata))
        staged = Staged(sent_table, size, attention, sent_extra, states)
        if graph:
            self._in_graphs[kind] = staged
        return staged

    def shift(self, further: int) -> None:
        """Moves the rows that it staged last and that lag, as if so many more drafts had been accepted."""
        self._uploader.shift(further)


def _table_shifts(table: Ints, metadata: AttentionMetadata, moves: Ints) -> Shifts:
    """Of each row's position, and of its place in each KV cache group."""
    rows, tables = np.arange(len(moves), dtype=np.int32), len(metadata.bases)
    positions = table[POSITIONS, : len(rows), None] + moves
    indices, offsets = divmod(positions, PAGE_SIZE)
    slots = metadata.pages[metadata.bases.repeat(metadata.counts, 1)[..., None] + indices] * PAGE_SIZE + offsets
    lines = np.array([POSITIONS, *range(SLOT_MAPPING, SLOT_MAPPING + tables)], np.int32)
    words = lines[:, None] * table.shape[1] + rows
    return Shifts(words.ravel(), np.concatenate([rows] * len(lines)), np.concatenate([positions, *slots]))


def _state_sources(chunks: Sequence[Chunk], lags: Lags, lagging: RowLags) -> Ints:
    """For `StateCache.shifts`. A chunk that was cut off for the second micro-batch goes on from the first's state."""
    sources, row = np.zeros_like(lagging.moves), 0
    for sequence, start, end, _ in chunks:
        if (lag := lags.get(sequence)) and lag.start == start:
            sources[row] = [lag.states[move] for move in lagging.moves[row]]
        row += end - start
    return sources


def _joined(choices: Ints | None, more: Ints, first: int) -> Ints:
    """`more` are for the words from `first` on. They cover both micro-batches, so they may have more values."""
    more = more.copy()
    more[:, 0] += first
    if choices is None:
        return more
    if missing := more.shape[1] - choices.shape[1]:
        choices = np.pad(choices, ((0, 0), (0, missing)))
    return np.concatenate([choices, more])


def _no_rows(*_: object, **__: object) -> Tensor:
    raise AssertionError("a step without rows does not attend")
