"""A checkpoint's tensors by their role. Unless asked, nothing is copied here, so walking them all is a cheap check."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from moray.attention.cache import AttentionSpec
from moray.errors import MorayError
from moray.models.families.base import PROJECTIONS, Family
from moray.models.layers.streams import StoredGates, read_gates
from moray.models.loader.checkpoint import FLOATS, Checkpoint, Source
from moray.models.loader.formats import dense_scheme, is_quantised, read_matrix
from moray.models.loader.parts import LayerWeights, Projection
from moray.models.loader.scales import has_input_scale, read_input_scale, read_kv_scales, read_scale
from moray.models.spec import ModelSpec
from moray.models.unread import refuse_unread, unread_tensors
from moray.moe.experts.base import UNQUANTISED, ExpertWeights
from moray.quant.quantise import E2M1_MAX, E4M3_MAX
from moray.quant.tensor import Format, QuantTensor

BAND_BYTES = 1 << 24
TEXT_MODELS = {"language_model.model": "language_model.lm_head", "model.language_model": "lm_head", "model": "lm_head"}
"""The names that a text model goes by, each with that of its LM head."""
_RANGES = {Format.FP8_TENSOR: E4M3_MAX, Format.NVFP4: E2M1_MAX * E4M3_MAX}  # the largest value under a scale of one


class EndWeights(NamedTuple):
    embedding: Tensor
    norm: Tensor
    head: QuantTensor | None  # None when it is the embedding


@dataclass(frozen=True)
class Weights:
    source: Source
    spec: ModelSpec
    family: Family
    wire_format: Format = Format.PLAIN
    fp8_cache: bool = True
    """Only an FP8 KV cache has a use for the checkpoint's scales."""

    @cached_property
    def _root(self) -> str:
        """A multimodal checkpoint has its text model's tensors under a prefix."""
        return next((root for root in TEXT_MODELS if self.source.has(f"{root}.embed_tokens.weight")), "model")

    @cached_property
    def _layers(self) -> str:
        """Kimi K2.5's have other names as transformers 5.27 saves them, and in early NVFP4 exports."""
        others = f"{self._root}.blocks", "language_model.layers"
        found = (name for name in others if self.source.has(f"{name}.0.input_layernorm.weight"))
        return next(found, f"{self._root}.layers")

    def layer_name(self, index: int) -> str:
        return f"{self._layers}.{index}"

    def ends(self, device: torch.device | None = None) -> EndWeights:
        """The embedding, the final norm and the LM head.

        With a GPU as `device`, the two tables are copied there a band at a time, to keep host memory low: each can
        outweigh a rank's share of many layers.
        """
        spec, root, shape = self.spec, self._root, (self.spec.vocab, self.spec.hidden)

        def table(name: str) -> Tensor:
            stored = self.source.read(name, shape)
            if device is None or device.type == "cpu" or not self.source.has(name):
                return stored
            out = torch.empty_like(stored, device=device)
            rows = max(BAND_BYTES // stored[0].nbytes, 1)
            for start in range(0, len(out), rows):
                self.source.release()
                out[start : start + rows] = self.source.read(name, shape)[start : start + rows]
            return out

        head = None if spec.tied_embeddings else self._projection(TEXT_MODELS[root], shape, False).weight
        if head and head.format is Format.PLAIN:
            head = QuantTensor.plain(table(f"{TEXT_MODELS[root]}.weight"))
        norm = self._gain(f"{root}.norm", spec.hidden)
        return EndWeights(table(f"{root}.embed_tokens.weight"), norm, head)

    def layer(self, index: int) -> LayerWeights:
        """All of a layer but its router and routed experts."""
        spec, prefix, hidden = self.spec, self.layer_name(index), self.spec.hidden
        mixer = spec.mixers[index]
        tensors = mixer.tensors(hidden)
        module = f"{prefix}.{tensors.module}"
        projections = {
            name: self._projection(f"{module}.{name}", shape, name in tensors.biased)
            for name, shape in tensors.projections.items()
        }
        vectors = {name: self._gain(f"{module}.{name}", size) for name, size in tensors.norms.items()}
        vectors |= {name: self.source.read(f"{module}.{name}", shape) for name, shape in tensors.others.items()}
        for name in ("input_layernorm", "post_attention_layernorm"):
            vectors[name] = self._gain(f"{prefix}.{name}", hidden)

        block, inner = f"{prefix}.{self.family.block}", spec.dense_intermediate_size
        if index not in spec.dense_layers:
            if gate := self.family.shared_expert_gate:
                projections["shared_expert_gate"] = self._projection(f"{block}.{gate}", (1, hidden), False)
            block, inner = f"{block}.{self.family.shared_expert}", spec.shared_intermediate_size
        if inner:
            for name, shape in zip(PROJECTIONS, [(inner, hidden), (inner, hidden), (hidden, inner)], strict=True):
                projections[name] = self._projection(f"{block}.{name}", shape, False)
        kv_scales = None
        if self.fp8_cache and isinstance(mixer.cache, AttentionSpec):
            kv_scales = read_kv_scales(self.source, module, latent=mixer.cache.latent is not None)
        return LayerWeights(projections, vectors, kv_scales)

    def router(self, layer: int) -> tuple[Tensor, Tensor | None]:
        """Here and in `expert`, layers are counted as in a placement: only those with experts."""
        block, experts, bias = self._block(layer), self.spec.routing.experts, self.family.router_bias
        name, shape = f"{block}.{self.family.router}", (experts, self.spec.hidden)
        if is_quantised(self.source, name):
            weight = self._projection(name, shape, False).weight.dequantise()
        else:
            weight = self.source.read(f"{name}.weight", shape)
        if not bias or self.spec.moe_layers[layer] in self.spec.table_layers:
            return weight, None
        return weight, self.source.read(f"{block}.{bias}", (experts,))

    def expert_table(self, layer: int) -> Tensor | None:
        """The experts of each token id, in a layer that is routed so."""
        spec, routing = self.spec, self.spec.routing
        if spec.moe_layers[layer] not in spec.table_layers:
            return None
        name = f"{self._block(layer)}.{self.family.router}.tid2eid"
        table = self.source.read(name, (spec.vocab, routing.top_k), torch.int64)
        if table.is_meta:
            return table
        if not self.source.has(name):  # dummy weights
            return (table[:, :1] + torch.arange(routing.top_k)) % routing.experts
        ordered = table.sort(1).values
        if (wrong := (ordered[:, 0] < 0) | (ordered[:, -1] >= routing.experts) | (ordered.diff() == 0).any(1)).any():
            token = int(wrong.int().argmax())
            raise MorayError(
                f"the tensor {name} sends token {token} to {table[token].tolist()}, "
                f"which are not {routing.top_k} different experts of {routing.experts}"
            )
        return table

    def gates(self, layer: int | None, block: str = "") -> StoredGates | None:
        """Of the residual streams: those of a layer's `attn` or `ffn`, or without a layer those of the final norm."""
        if not self.spec.streams:
            return None
        prefix = f"{self._root}.hc_head_" if layer is None else f"{self.layer_name(layer)}.hc_{block}_"
        return read_gates(self.source, prefix, self.spec.streams, self.spec.hidden, writes=layer is not None)

    def expert(self, layer: int, index: int) -> ExpertWeights:
        declared = self.spec.experts.in_layer(layer)
        weights = self.family.expert(self.source, replace(self.spec, experts=declared), self._block(layer), index)
        if weights.gate.format is not declared.weights:
            raise MorayError(f"config.json declares {declared.weights} experts, but they are {weights.gate.format}")
        return weights

    def input_scale(self, layer: int) -> Tensor | None:
        """For a wire format with a fixed scale. Tokens are quantised once for all experts, so it covers the widest."""
        declared = self.spec.experts.in_layer(layer)
        calibrated, wire = _RANGES.get(declared.activations), _RANGES.get(self.wire_format)
        if not calibrated or not wire:
            return None
        if self.source.has(stacked := f"{self._block(layer)}.experts.gate_up_proj_input_scale"):
            return read_scale(self.source, stacked) * (calibrated / wire)
        experts, gate_and_up = range(self.spec.routing.experts), self.family.projections[:2]
        names = [f"{self._block(layer)}.experts.{index}.{part}" for index in experts for part in gate_and_up]
        if not declared.static_scales:
            names = [name for name in names if has_input_scale(self.source, name)]
        if not names:
            return None
        return torch.stack([read_input_scale(self.source, name) for name in names]).max() * (calibrated / wire)

    def check(self) -> None:
        """Raise for the first tensor that is missing or of the wrong shape or type, or for all that are left over."""
        refuse_unread(self.unread())

    def unread(self) -> list[str]:
        assert isinstance(self.source, Checkpoint)
        headers = Checkpoint(self.source.folder, rename=self.family.rename)  # no pin, or every byte would be read
        replace(self, source=headers)._read_all()
        return unread_tensors(headers, self.family, self.spec)

    def _read_all(self) -> None:
        self.ends()
        self.gates(None)
        self.read_layers()

    def read_layers(self) -> None:
        """Only to check them."""
        for index in range(self.spec.num_layers):
            self.layer(index)
            self.gates(index, "attn")
            self.gates(index, "ffn")
        for layer in range(self.spec.num_moe_layers):
            self.router(layer)
            self.expert_table(layer)
            for index in range(self.spec.routing.experts):
                self.expert(layer, index)

    def _block(self, layer: int) -> str:
        return f"{self.layer_name(self.spec.moe_layers[layer])}.{self.family.block}"

    def _gain(self, norm: str, size: int) -> Tensor:
        weight = self.source.read(f"{norm}.weight", (size,))
        return weight.float() + 1 if self.spec.zero_centred_norms else weight

    def _is_widened(self, name: str) -> bool:
        source = self.source
        return isinstance(source, Checkpoint) and source.has(name) and source.tensor(name).dtype in FLOATS

    def _projection(self, name: str, shape: tuple[int, int], bias: bool) -> Projection:
        scheme = dense_scheme(self.source, name, shape, self.spec.quantization)
        if name.endswith(self.family.stale_scales) and self._is_widened(f"{name}.weight"):
            scheme = UNQUANTISED
        weight = read_matrix(self.source, name, shape, scheme.weights, self.spec.quantization.packing)
        input_scale = None
        if scheme.activations is Format.FP8_TENSOR:
            input_scale = read_scale(self.source, f"{name}.input_scale")
        return Projection(weight, self.source.read(f"{name}.bias", shape[:1]) if bias else None, input_scale)
