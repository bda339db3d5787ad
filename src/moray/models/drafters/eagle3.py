"""EAGLE-3: one dense layer from a checkpoint of its own, which reads the target's residual at several depths."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import torch
from pydantic import AliasChoices, AliasPath, Field, NonNegativeInt, PositiveInt, ValidationError
from torch import Tensor

from moray.comm.tensor_parallel import TPGroup
from moray.config.engine import EngineConfig
from moray.errors import MorayError
from moray.hub import fetch, read_json
from moray.kernels.dense.twins import Delta, Normed
from moray.messages.plan import StepPlan
from moray.models.decoder import Decoder, ForwardContext, Layer, Rows
from moray.models.drafters.base import DraftDecoder, Pass, zero_rows
from moray.models.layers.linear import Linear
from moray.models.loader.build import Builder, Shard
from moray.models.loader.checkpoint import Checkpoint, Source
from moray.models.loader.parts import LayerWeights, Projection
from moray.models.loader.weights import Weights
from moray.models.mixers.base import WHOLE
from moray.models.spec import PARTIAL_ROTARY_FACTOR, HubConfig, ModelSpec
from moray.quant.rows import InputFormat
from moray.quant.tensor import QuantTensor

TAPS = "eagle_aux_hidden_state_layer_ids"
UNUSED_TENSORS = ("t2d", "d2t", "verifier_")


class Eagle3Config(HubConfig):
    """The `speculators` package keeps the layer's keys under `transformer_layer_config`, and others at the top."""

    model_type: Literal["llama", "qwen3"]
    num_hidden_layers: Literal[1]
    num_experts_per_tok: PositiveInt = 1
    intermediate_size: PositiveInt
    hidden_act: Literal["silu"] = "silu"
    mlp_bias: Literal[False] = False
    quantization_config: None = None
    partial_rotary_factor: Literal[1] | None = Field(None, validation_alias=PARTIAL_ROTARY_FACTOR)
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    sliding_window: PositiveInt | None = None
    draft_vocab_size: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    taps: list[NonNegativeInt] | None = Field(
        None, validation_alias=AliasChoices(TAPS, AliasPath("eagle_config", TAPS))
    )
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False


