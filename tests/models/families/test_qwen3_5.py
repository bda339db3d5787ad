"""Qwen3.5 as Qwen publishes it. test_families.py has it as transformers writes it."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from moray.bench import synth
from moray.kernels.dense.twins import Projector
from moray.kernels.ops import Ops
from moray.models.loader.parts import Parts
from moray.models.registry import open_weights, read_spec
from moray.quant.matrix import BlockMatrix
from moray.quant.tensor import Format
from tests.checkpoints import QWEN35, edit_tensors, random_prompt, write_tiny
from tests.models.families.test_families import check
from tests.models.rounding import assert_within_fp8_error
from tests.ranks import Engines, request

LAYER = "model.language_model.layers.0"
# From listings of the published checkpoints' tensors, and from vLLM's loader.
HUB_NAMES = {
    "input_layernorm.weight", "post_attention_layernorm.weight", "linear_attn.A_log", "linear_attn.dt_bias",
    "linear_attn.conv1d.weight", "linear_attn.in_proj_qkv.weight", "linear_attn.in_proj_z.weight",
    "linear_attn.in_proj_a.weight", "linear_attn.in_proj_b.weight", "linear_attn.norm.weight",
    "linear_attn.out_proj.weight", "mlp.gate.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj",
    "mlp.shared_expert.gate_proj.weight", "mlp.shared_expert.up_proj.weight", "mlp.shared_expert.down_proj.weight",
    "mlp.shared_expert_gate.weight",
}  # fmt: skip


def test_the_hubs_names_with_stacked_experts_a_vision_tower_and_a_draft_layer(tiny, tmp_path):
    def as_on_the_hub(tensors):
        for layer in range(3):
            block = f"model.language_model.layers.{layer}.mlp.experts"
            if f"{block}.gate_up_proj" not in tensors:
                gate, up, down = (
                    torch.stack([tensors.pop(f"{block}.{expert}.{part}_proj.weight") for expert in range(8)])
                    for part in ("gate", "up", "down")
                )
                tensors |= {f"{block}.gate_up_proj": torch.cat([gate, up], 1), f"{block}.down_proj": down}
        tensors |= {name: torch.ones(2) for name in ("mtp.fc.weight", "mtp.layers.0.self_attn.q_proj.weight")}

    edit_tensors(shutil.copytree(tiny("qwen35"), tmp_path, dirs_exist_ok=True), as_on_the_hub)
    names = load_file(tmp_path / "model.safetensors")
    assert {name.removeprefix(f"{LAYER}.") for name in names if name.startswith(LAYER)} == HUB_NAMES
    assert any(name.startswith("model.visual.") for name in names)
    with Engines(tmp_path) as engines:
        check(engines, tiny("qwen35"))


def test_the_model_cards_override_for_yarn(tiny, tmp_path):
    rope = QWEN35["text_config"]["rope_parameters"] | {"rope_type": "yarn", "factor": 4.0}
    rope["original_max_position_embeddings"] = 2048
    edited = write_tiny(tmp_path, "qwen35", text_config=QWEN35["text_config"] | {"rope_parameters": rope})
    with Engines(tiny("qwen35"), hf_overrides={"text_config": {"rope_parameters": rope}}) as engines:
        check(engines, edited)
    assert read_spec(edited).max_length == 8192


def test_the_keys_that_qwen3_8_adds(tmp_path):
    text = QWEN35["text_config"] | {"output_gate_type": "swish", "mtp_use_dedicated_embeddings": False}
    (tmp_path / "config.json").write_text(json.dumps(QWEN35 | {"text_config": text, "language_model_only": False}))
    assert read_spec(tmp_path).state.layers == 2


@pytest.mark.parametrize("tp_size", [1, 4])
def test_reordered_fp8_rows_keep_whole_blocks_for_hoppers_gemm(tmp_path, monkeypatch, tp_size):
    """Rows with different scales in one block would send a projection down a slower path. This is `synth`'s model."""
    small = {"hidden_size": 256, "num_experts": 8, "moe_intermediate_size": 128, "vocab_size": 64}
    monkeypatch.setitem(synth.MODELS, "qwen3.5-35b-a3b", synth.QWEN35_35B_A3B | small)
    synth.write_checkpoint("qwen3.5-35b-a3b", tmp_path, "fp8", 4)
    weights, blocks = open_weights(tmp_path, spec := read_spec(tmp_path)), []
    weights.check()

    class Recording(Projector):
        def pack(self, weight, takes, dtype):
            blocks.extend([BlockMatrix.of(weight)] if takes.quantised else [])
            return weight

    parts = Parts(replace(Ops.twins(), project=Recording(False)), torch.device("cpu"), spec.experts, tp_size, 0)
    for index in (0, 3):
        spec.mixers[index].build(weights.layer(index), parts, 0)
    assert len(blocks) == 2 + 3 and all(blocks)


def assert_close_in_fp8(folder, length, **flags):
    prompt = random_prompt(length)
    with Engines(folder, **flags) as engines:
        assert engines.info.summary["activation_format"] == "fp8_group"
        ((output,),) = engines.generate([request(prompt, 0, prompt_logprobs=0)])
        (reply,) = engines.generate([request(prompt[: length // 2], length // 2, temperature=1)])
    scores = [entry.chosen for entry in output.prompt_logprobs]
    assert_within_fp8_error(folder, prompt, scores, Format.FP8_GROUP)
    assert_within_fp8_error(folder, prompt[: length // 2] + reply.tokens, reply.logprobs, Format.FP8_GROUP)


def test_fp8_activations_stay_close(tiny):
    assert_close_in_fp8(tiny("qwen35_fp8"), 200)


@pytest.mark.gpu
def test_and_on_a_gpu_at_the_width_of_35b(tmp_path):
    sizes = {"hidden_size": 2048, "num_attention_heads": 16, "linear_num_key_heads": 16, "linear_num_value_heads": 32}
    folder = write_tiny(tmp_path, "qwen35_fp8", shared_expert_intermediate_size=512, **sizes)
    assert_close_in_fp8(folder, 400, device="cuda", max_num_seqs=4, max_num_batched_tokens=256)
