"""Giving a rank that is out of its group the experts of another placement."""

from dataclasses import replace

from moray.engine.progress import Progress
from moray.models.decoder import Decoder
from moray.models.loader.build import Shard
from moray.models.loader.weights import Weights


def reassign_experts(decoder: Decoder, weights: Weights, old: Shard, new: Shard, progress: Progress) -> None:
    """Only experts that the rank lacks are read from the checkpoint. No graph survives this."""
    progress.begin("loading")
    for layer, index in enumerate(decoder.spec.moe_layers):
        moe, table = decoder.layers[index].moe, new.placement[layer]
        assert moe is not None
        held, wanted = old.placement[layer, old.rank].tolist(), table[new.rank].tolist()
        experts = moe.experts
        if len(wanted) != len(held):
            experts = new.make_experts(new.experts.in_layer(layer), len(wanted), new.device)
        for slot, expert in enumerate(wanted):
            if expert < 0 or (experts is moe.experts and held[slot] == expert):
                continue
            if expert in held:
                for target, source in zip(experts.record(slot), moe.experts.record(held.index(expert)), strict=True):
                    target.copy_(source)
            else:
                experts.load(slot, weights.expert(layer, expert))
            if experts is moe.experts:
                held[slot] = expert
        moe = replace(moe, router=moe.router.over(table), experts=experts)
        decoder.layers[index] = replace(decoder.layers[index], moe=moe)
        weights.source.release()
        progress.advance((layer + 1) / decoder.spec.num_moe_layers)
