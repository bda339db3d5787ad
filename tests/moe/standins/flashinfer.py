import torch

from moray.quant.quantise import quantise
from moray.quant.tensor import Format, QuantTensor
from tests.moe.standins import blackwell_layout, garbage, provide, require, tile_offsets
from tests.moe.standins.signatures import bound

real = bound("flashinfer")
E4M3, BF16, U8 = torch.float8_e4m3fn, torch.bfloat16, torch.uint8


def _activate(gate, up, alpha, beta, limit, slot):
    if limit is None:
        assert alpha is beta is None
        return torch.nn.functional.silu(gate) * up
    assert all(part.dtype == torch.float32 and part.dim() == 1 for part in (alpha, beta, limit))
    gate, up = gate.clamp(max=limit[slot]), up.clamp(-limit[slot], limit[slot])
    return gate * torch.sigmoid(alpha[slot] * gate) * (up + beta[slot])


def _routed(x, ids, weights, shape, expert, output):
    """`shape` is the count of local experts, which come first, and of all."""
    assert ids.min() >= 0 and ids.max() < shape[1] and (ids.sort().values.diff() > 0).all()
    require(output, BF16, *x.shape)
    sums = torch.zeros(x.shape)
    for slot in range(shape[0]):
        token, choice = (ids == slot).nonzero().T
        if len(token):
            sums[token] += expert(x[token], slot) * weights[token, choice, None]
    return [output.copy_(sums)]


def _unswizzled(tiles, rows, blocks):
    offsets, size = tile_offsets(rows, blocks)
    assert tiles.is_contiguous() and tiles.numel() == size
    return tiles.view(U8).flatten()[offsets]


@real
def interleave_moe_weights_for_sm90_mixed_gemm(weight, quant_type):
    assert quant_type == "fp4" and weight.dim() == 3 and weight.dtype == U8
    return weight.flip(2)  # the true order is private to the library


