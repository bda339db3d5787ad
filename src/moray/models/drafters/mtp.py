"""Multi-token prediction: a layer like the model's own, which its checkpoint carries along."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from moray.attention.cache import AttentionSpec, StepAttention
from moray.comm.tensor_parallel import TPGroup
from moray.errors import MorayError
from moray.models.decoder import Decoder, Rows
from moray.models.drafters.base import DraftDecoder, zero_rows
from moray.models.layers.linear import Linear
from moray.models.loader.build import Builder, Shard
from moray.models.loader.checkpoint import Checkpoint
from moray.models.loader.parts import LayerWeights
from moray.models.loader.weights import Weights
from moray.models.mixers.base import MixerInputs
from moray.models.mixers.sparse_mla import SparseMlaSpec
from moray.models.spec import ModelSpec


class MtpNames(NamedTuple):
    """In the checkpoint. `{}` stands for the number of the model's own layers."""

    layer: str
    token_norm: str
    hidden_norm: str
    merge: str
    norm: str


AFTER_THE_LAST = MtpNames(
    *(f"model.layers.{{}}{part}" for part in ("", ".enorm", ".hnorm", ".eh_proj", ".shared_head.norm"))
)
APART = MtpNames("mtp.layers.0", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
NAMES = {
    "deepseek_v3": AFTER_THE_LAST,
    "deepseek_v32": AFTER_THE_LAST,
    "glm4_moe": AFTER_THE_LAST,
    "glm4_moe_lite": AFTER_THE_LAST,
    "glm_moe_dsa": AFTER_THE_LAST,
    "qwen3_5_moe": APART,
    "qwen3_5_moe_text": APART,
    "qwen3_next": APART,
}
"""By the target's `model_type`."""


@dataclass(frozen=True)
class MtpDecoder(DraftDecoder):
    """It shares the target's embedding and LM head."""

    token_norm: Tensor
    hidden_norm: Tensor
    merge: Linear

    def _begin(self, rows: Rows, attention: StepAttention, tp_group: TPGroup) -> tuple[Tensor, MixerInputs]:
        embedded, step = super()._begin(rows, attention, tp_group)
        hidden = self._own_carried(len(embedded), tp_group)
        both = [self._normed(embedded, self.token_norm), self._normed(hidden, self.hidden_norm)]
        return self.merge(torch.cat(both, 1)), step


@dataclass(frozen=True)
class MtpWeights(Weights):
    names: MtpNames = APART

    def layer_name(self, index: int) -> str:
        return self.names.layer

    def around_the_layer(self) -> LayerWeights:
        hidden, names = self.spec.hidden, self.names
        if isinstance(self.source, Checkpoint) and not self.source.has(f"{names.hidden_norm}.weight"):
            raise MorayError(
                f"--speculative-config: mtp needs the checkpoint's prediction layer, and {self.source.folder} has no "
                f"{names.hidden_norm}.weight. Some quantised copies leave that layer out."
            )
        norms = {part: self._gain(getattr(names, part), hidden) for part in ("token_norm", "hidden_norm", "norm")}
        return LayerWeights({"merge": self._projection(names.merge, (hidden, 2 * hidden), False)}, norms)


class StoredMtp:
    """Of several prediction layers, the first serves every pass."""

    def __init__(self, target: ModelSpec) -> None:
        if target.model_type not in NAMES:
            raise MorayError(
                f"--speculative-config: mtp is not supported with model_type {target.model_type!r}. "
                f"These model types are: {', '.join(NAMES)}"
            )
        self._names = MtpNames._make(name.format(target.num_layers) for name in NAMES[target.model_type])
        self._place = target.num_moe_layers
        mixer = next(mixer for mixer in reversed(target.mixers) if isinstance(mixer.cache, AttentionSpec))
        if isinstance(mixer, SparseMlaSpec):  # it has an indexer, even if the last layer has none
            mixer = replace(mixer, own_indexer=0)
        scheme = target.quantization.declared(f"{self._names.layer}.mlp.experts.0.gate_proj")
        experts = replace(target.experts.with_scheme(scheme), other_layers=())
        self.spec = replace(target, mixers=(mixer,), dense_layers=frozenset(), experts=experts)

    def weights(self, target: Weights) -> MtpWeights:
        return MtpWeights(target.source, self.spec, target.family, target.wire_format, target.fp8_cache, self._names)

    def shard(self, target: Shard) -> Shard:
        return replace(target, placement=target.placement[self._place :], experts=target.experts.in_layer(self._place))

    def check(self, target: Weights) -> None:
        assert isinstance(target.source, Checkpoint)
        weights = replace(self.weights(target), source=Checkpoint(target.source.folder))  # the headers, without the pin
        weights.around_the_layer()
        weights.layer(0)
        weights.router(0)
        for index in range(self.spec.routing.experts):
            weights.expert(0, index)

    def load(self, target: Decoder, weights: Weights, shard: Shard, rows: int) -> DraftDecoder:
        own = self.weights(weights)
        build, stored = Builder(own, self.shard(shard), target.ops), own.around_the_layer()
        parts = build.parts
        gains = {name: build.gain(vector) for name, vector in stored.vectors.items()}
        merge = parts.linear(parts.matrix(stored, "merge"), None, parts.input_scale(stored, "merge"))
        return MtpDecoder(
            spec=self.spec,
            ops=target.ops,
            embedding=target.embedding,
            frequencies=target.frequencies,
            layers=[build.layer(0)],
            head=target.head,
            carried=(carried := zero_rows(target, rows)),
            given=carried,
            vocabulary=None,
            merge=merge,
            **gains,
        )
