"""DeepSeek-R1 and V3.2, GLM-5 and Llama 4 Scout at their published widths, with few layers of random weights.

The vocabulary is short. The reference is transformers, except that it decodes one routed expert at a time: in
float32 a layer of R1's is 45 GB.
"""

import json

import torch
from safetensors.torch import load_file, save_file

from moray.bench import synth
from moray.quant.quantise import quantise
from moray.quant.tensor import Format, QuantTensor
from tests.checkpoints import COMMON
from tests.kernels.cases import decode

VOCAB, INPUT_SCALE = 8192, 8 / (6 * 448)
R1 = COMMON | {
    "architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "vocab_size": VOCAB,
    "num_hidden_layers": 3, "first_k_dense_replace": 1, "hidden_size": 7168, "intermediate_size": 18432,
    "moe_intermediate_size": 2048, "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8,
    "n_group": 8, "topk_group": 4, "norm_topk_prob": True, "routed_scaling_factor": 2.5, "scoring_func": "sigmoid",
    "num_attention_heads": 128, "num_key_value_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512,
    "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "rms_norm_eps": 1e-6,
    "max_position_embeddings": 163840,
    "rope_scaling": {"type": "yarn", "factor": 40.0, "beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0,
                     "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096},
}  # fmt: skip
R1_FP8 = R1 | {"n_routed_experts": 32, "quantization_config": synth.QUANTIZATION_CONFIGS["fp8"]}
V32 = R1 | {
    "architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32", "first_k_dense_replace": 2,
    "n_routed_experts": 64, "index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048,
}  # fmt: skip
V32_FP8 = V32 | {"quantization_config": synth.QUANTIZATION_CONFIGS["fp8"] | {"scale_fmt": "ue8m0"}}
GLM5 = COMMON | synth.GLM5_RANK | {  # its last layer reuses a choice, as most of GLM-5.2's do
    "vocab_size": VOCAB, "num_hidden_layers": 3, "first_k_dense_replace": 2, "n_routed_experts": 64,
    "indexer_types": ["full", "full", "shared"],
}  # fmt: skip
GLM5_FP8 = GLM5 | {"quantization_config": synth.QUANTIZATION_CONFIGS["fp8"]}
SPARSE_QUERY_GAIN = 2
"""Flat attention over thousands of random values would be near zero, whichever were chosen."""
SCOUT = COMMON | {
    "architectures": ["Llama4ForCausalLM"], "model_type": "llama4_text", "vocab_size": VOCAB, "num_hidden_layers": 4,
    "hidden_size": 5120, "intermediate_size": 8192, "intermediate_size_mlp": 16384, "num_local_experts": 16,
    "num_experts_per_tok": 1, "num_attention_heads": 40, "num_key_value_heads": 8, "head_dim": 128,
    "attention_chunk_size": 8192, "no_rope_layers": [1, 1, 1, 0], "use_qk_norm": True, "rope_theta": 500000.0,
    "max_position_embeddings": 10485760,
    "rope_scaling": {"rope_type": "llama3", "factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 1.0,
                     "original_max_position_embeddings": 8192},
}  # fmt: skip
FP8_DYNAMIC = {
    "quant_method": "compressed-tensors", "ignore": ["lm_head", "re:.*self_attn", "re:.*router"],
    "config_groups": {"group_0": {
        "weights": {"type": "float", "num_bits": 8, "strategy": "channel"},
        "input_activations": {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True},
    }},
}  # fmt: skip
PARTS = ("gate_proj", "up_proj", "down_proj")


def _is_projection(name):
    """Of those that a checkpoint in block FP8 quantises."""
    return name.endswith(("wq_b", "wk")) or ("proj" in name and not name.endswith("weights_proj"))


def _skeleton(config):
    """transformers' model without storage, and without its routed experts."""
    import transformers

    with torch.device("meta"):
        settings = transformers.AutoConfig.for_model(**{k: v for k, v in config.items() if k != "quantization_config"})
        attention = "sdpa" if "index_topk" in config else "eager"  # whose scores would not fit at such lengths
        model = transformers.AutoModelForCausalLM.from_config(settings, attn_implementation=attention)
    blocks = {name: module for name, module in model.named_modules() if hasattr(module, "experts")}
    for block in blocks.values():
        block.experts = None
    return model, blocks


def _projection(name, rows, cols, config):
    fp8, sparse = config.get("quantization_config"), "index_topk" in config
    gains = {"down_proj": 0.5, "lm_head": 2, "o_proj": 1 if fp8 or sparse else 0.3}
    if sparse and "rope_scaling" in config and not config["rope_scaling"]:  # YaRN sharpens the others' attention
        gains["q_b_proj"] = SPARSE_QUERY_GAIN
    gain = gains.get(name.split(".")[-1], 1)
    if fp8 and _is_projection(name):
        tensors = synth.linear(name, rows, cols, "fp8", gain)
        if fp8.get("scale_fmt") == "ue8m0":
            tensors[f"{name}.weight_scale_inv"].log2_().round_().exp2_()
        return tensors
    if "self_attn" in name or not name.endswith(PARTS):
        return synth.linear(name, rows, cols, "bf16", gain)
    if "kv_lora_rank" in config:
        return synth.linear(name, rows, cols, "nvfp4", gain)
    scales = ((0.5 + torch.rand(rows, 1)) * gain * cols**-0.5 / 64).bfloat16()
    codes = synth.normal(rows, cols, std=64).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {f"{name}.weight": codes, f"{name}.weight_scale": scales}


def write(folder, config):
    """Scout as llm-compressor's FP8, and the others as ModelOpt's NVFP4. Both leave attention in BF16.

    With a `quantization_config`, a model is as its makers publish it: every projection in block FP8.
    """
    fp8 = "quantization_config" in config
    torch.manual_seed(0)
    mla, (model, blocks), tensors = "kv_lora_rank" in config, _skeleton(config), {}

    def save(name, tensors):
        save_file({key: value.cpu() for key, value in tensors.items()}, folder / f"{name}.safetensors")

    for name, like in model.state_dict().items():
        if name.endswith("bias"):
            tensors[name] = 0.02 * torch.randn(like.shape)
        elif like.dim() == 1:
            tensors[name] = (1 + 0.1 * torch.randn(like.shape)).bfloat16()
        elif "embed" in name:
            tensors[name] = synth.normal(*like.shape, std=1)
        else:
            tensors |= _projection(name.removesuffix(".weight"), *like.shape, config)
    save("dense", tensors)
    hidden, inner = config["hidden_size"], config["moe_intermediate_size" if mla else "intermediate_size"]
    for block in blocks:
        tensors = {}
        for expert in range(config["n_routed_experts" if mla else "num_local_experts"]):
            for part, shape in zip(PARTS, [(inner, hidden), (inner, hidden), (hidden, inner)], strict=True):
                tensors |= _projection(f"{block}.experts.{expert}.{part}", *shape, config)
        save(block, tensors)
    if mla and not fp8:
        settings = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head", "*self_attn*"]}
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    (folder / "config.json").write_text(json.dumps(config if mla else config | {"quantization_config": FP8_DYNAMIC}))


def _weight(tensors, name, device):
    codes, scales, overall = (tensors.get(f"{name}{suffix}") for suffix in ("", "_scale", "_scale_2"))
    if f"{name}_scale_inv" in tensors:
        return decode(QuantTensor(Format.FP8_BLOCK, codes, tensors[f"{name}_scale_inv"]).to(device))
    if scales is None:
        return codes.to(device, torch.float32)
    if overall is None:
        return decode(QuantTensor(Format.FP8_ROW, codes, scales).to(device))
    return decode(QuantTensor(Format.NVFP4, codes, scales, overall).to(device))


class _Experts(torch.nn.Module):
    def __init__(self, path, count):
        super().__init__()
        self.tensors, self.prefix, self.count = load_file(path), f"{path.stem}.experts", count
        self.formats = None

    def run(self, expert, x):
        if self.formats is None:
            return torch.zeros_like(x)

        def rounded(rows, format):
            scale = torch.tensor(INPUT_SCALE) if format is Format.NVFP4 else None
            return quantise(rows, format, scale).dequantise(x.dtype)

        names = (f"{self.prefix}.{expert}.{part}.weight" for part in PARTS)
        gate, up, down = (_weight(self.tensors, name, x.device).to(x.dtype) for name in names)
        x = rounded(x, self.formats[0])
        return rounded(torch.nn.functional.silu(x @ gate.T) * (x @ up.T), self.formats[1]) @ down.T

    def forward(self, x, chosen=None, weights=None):
        if chosen is None:  # Llama 4 hands over every token for every expert, already weighted
            return torch.cat([self.run(expert, rows) for expert, rows in enumerate(x.chunk(self.count))])
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            rows, choices = (chosen == expert).nonzero(as_tuple=True)
            out.index_add_(0, rows, self.run(expert, x[rows]).float() * weights[rows, choices, None])
        return out.to(x.dtype)


class Reference:
    def __init__(self, folder, config, device):
        self.model, blocks = _skeleton(config)
        self.model.to_empty(device=device).float()
        self.model.model.rotary_emb = type(self.model.model.rotary_emb)(self.model.config).to(device)
        tensors = load_file(folder / "dense.safetensors")
        for name, target in self.model.state_dict().items():
            target.copy_(_weight(tensors, name, device))
        count = config.get("n_routed_experts") or config["num_local_experts"]
        self.experts = [_Experts(folder / f"{name}.safetensors", count) for name in blocks]
        for block, experts in zip(blocks.values(), self.experts, strict=True):
            block.experts = experts

    def to_bfloat16(self):
        """Not the buffers, which are the rotary frequencies and the router's bias."""
        for parameter in self.model.parameters():
            parameter.data = parameter.data.bfloat16()

    def round_dense_inputs(self, format, within=""):
        for name, module in self.model.named_modules():
            if _is_projection(name) and within in name:
                module.register_forward_pre_hook(
                    lambda _, x: quantise(x[0].flatten(0, -2), format).dequantise(x[0].dtype).view_as(x[0])
                )

    def round_latents(self):
        """As an FP8 cache does, except that the RoPE key is rounded before its rotation, which errs as much."""

        def rounded(x):
            return x.to(torch.float8_e4m3fn).to(x.dtype)

        for layer in self.model.model.layers:
            attention = layer.self_attn
            attention.kv_a_layernorm.register_forward_hook(lambda _, __, latent: rounded(latent))
            attention.kv_a_proj_with_mqa.register_forward_hook(
                lambda _, __, both: torch.cat([both[..., :-64], rounded(both[..., -64:])], -1)
            )

    def choose_at_most(self, top_k):
        for name, module in self.model.named_modules():
            if name.endswith("indexer"):
                module.index_topk = top_k

    @torch.inference_mode()
    def logprobs(self, sequences, last, formats=(Format.PLAIN, Format.PLAIN)):
        """Of each sequence's last tokens. `formats` round the inputs of the experts' two GEMMs; None skips them."""
        for experts in self.experts:
            experts.formats = formats
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(tokens) for tokens in sequences], batch_first=True)
        every = self.model(ids.to(self.model.device), use_cache=False).logits.float().log_softmax(-1).cpu()
        chosen = every[:, :-1].gather(2, ids[:, 1:, None])[..., 0]
        return torch.cat([row[: len(tokens) - 1][-last:] for row, tokens in zip(chosen, sequences, strict=True)])
