"""From a checkpoint's formats and the user's flags to the formats that the experts run in."""

from moray.errors import MorayError
from moray.quant.tensor import FP8, Format

_ON_LOAD = {"fp8": Format.FP8_BLOCK, "mxfp4": Format.MXFP4, "nvfp4": Format.NVFP4}


def resolve_formats(
    stored: Format, declared_activations: Format, quantization: str | None, moe_activations: str
) -> tuple[Format, Format]:
    """The formats of (weights, activations) under `--quantization` and `--moe-activations`."""
    weights, declared = stored, declared_activations
    if quantization is not None:
        if quantization not in _ON_LOAD:
            raise MorayError(f"--quantization must be one of {', '.join(_ON_LOAD)}, not {quantization!r}")
        if stored is Format.PLAIN:
            weights = _ON_LOAD[quantization]
            declared = Format.FP8_GROUP if quantization == "fp8" else Format.PLAIN
        elif quantization != ("fp8" if stored in FP8 else stored.value):
            raise MorayError(
                f"--quantization {quantization} needs a 16-bit checkpoint, but this one's experts are already "
                f"{stored}. Leave the flag out."
            )
    if moe_activations == "auto":
        # No tensor core that the kernels use takes 4-bit activations, so those stay in 16 bits.
        return weights, Format.PLAIN if declared in (Format.MXFP4, Format.NVFP4) else declared
    if moe_activations == "bf16":
        return weights, Format.PLAIN
    if moe_activations != "fp8":
        raise MorayError(f"--moe-activations must be one of auto, bf16, fp8, not {moe_activations!r}")
    if weights is Format.PLAIN:
        raise MorayError(
            "--moe-activations fp8 needs quantised expert weights. Add --quantization fp8, mxfp4 or nvfp4."
        )
    if declared in FP8:
        return weights, declared
    return weights, Format.FP8_GROUP if weights is Format.FP8_BLOCK else Format.FP8_ROW
