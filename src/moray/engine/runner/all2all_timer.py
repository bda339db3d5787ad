"""The time that a rank spends in all2all, measured where it passes: on the device."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from moray.messages.plan import StepPlan
from moray.moe.batch import Batch, Routes
from moray.moe.transports.base import Transport

Value = TypeVar("Value")


def _add_host_time(total: Tensor, sign: int) -> None:
    total += sign * time.monotonic_ns()


class TimedTransport(Transport):
    """Sums the spans from each send to the end of its receive. It costs four launches, so only one layer uses it."""

    def __init__(self, transport: Transport, device: torch.device) -> None:
        self._transport = transport
        self._total = torch.zeros((), dtype=torch.int64, device=device)
        self._on_host = self._total
        self._add_time: Callable[[Tensor, int], None] = _add_host_time
        if device.type == "cuda":
            from moray.kernels.clock import add_time

            self._add_time, self._on_host = add_time, torch.zeros((), dtype=torch.int64, pin_memory=True)

    def seconds(self) -> float:
        """Between steps. It does not wait for the device, so it may lag by a step or two."""
        if self._on_host is not self._total:
            self._on_host.copy_(self._total, non_blocking=True)
        return int(self._on_host) / 1e9

    def dispatch(
        self, x: Tensor, routes: Routes, plan: StepPlan, scale: Tensor | None = None
    ) -> Callable[[], tuple[Batch, Any]]:
        self._add_time(self._total, -1)
        return self._stopping(self._transport.dispatch(x, routes, plan, scale))

    def combine(self, y: Tensor, handle: Any) -> Callable[[], Tensor]:
        self._add_time(self._total, -1)
        return self._stopping(self._transport.combine(y, handle))

    def _stopping(self, receive: Callable[[], Value]) -> Callable[[], Value]:
        def timed() -> Value:
            result = receive()
            self._add_time(self._total, 1)
            return result

        return timed
