"""Giving a rank that is out of its group the experts of another placement."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moray.engine.progress import Progress
from moray.eplb.placement import Placement
from moray.models.decoder import Decoder
from moray.models.loader.build import Shard
from moray.models.loader.weights import Weights
from moray.moe.experts.base import ExpertWeights
from moray.moe.layer import MoeLayer
from moray.quant.int4 import StoredInt4
from moray.quant.tensor import QuantTensor

READERS, COPY_THREADS = 3, 8
BATCH_BYTES = 192 << 20
"""Of experts that are read together. Each reader's batch waits on the device to be packed."""


def reassign_experts(decoder: Decoder, weights: Weights, old: Shard, new: Shard, progress: Progress) -> None:
    """Only experts that the rank lacks are read from the checkpoint. No graph survives this."""
    progress.begin("loading")
    indices = decoder.spec.moe_layers
    held, wanted = old.placement[:, old.rank].tolist(), new.placement[:, new.rank].tolist()
    lacking = [
        (layer, expert)
        for layer in range(len(indices))
        for expert in wanted[layer]
        if expert >= 0 and expert not in held[layer]
    ]
    expert_bytes = sum(part.nbytes for part in decoder.moe_layers[0].experts.record(0))
    arrivals = _read_ahead(weights, lacking, max(BATCH_BYTES // expert_bytes, 1), new.device)
    for layer, index in enumerate(indices):
        moe = decoder.layers[index].moe
        assert moe is not None
        experts, resized = moe.experts, len(wanted[layer]) != len(held[layer])
        if resized:
            _empty_cache(new.device)
            experts = new.make_experts(new.experts.in_layer(layer), len(wanted[layer]), new.device)
        changes = {
            slot: expert
            for slot, expert in enumerate(wanted[layer])
            if expert >= 0 and (resized or held[layer][slot] != expert)
        }
        moved = {
            expert: [part if resized else part.clone() for part in moe.experts.record(slot)]
            for slot, expert in enumerate(held[layer])
            if expert in changes.values()
        }
        for slot, expert in changes.items():
            if expert in moved:
                torch._foreach_copy_(experts.record(slot), moved[expert])
            else:
                experts.load(slot, next(arrivals))
        moe = replace(moe, router=moe.router.over(new.placement[layer]), experts=experts)
        decoder.layers[index] = replace(decoder.layers[index], moe=moe)
        del moved
        progress.advance((layer + 1) / len(indices))


def _empty_cache(device: torch.device) -> None:
    """New slots that were cut from the block of old ones would keep the rest of that block from the KV cache."""
    if device.type == "cuda":
        torch.cuda.empty_cache()


def routed_placement(layers: Sequence[MoeLayer], ranks: int, slots: int) -> Placement:
    """The one by which these layers' routers go, as the device has it."""
    table = np.full((len(layers), ranks * slots), -1)
    for row, layer in zip(table, layers, strict=True):
        replicas = layer.router.replicas.cpu().numpy()
        experts, copies = np.nonzero(replicas >= 0)
        row[replicas[experts, copies]] = experts
    return table.reshape(len(layers), ranks, slots)


def _read_ahead(
    weights: Weights, places: list[tuple[int, int]], batch: int, device: torch.device
) -> Iterator[ExpertWeights]:
    """The expert at each `(layer, index)`, on the device and verified. Threads read the next batches meanwhile."""
    alone = partial(torch.set_num_threads, 1) if device.type == "cuda" else None  # or each would start a team
    with ThreadPoolExecutor(COPY_THREADS, "copier", alone) as copiers, ThreadPoolExecutor(READERS, "reader") as readers:
        coming: deque[Future[list[ExpertWeights]]] = deque()
        for start in range(0, len(places), batch):
            own = replace(weights, source=weights.source.fork())
            coming.append(readers.submit(_read, own, places[start : start + batch], device, copiers))
            if len(coming) > READERS:
                yield from coming.popleft().result()
        while coming:
            yield from coming.popleft().result()


def _read(
    weights: Weights, places: list[tuple[int, int]], device: torch.device, copiers: Executor
) -> list[ExpertWeights]:
    stored = [weights.expert(*place) for place in places]
    copies = list(copiers.map(lambda expert: _copy(expert, device), stored))
    weights.source.release()
    return copies


def _copy(value: Any, device: torch.device) -> Any:
    """Of an expert or of any of its fields. It shares no memory with the checkpoint's files."""
    if isinstance(value, StoredInt4):
        value = value.to(device)
    if isinstance(value, ExpertWeights | QuantTensor):
        return replace(value, **{name: _copy(field, device) for name, field in vars(value).items()})
    if not isinstance(value, Tensor):
        return value
    if device.type == "cpu" or value.is_cuda:
        return value.clone()
    # From pageable memory, the driver would copy for one thread at a time.
    return torch.empty(value.shape, dtype=value.dtype, pin_memory=True).copy_(value).to(device, non_blocking=True)
