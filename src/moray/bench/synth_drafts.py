"""Write a draft model with random weights for a checkpoint of `moray.bench.synth`.

    python -m moray.bench.synth_drafts /tmp/qwen3.5
    python -m moray.bench.synth_drafts /tmp/gpt-oss-20b --eagle3 /tmp/gpt-oss-20b-eagle3

The first adds a prediction layer to the checkpoint itself. The second writes an EAGLE-3 checkpoint in the format of the
`speculators` package. Their drafts are seldom right, so time them with synthetic acceptance.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch

from moray.bench.synth import ATTENTION_GAIN, Tensors, linear, mlp, normal, ones, qwen35_layer, save

DRAFT_VOCAB = 64_000
MTP_FILE = "model-mtp.safetensors"


def write_eagle3(target: dict[str, Any], folder: Path) -> None:
    """One Llama layer with the target's heads and `intermediate_size`, and an LM head of its own."""
    shared = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
    layer = {key: target[key] for key in (*shared, "vocab_size", "max_position_embeddings", "rms_norm_eps")}
    layer |= {"model_type": "llama", "num_hidden_layers": 1, "hidden_act": "silu", "rope_theta": 10000.0}
    hidden, inner, heads, kv_heads, head = (layer[key] for key in shared)
    vocab, rows = layer["vocab_size"], min(DRAFT_VOCAB, layer["vocab_size"])

    parts = mlp("mlp", hidden, inner, "bf16") | linear("self_attn.o_proj", hidden, heads * head, "bf16", ATTENTION_GAIN)
    for name, count in {"q": heads, "k": kv_heads, "v": kv_heads}.items():
        parts |= linear(f"self_attn.{name}_proj", count * head, 2 * hidden, "bf16")
    parts |= {f"{name}.weight": ones(hidden) for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")}
    tensors = {f"layers.0.{name}": tensor for name, tensor in parts.items()}
    tensors |= linear("fc", hidden, 3 * hidden, "bf16") | linear("lm_head", rows, hidden, "bf16", 2.0)
    tensors |= {"norm.weight": ones(hidden), "embed_tokens.weight": normal(vocab, hidden, std=1)}
    tensors |= {"d2t": torch.zeros(rows, dtype=torch.int64), "t2d": torch.arange(vocab) < rows}

    config = {"architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3", "torch_dtype": "bfloat16"}
    options = {"draft_vocab_size": rows, "norm_before_residual": True, "transformer_layer_config": layer}
    proposal = {"proposal_type": "greedy", "speculative_tokens": 3}
    use = {"algorithm": "eagle3", "proposal_methods": [proposal], "verifier": {"name_or_path": target["model_type"]}}
    folder.mkdir(parents=True, exist_ok=True)
    save(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | options | {"speculators_config": use}, indent=2))


def add_mtp(config: dict[str, Any], folder: Path) -> None:
    """A layer of full attention and experts in the checkpoint's own format. Its input projection is unquantised."""
    hidden, quantization = config["hidden_size"], config.get("quantization_config")
    if config["model_type"] != "qwen3_5_moe_text" or (quantization and quantization["quant_method"] != "fp8"):
        raise SystemExit("a prediction layer is written only for qwen3.5-35b-a3b in fp8 or bf16; try --eagle3")
    layer = qwen35_layer(config | {"layer_types": ["full_attention"]}, "fp8" if quantization else "bf16", 0)
    tensors: Tensors = {f"mtp.layers.0.{name}": tensor for name, tensor in layer.items()}
    tensors |= linear("mtp.fc", hidden, 2 * hidden, "bf16")
    for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):  # they multiply by 1 + weight
        tensors[f"mtp.{name}.weight"] = torch.zeros_like(ones(hidden))
    save(tensors, folder / MTP_FILE)

    index = json.loads((folder / "model.safetensors.index.json").read_text())
    index["weight_map"] |= dict.fromkeys(tensors, MTP_FILE)
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    if quantization:
        plain = ["mtp.fc", "mtp.layers.0.mlp.gate", "mtp.layers.0.mlp.shared_expert_gate"]
        quantization["modules_to_not_convert"] = list(dict.fromkeys(quantization["modules_to_not_convert"] + plain))
    (folder / "config.json").write_text(json.dumps(config | {"mtp_num_hidden_layers": 1}, indent=2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("target", type=Path)
    parser.add_argument("--eagle3", type=Path, metavar="FOLDER")
    args = parser.parse_args()
    torch.manual_seed(1)
    target_config = json.loads((args.target / "config.json").read_text())
    if args.eagle3:
        write_eagle3(target_config, args.eagle3)
    else:
        add_mtp(target_config, args.target)
