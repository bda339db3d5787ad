"""What a model family supplies, and the tensor layouts that families share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from moray.models.checkpoint import Source
from moray.models.spec import ModelSpec
from moray.moe.experts.base import ExpertWeights
from moray.quant.tensor import Format, QuantTensor, scale_shape


@dataclass(frozen=True)
class Family:
    architecture: str
    """As in config.json's `architectures`."""
    spec: Callable[[dict[str, Any]], ModelSpec]
    router: str
    """The router's name within a layer."""
    expert: Callable[[Source, ModelSpec, str, int], ExpertWeights]
    """Reads one expert, given the layer's prefix."""


def read_matrix(source: Source, name: str, shape: tuple[int, int], format: Format) -> QuantTensor:
    """The `[out, in]` weight of a projection that is stored by itself."""
    if format is Format.FP8_BLOCK:  # despite its name, the scale multiplies
        codes = source.read(f"{name}.weight", shape, torch.float8_e4m3fn)
        return QuantTensor(format, codes, source.read(f"{name}.weight_scale_inv", scale_shape(format, shape)))
    if format is Format.NVFP4:
        return QuantTensor(
            format,
            source.read(f"{name}.weight", (shape[0], shape[1] // 2), torch.uint8),
            source.read(f"{name}.weight_scale", scale_shape(format, shape), torch.float8_e4m3fn),
            source.read(f"{name}.weight_scale_2", ()),
        )
    return QuantTensor.plain(source.read(f"{name}.weight", shape))


def stored_format(source: Source, name: str) -> Format:
    """Checkpoints quantise some dense projections and not others; the scales beside each tell which."""
    if source.has(f"{name}.weight_scale_inv"):
        return Format.FP8_BLOCK
    return Format.NVFP4 if source.has(f"{name}.weight_scale_2") else Format.PLAIN


def read_stacked_expert(source: Source, spec: ModelSpec, names: tuple[str, str], expert: int) -> ExpertWeights:
    """From unquantised `[experts, gate then up, hidden]` and `[experts, hidden, inner]`."""
    count, hidden, inner = spec.routing.experts, spec.hidden, spec.experts.inner
    gate, up = source.read(names[0], (count, 2 * inner, hidden), row=expert).chunk(2)
    down = source.read(names[1], (count, hidden, inner), row=expert)
    return ExpertWeights(QuantTensor.plain(gate), QuantTensor.plain(up), QuantTensor.plain(down))
