"""The adapter for FlashInfer's experts: CUTLASS on Hopper, and TensorRT-LLM's and CuTe DSL's kernels on Blackwell."""

from collections.abc import Sequence

import flashinfer
import torch
from flashinfer import fused_moe, gemm
from torch import Tensor

from moray.kernels.moe.swizzle import swizzle
from moray.moe.batch import Batch, ExpertMajor, TokenMajor
from moray.moe.experts.base import ExpertWeights
from moray.moe.experts.flashinfer_slots import PackedExperts, PaddedMatrix
from moray.moe.transports.base import padded, round_up
from moray.moe.transports.wire import FIXED_SCALE, as_bytes, resize_rows
from moray.quant.tensor import Format

E4M3 = torch.float8_e4m3fn


def _global_ids(batch: TokenMajor, slots: int) -> Tensor:
    """The kernels see this rank as the first of a group, and each choice that lives elsewhere as a later expert."""
    elsewhere = torch.arange(slots, slots + batch.slots.shape[1], dtype=torch.int32, device=batch.slots.device)
    return torch.where(batch.slots < 0, elsewhere, batch.slots)


class CutlassExperts(PackedExperts):
    """BF16, block FP8 with activations that it quantises itself, and MXFP4 with BF16 activations."""

    GRAIN = 128

    def pack(
        self, gate: PaddedMatrix, up: PaddedMatrix, down: PaddedMatrix, weights: ExpertWeights
    ) -> dict[str, Tensor]:
        packed: dict[str, Tensor] = {}
        for name, halves in (("first", (up, gate)), ("second", (down,))):
            matrix = PaddedMatrix.join(halves, interleaved=False)
            codes, scales = matrix.codes, matrix.scales
            if self.spec.weights is Format.MXFP4:
                assert scales is not None
                codes = fused_moe.interleave_moe_weights_for_sm90_mixed_gemm(codes[None], "fp4")[0]
                scales = fused_moe.interleave_moe_scales_for_sm90_mixed_gemm(scales[None])[0].view(torch.int32)
            bias = None if matrix.bias is None else matrix.bias.to(self.spec.dtype)
            packed |= PaddedMatrix(codes, scales, bias).named(name)
        return packed

    def run(self, batch: Batch) -> Tensor:
        assert isinstance(batch, TokenMajor)
        held, x = self.held, padded(self.values(batch.x), self.hidden)
        out = torch.empty_like(x)
        fused_moe.cutlass_fused_moe(
            input=x,
            token_selected_experts=_global_ids(batch, self.slots),
            token_final_scales=batch.weights.contiguous(),
            fc1_expert_weights=held["first"],
            fc2_expert_weights=held["second"],
            output_dtype=self.spec.dtype,
            quant_scales=[held[name] for name in ("first_scales", "second_scales") if name in held],
            fc1_expert_biases=held.get("first_bias"),
            fc2_expert_biases=held.get("second_bias"),
            swiglu_alpha=self.slope,
            swiglu_beta=self.offset,
            swiglu_limit=self.clamp,
            ep_size=round_up(self.slots + batch.slots.shape[1], self.slots) // self.slots,
            ep_rank=0,
            output=out,
            use_deepseek_fp8_block_scale=self.spec.weights is Format.FP8_BLOCK,
            use_w4_group_scaling=self.spec.weights is Format.MXFP4,
        )
        return out[:, : self.spec.hidden].contiguous()