@dataclass(frozen=True)
class Eagle3Decoder(DraftDecoder):
    """Its result has the last norm only with `norm_output`. Each TP rank has the whole LM head, which is small."""

    config: Eagle3Config
    taps: list[int]
    """The target's layers whose inputs it reads."""
    tapped: Tensor
    """Those inputs side by side, for this TP rank's rows of the target's last step."""
    tap_norms: list[Tensor]
    """None, one over all taps, or one for each."""
    fc: Linear
    hidden_norm: Tensor

    def tap(self, target: Decoder) -> Decoder:
        """Each layer's first norm leaves that layer's input in the residual."""
        norm, gains = target.ops.add_rms_norm_to, [target.layers[index].mixer_norm for index in self.taps]
        taps = list(zip(gains, self.tapped.chunk(len(gains), 1), strict=True))

        def norm_and_keep(
            residual: Tensor, delta: Delta, weight: Tensor, eps: float, scale: float, to: InputFormat,
            keep_plain: bool, tap: Tensor | None = None,
        ) -> Normed:  # fmt: skip
            wanted = [columns for gain, columns in taps if gain is weight]
            normed = norm(residual, delta, weight, eps, scale, to, keep_plain, wanted[0] if wanted else tap)
            for columns in wanted[1:]:  # a checkpoint may name a layer twice
                columns[: len(residual)] = residual
            return normed

        return replace(target, ops=replace(target.ops, add_rms_norm_to=norm_and_keep))

    def of_target(self, hidden: Tensor, tp_group: TPGroup) -> Tensor:
        return tp_group.gather(self.tapped[: len(hidden) // tp_group.size])

    def receive(self, rows: int, tp_group: TPGroup) -> None:
        tapped = self.given[:rows].chunk(tp_group.size)[tp_group.index]
        if self.tap_norms:
            pairs = zip(tapped.chunk(len(self.tap_norms), 1), self.tap_norms, strict=True)
            tapped = torch.cat([self._normed(part.contiguous(), gain) for part, gain in pairs], 1)
        if tp_group.size == 1:
            self.fc(tapped, self.carried[:rows])
        else:
            self.carried[:rows] = tp_group.gather(self.fc(tapped))

    def stages(self, rows: Rows, context: ForwardContext, plan: StepPlan) -> Pass:
        yield from ()  # no token travels
        if not len(rows.tokens):
            return self.embedding[:0]
        (layer,), tp_group = self.layers, context.tp_group
        assert layer.mlp
        embedded, step = self._begin(rows, context.attention, tp_group)
        hidden = self._own_carried(len(embedded), tp_group)
        normed = self._normed(hidden, self.hidden_norm)
        both = tp_group.gather(torch.cat([self._normed(embedded, layer.mixer_norm), normed], 1))
        residual = normed if self.config.norm_before_residual else hidden.clone()
        attended = self._own_rows(tp_group, layer.mixer(Normed(both, both), step))
        inner = tp_group.gather(self._normed(residual, layer.mlp_norm, attended))
        output = self._normed(residual, self.norm, self._own_rows(tp_group, layer.mlp(inner)))
        return tp_group.gather(output if self.config.norm_output else residual)

    def logits(self, hidden: Tensor, tp_group: TPGroup = WHOLE, out: Tensor | None = None) -> Tensor:
        return self.head(hidden if self.config.norm_output else self._normed(hidden, self.norm))


class StoredEagle3:
    def __init__(self, config: EngineConfig, target: ModelSpec) -> None:
        given = config.speculative_config
        self._place = config.model_copy(update={"model": given.model, "revision": given.revision})
        self._config = draft = _read_config(fetch(self._place, weights=False) / "config.json")
        depth = target.num_layers
        self._taps = draft.taps or [2, depth // 2, depth - 3]
        self._draft_vocab = draft.draft_vocab_size or draft.vocab_size
        misfits = []
        if {draft.hidden_size, draft.target_hidden_size or draft.hidden_size} != {target.hidden}:
            sizes = draft.hidden_size if draft.hidden_size != target.hidden else draft.target_hidden_size
            misfits.append(f"its hidden size is {sizes}, and the model's {target.hidden}")
        if draft.vocab_size != target.vocab or self._draft_vocab > target.vocab:
            misfits.append(f"its vocabulary has {draft.vocab_size} tokens, and the model's {target.vocab}")
        if not all(0 <= index < depth for index in self._taps):
            misfits.append(f"it reads layers {self._taps}, and the model has {depth}")
        if misfits:
            raise MorayError(f"the draft checkpoint {given.model} was made for another model: {'; '.join(misfits)}")
        window = draft.sliding_window if draft.layer_types == ["sliding_attention"] else None
        self._mixer = draft.gqa(window=window, qk_norm="learned" if draft.model_type == "qwen3" else None)
        self.spec = ModelSpec(
            model_type="eagle3",
            vocab=target.vocab,
            max_length=target.max_length,
            eos_ids=frozenset(),
            eps=draft.rms_norm_eps,
            tied_embeddings=False,
            mixers=(self._mixer,),
            rope=draft.rope_parameters,
            routing=target.routing,
            experts=target.experts,
            quantization=target.quantization,
            dense_layers=frozenset([0]),
        )

    def check(self, target: Weights) -> None:
        source = Checkpoint(fetch(self._place, weights=True))
        self._read(source)
        self._vocabulary(source)
        if unread := sorted(name for name in source.unread if not name.startswith(UNUSED_TENSORS)):
            raise MorayError(f"the draft checkpoint has tensors that its config.json does not explain: {unread[:8]}")

    def load(self, target: Decoder, weights: Weights, shard: Shard, rows: int) -> Eagle3Decoder:
        source = weights.source  # which may draw dummy tensors
        if isinstance(source, Checkpoint):
            source = Checkpoint(fetch(self._place, weights=True))
        stored, vocabulary = self._read(source), self._vocabulary(source)
        build = Builder(replace(weights, spec=self.spec), shard, target.ops)
        parts, vectors = build.parts, stored.vectors
        mixer = self._mixer.build(stored, parts, 0)
        mixer_norm, mlp_norm = parts.own(vectors["input_layernorm"]), parts.own(vectors["post_attention_layernorm"])
        embedding = vectors.get("embed_tokens")
        tapped = zero_rows(target, rows // shard.tp_size, len(self._taps))
        return Eagle3Decoder(
            spec=self.spec,
            ops=target.ops,
            embedding=target.embedding if embedding is None else parts.own(build.own_vocabulary(embedding)),
            frequencies=self.spec.rope.frequencies(self.spec.rotary_dim).to(shard.device),
            layers=[Layer(mixer_norm, mixer, mlp_norm, None, build.mlp(stored))],
            norm=parts.own(vectors["norm"]),
            head=parts.linear(parts.matrix(stored, "lm_head")),
            carried=zero_rows(target, rows),
            given=tapped if shard.tp_size == 1 else zero_rows(target, rows, len(self._taps)),
            config=self._config,
            taps=self._taps,
            tapped=tapped,
            tap_norms=[parts.own(vectors[name]) for name in self._tap_norms()],
            fc=parts.linear(parts.matrix(stored, "fc")),
            hidden_norm=parts.own(vectors["hidden_norm"]),
            vocabulary=None if vocabulary is None else vocabulary.to(shard.device, torch.int32),
        )

    def _tap_norms(self) -> dict[str, int]:
        hidden, count = self.spec.hidden, len(self._taps)
        if self._config.norm_before_fc:
            return {"input_norm": count * hidden}
        return {f"fc_norm.{index}": hidden for index in range(count if self._config.fc_norm else 0)}

    def _read(self, source: Source) -> LayerWeights:
        """All its tensors, by the last part of their names."""
        hidden, inner, attention = self.spec.hidden, self._config.intermediate_size, self._mixer.tensors
        layer = "midlayer" if source.has("midlayer.hidden_norm.weight") else "layers.0"
        stored = LayerWeights({}, {})

        def projection(prefix: str, name: str, shape: tuple[int, int], *, biased: bool = False) -> None:
            bias = source.read(f"{prefix}{name}.bias", shape[:1]) if biased else None
            stored.projections[name] = Projection(QuantTensor.plain(source.read(f"{prefix}{name}.weight", shape)), bias)

        def vectors(prefix: str, sizes: dict[str, int]) -> None:
            stored.vectors.update(
                {name: source.read(f"{prefix}{name}.weight", (size,)) for name, size in sizes.items()}
            )

        of_attention = partial(projection, f"{layer}.self_attn.", biased=self._mixer.bias)
        for name in ("q_proj", "k_proj", "v_proj"):  # they take the token's embedding beside the hidden state
            of_attention(name, attention(2 * hidden).projections[name])
        of_attention("o_proj", attention(hidden).projections["o_proj"])
        for name, shape in {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}.items():
            projection(f"{layer}.mlp.", f"{name}_proj", shape)
        projection("", "fc", (hidden, len(self._taps) * hidden))
        projection("", "lm_head", (self._draft_vocab, hidden))
        vectors(f"{layer}.self_attn.", dict(attention(hidden).norms))
        vectors(f"{layer}.", dict.fromkeys(["input_layernorm", "hidden_norm", "post_attention_layernorm"], hidden))
        vectors("", {"norm": hidden} | self._tap_norms())
        if source.has("embed_tokens.weight"):
            stored.vectors["embed_tokens"] = source.read("embed_tokens.weight", (self.spec.vocab, hidden))
        return stored

    def _vocabulary(self, source: Source) -> Tensor | None:
        """`d2t` holds each token's distance from its row."""
        if self._draft_vocab == self.spec.vocab:
            return None
        tokens = torch.arange(self._draft_vocab)
        if isinstance(source, Checkpoint):
            tokens += source.read("d2t", (self._draft_vocab,), torch.int64)
        if tokens.min() < 0 or tokens.max() >= self.spec.vocab:
            raise MorayError(f"the draft checkpoint's d2t names tokens outside the model's {self.spec.vocab}")
        return tokens


def _read_config(path: Path) -> Eagle3Config:
    values = read_json(path)
    kind = values.get("speculators_model_type") or values.get("architectures")
    first_release = kind == ["LlamaForCausalLM"] and "draft_vocab_size" in values
    if "eagle3" not in str(kind).lower() and not first_release:
        raise MorayError(f"{path} is of {kind or 'an unknown kind'}, and not of an EAGLE-3 draft checkpoint")
    layer = values.get("transformer_layer_config")
    values = {"rope_theta": 10000.0} | values | (layer if isinstance(layer, dict) else {})
    try:
        return Eagle3Config.model_validate(values)
    except ValidationError as error:
        problems = "; ".join(f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors())
        raise MorayError(f"{path} is invalid or not supported: {problems}") from None
