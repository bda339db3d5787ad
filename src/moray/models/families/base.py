"""What a model family supplies, and the layouts of experts that families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from moray.errors import MorayError
from moray.models.loader.checkpoint import Source
from moray.models.loader.formats import read_matrix
from moray.models.loader.scales import has_input_scale, read_input_scale
from moray.models.spec import HubConfig, ModelSpec
from moray.moe.experts.base import ExpertSpec, ExpertWeights, Scheme
from moray.moe.experts.formats import as_stored
from moray.quant.tensor import QuantTensor

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Family:
    architectures: tuple[str, ...]
    """As in config.json."""
    config: type[HubConfig]
    """The keys of config.json that it reads."""
    spec: Callable[[dict[str, Any]], ModelSpec]
    """Reads config.json."""
    expert: Callable[[Source, ModelSpec, str, int], ExpertWeights]
    """Reads one expert, given the name of its layer's block."""
    block: str = "mlp"
    """The MoE or dense block's name within a layer. The names below are within that block."""
    router: str = "gate"
    router_bias: str | None = None
    shared_expert: str = "shared_experts"
    shared_expert_gate: str | None = None
    """A projection to one logit a token, whose sigmoid multiplies the shared expert's result."""
    projections: tuple[str, str, str] = PROJECTIONS
    """Gate, up and down, where experts are stored one by one."""
    float32_router: bool = False
    """A router that is stored in float32 keeps that precision, whatever `--dtype`."""
    stale_eos: bool = False
    """Published config.json files name an ordinary token as the end, so generation_config.json's ids replace it."""
    multimodal: bool = False
    """The text model's keys may be under `text_config`."""
    respell: Callable[[dict[str, Any]], dict[str, Any]] = dict
    """From config.json in any of its published spellings to the one that `config` reads."""
    rename: Callable[[str], str] = str
    """Likewise, for a tensor's name."""
    stale_scales: tuple[str, ...] = ()
    """Projections that converters widen to 16 bits, while they may leave their old scales in the files."""

    # A checkpoint with anything else that is not read is refused. models/unread.py has what all families may leave.
    harmless_keys: str = ""
    """Expressions, parted by spaces."""
    harmless_rope_keys: tuple[str, ...] = ()
    """Within `rope_parameters`. `--hf-overrides` may repeat them, since it replaces that object whole."""
    implied_keys: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """Those that are harmless at one of these values."""
    harmless_tensors: Callable[[ModelSpec, set[str]], tuple[str, ...]] = lambda *_: ()
    """Given the names of the unread tensors, the prefixes of those that text generation does not need."""


def stored_experts(family: Family, spec: ModelSpec) -> ExpertSpec:
    """In the formats that config.json gives each layer's. Its first and last experts speak for the layer."""

    def scheme(layer: int) -> Scheme:
        found = {}
        for expert in (0, spec.routing.experts - 1):
            for own, common in zip(family.projections, PROJECTIONS, strict=True):  # transformers 5 renames them all
                name = f"model.layers.{layer}.{family.block}.experts.{expert}.{own}"
                found[spec.quantization.declared(name, f"model.layers.{layer}.mlp.experts.{expert}.{common}")] = name
        if len(found) > 1:
            both = " and ".join(f"{name} is {' by '.join(formats)}" for formats, name in found.items())
            raise MorayError(f"config.json: formats that differ among one layer's experts are not supported: {both}")
        return next(iter(found))

    return as_stored(spec.experts, [scheme(layer) for layer in spec.moe_layers], spec.quantization.of_fp8())


def read_expert(
    source: Source, spec: ModelSpec, block: str, index: int, names: tuple[str, str, str] = PROJECTIONS
) -> ExpertWeights:
    """From experts that are stored one by one, or stacked as transformers 5 holds them."""
    if source.has(f"{block}.experts.gate_up_proj"):
        return read_stacked(source, spec, (f"{block}.experts.gate_up_proj", f"{block}.experts.down_proj"), index)
    experts, packing = spec.experts, spec.quantization.packing
    gate, up, down = (f"{block}.experts.{index}.{name}" for name in names)
    weights = ExpertWeights(
        read_matrix(source, gate, (experts.inner, experts.hidden), experts.weights, packing),
        read_matrix(source, up, (experts.inner, experts.hidden), experts.weights, packing),
        read_matrix(source, down, (experts.hidden, experts.inner), experts.weights, packing),
    )
    if not (experts.static_scales or has_input_scale(source, gate)):
        return weights
    # gate_proj and up_proj run as one GEMM, so their input gets the larger of their two scales.
    shared = torch.maximum(read_input_scale(source, gate), read_input_scale(source, up))
    return replace(weights, input_scale=shared, inner_scale=read_input_scale(source, down))


def read_stacked(
    source: Source, spec: ModelSpec, names: tuple[str, str], index: int, *, transposed: bool = False
) -> ExpertWeights:
    """From unquantised `[experts, gate then up, hidden]` and `[experts, hidden, inner]`, or their transposes."""

    def matrix(name: str, rows: int, cols: int) -> torch.Tensor:
        if transposed:
            return source.read(name, (spec.routing.experts, cols, rows), row=index).T
        return source.read(name, (spec.routing.experts, rows, cols), row=index)

    hidden, inner = spec.hidden, spec.experts.inner
    gate, up = matrix(names[0], 2 * inner, hidden).chunk(2)
    down = matrix(names[1], hidden, inner)
    return ExpertWeights(QuantTensor.plain(gate), QuantTensor.plain(up), QuantTensor.plain(down))
