"""The forward pass that all families share."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moray.attention.cache import StepAttention
from moray.attention.state import StepStates
from moray.comm.tensor_parallel import TPGroup
from moray.kernels.dense.twins import Delta, Normed
from moray.kernels.ops import Ops, known_tokens
from moray.kernels.profiling import profile_range, profile_stages
from moray.kernels.side_stream import is_capturing, side_by_side
from moray.kernels.streams.twins import StreamOps, Streams, StreamWeights
from moray.messages.plan import StepPlan
from moray.models.layers.linear import Linear, Mlp
from moray.models.mixers.base import PLAIN, WHOLE, Mixer, MixerInputs
from moray.models.spec import ModelSpec
from moray.moe.layer import MoeLayer, take_turns
from moray.moe.transports.base import Transport
from moray.moe.transports.local import Local
from moray.quant.matrix import BlockMatrix
from moray.quant.rows import InputFormat

SIDE_ROWS = 128
"""The most in a step in which DeepSeek-V4's shared expert runs beside its routed ones. More are unmeasured."""

AddAndNorm = Callable[[Delta, Tensor, StreamWeights | None, InputFormat, bool], Normed]
"""Adds a block's result to one step's residual, and gives the next block's input, as `Ops.add_rms_norm_to` does."""


class Rows(NamedTuple):
    """One step's input for a whole TP group, as int32 on the device."""

    tokens: Tensor  # one that is still on the device stands as -1 - (its row in `sampled`)
    sampled: Tensor  # the last step's tokens, which only the leader has
    positions: Tensor
    slot_mapping: Tensor  # page * PAGE_SIZE + offset
    real: Tensor  # a scalar: this rank's share of the rows is padding from here on
    states: StepStates | None = None


class ForwardContext(NamedTuple):
    """What a forward pass uses besides the weights."""

    attention: StepAttention
    transports: Sequence[Transport]  # one for each layer
    tp_group: TPGroup


class SharedGate(NamedTuple):
    """Scales each row of the shared expert's result by the sigmoid of its input times `weight`."""

    weight: Tensor
    apply: Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Layer:
    mixer_norm: Tensor
    mixer: Mixer
    mlp_norm: Tensor
    moe: MoeLayer | None
    mlp: Mlp | None
    """This rank's part of the shared expert, or of the dense block in a layer without routed experts."""
    shared_gate: SharedGate | None = None
    mixer_gates: StreamWeights | None = None
    mlp_gates: StreamWeights | None = None
    """These two are for a model with several residual streams."""


