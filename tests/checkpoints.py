"""Tiny seeded checkpoints in the Hub's layouts, and transformers as the oracle for them.

Nothing here uses Moray: the quantised formats are decoded a second time, independently.
"""

import json
import os
import re
import tempfile
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB, EOS = 272, 256
SPECIAL = ["<|end_of_text|>", "<|start_of_role|>", "<|end_of_role|>", "<|tool_call|>"]
TEMPLATE = (
    "{% for m in messages %}<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}<|end_of_text|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>{% endif %}"
)
COMMON = {
    "vocab_size": VOCAB, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
    "num_experts_per_tok": 2, "max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "hidden_act": "silu",
    "rope_theta": 10000.0, "eos_token_id": EOS, "bos_token_id": EOS, "pad_token_id": EOS,
    "tie_word_embeddings": False, "torch_dtype": "bfloat16",
}  # fmt: skip
GRANITE = {
    "architectures": ["GraniteMoeForCausalLM"], "model_type": "granitemoe", "hidden_size": 256,
    "intermediate_size": 64, "num_local_experts": 8, "attention_multiplier": 0.1, "embedding_multiplier": 0.5,
    "residual_multiplier": 0.7, "logits_scaling": 6.0, "tie_word_embeddings": True, "rope_scaling": None,
}  # fmt: skip
GPT_OSS = {
    "architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "hidden_size": 96, "intermediate_size": 160,
    "num_local_experts": 8, "head_dim": 64, "attention_bias": True, "sliding_window": 24, "swiglu_limit": 7.0,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0,
                     "original_max_position_embeddings": 64, "truncate": False},
}  # fmt: skip
QWEN3 = {
    "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "hidden_size": 256, "head_dim": 64,
    "intermediate_size": 512, "moe_intermediate_size": 128, "num_experts": 8, "norm_topk_prob": True,
    "decoder_sparse_step": 1, "mlp_only_layers": [], "attention_bias": False,
}  # fmt: skip
MIXTRAL = {
    "architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "hidden_size": 256, "intermediate_size": 96,
    "num_local_experts": 8, "sliding_window": None,
}  # fmt: skip
DEEPSEEK = {
    "architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "hidden_size": 128, "num_hidden_layers": 3,
    "num_key_value_heads": 4, "q_lora_rank": 96, "kv_lora_rank": 512, "qk_nope_head_dim": 32, "qk_rope_head_dim": 64,
    "v_head_dim": 48, "first_k_dense_replace": 1, "intermediate_size": 208, "moe_intermediate_size": 128,
    "n_routed_experts": 8, "n_shared_experts": 1, "n_group": 4, "topk_group": 2, "norm_topk_prob": True,
    "routed_scaling_factor": 2.5, "scoring_func": "sigmoid", "num_nextn_predict_layers": 1,
    "rope_scaling": {"type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0,
                     "mscale_all_dim": 1.0, "original_max_position_embeddings": 64},
}  # fmt: skip
LLAMA4 = {
    "architectures": ["Llama4ForCausalLM"], "model_type": "llama4_text", "hidden_size": 128, "head_dim": 64,
    "intermediate_size": 96, "intermediate_size_mlp": 160, "num_local_experts": 8, "num_experts_per_tok": 1,
    "num_hidden_layers": 3, "moe_layers": [0, 2], "no_rope_layers": [], "no_rope_layer_interval": 2,
    "attention_chunk_size": 32, "floor_scale": 20, "attn_scale": 0.5, "use_qk_norm": True,
    "rope_scaling": {"rope_type": "llama3", "factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
                     "original_max_position_embeddings": 64},
}  # fmt: skip
DEEPSEEK_MOE = {
    "hidden_size": 128, "num_hidden_layers": 3, "first_k_dense_replace": 1, "intermediate_size": 208,
    "moe_intermediate_size": 64, "n_routed_experts": 8, "n_shared_experts": 1, "n_group": 1, "topk_group": 1,
    "norm_topk_prob": True, "routed_scaling_factor": 2.5,
}  # fmt: skip
MLA = {
    "num_key_value_heads": 4, "q_lora_rank": 96, "kv_lora_rank": 512, "qk_nope_head_dim": 32, "qk_rope_head_dim": 64,
    "v_head_dim": 48,
}  # fmt: skip
GLM4 = DEEPSEEK_MOE | {
    "architectures": ["Glm4MoeForCausalLM"], "model_type": "glm4_moe", "num_attention_heads": 24, "head_dim": 64,
    "attention_bias": True, "use_qk_norm": True, "partial_rotary_factor": 0.5, "num_nextn_predict_layers": 1,
}  # fmt: skip
GLM4_LITE = DEEPSEEK_MOE | MLA | {
    "architectures": ["Glm4MoeLiteForCausalLM"], "model_type": "glm4_moe_lite", "num_attention_heads": 10,
    "num_key_value_heads": 10, "qk_nope_head_dim": 48, "v_head_dim": 64, "topk_method": "noaux_tc",
}  # fmt: skip
MINIMAX = {
    "architectures": ["MiniMaxM2ForCausalLM"], "model_type": "minimax_m2", "hidden_size": 128, "head_dim": 64,
    "num_attention_heads": 12, "intermediate_size": 96, "num_local_experts": 8, "rotary_dim": 32, "use_qk_norm": True,
    "qk_norm_type": "per_layer", "use_routing_bias": True, "scoring_func": "sigmoid", "num_mtp_modules": 3,
    "partial_rotary_factor": 0.5,
}  # fmt: skip
KIMI_K2 = DEEPSEEK_MOE | MLA | {
    "architectures": ["DeepseekV3ForCausalLM"], "model_type": "kimi_k2", "topk_method": "noaux_tc",
    "rope_scaling": DEEPSEEK["rope_scaling"] | {"beta_fast": 1.0},
}  # fmt: skip
KIMI_K25 = {
    "architectures": ["KimiK25ForConditionalGeneration"], "model_type": "kimi_k25", "text_config": COMMON | KIMI_K2,
    "tie_word_embeddings": False, "projection_hidden_size": 32,
    "vision_config": {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1},
}  # fmt: skip
DEEPSEEK_V2 = DEEPSEEK_MOE | MLA | {
    "architectures": ["DeepseekV2ForCausalLM"], "model_type": "deepseek_v2", "n_shared_experts": 2,
    "scoring_func": "softmax", "norm_topk_prob": False, "topk_method": "group_limited_greedy", "n_group": 4,
    "topk_group": 2, "num_experts_per_tok": 3,
    "rope_scaling": DEEPSEEK["rope_scaling"] | {"mscale": 0.707, "mscale_all_dim": 0.707},
}  # fmt: skip
SPARSE = DEEPSEEK_MOE | MLA | {"index_n_heads": 32, "index_head_dim": 128, "index_topk": 20, "q_lora_rank": 128}
DEEPSEEK_V32 = SPARSE | {
    "architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32", "n_group": 4, "topk_group": 2,
    "rope_scaling": DEEPSEEK["rope_scaling"],
}  # fmt: skip
GLM5 = SPARSE | {
    "architectures": ["GlmMoeDsaForCausalLM"], "model_type": "glm_moe_dsa", "qk_nope_head_dim": 48, "v_head_dim": 64,
    "indexer_types": ["full", "full", "shared"], "indexer_rope_interleave": True,
}  # fmt: skip
DEEPSEEK_V4 = {
    "architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4", "hidden_size": 128, "num_hidden_layers": 4,
    "num_key_value_heads": 1, "head_dim": 512, "qk_rope_head_dim": 64, "q_lora_rank": 128, "o_groups": 2,
    "o_lora_rank": 128, "sliding_window": 24, "compress_ratios": [0, 4, 128, 4, 0], "compress_rope_theta": 160000.0,
    "index_n_heads": 32, "index_head_dim": 128, "index_topk": 8, "hc_mult": 4, "hc_sinkhorn_iters": 3, "hc_eps": 1e-6,
    "n_routed_experts": 8, "n_shared_experts": 1, "moe_intermediate_size": 128, "num_hash_layers": 1,
    "scoring_func": "sqrtsoftplus", "routed_scaling_factor": 1.5, "swiglu_limit": 1.5,
    "rope_scaling": {"type": "yarn", "factor": 32, "beta_fast": 32, "beta_slow": 1,
                     "original_max_position_embeddings": 64},
}  # fmt: skip
HYBRID = {
    "hidden_size": 128, "num_hidden_layers": 3, "head_dim": 256, "moe_intermediate_size": 128, "num_experts": 8,
    "shared_expert_intermediate_size": 128, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4, "full_attention_interval": 2,
}  # fmt: skip
QWEN3_NEXT = HYBRID | {
    "architectures": ["Qwen3NextForCausalLM"], "model_type": "qwen3_next", "partial_rotary_factor": 0.25,
    "intermediate_size": 512, "norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": [],
}  # fmt: skip
QWEN35_TEXT = HYBRID | {
    "architectures": ["Qwen3_5MoeForCausalLM"], "model_type": "qwen3_5_moe_text", "attn_output_gate": True,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"], "mtp_num_hidden_layers": 1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.25,
                        "mrope_interleaved": True, "mrope_section": [11, 11, 10]},
}  # fmt: skip
QWEN35 = {
    "architectures": ["Qwen3_5MoeForConditionalGeneration"], "model_type": "qwen3_5_moe", "tie_word_embeddings": False,
    "text_config": {key: value for key, value in (COMMON | QWEN35_TEXT).items() if key != "architectures"},
    "vision_config": {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128,
                      "num_position_embeddings": 16, "patch_size": 2},
}  # fmt: skip
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
FAMILIES = {
    "granite": GRANITE,
    "gpt_oss": GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}},
    "gpt_oss_bf16": GPT_OSS,
    "qwen3": QWEN3,
    "qwen3_fp8": QWEN3 | {"quantization_config": FP8},
    "qwen3_next": QWEN3_NEXT,
    "qwen35": QWEN35,
    "qwen35_fp8": QWEN35_TEXT | {"quantization_config": FP8},
    "mixtral": MIXTRAL,
    "deepseek": DEEPSEEK,
    "deepseek_fp8": DEEPSEEK | {"quantization_config": FP8},
    "llama4": LLAMA4,
    "glm4": GLM4,
    "glm4_lite": GLM4_LITE,
    "minimax": MINIMAX,
    "kimi_k2": KIMI_K2,
    "kimi_k25": KIMI_K25,
    "deepseek_v2": DEEPSEEK_V2,
    "deepseek_v2_lite": DEEPSEEK_V2 | {"q_lora_rank": None, "topk_method": "greedy", "n_group": 1, "topk_group": 1},
    "deepseek_v32": DEEPSEEK_V32,
    "glm5": GLM5,
    "deepseek_v4": DEEPSEEK_V4,
}


