"""The tiny checkpoints, which transformers writes, have the tensor names that other projects read from the Hub's.

The sources are RTP-LLM's loaders (GLM-4, and DeepSeek's with its kin), Megatron-Bridge's (Qwen3-Next), and public
converters of MiniMax-M2. Moray reads every tensor of a tiny checkpoint and no other, so it reads these.
"""

import json
import re

import pytest
from safetensors import safe_open

from tests.engine.test_compressed_attention import SMALL, write_rank


def weights(module, parts):
    return {f"{module}{part}.weight" for part in parts.split()}


def mlp(module):
    return weights(module, "gate_proj up_proj down_proj")


GQA = weights("self_attn.", "q_proj k_proj v_proj o_proj q_norm k_norm")
LATENTS = weights("self_attn.", "kv_a_proj_with_mqa kv_a_layernorm kv_b_proj o_proj")
MLA = LATENTS | weights("self_attn.", "q_a_proj q_a_layernorm q_b_proj")
INDEXER = weights("self_attn.indexer.", "wq_b wk k_norm weights_proj") | {"self_attn.indexer.k_norm.bias"}
DELTA_NET = weights("linear_attn.", "in_proj_qkvz in_proj_ba conv1d norm out_proj")
ROUTED = {"mlp.gate.weight", *mlp("mlp.experts.N.")}
V2_MOE = ROUTED | mlp("mlp.") | mlp("mlp.shared_experts.")
V3_MOE = V2_MOE | {"mlp.gate.e_score_correction_bias"}
LAYERS = {
    "deepseek_v2": MLA | V2_MOE,
    "deepseek_v2_lite": LATENTS | V2_MOE | {"self_attn.q_proj.weight"},
    "deepseek_v32": MLA | INDEXER | V3_MOE,
    "glm4": GQA | V3_MOE | {f"self_attn.{part}_proj.bias" for part in "qkv"},
    "glm4_lite": MLA | V3_MOE,
    "glm5": MLA | INDEXER | V3_MOE,
    "kimi_k2": MLA | V3_MOE,
    "kimi_k25": MLA | V3_MOE,
    "minimax": GQA
    | weights("block_sparse_moe.", "gate experts.N.w1 experts.N.w2 experts.N.w3")
    | {"block_sparse_moe.e_score_correction_bias"},
    "qwen3_next": GQA
    | DELTA_NET
    | ROUTED
    | mlp("mlp.shared_expert.")
    | {"linear_attn.A_log", "linear_attn.dt_bias", "mlp.shared_expert_gate.weight"},
}


@pytest.mark.parametrize("family", LAYERS)
def test_the_names_are_the_hubs(tiny, family):
    root = "language_model." if family == "kimi_k25" else ""
    with safe_open(tiny(family) / "model.safetensors", "pt") as file:
        names = {re.sub(r"\.\d+\.", ".N.", name) for name in file.keys() if name.startswith(root)}  # noqa: SIM118
    layer = LAYERS[family] | weights("", "input_layernorm post_attention_layernorm")
    expected = weights("", "model.embed_tokens model.norm lm_head") | {f"model.layers.N.{name}" for name in layer}
    assert names == {root + name for name in expected}


def test_the_synthetic_v4_has_the_names_that_vllms_loader_expects(tmp_path, monkeypatch):
    """test_compressed_attention.py serves this checkpoint, and transformers reads it too."""
    index = json.loads((write_rank(tmp_path, monkeypatch, **SMALL) / "model.safetensors.index.json").read_text())
    scaled = weights("attn.", "wq_a wq_b wkv wo_a wo_b indexer.wq_b")
    scaled |= weights("ffn.experts.N.", "w1 w2 w3") | weights("ffn.shared_experts.", "w1 w2 w3")
    layer = scaled | {name.replace(".weight", ".scale") for name in scaled}
    layer |= weights("", "attn_norm ffn_norm attn.q_norm attn.kv_norm attn.indexer.weights_proj ffn.gate")
    layer |= {"attn.attn_sink", "ffn.gate.bias", "ffn.gate.tid2eid"}
    for compressor in ("attn.compressor.", "attn.indexer.compressor."):
        layer |= weights(compressor, "wkv wgate norm") | {f"{compressor}ape"}
    gates = ("fn", "base", "scale")
    layer |= {f"hc_{block}_{part}" for block in ("attn", "ffn") for part in gates}
    ends = weights("", "embed norm head") | {f"hc_head_{part}" for part in gates}
    assert {re.sub(r"\.\d+\.", ".N.", name) for name in index["weight_map"]} == ends | {f"layers.N.{n}" for n in layer}
