"""The device's part in checking drafts: the LM head, the draws, and the decision which of them count."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moray.attention.cache import Ints
from moray.engine.runner.graphs import StepRecorder
from moray.engine.runner.runner import Runner
from moray.engine.runner.uploads import Uploader
from moray.engine.sampling.draws import Masks
from moray.engine.speculation.row_graphs import RowGraphs
from moray.kernels.sampling import draft_twins
from moray.kernels.sampling.draft_twins import RUN_WORDS, DraftedRows, Verdicts
from moray.kernels.sampling.state import LINES, DrawInputs


class DrawingRows(NamedTuple):
    """On the host, without padding."""

    rows: Ints
    """Their places in the step."""
    drafts: Ints
    runs: Ints
    """These two as in `DraftedRows`."""


_NO_ROWS = DrawingRows(np.zeros(0, np.int32), np.zeros(0, np.int32), np.zeros((0, RUN_WORDS), np.int32))


class Verifier:
    """One rank's, for as long as that is in one group."""

    def __init__(self, runner: Runner) -> None:
        self._decoder, self._tp_group, self._draws = runner.decoder, runner.tp_group, runner.draws
        like, self._most = runner.decoder.embedding, len(runner.draws.scores)
        self._hidden = like.new_zeros(self._most, runner.decoder.width)
        self._logits = like.new_empty(self._most, runner.decoder.spec.vocab)
        self._outcome = like.new_zeros(2 * self._most, dtype=torch.int32)
        self._uploader = Uploader(like.device)
        self._accept: Callable[[DraftedRows, Tensor, Verdicts], None] = draft_twins.accept
        if like.is_cuda:
            from moray.kernels.sampling.drafts import accept

            self._accept = accept
        self._first, self._rounds = RowGraphs(self._draw), RowGraphs(self._round)
        self._words = self._outcome[:0]
        self._stage(self._most)  # the largest comes first, so all sizes share its place

    def capture_graphs(self, recorder: StepRecorder) -> None:
        """Collective in the TP group."""
        self._first.capture(recorder, self._most, self._stage)
        if not self._draws.all_late:
            self._rounds.capture(recorder, self._most, self._stage)

    def size(self, rows: int) -> int:
        return self._first.size(rows)

    def begin(self, hidden: Tensor, drawing: DrawingRows = _NO_ROWS, lines: Ints | None = None) -> None:
        """Collective in the TP group, whose leader alone gives rows, and the `DrawInputs` for their `size`."""
        rows = self._tp_group.announce(drawing.rows)
        self._size = size = self.size(len(rows))
        self._stage(size, drawing._replace(rows=rows), lines)
        torch.index_select(hidden, 0, self._words[-size:], out=self._hidden[:size])
        self._first.run(size)

    def go_on(self, masks: Masks) -> None:
        """Makes one more draw final in each run that waits for that."""
        if masks or self._draws.all_late:
            self._round(self._size, masks)
        else:
            self._rounds.run(self._size)

    def end(self) -> None:
        """Collective in the TP group, all of whose ranks place the next step's rows."""
        self._tp_group.broadcast(self._draws.accepted)

    @property
    def logits(self) -> Tensor:
        return self._logits[: self._size]

    @property
    def outcome(self) -> Tensor:
        """Each row's token, and after all those, each run's accepted drafts."""
        return self._outcome[: 2 * self._size]

    def _stage(self, size: int, drawing: DrawingRows = _NO_ROWS, lines: Ints | None = None) -> None:
        words = np.zeros(_line_words(size) + (RUN_WORDS + 2) * size, np.int32)
        if lines is not None:
            words[: len(lines)] = lines
        starts = _line_words(size), len(words) - 2 * size, len(words) - size
        for start, part in zip(starts, (drawing.runs.ravel(), drawing.drafts, drawing.rows), strict=True):
            words[start : start + len(part)] = part
        self._words = self._uploader.send(words, kind=size)

    def _operands(self, size: int) -> tuple[DrawInputs, DraftedRows]:
        lines, runs, drafts, _ = self._words.split([_line_words(size), RUN_WORDS * size, size, size])
        inputs = DrawInputs.of(lines)
        return inputs, DraftedRows(runs.view(size, RUN_WORDS), drafts, inputs.slots, inputs.tops)

    def _draw(self, size: int) -> None:
        logits, (inputs, step) = self._logits[:size], self._operands(size)
        self._decoder.logits(self._hidden[:size], self._tp_group, logits)
        tokens = self._outcome[:size].copy_(self._draws.draw_plainly(logits, inputs))
        if not self._draws.all_late:
            self._draws.refine(logits, inputs, tokens, {})
        self._decide(step, tokens)

    def _round(self, size: int, masks: Masks | None = None) -> None:
        tokens, (inputs, step) = self._outcome[:size], self._operands(size)
        self._draws.refine(self._logits[:size], inputs, tokens, masks or {})
        self._decide(step, tokens)

    def _decide(self, step: DraftedRows, tokens: Tensor) -> None:
        draws = self._draws
        sampled, beside = draws.sampled, self._outcome[len(tokens) :]
        self._accept(step, tokens, Verdicts(sampled, sampled[draws.draws_place :], draws.accepted, beside))


def _line_words(size: int) -> int:
    return LINES * (size + -size % 4)
