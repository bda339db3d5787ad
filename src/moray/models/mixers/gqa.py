"""GQA: groups of query heads share a key and a value head."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from moray.attention.cache import AttentionSpec, Heads, LatentStep
from moray.comm.tensor_parallel import TPGroup
from moray.kernels.dense.twins import Normed
from moray.kernels.gates.ops import Gates
from moray.models.layers.linear import Linear
from moray.models.loader.parts import LayerWeights, Parts
from moray.models.mixers.base import MixerInputs, MixerTensors
from moray.quant.rows import Activations, InputFormat

QKV = "q_proj", "k_proj", "v_proj"
SCALE_ROWS = 128  # that share a scale in block FP8


@dataclass(frozen=True)
class GqaSpec:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    eps: float
    window: int | None = None
    """How many tokens a query sees, itself included; None for all."""
    chunked: bool = False
    """The window is a fixed block, and does not slide."""
    bias: bool = False
    o_proj_bias: bool = True
    """Whether `bias` covers `o_proj`, besides the queries, keys and values."""
    qk_norm: Literal["learned", "unit", "across_heads"] | None = None
    """An RMS norm on each query and key head, with learned weights or with weights of one; or one over all heads."""
    use_rope: bool = True
    partial_rotary_factor: float = 1.0
    """The share of a head, from its first column on, that RoPE rotates."""
    rope_interleave: bool = False
    """RoPE rotates neighbouring columns together, rather than a head's two halves."""
    sinks: bool = False
    """Attention sinks: each head has a learned logit that joins its softmax."""
    output_gate: bool = False
    """After each query head, `q_proj` has the logits of a sigmoid gate on that head's result."""

    @property
    def cache(self) -> AttentionSpec:
        return AttentionSpec(self.heads, self.kv_heads, self.head_dim, self.scale, (self.window,), self.chunked)

    @property
    def layer_type(self) -> str:
        if self.window is None:
            return "full_attention"
        return "chunked_attention" if self.chunked else "sliding_attention"

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.partial_rotary_factor)

    def tensors(self, hidden: int) -> MixerTensors:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        projections = {
            "q_proj": (2 * queries if self.output_gate else queries, hidden),
            "k_proj": (keys, hidden),
            "v_proj": (keys, hidden),
            "o_proj": (hidden, queries),
        }
        biased = [name for name in projections if self.bias and (name in QKV or self.o_proj_bias)]
        norms = {}
        if self.qk_norm == "learned":
            norms = {"q_norm": self.head_dim, "k_norm": self.head_dim}
        elif self.qk_norm == "across_heads":
            norms = {"q_norm": queries, "k_norm": keys}
        return MixerTensors("self_attn", projections, biased, norms, {"sinks": (self.heads,)} if self.sinks else {})

    def build(self, stored: LayerWeights, parts: Parts, index: int) -> "GroupedAttention":
        vectors = stored.vectors

        def arrange(name: str, rows: Tensor) -> Tensor:
            rows = self._of_q_proj(rows, gates=False) if name == "q_proj" and self.output_gate else rows
            rows = rows if name == "v_proj" else self._for_rope(rows)
            return parts.own_heads(rows, None if name == "q_proj" else self.kv_heads)

        def own_gates(rows: Tensor) -> Tensor:
            return parts.own_heads(self._of_q_proj(rows, gates=True))

        weight = parts.join(*(parts.matrix(stored, name).map(partial(arrange, name)) for name in QKV))
        biases = [arrange(name, bias) for name in QKV if (bias := stored.projections[name].bias) is not None]
        input_scale = parts.input_scale(stored, *QKV)
        qkv_proj = parts.linear(weight, torch.cat(biases) if biases else None, input_scale)
        gate = None
        if self.output_gate:  # a projection of its own, since attention's kernels take contiguous heads
            weight, bias = parts.matrix(stored, "q_proj").map(own_gates), stored.projections["q_proj"].bias
            gate_proj = parts.linear(weight, None if bias is None else own_gates(bias), input_scale)
            gate = OutputGate(gate_proj, Gates.of(parts.ops).by_column)

        norms, wide_norm = None, None
        if self.qk_norm == "learned":
            norms = parts.own(torch.stack([self._for_rope(vectors["q_norm"]), self._for_rope(vectors["k_norm"])]))
        elif self.qk_norm == "across_heads":
            gains = (parts.own(arrange(f"{part}_proj", vectors[f"{part}_norm"]), torch.float32) for part in "qk")
            wide_norm = NormAcrossHeads(tuple(gains), self.eps, parts.ops.deterministic)
        elif self.qk_norm == "unit":
            norms = parts.own(torch.ones(2, self.head_dim))
        sinks = parts.own(parts.own_heads(vectors["sinks"]), torch.float32) if self.sinks else None
        o_proj, kv_scales = parts.output(stored, "o_proj"), stored.kv_scales or (1.0, 1.0)
        return GroupedAttention(
            index, qkv_proj, o_proj, norms, self.eps, sinks, self.use_rope, kv_scales, wide_norm, gate
        )

    def _of_q_proj(self, rows: Tensor, *, gates: bool) -> Tensor:
        return torch.unflatten(rows, 0, (-1, 2, self.head_dim))[:, int(gates)].flatten(0, 1)

    def _for_rope(self, rows: Tensor) -> Tensor:
        """Reorder each head's rows for the kernels, which rotate column i with column i + head_dim / 2.

        Columns that RoPE leaves alone turn by an angle of zero. Queries and keys share the order, so their products
        stay the same.
        """
        order = torch.arange(self.head_dim, device=rows.device)
        if self.partial_rotary_factor < 1:
            assert not self.rope_interleave
            # Each half gets half of every piece, so that rows which share a scale stay together for the GEMM.
            later = [edge for edge in range(0, self.head_dim, SCALE_ROWS) if edge > self.rotary_dim]
            order = torch.cat([piece.view(2, -1) for piece in order.tensor_split([self.rotary_dim, *later])], 1)
        elif self.rope_interleave:
            order = order.view(-1, 2).T
        else:
            return rows
        return torch.unflatten(rows, 0, (-1, self.head_dim))[:, order.flatten()].flatten(0, 1)


