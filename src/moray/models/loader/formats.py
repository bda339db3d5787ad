"""How a quantised projection is stored: its tensors' names and shapes."""

import torch

from moray.models.loader.checkpoint import Source
from moray.models.loader.schemes import Quantization
from moray.moe.experts.base import UNQUANTISED, Scheme
from moray.quant.int4 import Packing, StoredInt4
from moray.quant.tensor import INT4, UINT4, Format, QuantTensor, check_width, scale_shape

E4M3 = torch.float8_e4m3fn


def read_matrix(
    source: Source, name: str, shape: tuple[int, int], format: Format, packing: Packing = "compressed-tensors"
) -> QuantTensor:
    """The `[out, in]` weight of a projection that is stored by itself."""
    if format in (Format.PLAIN, Format.MXFP4):  # only gpt-oss has MXFP4, in a layout of its own
        return QuantTensor.plain(source.read(f"{name}.weight", shape))
    if format in INT4:
        return _read_int4(source, name, shape, format, packing)
    scales, pairs = scale_shape(format, shape), (shape[0], shape[1] // 2)
    if format is not Format.NVFP4:  # despite its name, `weight_scale_inv` multiplies too
        suffix = "weight_scale" if source.has(f"{name}.weight_scale") else "weight_scale_inv"
        return QuantTensor(format, source.read(f"{name}.weight", shape, E4M3), source.read(f"{name}.{suffix}", scales))
    if source.has(f"{name}.weight_packed"):  # compressed-tensors, whose global scale divides
        codes = source.read(f"{name}.weight_packed", pairs, torch.uint8)
        global_scale = 1 / source.read(f"{name}.weight_global_scale", ()).float()
    else:
        codes = source.read(f"{name}.weight", pairs, torch.uint8)
        global_scale = source.read(f"{name}.weight_scale_2", ())
    return QuantTensor(format, codes, source.read(f"{name}.weight_scale", scales, E4M3), global_scale)


def _read_int4(source: Source, name: str, shape: tuple[int, int], format: Format, packing: Packing) -> QuantTensor:
    check_width(format, shape[1])
    (rows, cols), groups = shape, scale_shape(format, shape)[1]
    row_words, zeros, order = -(-rows // 8), None, None
    if packing == "compressed-tensors":
        codes = source.read(f"{name}.weight_packed", (rows, cols // 8), torch.int32)
        scales = source.read(f"{name}.weight_scale", (rows, groups))
        if format in UINT4:
            zeros = source.read(f"{name}.weight_zero_point", (row_words, groups), torch.int32)
    else:  # the inputs come first
        words = (cols, rows // 8) if packing == "awq" else (cols // 8, rows)
        codes = source.read(f"{name}.qweight", words, torch.int32).T
        scales = source.read(f"{name}.scales", (groups, rows)).T
        if format in UINT4 or source.has(f"{name}.qzeros"):
            zeros = source.read(f"{name}.qzeros", (groups, row_words), torch.int32).T
        if source.has(f"{name}.g_idx"):
            order = source.read(f"{name}.g_idx", (cols,), torch.int32)
    return StoredInt4(format, codes, scales, zeros=zeros, name=name, packing=packing, groups=order)


def is_quantised(source: Source, name: str) -> bool:
    """Whether the checkpoint has scales for a projection."""
    return any(source.has(f"{name}.{suffix}") for suffix in ("weight_scale", "weight_scale_inv", "scales"))


def dense_scheme(source: Source, name: str, shape: tuple[int, int], quantization: Quantization) -> Scheme:
    """The tensors say whether a projection is quantised. Where only the config is at hand, its lists do."""
    if is_quantised(source, name):
        return quantization.of_quantised(name)
    if source.has(f"{name}.weight"):
        return UNQUANTISED
    declared = quantization.declared(name)
    unpackable = declared.weights in INT4 and shape[0] % 8  # such as a shared expert's gate, which no list names
    return UNQUANTISED if unpackable else declared
