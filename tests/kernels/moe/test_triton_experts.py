from itertools import product

import pytest

from moray.moe.experts.base import ExpertSpec
from moray.moe.experts.reference import TorchExperts
from moray.quant.tensor import INT4, Format
from tests.kernels.cases import Layer
from tests.kernels.devices import DEVICE, DTYPE

pytest.importorskip("triton")
from moray.moe.experts.triton import TritonExperts

ACTIVATIONS = ["plain", "fp8_tensor", "fp8_row", "fp8_group", "mxfp8"]
PAIRINGS = [pair for pair in product(Format, ACTIVATIONS) if pair[0] not in INT4 or pair[1] == "plain"]


@pytest.mark.parametrize(("weights", "activations"), PAIRINGS)
def test_every_format_in_both_layouts(weights, activations):
    static, variant = activations == "fp8_tensor", ACTIVATIONS.index(activations) + list(Format).index(weights)
    spec = ExpertSpec(
        160, 96, DTYPE, weights, Format(activations), bias=variant % 2 == 0,
        clamp=7.0 if variant % 3 == 0 else None, weight_on_input=variant % 5 == 0, static_scales=static,
    )  # fmt: skip
    layer = Layer.random(spec, 3, DEVICE)
    experts, twin = layer.build(TritonExperts), layer.build(TorchExperts)
    layer.check(experts, layer.token_major(7), twin)
    layer.check(experts, layer.expert_major([3, 0, 5], 5), twin)
