"""FlashInfer's experts against the reference: through the stand-in on a CPU, and for real on the GPU that they need."""

from dataclasses import replace

import pytest
import torch

from moray.doctor.conformance import ACTIVATION_ERRORS, poisoned_memory
from moray.errors import MorayError
from moray.moe.batch import ExpertMajor, TokenMajor
from moray.moe.experts.base import ExpertSpec, ExpertWeights
from moray.moe.experts.reference import TorchExperts
from moray.moe.table import EXPERTS
from moray.quant.quantise import quantise
from moray.quant.tensor import Format, QuantTensor
from tests.hardware import need
from tests.moe.expert_specs import expert_specs
from tests.moe.standins import flashinfer
from tests.ranks import on_ranks

NAMES = [name for name in EXPERTS if name.startswith("flashinfer")]


def expert(spec):
    """Gate and up differ in size, and so in NVFP4's global scale."""
    shapes = ((spec.inner, spec.hidden, 1), (spec.inner, spec.hidden, 4), (spec.hidden, spec.inner, 1))
    matrices = [quantise((torch.randn(r, c) * size / c**0.5).bfloat16(), spec.weights) for r, c, size in shapes]
    weights = ExpertWeights(*matrices, *(torch.randn(rows).bfloat16() for rows, _, _ in shapes if spec.bias))
    return replace(weights, input_scale=torch.tensor(0.01), inner_scale=torch.tensor(0.03))


def compare(backend, spec, device):
    experts = backend.load()(spec, 3, device)
    reference = TorchExperts(replace(spec, activations=Format.PLAIN), 3, device)
    for slot in (0, 1):
        experts.load({slot: (weights := expert(spec))})
        reference.load({slot: weights})
    for kind in (experts, reference):  # the third expert comes by a move
        for target, source in zip(kind.record(2), kind.record(0), strict=True):
            assert target.is_contiguous()
            target.copy_(source)
    for rows in (129, 1, 0):
        x = torch.randn(3, rows, spec.hidden).to(device, spec.dtype)
        if "expert-major" in backend.layouts:
            batch = ExpertMajor(QuantTensor.plain(x), torch.tensor([rows, 0, rows // 2], device=device).int())
            used = torch.arange(rows, device=device) < batch.counts[:, None]
            x[~used] = torch.nan
        else:
            slots = (torch.rand(rows, 6).argsort()[:, :2] - 3).clamp(min=-1).to(device, torch.int32)
            batch = TokenMajor(QuantTensor.plain(x[0]), slots, torch.rand(rows, 2, device=device))
            x[0, (slots < 0).all(1)], used = torch.nan, slice(None)
        found, expected = (kind.forward(batch)[used].float() for kind in (experts, reference))
        tolerance = 0.02 + ACTIVATION_ERRORS[spec.activations]
        assert ((found - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all(), (spec, rows)
        assert abs(found.norm() - expected.norm()) <= tolerance / 3 * expected.norm() or rows == 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("name", "pair"), [(name, i) for name in NAMES for i in range(len(EXPERTS[name].formats))])
@pytest.mark.timeout(3600)  # FlashInfer compiles them on first use
def test_equal_the_reference(name, pair, device):
    backend = EXPERTS[name]

    def main(device):
        torch.manual_seed(0)
        spec = expert_specs(backend, ExpertSpec(352, 160, torch.bfloat16))[pair]
        compare(backend, replace(spec, clamp=3.0 if spec.bias else None), device)

    if device == "cpu":
        on_ranks(1, lambda group: flashinfer.install() and poisoned_memory()(main)(group.device))
        return
    need(backend, ranks=1)
    main(torch.device("cuda"))


def test_kernels_that_return_garbage_fail_the_start_up_check():
    def main(group):
        library, specs = flashinfer.install(), {}
        for name in NAMES:
            specs[name] = expert_specs(EXPERTS[name], ExpertSpec(128, 128, torch.bfloat16))[-1]
            EXPERTS[name].load()(replace(specs[name], inner=64), 2, group.device)
        library.fused_moe.interleave_moe_weights_for_sm90_mixed_gemm = lambda weight, kind: weight
        library.fused_moe.core.get_w2_permute_indices_with_cache = lambda cache, x, tile: torch.arange(len(x))
        library.gemm.grouped_gemm_nt_masked = lambda lhs, rhs, out, counts, **_: out.fill_(torch.nan)
        for name, spec in specs.items():
            with pytest.raises(MorayError, match="failed the start-up check"):
                EXPERTS[name].load()(spec, 2, group.device)

    on_ranks(1, main)