@dataclass(frozen=True)
class Decoder:
    spec: ModelSpec
    ops: Ops
    embedding: Tensor
    """Here and in `head`, the ranks of a TP group each have an equal run of the vocabulary, padded at its end."""
    frequencies: Tensor
    layers: list[Layer]
    norm: Tensor
    head: Linear

    @property
    def moe_layers(self) -> list[MoeLayer]:
        """In the order of a placement's layers."""
        return [layer.moe for layer in self.layers if layer.moe]

    @property
    def width(self) -> int:
        """Of a row of the result of `stages`, which `logits` takes."""
        return self.spec.hidden

    def stages(self, rows: Rows, context: ForwardContext, plan: StepPlan) -> Generator[None, None, Tensor]:
        """Pauses whenever tokens are on their way to or from the experts, and ends with each row's hidden state.

        Each rank of a TP group keeps the residual of its share of the rows, so a token is dispatched once.
        """
        spec = self.spec
        attention, transports, tp_group = context
        if not len(rows.tokens):  # only the other ranks' tokens to serve
            nothing = self.embedding[:0]
            for index, (layer, transport) in enumerate(zip(self.layers, transports, strict=True)):
                if layer.moe:
                    serving = layer.moe.stages(nothing, rows.real, transport, plan)
                    yield from profile_stages(f"layer {index} moe", serving)
            return nothing

        def norm(
            delta: Delta, weight: Tensor, gates: StreamWeights | None, to: InputFormat = PLAIN, keep_plain: bool = False
        ) -> Normed:
            """The ranks of a TP group gather plain rows, so then the projection quantises them."""
            to = to if tp_group.size == 1 else PLAIN
            return add_and_norm(delta, weight, gates, to, keep_plain)

        ids = None
        if spec.table_layers:  # every rank's router needs the ids of its own rows
            if tp_group.size > 1:
                rows = rows._replace(tokens=tp_group.broadcast(known_tokens(rows.tokens, rows.sampled)))
            ids = self.ops.token_ids(rows.tokens.chunk(tp_group.size)[tp_group.index], rows.sampled, spec.vocab)
        embedded, step = self._begin(rows, attention, tp_group)
        add_and_norm = self._residual(embedded)
        del embedded
        delta: Delta = None  # the last block's output, which the next norm adds to the residual
        for index, (layer, transport) in enumerate(zip(self.layers, transports, strict=True)):
            with profile_range(f"layer {index} attention"):
                x = norm(delta, layer.mixer_norm, layer.mixer_gates, layer.mixer.takes, layer.mixer.takes_plain)
                delta = self._own_rows(tp_group, layer.mixer(_all_rows(tp_group, x), step))
                takes = layer.mlp.takes if layer.mlp else PLAIN
                normed = norm(delta, layer.mlp_norm, layer.mlp_gates, takes, bool(layer.moe))
            del x, delta
            if layer.moe:
                moe = self._moe_stages(layer, normed, rows.real, ids, transport, tp_group, plan)
                delta = yield from profile_stages(f"layer {index} moe", moe)
            else:
                assert layer.mlp
                with profile_range(f"layer {index} mlp"):
                    delta = self._own_rows(tp_group, layer.mlp(_all_rows(tp_group, normed).rows))
        hidden = norm(delta, self.norm, None).plain
        assert hidden is not None
        return tp_group.gather(hidden)

    def logits(self, hidden: Tensor, tp_group: TPGroup = WHOLE, out: Tensor | None = None) -> Tensor:
        """Collective in the TP group, all of whose ranks give the same rows."""
        if tp_group.size == 1:
            logits = self.head(hidden, out)
        else:
            parts = tp_group.gather(self.head(hidden)).chunk(tp_group.size)
            widths = np.diff(np.minimum(np.arange(len(parts) + 1) * parts[0].shape[1], self.spec.vocab))
            logits = torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1, out=out)
        return logits if self.spec.logit_divisor == 1 else logits.div_(self.spec.logit_divisor)

    def _begin(self, rows: Rows, attention: StepAttention, tp_group: TPGroup) -> tuple[Tensor, MixerInputs]:
        """The embeddings of this rank's rows, and what the mixers need of all the rows."""
        spec, tokens = self.spec, rows.tokens
        if tp_group.size > 1:
            tokens = tp_group.broadcast(known_tokens(tokens, rows.sampled))
        first = tp_group.index * len(self.embedding)
        embedded, rotations = self.ops.embed(
            tokens, rows.sampled, self.embedding, first, rows.positions, self.frequencies, spec.rope.gain
        )
        if spec.partial_rotary_factor < 1 and spec.rope.gain != 1:  # YaRN's gain is for the rotated columns alone
            rotations[:, 0, spec.rotary_dim // 2 :].fill_(1)
        residual = tp_group.sum_own_rows(embedded)
        if spec.embedding_scale != 1:
            residual *= spec.embedding_scale
        scales = None
        if growth := spec.query_growth:
            scales = 1 + growth.rate * ((rows.positions[:, None, None] + 1) // growth.tokens).log1p()
        return residual, MixerInputs(rotations, rows.slot_mapping, attention, scales, rows.states, tp_group)

    def _residual(self, rows: Tensor) -> AddAndNorm:
        spec, add = self.spec, self.ops.add_rms_norm_to
        return lambda delta, gain, _, to, keep_plain: add(
            rows, delta, gain, spec.eps, spec.residual_scale, to, keep_plain
        )

    def _own_rows(self, tp_group: TPGroup, partial_sums: Tensor) -> Tensor:
        return tp_group.sum_own_rows(partial_sums, ordered=self.ops.deterministic)

    def _moe_stages(
        self, layer: Layer, normed: Normed, real: Tensor, ids: Tensor | None, transport: Transport, tp_group: TPGroup,
        plan: StepPlan,
    ) -> Generator[None, None, Delta]:  # fmt: skip
        """The routed experts' results, and the shared expert's, which runs while the tokens travel."""
        plain = normed.plain
        assert layer.moe and plain is not None
        shared: list[Tensor] = []

        def run_shared() -> None:
            if layer.mlp:
                with profile_range("shared expert"):
                    result = self._own_rows(tp_group, layer.mlp(_all_rows(tp_group, normed).rows))
                    gate = layer.shared_gate
                    shared.append(gate.apply(result, plain, gate.weight) if gate else result)

        routed = yield from layer.moe.stages(plain, real, transport, plan, run_shared, ids)
        return (routed, shared[0]) if shared else routed


@dataclass(frozen=True)
class StreamDecoder(Decoder):
    """With several residual streams, which all begin as the embedding."""

    streams: StreamOps
    norm_gates: StreamWeights

    def _residual(self, rows: Tensor) -> AddAndNorm:
        ops, last, streams = self.streams, self.norm_gates, self._spread(rows)
        return lambda delta, gain, gates, to, keep_plain: ops(streams, delta, gates or last, gain, to, keep_plain)

    def _spread(self, rows: Tensor) -> Streams:
        return Streams(torch.stack([rows] * self.streams.spec.count, 1))

    def _moe_stages(
        self, layer: Layer, normed: Normed, real: Tensor, ids: Tensor | None, transport: Transport, tp_group: TPGroup,
        plan: StepPlan,
    ) -> Generator[None, None, Delta]:  # fmt: skip
        """In a group of one no tokens travel, so a graph runs the shared expert beside the router and the others."""
        plain, moe, mlp = normed.plain, layer.moe, layer.mlp
        assert moe and plain is not None
        alone = isinstance(transport, Local) and tp_group.size == 1
        if not (alone and len(plain) <= SIDE_ROWS and is_capturing(plain.device) and _suits_side_stream(layer)):
            return (yield from super()._moe_stages(layer, normed, real, ids, transport, tp_group, plan))
        assert mlp
        routing = moe.stages(plain, real, transport, plan, ids=ids)
        shared, routed = side_by_side(lambda: mlp(normed.rows), lambda: take_turns([routing])[0], plain.device)
        return routed, shared


def _suits_side_stream(layer: Layer) -> bool:
    """Its shared expert has no gate, and takes the tiled kernel and never cuBLAS."""
    if layer.mlp is None or layer.shared_gate:
        return False
    return isinstance(layer.mlp.gate_up.weight, BlockMatrix) and isinstance(layer.mlp.down.weight, BlockMatrix)


def _all_rows(tp_group: TPGroup, x: Normed) -> Normed:
    """For a block whose weights the TP group splits."""
    if tp_group.size == 1:
        return x
    assert x.plain is not None
    plain = tp_group.gather(x.plain)
    return Normed(plain, plain)
