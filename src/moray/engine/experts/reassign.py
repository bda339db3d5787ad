"""Giving a rank that is out of its group the experts of another placement."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from moray.engine.experts.read_ahead import read_ahead
from moray.engine.progress import Progress
from moray.eplb.placement import Placement
from moray.models.decoder import Decoder
from moray.models.loader.build import Shard
from moray.models.loader.weights import Weights
from moray.moe.experts.base import Experts
from moray.moe.layer import MoeLayer

PACK_BYTES = 32 << 20
"""Of experts that are packed together, since the host takes longer to launch that work than the device to do it.

Packing takes up to fifteen times as much scratch memory, which `gpu_room` leaves free. A larger expert goes alone.
"""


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
    arrivals = read_ahead(weights, lacking, _slot_bytes(decoder.moe_layers[0].experts), new.device)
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
        empty = [slot for slot, expert in changes.items() if expert not in moved]
        together = max(PACK_BYTES // _slot_bytes(experts), 1)
        for start in range(0, len(empty), together):
            experts.load({slot: next(arrivals) for slot in empty[start : start + together]})
        moe = replace(moe, router=moe.router.over(new.placement[layer]), experts=experts)
        decoder.layers[index] = replace(decoder.layers[index], moe=moe)
        del moved
        progress.advance((layer + 1) / len(indices))
    _empty_cache(new.device)  # the transports allocate outside torch


def _slot_bytes(experts: Experts) -> int:
    return sum(part.nbytes for part in experts.record(0))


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