def _normal(*shape, std=1.0):
    return (torch.randn(shape) * std).bfloat16()


def _gains(size):
    return (1 + 0.2 * torch.randn(size)).bfloat16()


def _linear(name, rows, cols, fp8=False):
    if not fp8:
        return {f"{name}.weight": _normal(rows, cols, std=cols**-0.5)}
    scales = (0.5 + torch.rand(-(-rows // 128), -(-cols // 128))) * cols**-0.5 / 64
    return {f"{name}.weight": _normal(rows, cols, std=64).to(torch.float8_e4m3fn), f"{name}.weight_scale_inv": scales}


def _mlp(name, hidden, inner, fp8=False, parts=("gate_proj", "up_proj", "down_proj")):
    shapes = zip(parts, [(inner, hidden), (inner, hidden), (hidden, inner)], strict=True)
    return {key: value for part, shape in shapes for key, value in _linear(f"{name}.{part}", *shape, fp8).items()}


def _attention(config, fp8):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    out = {"input_layernorm.weight": _gains(hidden), "post_attention_layernorm.weight": _gains(hidden)}
    if "kv_lora_rank" in config:
        query, latent = config["q_lora_rank"], config["kv_lora_rank"]
        plain, rotary, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
        out |= {"self_attn.q_a_layernorm.weight": _gains(query), "self_attn.kv_a_layernorm.weight": _gains(latent)}
        shapes = {"q_a_proj": (query, hidden), "q_b_proj": (heads * (plain + rotary), query)}
        shapes |= {"kv_a_proj_with_mqa": (latent + rotary, hidden), "kv_b_proj": (heads * (plain + value), latent)}
    else:
        value = config.get("head_dim", hidden // heads)
        keys = config["num_key_value_heads"] * value
        shapes = {"q_proj": (heads * value, hidden), "k_proj": (keys, hidden), "v_proj": (keys, hidden)}
    for part, shape in (shapes | {"o_proj": (hidden, heads * value)}).items():
        out |= _linear(f"self_attn.{part}", *shape, fp8)
        if config.get("attention_bias"):
            out[f"self_attn.{part}.bias"] = _normal(shape[0], std=0.2)
    return out


def _granite(config, _):
    experts, hidden, inner = config["num_local_experts"], config["hidden_size"], config["intermediate_size"]
    return _linear("block_sparse_moe.router.layer", experts, hidden) | {
        "block_sparse_moe.input_linear.weight": _normal(experts, 2 * inner, hidden, std=hidden**-0.5),
        "block_sparse_moe.output_linear.weight": _normal(experts, hidden, inner, std=2 * inner**-0.5),
    }


def _gpt_oss(config, _):
    experts, hidden, inner = config["num_local_experts"], config["hidden_size"], config["intermediate_size"]
    out = _linear("mlp.router", experts, hidden)
    out |= {"mlp.router.bias": _normal(experts, std=0.2), "self_attn.sinks": 2 + _normal(config["num_attention_heads"])}
    # Gate and up are large enough to reach the clamp.
    for part, rows, cols, exponent in (("gate_up", 2 * inner, hidden, 123), ("down", hidden, inner, 118)):
        name = f"mlp.experts.{part}_proj"
        out[f"{name}_bias"] = _normal(experts, rows, std=0.2)
        if "quantization_config" in config:
            out[f"{name}_blocks"] = torch.randint(256, (experts, rows, cols // 32, 16), dtype=torch.uint8)
            out[f"{name}_scales"] = torch.randint(exponent - 1, exponent + 2, (experts, rows, cols // 32)).byte()
        else:
            out[name] = _normal(experts, cols, rows, std=4 * 2.0 ** (exponent - 127))
    return out


def _qwen3(config, _):
    hidden, inner, fp8 = config["hidden_size"], config["moe_intermediate_size"], "quantization_config" in config
    out = _linear("mlp.gate", config["num_experts"], hidden)
    out |= {f"self_attn.{part}_norm.weight": _gains(config["head_dim"]) for part in "qk"}
    for expert in range(config["num_experts"]):
        out |= _mlp(f"mlp.experts.{expert}", hidden, inner, fp8)
    return out


def _mixtral(config, _):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    out = _linear("block_sparse_moe.gate", config["num_local_experts"], hidden)
    for expert in range(config["num_local_experts"]):
        out |= _mlp(f"block_sparse_moe.experts.{expert}", hidden, inner, parts=("w1", "w3", "w2"))
    return out


def _deepseek(config, layer):
    hidden, experts, fp8 = config["hidden_size"], config["n_routed_experts"], "quantization_config" in config
    if layer < config["first_k_dense_replace"]:
        return _mlp("mlp", hidden, config["intermediate_size"], fp8)
    out = _linear("mlp.gate", experts, hidden) | {"mlp.gate.e_score_correction_bias": 5 + 0.1 * torch.randn(experts)}
    for name in ("shared_experts", *(f"experts.{expert}" for expert in range(experts))):
        out |= _mlp(f"mlp.{name}", hidden, config["moe_intermediate_size"], fp8)
    return out


def _llama4(config, layer):
    experts, hidden, inner = config["num_local_experts"], config["hidden_size"], config["intermediate_size"]
    if layer not in config["moe_layers"]:
        return _mlp("feed_forward", hidden, config["intermediate_size_mlp"])
    out = _linear("feed_forward.router", experts, hidden) | _mlp("feed_forward.shared_expert", hidden, inner)
    return out | {
        "feed_forward.experts.gate_up_proj": _normal(experts, hidden, 2 * inner, std=hidden**-0.5),
        "feed_forward.experts.down_proj": _normal(experts, inner, hidden, std=2 * inner**-0.5),
    }


BLOCKS = {
    "granitemoe": _granite, "gpt_oss": _gpt_oss, "qwen3_moe": _qwen3, "mixtral": _mixtral, "deepseek_v3": _deepseek,
    "llama4_text": _llama4,
}  # fmt: skip
"""By `model_type`. transformers writes the tensors of those that have no entry."""


def _transformers_config(folder):
    """With its model's class. transformers has no `kimi_k2`, so the architecture decides."""
    import transformers

    values = json.loads((Path(folder) / "config.json").read_text())
    family = getattr(transformers, values["architectures"][0].replace("KimiK25", "Kimi_K25"))
    return family, family.config_class.from_dict(values | {"model_type": family.config_class.model_type})


def _in_fp8(tensors):
    """Random block FP8 for the projections that Qwen's own FP8 checkpoints quantise."""
    for name in [name for name in tensors if re.search(r"(_proj|_proj_qkv|_proj_z|_proj_qkvz)\.weight$", name)]:
        tensors |= _linear(name.removesuffix(".weight"), *tensors[name].shape, fp8=True)


def _write_by_transformers(folder, fp8):
    """In the layout that it gives as the Hub's. It starts norms and biases as constants, which would hide a misuse."""
    family, config = _transformers_config(folder)
    config.__dict__.pop("quantization_config", None)
    model = family(config).bfloat16()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name.endswith("e_score_correction_bias"):
            tensor.data = 5 + 0.1 * torch.randn(tensor.shape)
        elif name.endswith("mlp.gate.weight"):  # with all of float32's bits
            tensor.data = torch.randn(tensor.shape) * tensor.shape[1] ** -0.5
        elif name.endswith("tid2eid"):
            tensor.data = torch.rand(len(tensor), config.n_routed_experts).argsort(1)[:, : tensor.shape[1]].clone()
        elif name.endswith(("base", "sinks", "position_bias")):
            tensor.data = torch.randn(tensor.shape)
        elif name.endswith("A_log"):  # some heads forget within a few tokens, and some remember hundreds
            tensor.data = torch.linspace(-6, 0, len(tensor))[torch.randperm(len(tensor))]
        elif name.endswith("bias"):
            tensor.data = _normal(*tensor.shape, std=0.2)
        elif tensor.dim() == 1:
            tensor.data = _gains(len(tensor)) - int(not tensor.any())  # some norms multiply by 1 + weight
        elif "embed_tokens" in name:
            tensor.data = _normal(*tensor.shape)
        else:
            tensor.data = _normal(*tensor.shape, std=(2 if "lm_head" in name else 1) * tensor.shape[-1] ** -0.5)
    with tempfile.TemporaryDirectory() as saved:
        model.save_pretrained(saved)
        tensors = load_file(Path(saved) / "model.safetensors")
        # It renames Kimi K2.5's text layers along with the vision tower's, which the Hub and vLLM do not.
        tensors = {name.replace(".model.blocks.", ".model.layers."): tensor for name, tensor in tensors.items()}
        if fp8:
            _in_fp8(tensors)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _write_by_blocks(folder, config, fp8):
    vocab, hidden = config["vocab_size"], config["hidden_size"]
    tensors = {"model.embed_tokens.weight": _normal(vocab, hidden), "model.norm.weight": _gains(hidden)}
    if config["tie_word_embeddings"]:  # mixed signs, or each token would predict itself
        tensors["model.norm.weight"] *= torch.randn(hidden).sign()
    else:
        tensors["lm_head.weight"] = _normal(vocab, hidden, std=2 * hidden**-0.5)
    for layer in range(config["num_hidden_layers"]):
        parts = _attention(config, fp8) | BLOCKS[config["model_type"]](config, layer)
        tensors |= {f"model.layers.{layer}.{name}": tensor for name, tensor in parts.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def write_tokenizer(folder):
    """Token N is the byte N; the special tokens follow."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    rest = [byte for byte in range(256) if byte not in printable]
    vocab = {chr(byte): byte for byte in printable} | {chr(256 + index): byte for index, byte in enumerate(rest)}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": SPECIAL[0], "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_tiny(folder, family="granite", **overrides):
    """Two MoE layers of 8 distinct experts. `overrides` go into config.json."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = ({} if "text_config" in FAMILIES[family] else COMMON) | FAMILIES[family] | overrides
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if config["model_type"] in BLOCKS:
            _write_by_blocks(folder, config, family.endswith("_fp8"))
        else:
            _write_by_transformers(folder, family.endswith("_fp8"))
    write_tokenizer(folder)
    return folder


def edit_tensors(folder, change):
    """Rewrite a tiny checkpoint after `change` has altered its dict of tensors."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def flip_a_bit(folder, name):
    """In the middle of that tensor, in place, and leaving the file's size and modification time as they were."""
    path = folder / "model.safetensors"
    before = path.stat()
    with path.open("r+b") as file:
        start, stop = json.loads(file.read(int.from_bytes(file.read(8), "little")))[name]["data_offsets"]
        offset = file.tell() + (start + stop) // 2 + 1
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 0x80]), offset)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def _e2m1(pairs):
    codes = torch.stack([pairs % 16, pairs // 16], -1).flatten(-2).float()
    exponent, mantissa = codes % 8 // 2, codes % 2
    size = torch.where(exponent == 0, mantissa / 2, 2 ** (exponent - 1) * (1 + mantissa / 2))
    return torch.where(codes >= 8, -size, size)


def _by_powers_of_two(codes, scales):
    """DeepSeek-V4's FP4 and FP8, which bfloat16 holds exactly."""
    scales = 2 ** (scales.view(torch.uint8).float() - 127)
    if codes.dtype == torch.int8:
        return (_e2m1(codes.view(torch.uint8)) * scales.repeat_interleave(32, 1)).bfloat16()
    return (codes.float() * torch.kron(scales, scales.new_ones(128, 128))[: len(codes), : codes.shape[1]]).bfloat16()


def _dequantised(tensors):
    out = {}
    for name, tensor in tensors.items():
        if name.endswith("_blocks"):
            stem = name.removesuffix("_blocks")
            values = _e2m1(tensor) * 2 ** (tensors[f"{stem}_scales"].float() - 127)[..., None]
            out[stem] = values.flatten(-2).mT.bfloat16().contiguous()  # exact
        elif f"{name}_scale_inv" in tensors:
            scales = tensors[f"{name}_scale_inv"].float()
            out[name] = tensor.float() * torch.kron(scales, scales.new_ones(128, 128))[: len(tensor), : tensor.shape[1]]
        elif name.endswith(".weight") and (scales := tensors.get(name.removesuffix("weight") + "scale")) is not None:
            out[name] = _by_powers_of_two(tensor, scales)
        elif f"{name}_scale_2" in tensors:
            scales = tensors[f"{name}_scale"].float() * tensors[f"{name}_scale_2"]
            out[name] = _e2m1(tensor) * scales.repeat_interleave(16, 1)
        elif not name.endswith(("_scales", "_scale_inv", ".scale", ".weight_scale", "_scale_2", ".input_scale")):
            out[name] = tensor
    return out


def _with_norms_in(dtype, model):
    """transformers 5.17 keeps DeepSeek-V4's in float32, and then fails on their float32 results."""
    for module in model.modules():
        if type(module).__name__ == "DeepseekV4RMSNorm":
            module.to(dtype)
    return model


@cache
def oracle(folder, device="cpu", dtype=torch.float32):
    """The transformers model of a checkpoint, on dequantised weights."""
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": dtype}
    family, config = _transformers_config(folder)
    if getattr(config, "quantization_config", None) is None:
        return _with_norms_in(dtype, family.from_pretrained(folder, config=config, device_map=device, **options))
    del config.quantization_config
    tensors = {}
    for path in Path(folder).glob("*.safetensors"):
        tensors |= _dequantised(load_file(path, device))
    model, report = family.from_pretrained(
        None, config=config, state_dict=tensors, device_map=device, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return _with_norms_in(dtype, model)


@torch.inference_mode()
def reference_logprobs(model, tokens, last=0):
    """`[len(tokens), vocab]`, or only its last rows: row i predicts token i + 1."""
    logits = model(torch.tensor([tokens], device=model.device), logits_to_keep=last).logits[0]
    return logits.float().log_softmax(-1).cpu()


def assert_greedy_matches(model, prompt, tokens, logprobs, tolerance=1e-3):
    expected = reference_logprobs(model, prompt + tokens)[len(prompt) - 1 : -1].max(-1)
    assert tokens == expected.indices.tolist()
    torch.testing.assert_close(torch.tensor(logprobs), expected.values, atol=tolerance, rtol=0)


def random_prompt(length, seed=0, vocab=256):
    return torch.randint(vocab, (length,), generator=torch.Generator().manual_seed(seed * 10007 + length)).tolist()


def assert_within_bf16_error(folder, sequences, device="cpu", slack=1.5):
    """Each sequence is (tokens, logprobs of its last tokens).

    The yardstick is how far transformers in bfloat16 strays from transformers in float32 on the same tokens.
    """
    ours, theirs = [], []
    for tokens, logprobs in sequences:
        count = len(logprobs)
        exact, rounded = (
            reference_logprobs(oracle(folder, device, dtype), tokens[:-1], count)[range(count), tokens[-count:]]
            for dtype in (torch.float32, torch.bfloat16)
        )
        ours.append((torch.tensor(logprobs) - exact).abs())
        theirs.append((rounded - exact).abs())
    assert_errors_within(torch.cat(ours), torch.cat(theirs), slack)


def assert_errors_within(ours, theirs, slack=1.5):
    """Either side can break a near tie in the router the other way, which moves a few tokens far: hence quantiles."""
    levels = torch.tensor([0.5, 0.9, 0.99, 1])
    mine, yardstick = ours.quantile(levels), theirs.quantile(levels)
    found = f"{len(ours)} logprobs; error at {levels.tolist()}: ours {mine.tolist()}, theirs {yardstick.tolist()}"
    print(found)
    assert (mine[:2] <= slack * yardstick[:2]).all(), found
    our_far, their_far = ((errors > 4 * yardstick[1]).float().mean() for errors in (ours, theirs))
    assert our_far <= their_far + 0.02, f"{our_far:.1%} of ours are far off, and {their_far:.1%} of theirs; {found}"
