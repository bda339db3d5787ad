"""4-bit weights as the FP8 tensor cores see them: e4m3 codes under one scale a row."""

import torch

from moray.quant.quantise import to_e4m3
from moray.quant.tensor import Format, QuantTensor


def widen_to_fp8(weights: QuantTensor) -> QuantTensor:
    """Fold the block scales into the codes, as the kernels do in registers.

    MXFP4 stays exact in every block whose scale is within 2 ** -11 of its row's largest.
    NVFP4's products of code and scale have up to six significant bits, and are rounded to e4m3's four.
    """
    assert weights.scales is not None
    if weights.format is Format.MXFP4:
        scales = torch.exp2(weights.scales.amax(-1, keepdim=True).float().clamp(min=7) - 133)  # 6 * 64 fits
        return QuantTensor(Format.FP8_ROW, to_e4m3(weights.dequantise() / scales), scales)
    assert weights.global_scale is not None
    products = QuantTensor(weights.format, weights.codes, weights.scales).dequantise()
    scales = (weights.global_scale * 8).expand(*products.shape[:-1], 1)  # 6 * 448 / 8 fits
    return QuantTensor(Format.FP8_ROW, to_e4m3(products / 8), scales)
