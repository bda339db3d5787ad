"""Runs a draft model's passes, eagerly or by replaying graphs."""

from collections import abc
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from moray.attention.cache import AttentionBackend
from moray.attention.shifts import ShiftingBackend, Shifts
from moray.engine.runner.graphs import StepRecorder
from moray.engine.runner.inputs import NO_EXTRA, Extra, Inputs, Staged
from moray.engine.runner.lags import NO_LAGS, Lag, Lags, RowLags
from moray.engine.runner.runner import Runner
from moray.engine.runner.step_planner import StepPlanner
from moray.engine.runner.stretches import HostLane
from moray.engine.runner.uploads import upload
from moray.kernels.profiling import profile_range
from moray.kernels.sampling.state import LINES, DrawInputs
from moray.messages.plan import GraphShape, StepPlan
from moray.models.decoder import ForwardContext
from moray.models.drafters.base import DraftDecoder
from moray.moe.layer import take_turns
from moray.moe.transports.base import Transport
from moray.scheduler.sequence import Chunk, Sequence

PLACE_LINES, ROW_LINES = 2, 1
"""What follows the lines of a `DrawInputs` in the words for guesses: int64 places in `sampled`, and rows."""


class _ChunkTokens(list[int]):
    """Stands for a sequence's tokens, of which only one chunk's are asked for."""

    def __getitem__(self, _: Any) -> Any:
        return self


class _DraftView(Sequence):
    """What a step's inputs need of a sequence. The draft model's cache has the pages of one of the target's tables."""

    def __init__(self, sequence: Sequence, table: int, tokens: list[int]) -> None:
        self.request, self.done, self.tokens = sequence.request, sequence.done, _ChunkTokens(tokens)
        self.tables, self.dropped = sequence.tables[table : table + 1], [0]


class Guesses(NamedTuple):
    """The drafts that are wanted for one sequence."""

    sequence: Sequence
    position: int
    """Of the token before them, if the sequence does not lag."""
    row: int
    """Likewise, of the position before that in the last pass that followed the target."""
    drafts: int
    place: int
    """They go to `sampled` from here on."""


