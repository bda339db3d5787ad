"""Runs the model on one step's chunks, eagerly or by replaying a graph."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from moray.attention.cache import Attention
from moray.engine.inputs import pack, unpack, upload
from moray.engine.stopwatch import TimedTransport
from moray.messages.plan import StepPlan
from moray.models.decoder import Decoder
from moray.moe.transports.base import Transport
from moray.moe.transports.local import Local
from moray.scheduler.sequence import Chunk

Step = Callable[[], Tensor]


class Runner:
    def __init__(self, decoder: Decoder, attention: Attention, transport: Transport, max_sequences: int) -> None:
        self.decoder, self.attention = decoder, attention
        self.device = decoder.embedding.device
        self._transports = [transport] * len(decoder.layers)
        self._timed = None if isinstance(transport, Local) else TimedTransport(transport, self.device)
        self._transports[len(decoder.layers) // 2] = self._timed or transport
        self.sampled = torch.zeros(max_sequences, dtype=torch.int32, device=self.device)
        """The last step's tokens, which the next step reads without a trip to the host."""
        self._graphs: dict[int, tuple[Tensor, Step]] = {}

    @property
    def buckets(self) -> list[int]:
        return sorted(self._graphs)

    def all2all_seconds(self) -> float:
        """Since the start: the middle layer's, times the number of layers."""
        return self._timed.seconds() * len(self._transports) if self._timed else 0.0

    def capture(self, plan: StepPlan, record: Callable[[Step], Step]) -> None:
        """Collective: keep a replayable step for this plan's row count."""
        rows = plan.rows[0]
        table, layout = pack([], rows)
        fixed = upload(table, self.device)
        self.attention.plan(layout, graph=True)
        self._graphs[rows] = fixed, record(partial(self._step, fixed, rows, plan))

    def forward(self, chunks: Sequence[Chunk], rows: int, plan: StepPlan) -> Tensor:
        """Collective. The hidden states of the chunks' rows in order, then of the padding up to `rows`."""
        table, layout = pack(chunks, rows)
        if rows:
            self.attention.plan(layout, graph=plan.graph)
        if not plan.graph:
            return self._step(upload(table, self.device), rows, plan)
        fixed, replay = self._graphs[rows]
        fixed.copy_(upload(table, self.device))
        return replay()

    def _step(self, table: Tensor, rows: int, plan: StepPlan) -> Tensor:
        return self.decoder.forward(unpack(table, rows, self.sampled), self.attention, self._transports, plan)
