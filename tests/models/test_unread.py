"""A checkpoint with anything that Moray would ignore is refused by name, and published ones are not."""

import json
import shutil

import pytest
import torch

from moray import LLM
from moray.cli.main import main
from moray.errors import MorayError
from tests.checkpoints import FP8, edit_tensors, write_tiny
from tests.models.cut import FP8_DYNAMIC

HADAMARD = {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": "input"}]}
SCHEME = FP8_DYNAMIC["config_groups"]["group_0"]
MODELOPT = {
    "quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"],
    "producer": {"name": "modelopt", "version": "0.41.0"},
    "kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"},
    "config_groups": {"group_0": {
        "targets": ["Linear"],
        "weights": {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16},
        "input_activations": {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16},
    }},
}  # fmt: skip
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


@pytest.fixture
def complaint(tiny, tmp_path, capsys):
    """What a dry run says of a tiny checkpoint with these additions. A quantised one has only its config."""

    def run(family, keys=None, tensors=None, flags=()):
        folder = shutil.copytree(tiny(family), tmp_path / "model")
        config = json.loads((folder / "config.json").read_text()) | (keys or {})
        (folder / "config.json").write_text(json.dumps(config))
        if "quantization_config" in (keys or {}):
            (folder / "model.safetensors").unlink()
        elif tensors:
            edit_tensors(folder, lambda stored: stored.update(tensors(stored) if callable(tensors) else tensors))
        try:
            return main(["serve", str(folder), "--dry-run", "--device", "cpu", *flags])
        except SystemExit as ended:
            return ended.code

    return run


def compressed(scheme=None, **keys):
    return {"quantization_config": FP8_DYNAMIC | {"config_groups": {"group_0": SCHEME | (scheme or {})}} | keys}


def ones(*names):
    return {name: torch.ones(1) for name in names}