class DraftRunner:
    """Like `Runner`, for one layer, and no pass is split. Each pass leaves its result in the decoder's `carried`."""

    planner: StepPlanner

    def __init__(self, decoder: DraftDecoder, attention: AttentionBackend, target: Runner, table: int) -> None:
        """`table` is one of the target's KV cache groups without a window."""
        self.decoder, self.attention, self.tp_group = decoder, attention, target.tp_group
        self.transport, self.draws, self._table = target.transport, target.draws, table
        self._inputs = Inputs(attention, self.tp_group, None, self.draws.accepted)
        self._graphs: dict[tuple[GraphShape, bool], Callable[[], None]] = {}  # by whether they guess, too
        self._first_guesses: dict[int, Callable[[], None]] = {}  # by rows
        self._shifts = False

    def capture_graphs(self, planner: StepPlanner, recorder: Callable[[], StepRecorder]) -> None:
        """Collective. From here on, its passes follow that planner."""
        self.planner = replace(planner, split_decodes=None, split_mixed=None)
        if not (shapes := self.planner.all_shapes()):
            return
        pool, self._shifts = recorder(), isinstance(self.attention, ShiftingBackend)
        self._lane = HostLane(self.decoder, max(shape.rows * (not shape.reach) for shape in shapes), pool.on_host)
        for shape in shapes:
            plan = self.planner.capture_plan(shape)
            transport = self.transport if shape.reach else self._lane.detour(self.transport)
            for guesses in (False,) if shape.mixed else (False, True):
                staged = self._stage_guesses([], 0, 0, plan, NO_LAGS) if guesses else self._stage([], 0, plan)
                self._graphs[shape, guesses] = pool.capture(partial(self._pass, staged, plan, transport))
                if guesses and shape.rows not in self._first_guesses:
                    self._first_guesses[shape.rows] = pool.capture(partial(self._guess_first, staged))

    def warm_up_draw(self, rows: int) -> None:
        """Collective in the TP group."""
        lines, _ = self.draws.pack_guesses([], rows, None)
        self._draw(self.decoder.carried[:rows], upload(lines, self.draws.sampled.device))

    def follow(self, runs: abc.Iterable[tuple[Sequence, int, list[int]]], rank: int, plan: StepPlan) -> None:
        """Collective, over the rows in the decoder's `given`. A run has its first position, and its rows' tokens."""
        chunks = [self._view(*run) for run in runs]
        self._run(self._stage(chunks, rank, plan), rank, plan, guesses=False)

    def guess(self, wanted: list[Guesses], depth: int, rank: int, plan: StepPlan, lags: Lags) -> None:
        """Collective. Each draft but the first takes a pass, which has a row for every sequence.

        Where it can, the device moves those rows on from pass to pass, so that they are staged only once.
        """
        once = self._shifts and bool(plan.shapes)
        for index in range(depth):
            with profile_range(f"draft {index}"):
                if once and index:
                    self._inputs.shift(index)
                else:
                    staged = self._stage_guesses(wanted, index, rank, plan, lags, once=once)
                if index:
                    self._run(staged, rank, plan, guesses=True)
                elif plan.shapes:
                    self._first_guesses[plan.shapes[rank].rows]()
                elif staged.size:
                    self._guess_first(staged)

    def _view(self, sequence: Sequence, start: int, tokens: list[int]) -> Chunk:
        return Chunk(_DraftView(sequence, self._table, tokens), start, start + len(tokens), False)

    def _stage(
        self, chunks: list[Chunk], rank: int, plan: StepPlan, extra: Extra = NO_EXTRA, lags: Lags = NO_LAGS
    ) -> Staged:
        rows, room = _own_rows(rank, plan), 0
        if plan.shapes and plan.shapes[rank].mixed:
            room = min(rows * self.tp_group.size, self.draws.sequences + 1)
        return self._inputs.stage(chunks, rows, graph=bool(plan.shapes), extra=extra, room=room, lags=lags)

    def _stage_guesses(
        self, wanted: list[Guesses], index: int, rank: int, plan: StepPlan, lags: Lags, *, once: bool = False
    ) -> Staged:
        """For the drafts of that index; with `once`, for the later ones too.

        A sequence that has all its drafts stays where the target's next rows will overwrite what it leaves.
        """
        draws, rows = self.draws, _own_rows(rank, plan) * self.tp_group.size
        unmoved, unused = Lag(len(draws.accepted) - 1, 0, 0, []), len(draws.sampled) - 1
        chunks, own_lags = [], {}
        for row, (sequence, position, _, count, _) in enumerate(wanted):
            chunks.append(self._view(sequence, position - 1 + min(index, count), [-1 - draws.draws_place - row]))
            lag = lags.get(sequence, unmoved)
            own_lags[chunks[-1].sequence] = Lag(lag.place, lag.drafts + count * once, 0, [])
        lagging = RowLags.of(chunks, rows, own_lags)

        guessed = [Chunk(view, start + 1, end + 1, True) for view, start, end, _ in chunks]
        lines, shifts = draws.pack_guesses(guessed, rows, lagging.moves if lagging else None)
        width = len(lines) // LINES
        places, origins = np.full(width, unused, np.int64), np.zeros(width, np.int32)
        places[: len(wanted)] = [one.place + index if index < one.drafts else unused for one in wanted]
        origins[: len(wanted)] = [one.row for one in wanted]
        choices = None
        if lagging and shifts:
            at = np.arange(len(wanted), dtype=np.int32)
            moved = Shifts(at, at, origins[at, None] + lagging.moves[at])
            choices = lagging.choices([(0, shifts), (len(lines) + PLACE_LINES * width, moved)])
            if once:  # the places go by the pass alone
                later = range(lagging.moves.shape[1])
                listed = [
                    [len(lines) + PLACE_LINES * row, unmoved.place, *(at + j if j < count else unused for j in later)]
                    for row, (_, _, _, count, at) in enumerate(wanted)
                ]
                choices = np.concatenate([choices, np.array(listed, np.int32)])
        extra = Extra(np.concatenate([lines, places.view(np.int32), origins]), choices)
        return self._stage(chunks, rank, plan, self.tp_group.announce(extra), own_lags)

    def _run(self, staged: Staged, rank: int, plan: StepPlan, *, guesses: bool) -> None:
        if not plan.shapes:
            self._pass(staged, plan, self.transport)
            return
        if not plan.graph:
            self._lane.begin(plan, rank)
        elif self.decoder.moe_layers:
            self.transport.before_replay()
        self._graphs[plan.shapes[rank], guesses]()

    def _pass(self, staged: Staged, plan: StepPlan, transport: Transport) -> None:
        decoder, guesses = self.decoder, len(staged.extra) > 0
        if staged.size and not guesses:
            decoder.receive(staged.size, self.tp_group)
        context = ForwardContext(staged.attention, [transport], self.tp_group)
        hidden = take_turns([decoder.stages(staged.rows(self.draws.sampled), context, plan)])[0]
        decoder.carried[: len(hidden)] = hidden
        if guesses:
            self._guess(hidden, staged.extra)

    def _guess_first(self, staged: Staged) -> None:
        carried, rows = self.decoder.carried, staged.extra.view(LINES + PLACE_LINES + ROW_LINES, -1)[-1]
        hidden = carried[: staged.size] = carried.index_select(0, rows[: staged.size])
        self._guess(hidden, staged.extra)

    def _guess(self, hidden: Tensor, words: Tensor) -> None:
        """The next pass finds its tokens where the target's draws were."""
        draws, lines = self.draws, words.view(LINES + PLACE_LINES + ROW_LINES, -1)
        tokens = self._draw(hidden, lines[:LINES])
        places = lines[LINES : LINES + PLACE_LINES].view(-1).view(torch.int64)
        draws.sampled.index_copy_(0, places[: len(tokens)], tokens)
        draws.sampled[draws.draws_place :][: len(tokens)] = tokens

    def _draw(self, hidden: Tensor, lines: Tensor) -> Tensor:
        logits = self.decoder.logits(hidden, self.tp_group)
        return self.draws.draw_plainly(logits, DrawInputs.of(lines), self.decoder.vocabulary)


def _own_rows(rank: int, plan: StepPlan) -> int:
    return plan.shapes[rank].rows if plan.shapes else plan.rows[rank]
