"""V4 comes in DeepSeek's own spellings, in transformers', and in a mix of the two that transformers saves."""

from typing import Any

from moray.errors import MorayError
from moray.models.mixers.compressed import LAYER_TYPES

_ANYWHERE = {
    "attn": "self_attn", "ffn": "mlp", "attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm",
    "embed": "embed_tokens", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj",
}  # fmt: skip
_IN_ATTENTION = {
    "q_a_proj": "wq_a", "q_b_proj": "wq_b", "kv_proj": "wkv", "gate_proj": "wgate", "o_a_proj": "wo_a",
    "o_b_proj": "wo_b", "q_a_norm": "q_norm", "norm": "kv_norm", "position_bias": "ape", "sinks": "attn_sink",
}  # fmt: skip
_STRETCHES = {
    ".attn_hc.": ".hc_attn_", ".ffn_hc.": ".hc_ffn_", "hc_head.hc_": "hc_head_",
    ".gate.bias": ".gate.e_score_correction_bias",
}  # fmt: skip
_ROUTED_SCALING = (256, 1.5), (384, 2.5)
"""Flash's and Pro's, by their experts."""
_MODELOPT_KEYS = ("config_groups", "group_size", "ignore", "moe_quant_algo", "quant_algo", "quantized_layers")


def rename(name: str) -> str:
    """To the layers and blocks of the other families, with DeepSeek's names within attention."""
    if name in ("head.weight", "model.head.weight"):
        return "lm_head.weight"
    for theirs, ours in _STRETCHES.items():
        name = name.replace(theirs, ours)
    parts = [_ANYWHERE.get(part, part) for part in name.removeprefix("model.").split(".")]
    if "self_attn" in parts:
        skipped = ("compressor", "scorer") if "indexer" in parts else ()
        parts = [_IN_ATTENTION.get(part, part) for part in parts if part not in skipped]
    if parts[-1] == "scale":
        parts[-1] = "weight_scale"
    return ".".join(parts if parts[0] == "lm_head" else ["model", *parts])


def respell(stored: dict[str, Any]) -> dict[str, Any]:
    """To DeepSeek's own keys. What does not fit them stays, and so is refused as unread."""
    values = dict(stored)
    if values["model_type"] == "deepseek_ref":  # SGLang's copies in FP8, whose configs are abridged
        scaling = next((scale for count, scale in _ROUTED_SCALING if count == values.get("n_routed_experts")), None)
        values = {"expert_dtype": "fp8", "routed_scaling_factor": scaling} | values
    values = {"rope_theta": 10000.0} | values
    _respell_layers(values)
    _respell_rope(values)
    if isinstance(quantization := values.get("quantization_config"), dict):
        quantization = values["quantization_config"] = dict(quantization)
        if "expert_dtype" in quantization:
            values["expert_dtype"] = quantization.pop("expert_dtype")
        if quantization.get("quant_method") == "fp8" and quantization.get("moe_quant_algo") == "NVFP4":
            values["expert_dtype"] = "nvfp4"  # ModelOpt's, beside DeepSeek's own dense layers
            for key in _MODELOPT_KEYS:
                quantization.pop(key, None)
    return values


def _respell_layers(values: dict[str, Any]) -> None:
    ratios = {kind: ratio for ratio, kind in LAYER_TYPES.items()}
    if isinstance(kinds := values.get("layer_types"), list):
        values["compress_ratios"] = [ratios.get(str(kind), kind) for kind in values.pop("layer_types")]
    if isinstance(rates := values.get("compress_rates"), dict) and rates.items() <= ratios.items():
        del values["compress_rates"]
    if isinstance(kinds := values.get("mlp_layer_types"), list):
        count = kinds.count("hash_moe")
        if kinds == ["hash_moe"] * count + ["moe"] * (len(kinds) - count):
            values["num_hash_layers"] = count
            del values["mlp_layer_types"]


def _respell_rope(values: dict[str, Any]) -> None:
    shares = [values.pop("partial_rotary_factor", None)]
    match values.get("rope_parameters"):
        case {"main": dict(main), "compress": dict(compress), **rest} if not rest:
            main, compress = dict(main), dict(compress)
            shares += [part.pop("partial_rotary_factor", None) for part in (main, compress)]
            values["rope_theta"] = main.pop("rope_theta", values["rope_theta"])
            values["compress_rope_theta"] = compress.pop("rope_theta", values.get("compress_rope_theta"))
            if main not in ({}, {"rope_type": "default"}):
                raise MorayError(f"config.json: rope_parameters.main has {main}, and only plain RoPE is supported")
            values["rope_parameters"] = compress
    dim = values.get("head_dim")
    if (given := [share for share in shares if isinstance(share, int | float)]) and isinstance(dim, int):
        widths = {int(dim * share) for share in given}
        if widths != {values.setdefault("qk_rope_head_dim", min(widths))}:
            raise MorayError("config.json: partial_rotary_factor and qk_rope_head_dim disagree")
