"""Tiny seeded draft models: a prediction layer for a tiny checkpoint, and EAGLE-3 checkpoints."""

import json
import re

import torch
from safetensors.torch import save_file

from tests.checkpoints import VOCAB, _gains, _linear, _mlp, _normal, edit_tensors, write_tiny

DRAFT_VOCAB = 200


def write_with_mtp(folder, family):
    """Its prediction layer is its layer 1, which has attention and experts, with the rows in reverse."""
    qwen = family.startswith("qwen")

    def add(tensors):
        hidden = next(len(tensor) for name, tensor in tensors.items() if name.endswith("0.input_layernorm.weight"))
        layer = "mtp.layers.0" if qwen else "model.layers.3"
        for name, tensor in list(tensors.items()):
            if match := re.fullmatch(r"model\.(?:language_model\.)?layers\.1(\..*)", name):
                tensors[layer + match[1]] = tensor.float().flip(0).to(tensor.dtype)
        if family == "qwen35":  # transformers reads this layer's experts only if they are stacked

            def stack(part):
                return torch.stack(
                    [tensors.pop(f"{layer}.mlp.experts.{index}.{part}_proj.weight") for index in range(8)]
                )

            tensors[f"{layer}.mlp.experts.gate_up_proj"] = torch.cat([stack("gate"), stack("up")], 1)
            tensors[f"{layer}.mlp.experts.down_proj"] = stack("down")
        merge, *norms = (
            ["mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
            if qwen
            else [f"{layer}.{part}" for part in ("eh_proj", "enorm", "hnorm", "shared_head.norm")]
        )
        tensors |= _linear(merge, hidden, 2 * hidden) | {f"{name}.weight": _gains(hidden) - int(qwen) for name in norms}

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(1)
        return edit_tensors(write_tiny(folder, family), add)


def write_eagle3(folder, hidden, taps=(0, 1), *, legacy=False, kind="llama", vocab=VOCAB, **options):
    """In the format of the `speculators` package, or with `legacy` as `LlamaForCausalLMEagle3`."""
    layer = {
        "model_type": kind, "vocab_size": vocab, "hidden_size": hidden, "intermediate_size": 160, "head_dim": 64,
        "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-6,
        "max_position_embeddings": 2048, "rope_theta": 500.0, "hidden_act": "silu",
    }  # fmt: skip
    options = {"draft_vocab_size": DRAFT_VOCAB} | options
    taps = {"eagle_aux_hidden_state_layer_ids": taps and list(taps)}
    if legacy:
        config = layer | options | {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": taps}
    else:
        config = options | taps | {"speculators_model_type": "eagle3", "transformer_layer_config": layer}
    count, rows = len(taps["eagle_aux_hidden_state_layer_ids"] or range(3)), options["draft_vocab_size"]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(2)
        parts = _mlp("mlp", hidden, 160) | _linear("self_attn.o_proj", hidden, 256)
        for name, size in {"q": 256, "k": 128, "v": 128}.items():
            parts |= _linear(f"self_attn.{name}_proj", size, 2 * hidden)
        norms = dict.fromkeys(["input_layernorm", "hidden_norm", "post_attention_layernorm"], hidden)
        norms |= dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"] * (kind == "qwen3"), 64)
        parts |= {f"{name}.weight": _gains(size) for name, size in norms.items()}
        tensors = {f"{'midlayer' if legacy else 'layers.0'}.{name}": tensor for name, tensor in parts.items()}
        tensors |= _linear("fc", hidden, count * hidden) | _linear("lm_head", rows, hidden)
        tensors["norm.weight"] = _gains(hidden)
        if not legacy:
            tensors["embed_tokens.weight"] = _normal(vocab, hidden)
        if options.get("norm_before_fc"):
            tensors["input_norm.weight"] = _gains(count * hidden)
        if options.get("fc_norm"):
            tensors |= {f"fc_norm.{index}.weight": _gains(hidden) for index in range(count)}
        if rows < vocab:
            kept = torch.randperm(vocab)[:rows].sort().values
            tensors |= {"d2t": kept - torch.arange(rows), "t2d": torch.isin(torch.arange(vocab), kept)}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
