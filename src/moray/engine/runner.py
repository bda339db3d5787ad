"""Runs the model on one step's chunks, eagerly or by replaying a graph."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from moray.attention.cache import Backend
from moray.comm.replica import Replica
from moray.engine.graphs import GraphPool, bucket_sizes
from moray.engine.inputs import Inputs, Staged
from moray.engine.stopwatch import TimedTransport
from moray.messages.plan import StepPlan
from moray.models.decoder import Decoder, Links
from moray.moe.transports.base import Transport
from moray.moe.transports.local import Local
from moray.scheduler.sequence import Chunk

Step = Callable[[], Tensor]


class Runner:
    def __init__(
        self, decoder: Decoder, attention: Backend, transport: Transport, replica: Replica, max_sequences: int
    ) -> None:
        self.decoder, self.attention, self.replica, self.transport = decoder, attention, replica, transport
        self.device = decoder.embedding.device
        self.sampled = torch.zeros(max_sequences, dtype=torch.int32, device=self.device)
        """The last step's tokens, which the next step reads without a trip to the host."""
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
        self._graphs[plan.rows[0]] = record(partial(self._step, self._stage([], plan.rows[0], plan), plan))

    def forward(self, chunks: Sequence[Chunk], rows: int, plan: StepPlan) -> Tensor:
        """Collective. The hidden states of the chunks' rows in order, then of the padding.

        Each rank of the replica takes `rows` of them; only its leader has chunks.
        """
        staged = self._stage(chunks, rows, plan)
        return self._graphs[rows]() if plan.graph else self._step(staged, plan)

    def _stage(self, chunks: Sequence[Chunk], rows: int, plan: StepPlan) -> Staged:
        return self._inputs.stage(chunks, rows, graph=plan.graph)

    def _step(self, staged: Staged, plan: StepPlan) -> Tensor:
        links = Links(staged.attention, self._transports, self.replica)
        return self.decoder.forward(staged.rows(self.sampled), links, plan)