class NormAcrossHeads(NamedTuple):
    """One RMS norm over all of a row's queries, and one over all of its keys, whichever TP ranks have them."""

    gains: tuple[Tensor, ...]  # float32: of this rank's queries, and of its keys
    eps: float
    deterministic: bool

    def __call__(self, qkv: Tensor, tp_group: TPGroup) -> None:
        """In place. Ranks have equally many heads and equally many copies of each, so their means can be averaged."""
        queries, keys = (len(gain) for gain in self.gains)
        parts = qkv[:, :queries], qkv[:, queries : queries + keys]
        means = torch.stack([self._mean(part.float().square()) for part in parts], 1)
        if tp_group.size > 1:
            means = reduce(torch.add, tp_group.gather(means).chunk(tp_group.size)) / tp_group.size
        factors = (means + self.eps).rsqrt().split(1, 1)
        for part, factor, gain in zip(parts, factors, self.gains, strict=True):
            part.copy_(part * factor * gain)

    def _mean(self, rows: Tensor) -> Tensor:
        """torch picks its order of summation by the number of rows, so a deterministic sum folds each row in halves."""
        if not self.deterministic:
            return rows.mean(1)
        width = rows.shape[1]
        rows = torch.nn.functional.pad(rows, (0, (1 << (width - 1).bit_length()) - width))
        while rows.shape[1] > 1:
            rows = torch.add(*rows.chunk(2, 1))
        return rows[:, 0] / width


class OutputGate(NamedTuple):
    gate_proj: Linear
    apply: Callable[[Tensor, Tensor, InputFormat], Activations]


@dataclass(frozen=True)
class GroupedAttention:
    layer: int
    qkv_proj: Linear
    o_proj: Linear
    qk_norm: Tensor | None
    eps: float
    sinks: Tensor | None
    use_rope: bool
    kv_scales: tuple[float, float]
    norm_across_heads: NormAcrossHeads | None = None
    gate: OutputGate | None = None
    takes_plain = False

    @property
    def takes(self) -> InputFormat:
        return self.qkv_proj.takes

    def __call__(self, x: Normed, step: MixerInputs) -> Tensor:
        assert not isinstance(step.attention, LatentStep)
        rows = self.qkv_proj.quantise(x.rows)
        qkv = self.qkv_proj(rows)
        if self.gate:
            logits = self.gate.gate_proj(rows)
        if self.norm_across_heads:
            self.norm_across_heads(qkv, step.tp_group)
        qkv = qkv.view(len(qkv), -1, 2 * step.rotations.shape[2])
        if self.use_rope:
            heads = Heads(self.qk_norm, self.eps, step.rotations, None, self.sinks, *self.kv_scales)
        else:
            heads = Heads(self.qk_norm, self.eps, None, step.query_scales, self.sinks, *self.kv_scales)
        attended = step.attention(self.layer, qkv, step.slot_mapping, heads).flatten(1)
        return self.o_proj(self.gate.apply(attended, logits, self.o_proj.takes) if self.gate else attended)