@pytest.mark.parametrize(
    ("family", "keys", "named"),
    [
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ("qwen3", {"rope_scaling": YARN | {"partial_rotary_factor": 0.5}}, "rope_scaling.partial_rotary_factor"),
        ("qwen3", {"rope_scaling": {"rope_type": "default", "mrope_section": [8, 12]}}, "rope_scaling.mrope_section"),
        ("qwen3", {"rope_parameters": {"rope_type": "default"}, "rope_scaling": YARN}, "rope_scaling.factor"),
        ("qwen3", {"use_qk_norm": False}, "use_qk_norm = false"),
        ("qwen3", {"shared_expert_intermediate_size": 128}, "shared_expert_intermediate_size"),
        ("qwen3", {"dual_chunk_attention_config": {"chunk_size": 64}}, "dual_chunk_attention_config"),
        ("mixtral", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("mixtral", {"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        ("granite", {"sliding_window": 16}, "sliding_window"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        ("deepseek", {"topk_method": "greedy"}, 'topk_method = "greedy"'),
        ("deepseek", {"index_topk": 2048}, "index_topk"),
        ("glm4", {"rope_parameters": {"partial_rotary_factor": 0.25}}, "partial_rotary_factor = 0.5"),
        ("glm4", {"use_qk_norm": False}, "model.layers.0.self_attn.q_norm.weight"),
        ("glm4_lite", {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ("minimax", {"qk_norm_type": "per_head"}, "qk_norm_type"),
        ("minimax", {"shared_intermediate_size": 64}, "shared_intermediate_size"),
        ("kimi_k25", {"index_topk": 2048}, "index_topk"),
        ("qwen35", {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ("qwen3_next", {"attn_output_gate": False}, "attn_output_gate = false"),
        ("qwen3_next", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("llama4", {"text_config": {"attn_logit_softcapping": 50}}, "attn_logit_softcapping"),
        ("qwen3", compressed(transform_config={"config_groups": {"u": HADAMARD}}), "transform_config"),
        ("qwen3", compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config.format"),
        ("qwen3", compressed(kv_cache_scheme={"type": "int", "num_bits": 4}), "kv_cache_scheme.num_bits"),
        ("qwen3", compressed({"output_activations": SCHEME["weights"]}), "group_0.output_activations"),
        ("qwen3", compressed({"weights": SCHEME["weights"] | {"symmetric": False}}), "weights.symmetric"),
        ("qwen3", compressed({"weights": SCHEME["weights"] | {"actorder": "group"}}), "weights.actorder"),
        ("qwen3", {"quantization_config": FP8 | {"fmt": "e5m2"}}, "quantization_config.fmt"),
        ("qwen3", {"quantization_config": FP8 | {"activation_scheme": "static"}}, "activation_scheme"),
        ("qwen3", {"quantization_config": MODELOPT | {"group_size": 32}}, "group_size = 32"),
        ("qwen3", {"num_hidden_layers": 1}, "model.layers.1.input_layernorm.weight"),
        ("deepseek", {"num_hidden_layers": 2}, "model.layers.2."),  # which could pass for a prediction layer
        ("gpt_oss", {"attention_bias": False}, "model.layers.0.self_attn.q_proj.bias"),
        ("mixtral", {"tie_word_embeddings": True}, "lm_head.weight"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused_by_name(complaint, family, keys, named):
    message = complaint(family, keys)
    assert "does not read" in message and named in message


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.q_proj.lora_A.weight",
        "model.layers.1.self_attn.o_proj.pre_quant_scale",
        "model.layers.1.mlp.experts.3.up_proj.bias",
        "model.layers.1.mlp.experts.8.up_proj.weight",
        "model.layers.0.self_attn.k_proj.weight_zero_point",
        "vision_model.patch_embedding.weight",  # harmless in Llama 4 alone
    ],
)
def test_a_tensor_that_would_be_ignored_is_refused_by_name(complaint, name):
    assert complaint("qwen3", tensors=ones(name)).endswith(f"wrongly: {name}")


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("minimax", {"partial_rotary_factor": 0.25}, "rotary_dim 32 and partial_rotary_factor 0.25 disagree"),
        ("minimax", {"attn_type_list": [0, 1]}, "attn_type_list.0"),
        ("glm4", {"partial_rotary_factor": 0.3}, "cannot rotate 19 of 64 columns"),
        ("glm4_lite", {"mlp_layer_types": ["sparse"]}, "mlp_layer_types has 1 entries for 3 layers"),
        ("qwen3_next", {"layer_types": ["full_attention"]}, "layer_types has 1 entries for 3 layers"),
        ("qwen3_next", {"full_attention_interval": 4}, "no layer has attention"),
        ("qwen3_next", {"linear_num_key_heads": 3}, "4 value heads over 3 key heads"),
        ("qwen35", {"text_config": {"model_type": "qwen3_5_text"}}, "around model_type 'qwen3_5_text'"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("deepseek_v2", {"n_group": None}, "needs n_group and topk_group"),
        ("kimi_k25", {"text_config": {"model_type": "kimi_linear"}}, "around model_type 'kimi_linear'"),
        ("kimi_k2", {"architectures": ["DeepseekV3Model"]}, "is not supported with model_type 'kimi_k2'"),
        ("kimi_k2", {"quantization_config": {"quant_method": "awq", "bits": 4}}, "'awq' quantization to INT4"),
        ("kimi_k2", {"quantization_config": MODELOPT | {"quant_algo": "W4A8_AWQ"}}, "quantization to W4A8_AWQ"),
    ],
)
def test_a_variant_that_moray_lacks_is_refused_by_name(complaint, family, keys, message):
    assert message in complaint(family, keys)


def test_all_are_named_at_once_and_in_a_few_lines(complaint):
    biases = ones(*(f"model.layers.{i}.mlp.experts.{e}.{p}_proj.bias" for i in (0, 1) for e in range(8) for p in "ab"))
    message = complaint("qwen3", {"clip_qkv": 8, "mlp_bias": True}, biases | ones("score.weight"))
    for named in ("clip_qkv", "mlp_bias", "score.weight", "model.layers.0.mlp.experts.0.a_proj.bias and 15 like it"):
        assert named in message
    assert len(message) < 400


def test_a_start_refuses_them_too(tmp_path):
    folder = edit_tensors(write_tiny(tmp_path), lambda stored: stored.update(ones("model.layers.1.shared_mlp.weight")))
    with pytest.raises(SystemExit, match=r"does not read.*shared_mlp"):
        main(["serve", str(folder), "--device", "cpu"])
    with pytest.raises(MorayError, match=r"does not read.*shared_mlp"):
        LLM(folder, device="cpu")


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3", {"partial_rotary_factor": 1.0, "layer_types": ["full_attention"] * 2, "num_local_experts": 8}),
        ("qwen3", {"rope_parameters": YARN, "rope_scaling": YARN | {"type": "yarn"}, "sliding_window": 4096}),
        ("mixtral", {"unsloth_fixed": True, "unsloth_version": "2026.3.3", "_name_or_path": "x", "head_dim": None}),
        ("deepseek", {"aux_loss_alpha": 0.001, "seq_aux": True, "pretraining_tp": 1, "topk_method": "noaux_tc"}),
        # transformers 4 wrote every default into a nested config.
        ("llama4", {"text_config": {
            "add_cross_attention": False, "is_decoder": False, "pruned_heads": {}, "top_k": 50, "max_length": 20,
            "tf_legacy_loss": False, "torchscript": False, "id2label": {"0": "LABEL_0"}, "sep_token_id": None,
            "cache_implementation": "hybrid", "tie_encoder_decoder": False, "length_penalty": 1.0,
        }}),
        ("qwen3", {"quantization_config": FP8 | {"scale_fmt": "ue8m0"}}),
        ("qwen3", {"quantization_config": MODELOPT}),
        ("qwen3", compressed({"input_activations": SCHEME["weights"] | {"strategy": "tensor", "dynamic": False}})),
        ("qwen3", compressed(transform_config={}, sparsity_config={"format": "dense"}, version="0.12.2")),
    ],
)  # fmt: skip
def test_harmless_settings_pass(complaint, family, keys):
    assert complaint(family, keys) is None


@pytest.mark.parametrize(
    ("family", "tensors"),
    [
        ("mixtral", ones("model.layers.0.self_attn.rotary_emb.inv_freq")),
        ("mixtral", ones(*(f"model.layers.0.self_attn.{name}_scale" for name in ("q", "k", "v", "k_proj.k", "prob")))),
        ("mixtral", {"model.layers.0.self_attn.k_scale": torch.ones(2, 1, 1)}),  # by head, and the cache is not FP8
        ("qwen3_fp8", {"model.layers.0.self_attn.k_proj.weight_zero_point": torch.zeros(1).to(torch.float8_e4m3fn)}),
        ("qwen3_fp8", ones("model.layers.0.self_attn.k_proj.input_scale")),
        ("granite", lambda stored: {"lm_head.weight": stored["model.embed_tokens.weight"].clone()}),
        ("deepseek", ones("model.layers.3.eh_proj.weight", "model.layers.3.mlp.experts.0.up_proj.weight")),
        ("glm4", ones("model.layers.3.shared_head.norm.weight", "model.layers.3.self_attn.q_proj.bias")),
        ("minimax", ones("model.layers.2.self_attn.q_proj.weight", "model.layers.4.input_layernorm.weight")),
        ("kimi_k25", ones("mm_projector.pre_norm.weight", "vision_tower.patch_embed.proj.weight")),
        ("llama4", ones("vision_model.class_embedding", "multi_modal_projector.linear_1.weight")),
    ],
)
def test_harmless_tensors_pass(complaint, family, tensors):
    assert complaint(family, tensors=tensors) is None


def test_an_fp8_cache_reads_its_scales(complaint):
    by_head = {"model.layers.0.self_attn.k_scale": torch.ones(2, 1, 1)}
    assert "k_scale has shape [2, 1, 1]" in complaint("mixtral", tensors=by_head, flags=["--kv-cache-dtype", "fp8"])
