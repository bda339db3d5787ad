"""Runs a draft model's passes, eagerly or by replaying graphs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from moray.attention.cache import AttentionBackend, Ints
from moray.attention.shifts import Shifts
from moray.engine.runner.graphs import StepRecorder
from moray.engine.runner.inputs import NO_EXTRA, Extra, Inputs, Staged
from moray.engine.runner.lags import NO_LAGS, Lags, RowLags
from moray.engine.runner.runner import Runner
from moray.engine.runner.step_planner import StepPlanner
from moray.engine.runner.stretches import HostLane
from moray.engine.runner.uploads import Uploader
from moray.engine.speculation.row_graphs import RowGraphs
from moray.kernels.sampling.state import LINES, DrawInputs
from moray.messages.plan import GraphShape, StepPlan
from moray.models.decoder import ForwardContext
from moray.models.drafters.base import DraftDecoder
from moray.moe.layer import take_turns
from moray.moe.transports.base import Transport
from moray.scheduler.sequence import Chunk


class DraftRunner:
    """Like `Runner`, for one layer, and no pass is split. A pass either follows the target or makes drafts.

    A draft is *guessed* for the position at the end of a chunk, and goes to a place in `sampled`.
    """

    planner: StepPlanner

    def __init__(self, decoder: DraftDecoder, attention: AttentionBackend, target: Runner) -> None:
        self.decoder, self.attention, self.tp_group = decoder, attention, target.tp_group
        self.transport, self._draws = target.transport, target.draws
        self.drafts_place, self.most_sequences = target.draws.drafts_place, target.draws.sequences
        self._inputs = Inputs(attention, self.tp_group, None, self._draws.accepted)
        self._uploader = Uploader(target.device, self._draws.accepted)
        self._graphs: dict[tuple[GraphShape, bool], Callable[[], Tensor]] = {}  # by whether they guess, too
        self._first = RowGraphs(lambda size: self._guess(decoder.carried[:size], self._first_words[:-size]))
        self._stage_first(self._draws.sequences)  # the largest comes first, so all sizes share its place

    def capture_graphs(self, planner: StepPlanner, recorder: Callable[[], StepRecorder]) -> None:
        """Collective. From here on, its passes follow that planner."""
        self.planner = replace(planner, split_decodes=None, split_mixed=None)
        if not (shapes := self.planner.all_shapes()):
            return
        pool = recorder()
        self._lane = HostLane(self.decoder, max(shape.rows * (not shape.reach) for shape in shapes), pool.on_host)
        for shape in shapes:
            transport = self.transport if shape.reach else self._lane.detour(self.transport)
            for guesses in (False,) if shape.mixed else (False, True):
                extra = self._pack([], 0, shape.rows * self.tp_group.size, NO_LAGS) if guesses else NO_EXTRA
                staged = self._stage_graph([], shape, extra, NO_LAGS)
                step = partial(self._pass, staged, self.planner.capture_plan(shape), transport)
                self._graphs[shape, guesses] = pool.capture(step)
        self._first.capture(pool, self._draws.sequences, self._stage_first)

    def follow(self, chunks: Sequence[Chunk], rank: int, plan: StepPlan) -> Tensor:
        """Collective, over the rows in the decoder's `given`. The result lasts until the next pass."""
        return self._run(chunks, rank, plan, None, NO_LAGS)

    def guess_first(self, followed: Tensor, rows: list[int], guessed: list[Chunk], place: int, lags: Lags) -> None:
        """Collective in the TP group. From those rows of what `follow` gave, which also go on to the next pass."""
        lagging = RowLags.of(guessed, len(guessed), lags)
        rows, lagging = self.tp_group.announce((rows, lagging))
        if not rows:
            return
        size = self._first.size(len(rows))
        self._stage_first(size, self._pack(guessed, place, size, lags), np.array(rows, np.int32), lagging)
        torch.index_select(followed, 0, self._first_words[-size:], out=self.decoder.carried[:size])
        self._first.run(size)

    def guess_next(
        self, fed: list[Chunk], guessed: list[Chunk], place: int, rank: int, plan: StepPlan, lags: Lags
    ) -> None:
        """Collective. One more pass for the first of the last guess's sequences. `lags` is for both lists."""
        rows = plan.shapes[rank].rows if plan.shapes else plan.rows[rank]
        self._run(fed, rank, plan, self._pack(guessed, place, rows * self.tp_group.size, lags), lags)

    def _run(self, chunks: Sequence[Chunk], rank: int, plan: StepPlan, guesses: Extra | None, lags: Lags) -> Tensor:
        extra = NO_EXTRA if guesses is None else guesses
        if not plan.shapes:
            staged = self._inputs.stage(chunks, plan.rows[rank], graph=False, extra=extra, lags=lags)
            return self._pass(staged, plan, self.transport)
        self._stage_graph(chunks, plan.shapes[rank], extra, lags)
        if not plan.graph:
            self._lane.begin(plan, rank)
        elif self.decoder.moe_layers:
            self.transport.before_replay()
        return self._graphs[plan.shapes[rank], guesses is not None]()

    def _pack(self, guessed: list[Chunk], place: int, rows: int, lags: Lags) -> Extra:
        """The lines of a `DrawInputs`, and then two for the places. Padding goes to the last, which no draft has."""
        lagging = RowLags.of(guessed, rows, lags)
        lines, shifts = self._draws.pack_guesses(guessed, rows, lagging.moves if lagging else None)
        places = np.full(len(lines) // LINES, len(self._draws.sampled) - 1, np.int64)
        places[: len(guessed)] = np.arange(place, place + len(guessed))
        words = np.concatenate([lines, places.view(np.int32)])
        return Extra(words, lagging.choices([(0, shifts)]) if lagging and shifts else None)

    def _stage_first(
        self, size: int, guesses: Extra | None = None, rows: Ints | None = None, lagging: RowLags | None = None
    ) -> None:
        words, choices = guesses or self._pack([], 0, size, NO_LAGS)
        taken = np.zeros(size, np.int32)
        if rows is not None:
            taken[: len(rows)] = rows
            if lagging:
                index = np.arange(len(rows), dtype=np.int32)
                own = lagging.choices([(len(words), Shifts(index, index, rows[:, None] + lagging.moves))])
                choices = own if choices is None else np.concatenate([own, choices])
        self._first_words = self._uploader.send(np.concatenate([words, taken]), choices, kind=size)

    def _stage_graph(self, chunks: Sequence[Chunk], shape: GraphShape, extra: Extra, lags: Lags) -> Staged:
        room = min(shape.rows * self.tp_group.size, self._draws.sequences + 1) if shape.mixed else 0
        return self._inputs.stage(chunks, shape.rows, graph=True, extra=extra, room=room, lags=lags)

    def _pass(self, staged: Staged, plan: StepPlan, transport: Transport) -> Tensor:
        decoder, guesses = self.decoder, len(staged.extra) > 0
        if staged.size and not guesses:
            decoder.receive(staged.size, self.tp_group)
        context = ForwardContext(staged.attention, [transport], self.tp_group)
        hidden = take_turns([decoder.stages(staged.rows(self._draws.sampled), context, plan)])[0]
        if guesses:
            self._guess(hidden, staged.extra)
            decoder.carried[: len(hidden)] = hidden
        return hidden

    def _guess(self, hidden: Tensor, words: Tensor) -> None:
        lines, places = words.tensor_split([len(words) // (LINES + 2) * LINES])
        tokens = self._draws.draw_plainly(self.decoder.logits(hidden, self.tp_group), DrawInputs.of(lines))
        self._draws.sampled.index_copy_(0, places.view(torch.int64)[: len(tokens)], tokens)
