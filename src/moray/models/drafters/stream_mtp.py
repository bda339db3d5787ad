"""DeepSeek-V4's multi-token prediction. Its layer takes the target's residual streams, each by itself."""

from dataclasses import dataclass, fields, replace

from torch import Tensor

from moray.attention.cache import StepAttention
from moray.comm.tensor_parallel import TPGroup
from moray.errors import MorayError
from moray.kernels.dense.twins import Delta, Normed
from moray.kernels.streams.twins import Streams, StreamWeights
from moray.messages.plan import StepPlan
from moray.models.decoder import AddAndNorm, Decoder, ForwardContext, Rows, StreamDecoder
from moray.models.drafters.base import DraftDecoder, Pass, zero_rows
from moray.models.drafters.mtp import MtpNames, MtpWeights, StoredMtp
from moray.models.layers.linear import Linear
from moray.models.layers.streams import StoredGates, own_gates, read_gates
from moray.models.loader.build import Builder, Shard
from moray.models.loader.checkpoint import Checkpoint
from moray.models.loader.parts import LayerWeights
from moray.models.loader.weights import Weights
from moray.models.mixers.base import PLAIN, WHOLE, MixerInputs
from moray.models.mixers.compressed import CompressedSpec
from moray.models.spec import ModelSpec
from moray.quant.rows import InputFormat

LAYER = "model.mtp.0"
NAMES = MtpNames(LAYER, *(f"{LAYER}.{part}" for part in ("enorm", "hnorm", "", "norm")))


@dataclass(frozen=True)
class StreamKeeper(StreamDecoder):
    """A row's result is its streams, side by side. Reading them and the final norm are left to `logits`."""

    @property
    def width(self) -> int:
        return self.streams.spec.count * self.spec.hidden

    def stages(self, rows: Rows, context: ForwardContext, plan: StepPlan) -> Pass:
        streams = yield from super().stages(rows, context, plan)
        return streams.view(len(streams), self.width)

    def logits(self, hidden: Tensor, tp_group: TPGroup = WHOLE, out: Tensor | None = None) -> Tensor:
        streams = Streams(hidden.contiguous().view(len(hidden), self.streams.spec.count, self.spec.hidden))
        normed = self.streams(streams, None, self.norm_gates, self.norm, PLAIN, False).plain
        assert normed is not None
        return super().logits(normed, tp_group, out)

    def _residual(self, rows: Tensor) -> AddAndNorm:
        streams = self._spread(rows)

        def add(delta: Delta, gain: Tensor, gates: StreamWeights | None, to: InputFormat, keep_plain: bool) -> Normed:
            normed = self.streams(streams, delta, gates or self.norm_gates, gain, to, keep_plain)
            return normed if gates else Normed(streams.values.flatten(1), streams.values.flatten(1))

        return add


@dataclass(frozen=True)
class StreamMtpDecoder(DraftDecoder, StreamKeeper):
    """It shares the target's embedding and LM head."""

    token_norm: Tensor
    hidden_norm: Tensor
    e_proj: Linear
    h_proj: Linear

    def tap(self, target: Decoder) -> Decoder:
        return StreamKeeper(*(getattr(target, field.name) for field in fields(StreamDecoder)))

    def _begin(self, rows: Rows, attention: StepAttention, tp_group: TPGroup) -> tuple[Tensor, MixerInputs]:
        embedded, step = super()._begin(rows, attention, tp_group)
        count, hidden = embedded.shape
        streams = self.h_proj(self._normed(self._own_carried(count, tp_group).view(-1, hidden), self.hidden_norm))
        return streams.view(count, -1, hidden) + self.e_proj(self._normed(embedded, self.token_norm))[:, None], step

    def _spread(self, rows: Tensor) -> Streams:
        return Streams(rows)


@dataclass(frozen=True)
class StreamMtpWeights(MtpWeights):
    def around_the_layer(self) -> LayerWeights:
        hidden = self.spec.hidden
        if isinstance(self.source, Checkpoint) and not self.source.has(f"{NAMES.hidden_norm}.weight"):
            raise MorayError(
                f"--speculative-config: mtp needs the checkpoint's prediction layer, and {self.source.folder} has no "
                "mtp.0.hnorm.weight. The method ngram needs none."
            )
        projections = {
            name: self._projection(f"{LAYER}.{name}", (hidden, hidden), False) for name in ("e_proj", "h_proj")
        }
        norms = {part: self._gain(getattr(NAMES, part), hidden) for part in ("token_norm", "hidden_norm", "norm")}
        return LayerWeights(projections, norms)

    def norm_gates(self) -> StoredGates:
        assert self.spec.streams
        return read_gates(self.source, f"{LAYER}.hc_head_", self.spec.streams, self.spec.hidden, writes=False)


class StoredStreamMtp(StoredMtp):
    """Its layer has only a window. Its keys lie under the target's lasting page table, as any draft model's do."""

    def __init__(self, target: ModelSpec) -> None:
        mixer, self._place = target.mixers[-1], target.num_moe_layers
        assert isinstance(mixer, CompressedSpec)
        mixer = replace(mixer, ratio=0, rope=target.ropes[1], rope_table=1, lasting_window=True)
        scheme = target.quantization.declared(f"{LAYER}.mlp.experts.0.gate_proj")
        experts = replace(target.experts.with_scheme(scheme), other_layers=())
        self.spec = replace(target, mixers=(mixer,), table_layers=frozenset(), experts=experts)

    def weights(self, target: Weights) -> StreamMtpWeights:
        return StreamMtpWeights(target.source, self.spec, target.family, target.wire_format, target.fp8_cache, NAMES)

    def check(self, target: Weights) -> None:
        assert isinstance(target.source, Checkpoint)
        weights = replace(self.weights(target), source=Checkpoint(target.source.folder, rename=target.family.rename))
        weights.around_the_layer()
        weights.norm_gates()
        weights.read_layers()

    def load(self, target: Decoder, weights: Weights, shard: Shard, rows: int) -> DraftDecoder:
        assert isinstance(target, StreamDecoder)
        own = self.weights(weights)
        build, stored = Builder(own, self.shard(shard), target.ops), own.around_the_layer()
        gains = {name: build.gain(vector) for name, vector in stored.vectors.items()}
        e_proj, h_proj = (build.parts.linear(build.parts.matrix(stored, name)) for name in stored.projections)
        return StreamMtpDecoder(
            spec=self.spec,
            ops=target.ops,
            embedding=target.embedding,
            frequencies=target.frequencies,
            streams=target.streams,
            norm_gates=own_gates(own.norm_gates(), target.streams, shard.device),
            layers=[build.layer(0)],
            head=target.head,
            carried=(carried := zero_rows(target, rows, target.streams.spec.count)),
            given=carried,
            vocabulary=None,
            e_proj=e_proj,
            h_proj=h_proj,
            **gains,
        )
