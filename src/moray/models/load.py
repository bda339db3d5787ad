"""From a folder to one rank's decoder."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from pydantic import ValidationError
from torch import Tensor

from moray.eplb.placement import Placement
from moray.errors import MorayError
from moray.hub import read_json
from moray.kernels.ops import Ops
from moray.models import gpt_oss, granite, qwen3
from moray.models.checkpoint import Checkpoint, DummyCheckpoint
from moray.models.decoder import Decoder, Layer, Linear
from moray.models.family import Family
from moray.models.spec import ModelSpec, read_config, token_ids
from moray.models.weights import Projection, Weights
from moray.moe.experts.base import Experts, ExpertSpec
from moray.moe.layer import MoeLayer
from moray.moe.routing import Router

FAMILIES: dict[str, Family] = {"granitemoe": granite.FAMILY, "gpt_oss": gpt_oss.FAMILY, "qwen3_moe": qwen3.FAMILY}


def read_spec(folder: Path) -> ModelSpec:
    values = read_config(folder)
    family = FAMILIES.get(str(values.get("model_type")))
    named = values.get("architectures")
    if family is None or (named and named != [family.architecture]):
        known = ", ".join(family.architecture for family in FAMILIES.values())
        raise MorayError(f"the architecture {named or values.get('model_type')} is not supported. These are: {known}")
    try:
        spec = family.spec(values)
    except ValidationError as error:
        problems = "; ".join(f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors())
        raise MorayError(f"{folder / 'config.json'} is invalid or not supported: {problems}") from None
    generation = folder / "generation_config.json"
    ends = spec.eos_ids | token_ids(read_json(generation).get("eos_token_id") if generation.exists() else None)
    return replace(spec, eos_ids=frozenset(token for token in ends if 0 <= token < spec.vocab))


def open_weights(folder: Path, spec: ModelSpec, *, dummy_seed: int | None = None) -> Weights:
    source = Checkpoint(folder) if dummy_seed is None else DummyCheckpoint(dummy_seed)
    return Weights(source, spec, FAMILIES[spec.model_type])


@dataclass(frozen=True)
class Shard:
    """The part of a model that one rank holds, and the form in which it holds it."""

    placement: Placement
    rank: int
    device: torch.device
    experts: ExpertSpec
    make_experts: Callable[[ExpertSpec, int, torch.device], Experts]
    max_length: int


def load_decoder(weights: Weights, shard: Shard, progress: Callable[[float], None]) -> Decoder:
    spec, dtype = weights.spec, shard.experts.dtype

    def own(tensor: Tensor) -> Tensor:
        """A copy, so that nothing keeps the files mapped."""
        return tensor.to(shard.device, dtype, copy=True)

    def linear(*parts: Projection) -> Linear:
        weight = torch.cat([part.weight.to(shard.device).dequantise(dtype) for part in parts])
        biases = [own(part.bias) for part in parts if part.bias is not None]
        return Linear(weight, torch.cat(biases) if biases else None)

    def moe(layer: int) -> MoeLayer:
        table = shard.placement[layer]
        experts = shard.make_experts(shard.experts, table.shape[1], shard.device)
        for slot, expert in enumerate(table[shard.rank].tolist()):
            if expert >= 0:
                experts.load(slot, weights.expert(layer, expert))
        weight, bias = weights.router(layer)
        return MoeLayer(Router(spec.routing, own(weight), None if bias is None else own(bias), table), experts)

    layers = []
    for index in range(spec.layers):
        stored = weights.layer(index)
        layer = Layer(
            attention_norm=own(stored.attention_norm),
            qkv=linear(*stored.qkv),
            head_norms=own(torch.stack(stored.head_norms)) if stored.head_norms else None,
            sinks=None if stored.sinks is None else stored.sinks.to(shard.device, torch.float32, copy=True),
            output=linear(stored.output),
            moe_norm=own(stored.moe_norm),
            moe=moe(index),
        )
        layers.append(layer)
        progress(len(layers) / (spec.layers + 1))
    ends = weights.ends()
    embedding = own(ends.embedding)
    head = Linear(embedding if ends.head is None else own(ends.head))
    rotations = spec.rope.table(shard.max_length, spec.attention.head_dim).to(shard.device)
    progress(1.0)
    return Decoder(spec, Ops.on(shard.device), embedding, rotations, layers, own(ends.norm), head)
