"""A step's draws, as far as they need nothing from the host once the step is launched.

The plain draw gives every row a token. `refine` then replaces those of the rows with settings, and finds logprobs.
"""

import struct
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moray.attention.shifts import Shifts
from moray.engine.runner.uploads import upload
from moray.engine.sampling.slots import load_slots, slot_settings, temperature_of
from moray.kernels.hopper import is_hopper
from moray.kernels.sampling import hopper, twins
from moray.kernels.sampling.state import (
    LINES,
    MASK_ROWS,
    MOST_TOP,
    POSITIONS,
    SCORE_COLUMNS,
    TEMPERATURES,
    TOPS,
    DrawInputs,
    SamplingState,
    SlotSettings,
)
from moray.models.decoder import Decoder
from moray.scheduler.sequence import Chunk, Sequence

HOST = torch.device("cpu")
Masks = dict[int, NDArray[np.int32]]
"""By row, a set bit for each token that its grammar allows."""

_RECORD = struct.Struct("=Qfii")  # the mixed seed, and a row's `temperatures`, `slots` and `tops`
_NOTHING = bytes(_RECORD.size)
_STEP, _LAST_SHIFT = np.uint64(0x9E3779B97F4A7C15), np.uint64(31)
_ROUNDS = (np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB))


class _Drawer(NamedTuple):
    """A sequence, for as long as it draws in every step."""

    slot: int
    record: bytes
    late_record: bytes
    """What has to wait for the host."""
    remembers: bool = False
    """Its draws depend on those before."""