@real
def interleave_moe_scales_for_sm90_mixed_gemm(scales):
    slots, rows, blocks = scales.shape
    assert scales.dtype == U8 and rows % 64 == blocks % 4 == 0
    return scales.flip(2).view(slots, rows // 64, blocks // 4, 16, 16)


@real
def cutlass_fused_moe(
    input, token_selected_experts, token_final_scales, fc1_expert_weights, fc2_expert_weights, output_dtype,
    quant_scales, fc1_expert_biases, fc2_expert_biases, swiglu_alpha, swiglu_beta, swiglu_limit, ep_size, ep_rank,
    output, use_deepseek_fp8_block_scale, use_w4_group_scaling,
):  # fmt: skip
    require(input, BF16, *input.shape), require(token_selected_experts, torch.int32, *token_final_scales.shape)
    require(token_final_scales, torch.float32, len(input), token_final_scales.shape[1])
    assert ep_rank == 0 and output_dtype == BF16 and input.shape[1] % 128 == 0
    assert len(quant_scales) == 2 * (use_deepseek_fp8_block_scale + use_w4_group_scaling)

    def project(x, slot, index):
        codes, bias = (
            (fc1_expert_weights, fc2_expert_weights)[index][slot],
            (fc1_expert_biases, fc2_expert_biases)[index],
        )
        matrix = QuantTensor.plain(codes)
        if use_deepseek_fp8_block_scale:
            assert quant_scales[index].dtype == torch.float32
            x = quantise(x.to(BF16), Format.FP8_GROUP).dequantise()
            matrix = QuantTensor(Format.FP8_BLOCK, codes, quant_scales[index][slot])
        elif use_w4_group_scaling:
            assert quant_scales[index].dtype == torch.int32
            matrix = QuantTensor(
                Format.MXFP4, codes.flip(1), quant_scales[index][slot].view(U8).view(len(codes), -1).flip(1)
            )
        matrix.check()
        assert bias is None or bias.dtype == BF16
        return x @ matrix.dequantise().T + (0 if bias is None else bias[slot])

    def expert(x, slot):
        up, gate = project(x, slot, 0).chunk(2, 1)
        return project(_activate(gate, up, swiglu_alpha, swiglu_beta, swiglu_limit, slot), slot, 1)

    shape = len(fc1_expert_weights), ep_size * len(fc1_expert_weights)
    return _routed(input.float(), token_selected_experts, token_final_scales, shape, expert, output)


@real
def get_w2_permute_indices_with_cache(_cache_permute_indices, dst_w2_weight, epilogue_tile_m):
    assert dst_w2_weight.dim() == 2 and epilogue_tile_m == 128
    return torch.arange(len(dst_w2_weight)).view(-1, 8, 4).mT.flatten()


@real
def trtllm_fp4_block_scale_routed_moe(
    topk_ids, hidden_states, hidden_states_scale, gemm1_alpha, gemm1_beta, gemm1_clamp_limit, num_experts, top_k,
    intermediate_size, local_expert_offset, local_num_experts, routing_method_type, output, **rest,
):  # fmt: skip
    tokens, hidden = hidden_states.shape
    require(topk_ids, torch.int32, tokens, top_k)
    assert hidden % 256 == intermediate_size % 256 == num_experts % 4 == local_expert_offset == 0
    assert tokens <= (65535 - num_experts) * 8 // top_k and routing_method_type == 1
    assert all(value is None for name, value in rest.items() if not name.startswith("gemm"))
    require(hidden_states, BF16 if hidden_states_scale is None else E4M3, tokens, hidden)
    x = hidden_states.float()
    if hidden_states_scale is not None:
        require(hidden_states_scale, E4M3, tokens, hidden // 32)
        x = QuantTensor(Format.MXFP8, hidden_states, hidden_states_scale.view(U8)).dequantise()

    def project(x, slot, name, rows):
        codes, scales, bias = (rest[f"{name}_{part}"] for part in ("weights", "weights_scale", "bias"))
        require(codes, U8, local_num_experts, rows, x.shape[1] // 2)
        require(scales, E4M3, local_num_experts, rows, x.shape[1] // 32)
        assert bias is None or bias.dtype == torch.float32
        matrix = QuantTensor(Format.MXFP4, codes[slot], _unswizzled(scales[slot], rows, x.shape[1] // 32))
        shuffled = x @ matrix.dequantise().T + (0 if bias is None else bias[slot])
        return shuffled[:, get_w2_permute_indices_with_cache({}, codes[slot], 128).argsort()]

    def expert(x, slot):
        both = project(x, slot, "gemm1", 2 * intermediate_size)
        inner = _activate(both[:, 1::2], both[:, 0::2], gemm1_alpha, gemm1_beta, gemm1_clamp_limit, slot)
        inner = inner if hidden_states_scale is None else quantise(inner, Format.MXFP8).dequantise()
        return project(inner, slot, "gemm2", hidden)

    weights = (topk_ids << 16).view(torch.float32)
    return _routed(x, topk_ids >> 16, weights, (local_num_experts, num_experts), expert, output)


@real
def scaled_fp4_grouped_quantize(a, mask, a_global_sf):
    slots, rows, cols = a.shape
    require(a, BF16, *a.shape), require(mask, torch.int32, slots), require(a_global_sf, torch.float32, slots)
    codes, scales = garbage(slots, rows, cols // 2, dtype=U8), garbage(slots, rows, cols // 16, dtype=E4M3)
    for slot, count in enumerate(mask.tolist()):
        codes[slot, :count], scales[slot, :count], _ = quantise(
            a[slot, :count], Format.NVFP4, 1 / a_global_sf[slot]
        ).parts
    codes, tiles = blackwell_layout(codes, scales)
    return codes, tiles.view(E4M3)


@real
def silu_and_mul_scaled_nvfp4_experts_quantize(a, mask, a_global_sf):
    require(a, BF16, *a.shape)
    gate, up = a.float().chunk(2, 2)
    return scaled_fp4_grouped_quantize((torch.nn.functional.silu(gate) * up).to(BF16), mask, a_global_sf)


@real
def grouped_gemm_nt_masked(lhs, rhs, out, masked_m, ab_dtype, sf_dtype, c_dtype, sf_vec_size, alpha, alpha_dtype):
    assert (ab_dtype, sf_dtype, c_dtype) == ("float4_e2m1fn", "float8_e4m3fn", "bfloat16")
    assert (sf_vec_size, alpha_dtype, lhs[1].dtype, rhs[1].dtype) == (16, "float32", E4M3, E4M3)
    (rows, half, slots), cols = lhs[0].shape, len(rhs[0])
    x, weights, y = (part.permute(2, 0, 1) for part in (lhs[0], rhs[0], out))
    require(x, U8, slots, rows, half), require(weights, U8, slots, cols, half), require(y, BF16, slots, rows, cols)
    require(alpha, torch.float32, 1, 1, slots), require(masked_m, torch.int32, slots)
    assert half % 64 == 0
    y.fill_(torch.nan)
    for slot, count in enumerate(masked_m.tolist()):
        left, right = (
            QuantTensor(Format.NVFP4, codes[slot], _unswizzled(tiles[slot], codes.shape[1], half // 8).view(E4M3))
            for codes, tiles in ((x, lhs[1].permute(5, 2, 4, 0, 1, 3)), (weights, rhs[1]))
        )
        y[slot, :count] = left.dequantise()[:count] @ right.dequantise().T * alpha[0, 0, slot]


def install():
    def named(*functions):
        return {function.__name__: function for function in functions}

    package = provide("flashinfer", **named(scaled_fp4_grouped_quantize, silu_and_mul_scaled_nvfp4_experts_quantize))
    interleavers = interleave_moe_weights_for_sm90_mixed_gemm, interleave_moe_scales_for_sm90_mixed_gemm
    provide("flashinfer.fused_moe", **named(cutlass_fused_moe, trtllm_fp4_block_scale_routed_moe, *interleavers))
    provide("flashinfer.fused_moe.core", **named(get_w2_permute_indices_with_cache))
    provide("flashinfer.gemm", **named(grouped_gemm_nt_masked))
    return package
