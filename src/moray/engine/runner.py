"""Runs the model on one step's chunks, eagerly or by replaying a graph."""

from collections.abc import Callable, Generator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from moray.attention.cache import Backend
from moray.comm.replica import Replica
from moray.engine.draws import draw, draw_words
from moray.engine.graphs import GraphPool, bucket_sizes
from moray.engine.inputs import Inputs, Staged
from moray.engine.overlap import halve, split, take_turns
from moray.engine.stopwatch import TimedTransport
from moray.messages.plan import StepPlan
from moray.models.decoder import Decoder, Links
from moray.moe.transports.base import Transport
from moray.moe.transports.local import Local
from moray.scheduler.sequence import Chunk


class Result(NamedTuple):
    """For the chunks' rows in order, and then for the padding. A graph's lasts until the next replay."""

    hidden: Tensor
    logits: Tensor | None = None
    """Only a graph goes this far."""
    tokens: Tensor | None = None
    """Drawn from the logits as they are, without any penalty or filter."""


Step = Callable[[], Result]


class Runner:
    def __init__(
        self, decoder: Decoder, attention: Backend, transport: Transport, replica: Replica, max_sequences: int
    ) -> None:
        self.decoder, self.attention, self.replica, self.transport = decoder, attention, replica, transport
        self.device = decoder.embedding.device
        self.sampled = torch.zeros(max_sequences + replica.size - 1, dtype=torch.int32, device=self.device)
        """The last step's tokens, which the next step reads without a trip to the host."""
        self.split_from: int | None = None
        """An eager step in which some rank has this many rows runs as two micro-batches."""
        self._logits = decoder.embedding.new_empty(0)  # shared by the graphs
        transports, moe_layers = [transport] * decoder.spec.depth, decoder.spec.moe_layers
        self._timed = None if isinstance(transport, Local) else TimedTransport(transport, self.device)
        transports[moe_layers[len(moe_layers) // 2]] = self._timed or transport
        self._transports, self._inputs = transports, Inputs(attention, replica)
        self._graphs: dict[int, Step] = {}

    @property
    def buckets(self) -> list[int]:
        return sorted(self._graphs)

    def all2all_seconds(self) -> float:
        """Since the start: the middle layer's, times the number of layers."""
        return self._timed.seconds() * self.decoder.spec.layers if self._timed else 0.0

    def capture_graphs(self, max_rows: int, ranks: int, capacity: int, progress: Callable[[float], None]) -> None:
        """Collective: CUDA graphs of the decode step, for up to `max_rows` rows on each of the group's `ranks`."""
        pool, buckets = GraphPool(), bucket_sizes(max_rows)
        for index, rows in enumerate(reversed(buckets)):  # the largest first, so that the rest reuse its memory
            progress(index / len(buckets))
            self.capture(StepPlan((rows,) * ranks, capacity, graph=True), pool.capture)

    def capture(self, plan: StepPlan, record: Callable[[Step], Step]) -> None:
        """Collective: keep a replayable step for this plan's row count."""
        rows = plan.rows[0] * self.replica.size
        if len(self._logits) < rows:
            self._logits = self._logits.new_empty(rows, self.decoder.spec.vocab)
        staged = self._inputs.stage([], plan.rows[0], graph=True, extra=draw_words([], rows))
        self._graphs[plan.rows[0]] = record(partial(self._decode, staged, plan, self._logits[:rows]))

    def forward(self, chunks: list[Chunk], rows: int, plan: StepPlan) -> Result:
        """Collective. Each rank of the replica takes `rows` of the step's rows; only its leader has chunks."""
        if plan.graph:
            self._inputs.stage(chunks, rows, graph=True, extra=draw_words(chunks, rows * self.replica.size))
            return self._graphs[rows]()
        if self.split_from is None or max(plan.rows) < self.split_from:
            return Result(*take_turns([self._stages(self._inputs.stage(chunks, rows, graph=False), plan)]))
        halves = zip(
            split(chunks, rows // 2 * self.replica.size), (rows // 2, rows - rows // 2), halve(plan), strict=True
        )
        passes = [self._stages(self._inputs.stage(part, size, graph=False), half) for part, size, half in halves]
        return Result(torch.cat(take_turns(passes)))

    def _decode(self, staged: Staged, plan: StepPlan, logits: Tensor) -> Result:
        (hidden,) = take_turns([self._stages(staged, plan)])
        self.decoder.logits(hidden, logits)
        return Result(hidden, logits, draw(self.decoder, logits, staged.extra, self.sampled))

    def _stages(self, staged: Staged, plan: StepPlan) -> Generator[None, None, Tensor]:
        links = Links(staged.attention, self._transports, self.replica)
        return self.decoder.stages(staged.rows(self.sampled), links, plan)
