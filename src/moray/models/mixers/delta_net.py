"""The gated delta net: a short causal convolution, then a matrix a head that decays and learns each key's value."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from moray.attention.state import StateSpec
from moray.kernels.dense.twins import Normed
from moray.kernels.gdn import twins
from moray.kernels.gdn.operands import DeltaStates, DeltaWeights, DeltaWork
from moray.kernels.ops import Ops
from moray.models.layers.linear import Linear
from moray.models.loader.parts import LayerWeights, Parts
from moray.models.mixers.base import MixerInputs, MixerTensors
from moray.quant.rows import Activations, InputFormat

DeltaKernel = Callable[[Tensor, Tensor, DeltaWeights, DeltaStates, DeltaWork, InputFormat], Activations]


@dataclass(frozen=True)
class DeltaNetSpec:
    cache: StateSpec
    eps: float
    by_key_head: bool = False
    """Qwen3-Next's two input projections hold each key head's rows together. Otherwise there are four, by role."""
    layer_type = "linear_attention"
    rotary_dim = 0

    def tensors(self, hidden: int) -> MixerTensors:
        sizes = self.cache
        heads, values = sizes.value_heads, sizes.value_heads * sizes.value_dim
        if self.by_key_head:
            rows = {"in_proj_qkvz": sizes.channels + values, "in_proj_ba": 2 * heads}
        else:
            rows = {"in_proj_qkv": sizes.channels, "in_proj_z": values, "in_proj_b": heads, "in_proj_a": heads}
        projections = {name: (count, hidden) for name, count in rows.items()} | {"out_proj": (hidden, values)}
        others = {
            "conv1d.weight": (sizes.channels, 1, sizes.taps),
            "A_log": (heads,),
            "dt_bias": (heads,),
            "norm.weight": (sizes.value_dim,),  # a plain gain, unlike the family's other norms
        }
        return MixerTensors("linear_attn", projections, others=others)

    def build(self, stored: LayerWeights, parts: Parts, index: int) -> "GatedDeltaNet":
        sizes, vectors = self.cache, stored.vectors
        heads, keys, values = sizes.value_heads, sizes.key_heads * sizes.key_dim, sizes.value_heads * sizes.value_dim

        def own_rows(rows: Tensor, roles: list[int], groups: int = 1) -> Tensor:
            """This rank's heads of each role in turn. Each of `groups` equal runs of rows has a share of every role."""
            by_role = torch.unflatten(rows, 0, (groups, -1)).tensor_split(
                [sum(roles[:count]) // groups for count in range(1, len(roles))], 1
            )
            return torch.cat([parts.own_heads(role.flatten(0, 1)) for role in by_role])

        def linear(names: tuple[str, ...], roles: list[int]) -> Linear:
            whole = parts.join(*(parts.matrix(stored, name) for name in names))
            weight = whole.map(lambda rows: own_rows(rows, roles, sizes.key_heads if self.by_key_head else 1))
            return parts.linear(weight, None, parts.input_scale(stored, *names))

        def wide(tensor: Tensor) -> Tensor:
            return parts.own(tensor, torch.float32)

        weights = DeltaWeights(
            conv=wide(own_rows(vectors["conv1d.weight"][:, 0], [keys, keys, values]).T),
            rates=wide(-parts.own_heads(vectors["A_log"].float().exp())),
            dt_bias=wide(parts.own_heads(vectors["dt_bias"])),
            gain=wide(vectors["norm.weight"]),
            eps=self.eps,
        )
        qkvz = linear(
            ("in_proj_qkvz",) if self.by_key_head else ("in_proj_qkv", "in_proj_z"), [keys, keys, values, values]
        )
        ba = linear(("in_proj_ba",) if self.by_key_head else ("in_proj_b", "in_proj_a"), [heads, heads])
        return GatedDeltaNet(index, qkvz, ba, weights, _kernel(parts.ops), parts.output(stored, "out_proj"))


def _kernel(ops: Ops) -> DeltaKernel:
    if not ops.fused:
        return twins.gated_delta_net
    from moray.kernels.gdn.fused import gated_delta_net

    return gated_delta_net


@dataclass(frozen=True)
class GatedDeltaNet:
    layer: int
    in_proj_qkvz: Linear
    in_proj_ba: Linear  # apart from the other, since checkpoints leave it unquantised
    weights: DeltaWeights
    kernel: DeltaKernel
    out_proj: Linear
    takes_plain = True

    @property
    def takes(self) -> InputFormat:
        return self.in_proj_qkvz.takes

    def __call__(self, x: Normed, step: MixerInputs) -> Tensor:
        assert step.states and x.plain is not None
        ba, qkvz = self.in_proj_ba(x.plain), self.in_proj_qkvz(x.rows)
        states, work = step.states.layers[self.layer], step.states.work
        return self.out_proj(self.kernel(qkvz, ba, self.weights, states, work, self.out_proj.takes))
