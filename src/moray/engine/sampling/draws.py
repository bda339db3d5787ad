"""A step's draws, as far as they need nothing from the host once the step is launched.

The plain draw gives every row a token. `refine` then replaces those of the rows with settings, and finds logprobs.
"""

import struct
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moray.engine.runner.inputs import upload
from moray.engine.sampling.slots import load_slots, slot_settings, temperature_of
from moray.kernels.hopper import is_hopper
from moray.kernels.sampling import hopper, twins
from moray.kernels.sampling.state import (
    LINES,
    MASK_ROWS,
    MOST_TOP,
    POSITIONS,
    SCORE_COLUMNS,
    SLOTS,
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


class _Drawer(NamedTuple):
    """A sequence, for as long as it draws in every step."""

    slot: int
    record: bytes
    late_record: bytes
    """What has to wait for the host."""


_IDLE = _Drawer(0, _NOTHING, _NOTHING)


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _lines(records: bytes, chunks: list[Chunk], rows: int) -> NDArray[np.int32]:
    """The lines of a `DrawInputs`, each on a 16-byte bound."""
    count = len(chunks)
    lines = np.zeros((LINES, rows + -rows % 4), np.int32)
    fields = np.frombuffer(records, np.int32).reshape(count, _RECORD.size // 4)
    positions = np.array([chunk.end for chunk in chunks], np.uint64)
    lines[:TEMPERATURES].reshape(-1).view(np.uint64)[:count] = _mix(fields[:, :2].view(np.uint64)[:, 0] + positions)
    lines[TEMPERATURES:POSITIONS, :count] = fields[:, 2:].T
    lines[POSITIONS, :count] = positions
    return lines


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
        self.sampled = torch.zeros(rows, dtype=torch.int32, device=device)
        """The last step's tokens."""
        self.scores = torch.zeros(rows, SCORE_COLUMNS, device=device)
        """The last step's logprobs, in the rows that asked for them."""
        self.nbytes = self._state.nbytes + self.sampled.nbytes + self.scores.nbytes

    def pack(self, chunks: list[Chunk], rows: int) -> NDArray[np.int32]:
        """For `draw`, which must follow before the next call. A sequence that sits a step out loses its slot."""
        drawing = [chunk.sequence if chunk.samples and not chunk.sequence.done else None for chunk in chunks]
        if drawing != self._drawing:
            known = self._drawers
            self._drawers = {sequence: known[sequence] for sequence in drawing if sequence in known}
            if newcomers := [sequence for sequence in drawing if sequence and sequence not in known]:
                self._admit(newcomers)
            self._drawing = drawing
            self._records = b"".join([self._drawers[sequence].record if sequence else _NOTHING for sequence in drawing])
        return _lines(self._records, chunks, rows).ravel()

    def draw(self, logits: Tensor, packed: Tensor) -> Tensor:
        """A token for each row, which is also left in `sampled` for the next step."""
        inputs, rows = DrawInputs.of(packed), len(logits)
        tokens = self._draw(logits, inputs.temperatures[:rows], inputs.keys[:rows])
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

    def draw_again(self, logits: Tensor, chunks: list[Chunk], counts: Tensor, masks: Masks) -> Tensor:
        """Later draws of sequences that have drawn in this step. Where `counts` is false, a slot notes nothing."""
        drawers = [self._drawers.get(chunk.sequence, _IDLE) for chunk in chunks]
        records = [drawer.record if drawer.late_record == _NOTHING else drawer.late_record for drawer in drawers]
        lines = _lines(b"".join(records), chunks, len(chunks))
        lines[MASK_ROWS, list(masks)] = np.arange(1, len(masks) + 1)
        inputs, rows = DrawInputs.of(upload(lines, self._device)), len(chunks)
        tokens = self._draw(logits, inputs.temperatures[:rows], inputs.keys[:rows])
        if lines[SLOTS].any() or lines[TOPS].any():
            if self._inputs_device != self._device:
                inputs = DrawInputs.of(upload(lines, self._inputs_device))
            inputs.slots[:rows] *= counts.to(self._inputs_device)
            bits = upload(np.stack(list(masks.values())), self._device) if masks else None
            self._refine(logits, inputs, self._state, bits, tokens, None, self.scores)
        return tokens

    def guess(self, logits: Tensor, chunks: list[Chunk]) -> Tensor:
        """From a draft model's logits, with the temperature and the very noise that the target's draws will have."""
        requests, rows = [chunk.sequence.request for chunk in chunks], len(chunks)
        seeds = _mix(np.array([request.seed for request in requests], np.uint64)).tolist()
        records = [_RECORD.pack(seed, temperature_of(one), 0, 0) for seed, one in zip(seeds, requests, strict=True)]
        inputs = DrawInputs.of(upload(_lines(b"".join(records), chunks, rows), self._device))
        return self._draw(logits, inputs.temperatures[:rows], inputs.keys[:rows])

    def warm_up_inner_rows(self, logits: Tensor) -> None:
        """`draw_again` starts at any row. If that is off a 16-byte bound, Triton compiles another kernel."""
        inputs = DrawInputs.of(upload(_lines(b"", [], 1), self._device))
        self._draw(logits[1:2], inputs.temperatures[:1], inputs.keys[:1])

    def widen(self, places: int) -> Tensor:
        """Gives `sampled` room at its end for other tokens that stay on the device. No graph may hold it yet."""
        self.sampled = self.sampled.new_zeros(len(self.sampled) + places)
        return self.sampled

    def score(self, logits: Tensor, tokens: Tensor, count: int) -> Tensor:
        """Rows like those of `scores`, for given tokens."""
        lines = np.zeros((LINES, len(logits) + -len(logits) % 4), np.int32)
        lines[TOPS] = 1 + count
        scores = self.scores.new_zeros(len(logits), SCORE_COLUMNS)
        self._refine(logits, DrawInputs.of(upload(lines, self._inputs_device)), self._state, None, tokens, None, scores)
        return scores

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
                self._drawers[sequence] = _Drawer(slot, whole, _NOTHING)
        if arrivals:
            load_slots(self._state, arrivals)