_IDLE = _Drawer(0, _NOTHING, _NOTHING)


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser."""
    x = x + _STEP
    for shift, factor in _ROUNDS:
        x ^= x >> shift
        x *= factor
    return x ^ (x >> _LAST_SHIFT)


@lru_cache(4096)
def _plain_record(seed: int, temperature: float) -> bytes:
    return _RECORD.pack(_mix(np.array([seed], np.uint64))[0], temperature, 0, 0)


def _fields(records: bytes) -> NDArray[np.int32]:
    return np.frombuffer(records, np.int32).reshape(-1, _RECORD.size // 4)


def _lines(records: bytes, chunks: list[Chunk], rows: int) -> NDArray[np.int32]:
    """For a draw at the end of each chunk."""
    return _lines_at(_fields(records), np.array([chunk.end for chunk in chunks], np.uint64), rows)


def _lines_at(fields: NDArray[np.int32], positions: NDArray[np.uint64], rows: int) -> NDArray[np.int32]:
    """The lines of a `DrawInputs`, each on a 16-byte bound."""
    count = len(positions)
    lines = np.zeros((LINES, rows + -rows % 4), np.int32)
    lines[:TEMPERATURES].reshape(-1).view(np.uint64)[:count] = _mix(fields[:, :2].view(np.uint64)[:, 0] + positions)
    lines[TEMPERATURES:POSITIONS, :count] = fields[:, 2:].T
    lines[POSITIONS, :count] = positions
    return lines


def _shifts(records: bytes, packed: NDArray[np.int32], moves: NDArray[np.int32]) -> Shifts:
    """Of the keys and the positions."""
    lines, seeds = packed.reshape(LINES, -1), _fields(records)[:, :2].view(np.uint64)
    rows = np.arange(len(seeds), dtype=np.int32)
    positions = lines[POSITIONS, : len(rows), None] + moves[: len(rows)]
    halves = _mix(seeds + positions.astype(np.uint64)).view(np.int32)
    indices = np.concatenate([2 * rows, 2 * rows + 1, POSITIONS * lines.shape[1] + rows])
    return Shifts(indices, np.concatenate([rows] * 3), np.concatenate([halves[:, ::2], halves[:, 1::2], positions]))


class Draws:
    """Lives as long as the graphs do. So steps that are taken back, which ends the group, leave nothing behind."""

    def __init__(self, decoder: Decoder, rows: int) -> None:
        ops, vocab, device = decoder.ops, decoder.spec.vocab, decoder.embedding.device
        self._draw, self._vocab, self._device = ops.draw, vocab, device
        fused = is_hopper(device)
        self._refine: Callable[..., None] = hopper.refine if fused else partial(twins.refine, draw=ops.draw)
        self._inputs_device = device if fused else HOST  # where `refine` reads them
        self.all_late = self._inputs_device != device
        """No graph can hold `refine`, so every row that needs it waits for the host."""
        self._state = SamplingState.allocate(rows, vocab, device, self._inputs_device)
        self._drawers: dict[Sequence, _Drawer] = {}
        self._drawing: list[Sequence | None] = []  # by row of the last step, like the records
        self._records = b""
        self.sequences = rows
        self.sampled = torch.zeros(rows, dtype=torch.int32, device=device)
        """The last step's tokens."""
        self.scores = torch.zeros(rows, SCORE_COLUMNS, device=device)
        """The last step's logprobs, in the rows that asked for them."""
        self.nbytes = self._state.nbytes + self.sampled.nbytes + self.scores.nbytes

    def widen(self, step_drafts: int) -> None:
        """`sampled` gets room for the draws at all rows of a step with drafts, and then for the drafts."""
        rows = self.sequences + step_drafts
        self.draws_place, self.drafts_place = self.sequences, self.sequences + rows
        self.sampled = self.sampled.new_zeros(self.drafts_place + step_drafts + 1)
        self.scores = self.scores.new_zeros(rows, SCORE_COLUMNS)
        self.accepted = self.sampled.new_zeros(self.sequences + 1)
        """For each sequence that drew in the last step with drafts, how many of those were right. The last stays 0."""

    def pack(self, chunks: list[Chunk], rows: int) -> NDArray[np.int32]:
        """For `draw`, which must follow before the next call. A sequence that sits a step out loses its slot."""
        self._seat(chunks)
        return _lines(self._records, chunks, rows).ravel()

    def shifts(self, packed: NDArray[np.int32], moves: NDArray[np.int32]) -> Shifts:
        """For what `pack` gave last."""
        return _shifts(self._records, packed, moves)

    def draw(self, logits: Tensor, packed: Tensor) -> Tensor:
        """A token for each row, which is also left in `sampled` for the next step."""
        inputs, rows = DrawInputs.of(packed), len(logits)
        tokens = self.draw_plainly(logits, inputs)
        if self.all_late:
            torch.clamp(tokens, min=0, out=self.sampled[:rows])
        else:
            self._refine(logits, inputs, self._state, None, tokens, self.sampled, self.scores)
        return tokens

    def draw_late(self, logits: Tensor, tokens: Tensor, chunks: list[Chunk], masks: Masks) -> None:
        """After `draw`: replaces the tokens of the rows that had to wait for the host."""
        if not (masks or self.all_late):
            return
        records = [self._drawers.get(chunk.sequence, _IDLE).late_record for chunk in chunks]
        if records.count(_NOTHING) == len(records):
            return
        lines = _lines(b"".join(records), chunks, len(chunks))
        lines[MASK_ROWS, list(masks)] = np.arange(1, len(masks) + 1)
        bits = upload(np.stack(list(masks.values())), self._device) if masks else None
        inputs = DrawInputs.of(upload(lines, self._inputs_device))
        self._refine(logits, inputs, self._state, bits, tokens, self.sampled, self.scores)

    def pack_runs(
        self, chunks: list[Chunk], counts: list[int], rows: int
    ) -> tuple[NDArray[np.int32], list[tuple[int, int, int]]]:
        """Like `pack`, for draws at so many last rows of each chunk. Also, the last three words of each one's run.

        A draw that needs those before it, or the host, is left plain.
        """
        self._seat(chunks)
        records, runs = [], []
        positions: list[int] = []
        for (sequence, _, end, _), count in zip(chunks, counts, strict=True):
            drawer = self._drawers.get(sequence, _IDLE)
            late = drawer.late_record != _NOTHING
            whole = drawer.late_record if late else drawer.record
            seed, temperature, slot, tops = _RECORD.unpack(whole)
            final = 0 if late else 1 if drawer.remembers else count
            records += [whole * final, _RECORD.pack(seed, temperature, 0, 0) * (count - final)]
            positions += range(end + 1 - count, end + 1)
            runs.append((final, slot, tops))
        return _lines_at(_fields(b"".join(records)), np.array(positions, np.uint64), rows).ravel(), runs

    def draw_plainly(self, logits: Tensor, inputs: DrawInputs, ids: Tensor | None = None) -> Tensor:
        return self._draw(logits, inputs.temperatures[: len(logits)], inputs.keys[: len(logits)], ids)

    def refine(self, logits: Tensor, inputs: DrawInputs, tokens: Tensor, masks: Masks) -> None:
        """For the rows that `inputs` gives a slot. Without masks or `all_late`, a graph can hold it."""
        if self.all_late:
            inputs = DrawInputs._make(line.to(HOST) for line in inputs)
        bits = None
        if masks:
            mask_rows = np.zeros(len(logits), np.int32)
            mask_rows[list(masks)] = np.arange(1, len(masks) + 1)
            inputs = inputs._replace(mask_rows=upload(mask_rows, self._inputs_device))
            bits = upload(np.stack(list(masks.values())), self._device)
        self._refine(logits, inputs, self._state, bits, tokens, None, self.scores)

    def pack_guesses(
        self, chunks: list[Chunk], rows: int, moves: NDArray[np.int32] | None
    ) -> tuple[NDArray[np.int32], Shifts | None]:
        """For a draft model's logits: the temperature and the very noise that the target's draws will have."""
        requests = [chunk.sequence.request for chunk in chunks]
        records = b"".join([_plain_record(request.seed, temperature_of(request)) for request in requests])
        packed = _lines(records, chunks, rows).ravel()
        return packed, None if moves is None else _shifts(records, packed, moves)

    def score(self, logits: Tensor, tokens: Tensor, count: int) -> Tensor:
        """Rows like those of `scores`, for given tokens."""
        lines = np.zeros((LINES, len(logits) + -len(logits) % 4), np.int32)
        lines[TOPS] = 1 + count
        scores = self.scores.new_zeros(len(logits), SCORE_COLUMNS)
        self._refine(logits, DrawInputs.of(upload(lines, self._inputs_device)), self._state, None, tokens, None, scores)
        return scores

    def _seat(self, chunks: list[Chunk]) -> None:
        drawing = [chunk.sequence if chunk.samples and not chunk.sequence.done else None for chunk in chunks]
        if drawing != self._drawing:
            known = self._drawers
            self._drawers = {sequence: known[sequence] for sequence in drawing if sequence in known}
            if newcomers := [sequence for sequence in drawing if sequence and sequence not in known]:
                self._admit(newcomers)
            self._drawing = drawing
            self._records = b"".join([self._drawers[sequence].record if sequence else _NOTHING for sequence in drawing])

    def _admit(self, sequences: list[Sequence]) -> None:
        taken = {drawer.slot for drawer in self._drawers.values()}
        free = (slot for slot in range(1, len(self._state.settings)) if slot not in taken)
        seeds = _mix(np.array([sequence.request.seed for sequence in sequences], np.uint64)).tolist()
        arrivals: list[tuple[int, Sequence, SlotSettings]] = []
        for sequence, seed in zip(sequences, seeds, strict=True):
            assert sequence.unknown <= 1, "only this step's token may be missing"
            request, slot = sequence.request, 0
            if settings := slot_settings(request, self._vocab):
                slot = next(free)
                arrivals.append((slot, sequence, settings))
            count = request.params.logprobs
            tops = 0 if count is None or count > MOST_TOP else 1 + count
            temperature = 0.0 if slot else temperature_of(request)
            whole = _RECORD.pack(seed, temperature, slot, tops)
            if (slot or tops) and (request.grammar or self.all_late):
                self._drawers[sequence] = _Drawer(slot, _RECORD.pack(seed, temperature, 0, 0), whole)
            else:
                remembers = settings is not None and bool(settings.marked or settings.bad_words)
                self._drawers[sequence] = _Drawer(slot, whole, _NOTHING, remembers)
        if arrivals:
            load_slots(self._state, arrivals)