class TrtllmExperts(PackedExperts):
    """MXFP4 weights, with MXFP8 or BF16 activations."""

    GRAIN = 256
    EPILOGUE_ROWS = 128

    def pack(
        self, gate: PaddedMatrix, up: PaddedMatrix, down: PaddedMatrix, weights: ExpertWeights
    ) -> dict[str, Tensor]:
        packed: dict[str, Tensor] = {}
        for name, halves in (("first", (up, gate)), ("second", (down,))):
            codes, scales, bias = PaddedMatrix.join(halves, interleaved=True)
            assert scales is not None
            order = fused_moe.core.get_w2_permute_indices_with_cache({}, codes, self.EPILOGUE_ROWS)
            tiles = swizzle(scales[order][None]).view(scales.shape).view(E4M3)
            packed |= PaddedMatrix(codes[order], tiles, None if bias is None else bias[order]).named(name)
        return packed

    def run(self, batch: Batch) -> Tensor:
        assert isinstance(batch, TokenMajor)
        held, (tokens, top_k) = self.held, batch.slots.shape
        if self.spec.activations is Format.MXFP8:
            x = batch.x if batch.x.format is Format.MXFP8 else self.quantise(self.values(batch.x), Format.MXFP8)
            codes, scales = padded(x.codes, self.hidden), padded(x.parts[1], self.hidden // 32, value=127).view(E4M3)
        else:
            codes, scales = padded(self.values(batch.x), self.hidden), None
        weight_bits = batch.weights.bfloat16().view(torch.int16).int() & 0xFFFF
        routes = (_global_ids(batch, self.slots) << 16) | weight_bits  # the kernel takes both in one int32
        out = torch.empty(tokens, self.hidden, dtype=self.spec.dtype, device=codes.device)
        experts = round_up(self.slots + top_k, 4)
        most = (65535 - experts) * 8 // top_k // 16 * 16  # what one launch's grid can hold
        for start in range(0, tokens, most):
            span = slice(start, start + most)
            fused_moe.trtllm_fp4_block_scale_routed_moe(
                topk_ids=routes[span],
                routing_bias=None,
                hidden_states=codes[span],
                hidden_states_scale=None if scales is None else scales[span],
                gemm1_weights=held["first"],
                gemm1_weights_scale=held["first_scales"],
                gemm1_bias=held.get("first_bias"),
                gemm1_alpha=self.slope,
                gemm1_beta=self.offset,
                gemm1_clamp_limit=self.clamp,
                gemm2_weights=held["second"],
                gemm2_weights_scale=held["second_scales"],
                gemm2_bias=held.get("second_bias"),
                output1_scale_scalar=None,
                output1_scale_gate_scalar=None,
                output2_scale_scalar=None,
                num_experts=experts,
                top_k=top_k,
                n_group=None,
                topk_group=None,
                intermediate_size=self.inner,
                local_expert_offset=0,
                local_num_experts=self.slots,
                routed_scaling_factor=None,
                routing_method_type=1,  # the choice is already made, so this only names the kernel that sorts it
                output=out[span],
            )
        return out[:, : self.spec.hidden].contiguous()


class CutedslExperts(PackedExperts):
    """NVFP4 weights and activations, in grouped GEMMs that skip each slot's unused rows."""

    GRAIN = 128
    EXPERT_MAJOR = True

    def pack(
        self, gate: PaddedMatrix, up: PaddedMatrix, down: PaddedMatrix, weights: ExpertWeights
    ) -> dict[str, Tensor]:
        packed: dict[str, Tensor] = {}
        for name, halves in (("first", (gate, up)), ("second", (down,))):
            codes, scales, _ = PaddedMatrix.join(halves, interleaved=False)
            assert scales is not None
            packed |= PaddedMatrix(codes, swizzle(scales[None]).view(scales.shape), None).named(name)
        of_gate, of_up, of_down = (m.parts[2].reshape(()).float() for m in (weights.gate, weights.up, weights.down))
        of_input, of_inner = (
            of_gate.new_full((), FIXED_SCALE if scale is None else float(scale))
            for scale in (weights.input_scale, weights.inner_scale)
        )
        # A GEMM has one factor, so the up half comes out on the gate's scale. The activation is linear in that
        # half, so the quantiser after it can put this right.
        return packed | {
            "input_scale": of_input,
            "gate_scale": of_gate,
            "inner_factor": of_up / (of_gate * of_inner),
            "second_factor": of_inner * of_down,
        }

    def run(self, batch: Batch) -> Tensor:
        assert isinstance(batch, ExpertMajor)
        held, x, counts = self.held, batch.x, batch.counts
        if x.format is Format.NVFP4:  # the codes go in as they arrived
            codes = resize_rows(x.codes, counts, self.hidden // 2)
            tiles = swizzle(resize_rows(as_bytes(x.parts[1]), counts, self.hidden // 16)).view(E4M3)
            rows, scale = (codes.permute(1, 2, 0), tiles.permute(3, 4, 1, 5, 2, 0)), x.parts[2].flatten()
        else:
            values, scale = resize_rows(self.values(x), counts, self.hidden), held["input_scale"]
            rows = flashinfer.scaled_fp4_grouped_quantize(values, counts, scale.reciprocal())
        both = self._multiply(rows, "first", counts, scale * held["gate_scale"])
        inner = flashinfer.silu_and_mul_scaled_nvfp4_experts_quantize(both, counts, held["inner_factor"])
        return resize_rows(self._multiply(inner, "second", counts, held["second_factor"]), counts, self.spec.hidden)

    def _multiply(self, rows: Sequence[Tensor], name: str, counts: Tensor, factors: Tensor) -> Tensor:
        weights = self.held[name]
        out = torch.empty(self.slots, len(rows[0]), weights.shape[1], dtype=self.spec.dtype, device=counts.device)
        gemm.grouped_gemm_nt_masked(
            tuple(rows),
            (weights.permute(1, 2, 0), self.held[f"{name}_scales"]),
            out.permute(1, 2, 0),
            counts,
            ab_dtype="float4_e2m1fn",
            sf_dtype="float8_e4m3fn",
            c_dtype="bfloat16",
            sf_vec_size=16,
            alpha=factors.view(1, 1, -1),
            alpha_dtype="float32",
        )
        return out
