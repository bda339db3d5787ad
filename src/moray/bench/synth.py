"""Write a checkpoint with random weights, in the Hub's layout and at a real model's size.

    python -m moray.bench.synth gpt-oss-20b /tmp/gpt-oss-20b
    python -m moray.bench.synth qwen3-30b-a3b /tmp/qwen --format fp8 --layers 4
    python -m moray.bench.synth qwen3.5-35b-a3b /tmp/qwen3.5
    python -m moray.bench.synth r1-rank /tmp/r1-rank
    python -m moray.bench.synth glm5-rank /tmp/glm5-rank
    python -m moray.bench.synth v4-flash-rank /tmp/v4-flash-rank

Two engines that load the same folder do the same work, so their speeds compare. The embedding
dominates the residual stream, which spreads tokens evenly over the experts. Speed only: the
text such a model writes means nothing, and no tokenizer is written.
"""

import argparse
import json
import math
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

Tensors = dict[str, torch.Tensor]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WRITERS = 8  # files written at once

GPT_OSS_20B = {
    "architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "hidden_act": "silu",
    "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 24,
    "num_local_experts": 32, "num_experts_per_tok": 4, "experts_per_token": 4,
    "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "attention_bias": True,
    "sliding_window": 128, "swiglu_limit": 7.0, "rms_norm_eps": 1e-5, "vocab_size": 201088,
    "max_position_embeddings": 131072, "initial_context_length": 4096, "rope_theta": 150000,
    "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0,
                     "original_max_position_embeddings": 4096, "truncate": False},
    "eos_token_id": 200002, "pad_token_id": 199999,
}  # fmt: skip
QWEN3_30B_A3B = {
    "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "hidden_act": "silu",
    "hidden_size": 2048, "intermediate_size": 6144, "moe_intermediate_size": 768,
    "num_hidden_layers": 48, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True,
    "decoder_sparse_step": 1, "mlp_only_layers": [], "num_attention_heads": 32,
    "num_key_value_heads": 4, "head_dim": 128, "attention_bias": False, "rms_norm_eps": 1e-6,
    "vocab_size": 151936, "max_position_embeddings": 40960, "rope_theta": 1000000.0,
    "bos_token_id": 151643, "eos_token_id": 151645,
}  # fmt: skip
# The expert work of one DeepSeek-R1 rank at EP 8 (32 of 256 experts), in a Qwen3 shell.
R1_SHARD = QWEN3_30B_A3B | {
    "hidden_size": 7168, "moe_intermediate_size": 2048, "num_experts": 32,
    "num_hidden_layers": 2, "vocab_size": 1024, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
# All the work of one DeepSeek-R1 rank at EP 8, latent attention included, in one dense and six MoE layers.
R1_RANK = {
    "architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "hidden_act": "silu",
    "hidden_size": 7168, "intermediate_size": 18432, "moe_intermediate_size": 2048, "num_hidden_layers": 7,
    "first_k_dense_replace": 1, "moe_layer_freq": 1, "n_routed_experts": 32, "n_shared_experts": 1,
    "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "norm_topk_prob": True, "topk_method": "noaux_tc",
    "scoring_func": "sigmoid", "routed_scaling_factor": 2.5, "num_attention_heads": 128, "num_key_value_heads": 128,
    "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
    "attention_bias": False, "rms_norm_eps": 1e-6, "vocab_size": 129280, "max_position_embeddings": 163840,
    "rope_theta": 10000, "num_nextn_predict_layers": 0, "bos_token_id": 0, "eos_token_id": 1,
    "rope_scaling": {"type": "yarn", "factor": 40, "beta_fast": 32, "beta_slow": 1, "mscale": 1.0,
                     "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096},
}  # fmt: skip
# Likewise of GLM-5, with an indexer in every layer. `--hf-overrides '{"index_topk_freq": 4}'` shares them as 5.2 does.
GLM5_RANK = R1_RANK | {
    "architectures": ["GlmMoeDsaForCausalLM"], "model_type": "glm_moe_dsa", "hidden_size": 6144,
    "intermediate_size": 12288, "n_group": 1, "topk_group": 1, "num_attention_heads": 64, "num_key_value_heads": 64,
    "q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256, "index_n_heads": 32, "index_head_dim": 128,
    "index_topk": 2048, "indexer_rope_interleave": True, "rms_norm_eps": 1e-5, "vocab_size": 154880,
    "max_position_embeddings": 202752, "rope_theta": 1000000, "rope_scaling": None,
}  # fmt: skip
# Likewise of DeepSeek-V4-Flash, in eight layers with about the model's shares of each kind.
V4_FLASH_RANK = {
    "architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4", "hidden_act": "silu", "hidden_size": 4096,
    "moe_intermediate_size": 2048, "num_hidden_layers": 8, "num_hash_layers": 1, "n_routed_experts": 32,
    "n_shared_experts": 1, "num_experts_per_tok": 6, "norm_topk_prob": True, "topk_method": "noaux_tc",
    "scoring_func": "sqrtsoftplus", "routed_scaling_factor": 1.5, "swiglu_limit": 10.0, "expert_dtype": "fp4",
    "num_attention_heads": 64, "num_key_value_heads": 1, "head_dim": 512, "qk_rope_head_dim": 64, "q_lora_rank": 1024,
    "o_groups": 8, "o_lora_rank": 1024, "sliding_window": 128, "index_n_heads": 64, "index_head_dim": 128,
    "index_topk": 512, "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "attention_bias": False,
    "rms_norm_eps": 1e-6, "vocab_size": 129280, "max_position_embeddings": 1048576, "rope_theta": 10000,
    "compress_rope_theta": 160000, "num_nextn_predict_layers": 0, "bos_token_id": 0, "eos_token_id": 1,
    "rope_scaling": {"type": "yarn", "factor": 16, "beta_fast": 32, "beta_slow": 1,
                     "original_max_position_embeddings": 65536},
}  # fmt: skip
# The text model alone, without the vision tower and the draft layer.
QWEN35_35B_A3B = {
    "architectures": ["Qwen3_5MoeForCausalLM"], "model_type": "qwen3_5_moe_text", "hidden_act": "silu",
    "hidden_size": 2048, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "num_hidden_layers": 40,
    "num_experts": 256, "num_experts_per_tok": 8, "mlp_only_layers": [], "full_attention_interval": 4,
    "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256, "attention_bias": False,
    "attn_output_gate": True, "linear_conv_kernel_dim": 4, "linear_num_key_heads": 16, "linear_key_head_dim": 128,
    "linear_num_value_heads": 32, "linear_value_head_dim": 128, "mamba_ssm_dtype": "float32", "rms_norm_eps": 1e-6,
    "vocab_size": 248320, "max_position_embeddings": 262144, "eos_token_id": 248044,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25,
                        "mrope_interleaved": True, "mrope_section": [11, 11, 10]},
}  # fmt: skip
MODELS = {
    "gpt-oss-20b": GPT_OSS_20B,
    "qwen3-30b-a3b": QWEN3_30B_A3B,
    "qwen3.5-35b-a3b": QWEN35_35B_A3B,
    "r1-shard": R1_SHARD,
    "r1-rank": R1_RANK,
    "glm5-rank": GLM5_RANK,
    "v4-flash-rank": V4_FLASH_RANK,
}
ATTENTION_GAIN = 0.05  # small, so that the embedding dominates
V4_EXPERT_GAIN = 0.2

QUANTIZATION_CONFIGS: dict[str, dict[str, Any]] = {
    "mxfp4": {"quant_method": "mxfp4", "modules_to_not_convert": [
        "model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]},
    "fp8": {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic",
            "weight_block_size": [128, 128]},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16,
              "ignore": ["lm_head", "*self_attn*", "*mlp.gate"]},
    "int4": {"quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["re:.*_attn.*"],
             "config_groups": {"group_0": {"targets": ["Linear"], "weights": {
                 "type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True}}}},
}  # fmt: skip


def normal(*shape: int, std: float) -> torch.Tensor:
    return (torch.randn(shape, device=DEVICE) * std).bfloat16()


def ones(size: int) -> torch.Tensor:
    return torch.ones(size, dtype=torch.bfloat16)


def random_bytes(*shape: int, low: int = 0, high: int = 256) -> torch.Tensor:
    return torch.randint(low, high, shape, dtype=torch.uint8, device=DEVICE)


def linear(name: str, rows: int, cols: int, fmt: str, gain: float = 1.0) -> Tensors:
    """One projection whose outputs have about `gain` times its inputs' spread."""
    std = gain * cols**-0.5
    if fmt == "fp8":
        scales = (0.5 + torch.rand(math.ceil(rows / 128), math.ceil(cols / 128))) * std / 64
        codes = normal(rows, cols, std=64).clamp(-448, 448).to(torch.float8_e4m3fn)
        return {f"{name}.weight": codes, f"{name}.weight_scale_inv": scales}
    if fmt == "nvfp4":
        scales = 64 + 128 * torch.rand(rows, cols // 16, device=DEVICE)
        return {
            f"{name}.weight": random_bytes(rows, cols // 2),
            f"{name}.weight_scale": scales.to(torch.float8_e4m3fn),
            f"{name}.weight_scale_2": torch.tensor(std / 384),
            f"{name}.input_scale": torch.tensor(8 / (6 * 448)),
        }
    if fmt == "int4":  # a scale of either sign, since the codes' mean is not zero
        codes = random_bytes(rows, cols // 2).view(torch.int32)
        return {f"{name}.weight_packed": codes, f"{name}.weight_scale": normal(rows, cols // 32, std=std / 4.6)}
    return {f"{name}.weight": normal(rows, cols, std=std)}


def mlp(name: str, hidden: int, inner: int, fmt: str) -> Tensors:
    out = linear(f"{name}.gate_proj", inner, hidden, fmt) | linear(f"{name}.up_proj", inner, hidden, fmt)
    return out | linear(f"{name}.down_proj", hidden, inner, fmt, 0.2)


def attention(config: dict[str, Any], fmt: str) -> Tensors:
    hidden, head = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    gates = queries if config.get("attn_output_gate") else 0
    shapes = {"q": (queries + gates, hidden), "k": (keys, hidden), "v": (keys, hidden),
              "o": (hidden, queries)}  # fmt: skip
    out = {"input_layernorm.weight": ones(hidden), "post_attention_layernorm.weight": ones(hidden)}
    for part, (rows, cols) in shapes.items():
        out |= linear(f"self_attn.{part}_proj", rows, cols, fmt, ATTENTION_GAIN if part == "o" else 1.0)
        if config["attention_bias"]:
            out[f"self_attn.{part}_proj.bias"] = normal(rows, std=0.002)
    return out


def gpt_oss_layer(config: dict[str, Any]) -> Tensors:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    experts = config["num_local_experts"]
    out = attention(config, "bf16") | linear("mlp.router", experts, hidden, "bf16")
    out["mlp.router.bias"] = normal(experts, std=0.002)
    out["self_attn.sinks"] = normal(config["num_attention_heads"], std=1)
    for part, rows, cols, exponent in (("gate_up", 2 * inner, hidden, 119), ("down", hidden, inner, 115)):
        name = f"mlp.experts.{part}_proj"
        out[f"{name}_blocks"] = random_bytes(experts, rows, cols // 32, 16)
        out[f"{name}_scales"] = random_bytes(experts, rows, cols // 32, low=exponent - 1, high=exponent + 2)
        out[f"{name}_bias"] = normal(experts, rows, std=0.002)
    return out


def qwen3_layer(config: dict[str, Any], fmt: str) -> Tensors:
    hidden, inner = config["hidden_size"], config["moe_intermediate_size"]
    out = attention(config, "fp8" if fmt == "fp8" else "bf16")
    out |= linear("mlp.gate", config["num_experts"], hidden, "bf16")
    out |= {f"self_attn.{part}_norm.weight": ones(config["head_dim"]) for part in "qk"}
    for expert in range(config["num_experts"]):
        out |= mlp(f"mlp.experts.{expert}", hidden, inner, fmt)
    return out


def delta_net(config: dict[str, Any], fmt: str) -> Tensors:
    hidden, heads, head = config["hidden_size"], config["linear_num_value_heads"], config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * head
    out = linear("in_proj_qkv", channels, hidden, fmt) | linear("in_proj_z", heads * head, hidden, fmt)
    out |= linear("in_proj_a", heads, hidden, "bf16") | linear("in_proj_b", heads, hidden, "bf16")
    out |= linear("out_proj", hidden, heads * head, fmt, ATTENTION_GAIN)
    out["conv1d.weight"] = normal(channels, 1, config["linear_conv_kernel_dim"], std=0.5)
    out |= {"norm.weight": ones(head), "A_log": torch.randn(heads) - 3, "dt_bias": normal(heads, std=1)}
    return {f"linear_attn.{name}": tensor for name, tensor in out.items()}


def qwen35_layer(config: dict[str, Any], fmt: str, index: int) -> Tensors:
    hidden, dense = config["hidden_size"], "fp8" if fmt == "fp8" else "bf16"
    out = qwen3_layer(config, fmt) | linear("mlp.shared_expert_gate", 1, hidden, "bf16")
    out |= mlp("mlp.shared_expert", hidden, config["shared_expert_intermediate_size"], fmt)
    out |= {name: torch.zeros_like(out[name]) for name in out if "norm" in name}  # they multiply by 1 + weight
    if config["layer_types"][index] == "full_attention":
        return out
    return {name: out[name] for name in out if not name.startswith("self_attn")} | delta_net(config, dense)


def indexer(config: dict[str, Any], fmt: str) -> Tensors:
    hidden, heads, dim = config["hidden_size"], config["index_n_heads"], config["index_head_dim"]
    out = linear("wq_b", heads * dim, config["q_lora_rank"], fmt) | linear("wk", dim, hidden, fmt)
    out |= linear("weights_proj", heads, hidden, "bf16")
    out |= {"k_norm.weight": ones(dim), "k_norm.bias": normal(dim, std=0.1)}
    return {f"self_attn.indexer.{name}": tensor for name, tensor in out.items()}


def deepseek_layer(config: dict[str, Any], fmt: str, index: int) -> Tensors:
    hidden, heads, experts = config["hidden_size"], config["num_attention_heads"], config["n_routed_experts"]
    q_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
    nope, rope, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden,
             "self_attn.q_a_layernorm": q_rank, "self_attn.kv_a_layernorm": kv_rank}  # fmt: skip
    shapes = {"q_a_proj": (q_rank, hidden), "q_b_proj": (heads * (nope + rope), q_rank),
              "kv_a_proj_with_mqa": (kv_rank + rope, hidden), "kv_b_proj": (heads * (nope + value), kv_rank),
              "o_proj": (hidden, heads * value)}  # fmt: skip
    out = {f"{name}.weight": ones(size) for name, size in norms.items()}
    for name, (rows, cols) in shapes.items():
        gain = ATTENTION_GAIN if name == "o_proj" else 1.0
        out |= linear(f"self_attn.{name}", rows, cols, "fp8" if fmt == "fp8" else "bf16", gain)
    if "index_topk" in config:
        out |= indexer(config, "fp8" if fmt == "fp8" else "bf16")
    if index < config["first_k_dense_replace"]:
        mlps = {"mlp": config["intermediate_size"]}
    else:
        names = ["mlp.shared_experts", *(f"mlp.experts.{expert}" for expert in range(experts))]
        mlps = dict.fromkeys(names, config["moe_intermediate_size"])
        out |= linear("mlp.gate", experts, hidden, "bf16") | {"mlp.gate.e_score_correction_bias": torch.zeros(experts)}
    for name, inner in mlps.items():
        out |= mlp(name, hidden, inner, fmt)
    return out


def v4_linear(name: str, rows: int, cols: int, fmt: str, gain: float = 1.0) -> Tensors:
    """DeepSeek-V4's own formats, whose scales are powers of two."""
    if fmt not in ("fp8", "fp4"):
        return linear(name, rows, cols, fmt, gain)
    if fmt == "fp8":
        codes, size = normal(rows, cols, std=64).clamp(-448, 448).to(torch.float8_e4m3fn), 64
        shape = math.ceil(rows / 128), math.ceil(cols / 128)
    else:
        codes, size, shape = random_bytes(rows, cols // 2).view(torch.int8), 3, (rows, cols // 32)
    exponent = 127 + round(math.log2(gain * cols**-0.5 / size))
    scales = random_bytes(*shape, low=exponent - 1, high=exponent + 1).view(torch.float8_e8m0fnu)
    return {f"{name}.weight": codes, f"{name}.scale": scales}


def v4_gates(name: str, config: dict[str, Any], logits: int, scales: int) -> Tensors:
    cols = config["hc_mult"] * config["hidden_size"]
    projection, bias = torch.randn(logits, cols) * cols**-0.5, torch.randn(logits)
    return {f"{name}_fn": projection, f"{name}_base": bias, f"{name}_scale": 0.5 + torch.rand(scales)}


def v4_attention(config: dict[str, Any], fmt: str, ratio: int) -> Tensors:
    hidden, heads, dim, rank = (
        config[key] for key in ("hidden_size", "num_attention_heads", "head_dim", "q_lora_rank")
    )
    groups, index_heads, index_dim = config["o_groups"], config["index_n_heads"], config["index_head_dim"]
    ranks = groups * config["o_lora_rank"]
    out = v4_linear("wq_a", rank, hidden, fmt) | v4_linear("wq_b", heads * dim, rank, fmt)
    out |= v4_linear("wkv", dim, hidden, fmt) | v4_linear("wo_a", ranks, heads * dim // groups, fmt)
    out |= v4_linear("wo_b", hidden, ranks, fmt, ATTENTION_GAIN)
    out |= {"q_norm.weight": ones(rank), "kv_norm.weight": ones(dim), "attn_sink": torch.randn(heads)}
    compressors = {"compressor": dim} if ratio else {}
    if ratio == 4:
        compressors["indexer.compressor"] = index_dim
        out |= v4_linear("indexer.wq_b", index_heads * index_dim, rank, fmt)
        out |= linear("indexer.weights_proj", index_heads, hidden, "bf16")
    for name, width in compressors.items():
        rows = 2 * width if ratio == 4 else width
        out |= linear(f"{name}.wkv", rows, hidden, "bf16") | linear(f"{name}.wgate", rows, hidden, "bf16")
        out |= {f"{name}.ape": torch.randn(ratio, rows), f"{name}.norm.weight": ones(width)}
    return {f"attn.{name}": tensor for name, tensor in out.items()}


def v4_shards(config: dict[str, Any], fmt: str) -> Iterator[Tensors]:
    """Under DeepSeek's own names."""
    vocab, hidden, inner = config["vocab_size"], config["hidden_size"], config["moe_intermediate_size"]
    experts, streams, dense = config["n_routed_experts"], config["hc_mult"], "bf16" if fmt == "bf16" else "fp8"
    formats = {f"experts.{expert}": config["expert_dtype"] if fmt == "fp8" else fmt for expert in range(experts)}
    for index, ratio in enumerate(config["compress_ratios"]):
        out = v4_attention(config, dense, ratio) | linear("ffn.gate", experts, hidden, "bf16")
        for block in ("attn", "ffn"):
            out |= v4_gates(f"hc_{block}", config, (2 + streams) * streams, 3) | {f"{block}_norm.weight": ones(hidden)}
        if index < config["num_hash_layers"]:
            out["ffn.gate.tid2eid"] = torch.rand(vocab, experts).topk(config["num_experts_per_tok"]).indices
        else:
            out["ffn.gate.bias"] = torch.zeros(experts)
        for name, own in (formats | {"shared_experts": dense}).items():
            out |= v4_linear(f"ffn.{name}.w1", inner, hidden, own) | v4_linear(f"ffn.{name}.w3", inner, hidden, own)
            out |= v4_linear(f"ffn.{name}.w2", hidden, inner, own, V4_EXPERT_GAIN)
        yield {f"layers.{index}.{name}": tensor for name, tensor in out.items()}
    yield {"embed.weight": normal(vocab, hidden, std=1), "norm.weight": ones(hidden)}
    yield linear("head", vocab, hidden, "bf16", 2.0) | v4_gates("hc_head", config, streams, 1)


def shards(model: str, config: dict[str, Any], fmt: str) -> Iterator[Tensors]:
    """Each layer, the embedding, and the head."""
    for i in range(config["num_hidden_layers"]):
        if model in ("r1-rank", "glm5-rank"):
            layer = deepseek_layer(config, fmt, i)
        elif model == "qwen3.5-35b-a3b":
            layer = qwen35_layer(config, fmt, i)
        else:
            layer = gpt_oss_layer(config) if fmt == "mxfp4" else qwen3_layer(config, fmt)
        yield {f"model.layers.{i}.{name}": tensor for name, tensor in layer.items()}
    vocab, hidden = config["vocab_size"], config["hidden_size"]
    yield {"model.embed_tokens.weight": normal(vocab, hidden, std=1), "model.norm.weight": ones(hidden)}
    yield linear("lm_head", vocab, hidden, "bf16", 2.0)


def save(tensors: Tensors, path: Path) -> None:
    save_file({name: tensor.cpu() for name, tensor in tensors.items()}, path, {"format": "pt"})


def write_checkpoint(model: str, folder: Path, fmt: str, layers: int | None) -> None:
    torch.manual_seed(0)
    config: dict[str, Any] = MODELS[model] | {"torch_dtype": "bfloat16", "tie_word_embeddings": False}
    count = config["num_hidden_layers"] = layers or config["num_hidden_layers"]
    if model == "gpt-oss-20b":
        fmt = "mxfp4"
        config["layer_types"] = ["full_attention" if i % 2 else "sliding_attention" for i in range(count)]
    unquantised = ["mlp.gate"]
    if model == "glm5-rank":
        unquantised.append("self_attn.indexer.weights_proj")
    if model == "qwen3.5-35b-a3b":
        config["layer_types"] = ["linear_attention" if (i + 1) % 4 else "full_attention" for i in range(count)]
        unquantised += [
            "mlp.shared_expert_gate",
            "linear_attn.conv1d",
            "linear_attn.in_proj_a",
            "linear_attn.in_proj_b",
        ]
    if fmt != "bf16":
        config["quantization_config"] = dict(QUANTIZATION_CONFIGS[fmt])
    if v4 := model == "v4-flash-rank":
        if fmt == "int4":
            raise SystemExit("DeepSeek-V4 is not published in int4")
        config["compress_ratios"] = [0, *[4, 128] * count][:count]
        if fmt != "bf16":
            experts = {"moe_quant_algo": "NVFP4"} if fmt == "nvfp4" else {}
            config["quantization_config"] = QUANTIZATION_CONFIGS["fp8"] | {"scale_fmt": "ue8m0"} | experts
    elif fmt == "fp8":
        names = [f"model.layers.{i}.{name}" for i in range(count) for name in unquantised]
        config["quantization_config"]["modules_to_not_convert"] = ["lm_head", *names]
    folder.mkdir(parents=True, exist_ok=True)
    weight_map: dict[str, str] = {}
    with ThreadPoolExecutor(WRITERS) as pool:
        writes: deque[Future[None]] = deque()
        for index, tensors in enumerate(v4_shards(config, fmt) if v4 else shards(model, config, fmt)):
            file = f"model-{index + 1:05}-of-{count + 2:05}.safetensors"
            weight_map.update(dict.fromkeys(tensors, file))
            writes.append(pool.submit(save, tensors, folder / file))
            if len(writes) > WRITERS:  # or the whole model would queue up in memory
                writes.popleft().result()
        for write in writes:
            write.result()
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--format",
        choices=["bf16", "fp8", "nvfp4", "int4"],
        default="fp8",
        help="gpt-oss is always MXFP4; V4 in fp8 has FP4 experts",
    )
    parser.add_argument("--layers", type=int)
    args = parser.parse_args()
    write_checkpoint(args.model, args.folder, args.format, args.layers)
