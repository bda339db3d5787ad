"""A step as graphs of the stretches between its all2alls, for a transport that has to wait for the host.

The host runs each layer's dispatch, experts and combine on the real rows alone. So a rank's graphs depend on no other
rank's rows, and no padding travels.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from moray.messages.plan import StepPlan
from moray.models.decoder import Decoder
from moray.moe.batch import Routes
from moray.moe.layer import Detour, Meanwhile, MoeLayer, Stages, take_turns
from moray.moe.transports.base import Transport

OnHost = Callable[[Callable[[], None]], None]
"""Has the host call a function at this point of every replay."""


class HostLane:
    """Where one micro-batch's rows pass between its graphs and the host. All layers and all graphs share it."""

    def __init__(self, decoder: Decoder, most_rows: int, on_host: OnHost) -> None:
        like, top_k = decoder.embedding, decoder.spec.routing.top_k
        self._x, self._out = (like.new_zeros(most_rows, decoder.spec.hidden) for _ in range(2))
        self._slots = like.new_zeros(most_rows, top_k, dtype=torch.int32)
        self._weights = like.new_zeros(most_rows, top_k, dtype=torch.float32)
        self._on_host = on_host

    def begin(self, plan: StepPlan, rank: int) -> None:
        """Before a replay."""
        real = plan.rows[rank]
        self._plan, self._real_out = plan, self._out[:real]
        self._real_x, self._real_routes = self._x[:real], Routes(self._slots[:real], self._weights[:real])
        self._out[real:].zero_()

    def detour(self, transport: Transport) -> Detour:
        return Detour(partial(self._stages, transport))  # type: ignore[abstract]  # nothing else of it is called

    def _stages(self, transport: Transport, layer: MoeLayer, x: Tensor, routes: Routes, meanwhile: Meanwhile) -> Stages:
        rows = len(x)
        self._x[:rows], self._slots[:rows], self._weights[:rows] = x, routes.slots, routes.weights
        self._on_host(partial(self._send, layer, transport))
        if meanwhile:
            meanwhile()
        yield
        self._on_host(self._advance)
        yield
        self._on_host(self._finish)
        return self._out[:rows]

    def _send(self, layer: MoeLayer, transport: Transport) -> None:
        self._exchange = layer.exchange(self._real_x, self._real_routes, transport, self._plan)
        self._advance()

    def _advance(self) -> None:
        next(self._exchange)

    def _finish(self) -> None:
        self._real_out.copy_(take_turns([self._exchange])[0])
