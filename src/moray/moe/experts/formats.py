"""From a checkpoint's formats and the user's flags to the formats that the experts run in."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from moray.errors import MorayError
from moray.moe.experts.base import UNQUANTISED, ExpertSpec, Scheme
from moray.quant.tensor import FP8, INT4, Format

_ON_LOAD = {"fp8": Format.FP8_BLOCK, "mxfp4": Format.MXFP4, "nvfp4": Format.NVFP4}


def as_stored(spec: ExpertSpec, layers: Sequence[Scheme], dense: Scheme | None) -> ExpertSpec:
    """With each MoE layer's formats, and those of FP8 dense layers. The commonest quantised ones are the usual."""
    quantised = Counter(scheme for scheme in layers if scheme != UNQUANTISED)
    usual = max(quantised, key=quantised.__getitem__, default=UNQUANTISED)
    others = tuple((layer, scheme) for layer, scheme in enumerate(layers) if scheme != usual)
    return replace(spec.with_scheme(usual), other_layers=others, dense=None if dense == usual else dense)


def under_flags(stored: ExpertSpec, quantization: str | None, moe_activations: str) -> ExpertSpec:
    """The flags must suit the usual formats. Those of other layers follow `--moe-activations` where they can."""

    def follow(scheme: Scheme) -> Scheme:
        if scheme.weights is Format.PLAIN or scheme.weights in INT4:
            return scheme
        return Scheme(*resolve_formats(*scheme, None, moe_activations))

    usual = Scheme(*resolve_formats(*stored.scheme, quantization, moe_activations))
    others = tuple((layer, follow(scheme)) for layer, scheme in stored.other_layers)
    return replace(stored.with_scheme(usual), other_layers=others, dense=stored.dense and follow(stored.dense))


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
    if weights in INT4:
        raise MorayError(f"--moe-activations fp8 does not go with {weights} experts, which take 16 bits. Leave it out.")
    if declared in FP8:
        return weights, declared
    return weights, Format.FP8_GROUP if weights is Format.FP8_BLOCK else Format.FP8_ROW
