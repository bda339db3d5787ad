"""Experts from the checkpoint to the device, while streams wait for them.

The caller packs one expert while threads copy and verify the next. Packing is hundreds of short calls into torch, and
each would queue for the GIL behind a thread that did likewise. So the threads make only a few long calls.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moray.models.loader.weights import Weights
from moray.moe.experts.base import ExpertWeights
from moray.quant.int4 import StoredInt4
from moray.quant.tensor import QuantTensor

BATCH_BYTES = 32 << 20
"""Of experts that one thread reads together."""
AHEAD_BYTES = 384 << 20
"""Of host memory for the batches under way, unless two batches take more."""
MOST_READERS = 8


class _Batch(NamedTuple):
    experts: list[ExpertWeights]
    """In host memory of their own."""
    filled: Future[None]

    def upload(self, device: torch.device) -> Iterator[ExpertWeights]:
        self.filled.result()
        return (_upload(expert, device) for expert in self.experts)


def read_ahead(
    weights: Weights, places: list[tuple[int, int]], expert_bytes: int, device: torch.device
) -> Iterator[ExpertWeights]:
    """The expert at each `(layer, index)`, on the device and verified."""
    size = max(BATCH_BYTES // expert_bytes, 1)
    threads = min(max(AHEAD_BYTES // (size * expert_bytes), 2), MOST_READERS)
    cuda = device.type == "cuda"
    alone = partial(torch.set_num_threads, 1) if cuda else None  # or each would start a team
    with ThreadPoolExecutor(threads, "reader", alone) as readers:
        coming: deque[_Batch] = deque()
        for number, start in enumerate(range(0, len(places), size), 1):
            coming.append(_begin(weights, places[start : start + size], readers, pinned=cuda))
            if number % threads == 0:  # opening a file takes as long as packing a small expert
                weights.source.release()
            if len(coming) == threads:
                yield from coming.popleft().upload(device)
        weights.source.release()
        while coming:
            yield from coming.popleft().upload(device)


def _begin(weights: Weights, places: list[tuple[int, int]], readers: ThreadPoolExecutor, *, pinned: bool) -> _Batch:
    stored: list[Tensor] = []
    copies: list[Tensor] = []

    def make_room(tensor: Tensor) -> Tensor:
        stored.append(tensor)
        copies.append(torch.empty_like(tensor, pin_memory=pinned))
        return copies[-1]

    experts = [_map_tensors(make_room, weights.expert(*place)) for place in places]
    return _Batch(experts, readers.submit(_fill, copies, stored, weights.source.take_check()))


@torch.inference_mode()
def _fill(copies: list[Tensor], stored: list[Tensor], check: Callable[[], None]) -> None:
    torch._foreach_copy_(copies, stored)
    check()


def _map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Of an expert or of any of its fields."""
    if isinstance(value, ExpertWeights | QuantTensor):
        return replace(value, **{name: _map_tensors(change, field) for name, field in vars(value).items()})
    return change(value) if isinstance(value, Tensor) else value


def _upload(expert: ExpertWeights, device: torch.device) -> ExpertWeights:
    def field(value: Any) -> Any:
        if isinstance(value, StoredInt4):  # it checks its values on the host
            return value.to(device)
        return _map_tensors(lambda tensor: tensor.to(device, non_blocking=True), value)

    return replace(expert, **{name: field(value) for name, value in vars(expert).items()})
