from dataclasses import replace

from moray.quant.tensor import Format


def expert_specs(backend, spec):
    """One for each pair of formats that a back end lists."""
    pairs = backend.formats or [(Format.PLAIN, Format.PLAIN), (Format.FP8_BLOCK, Format.FP8_GROUP)]
    bias = not backend.plain_swiglu
    return [replace(spec, weights=w, activations=a, bias=bias and w is not Format.FP8_BLOCK) for w, a in pairs]
