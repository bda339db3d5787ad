"""What a checkpoint holds that nothing reads. Ignoring it may give wrong answers, unless it is known to be harmless."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from moray.errors import MorayError
from moray.models.families.base import Family
from moray.models.loader.checkpoint import Checkpoint
from moray.models.loader.scales import KV_SCALE_NAMES
from moray.models.loader.tools import IGNORE_KEYS
from moray.models.spec import ModelSpec, text_model

Implied = Mapping[str, tuple[Any, ...]]
"""Keys that nothing needs to read while they have one of these values, which are what Moray does anyway."""

MOST_NAMES = 24

# Expressions for keys of config.json that have no say in a model's logits.
BOOKKEEPING = r"""
    _.* .*_version unsloth_.* architectures auto_map name_or_path model_name tokenizer_class torch_dtype dtype
    .*_token_id .*_token_index id2label label2id num_labels problem_type finetuning_task task_specific_params
    keys_to_ignore_at_inference max_seq_len max_sequence_length seq_length"""
TRAINING = r"""
    .*dropout.* .*_pdrop .*loss.* initializer_range router_jitter_noise seq_aux gradient_checkpointing"""
OTHER_RUNTIMES = r"""
    output_(attentions|hidden_states|router_logits|scores) return_dict.* use_cache cache_implementation
    (attn|experts)_implementation use_flash_attn base_model_.p_plan chunk_size_feed_forward torchscript use_bfloat16
    is_decoder tie_encoder_decoder pretraining_tp ep_size"""
SAMPLING = r"""
    do_sample temperature top_k top_p typical_p (max|min)_length max_new_tokens early_stopping num_beams
    num_beam_groups num_return_sequences (diversity|length|repetition)_penalty exponential_decay_length_penalty
    (encoder_)?no_repeat_ngram_size bad_words_ids (begin_)?suppress_tokens remove_invalid_values prefix"""
HARMLESS_KEYS = " ".join([BOOKKEEPING, TRAINING, OTHER_RUNTIMES, SAMPLING])

# Keys of GPTQ's and AWQ's configs that say how the checkpoint was calibrated, or how another runtime should run it.
INT4_BOOKKEEPING = r"""
    meta provider .*_version model_name_or_path model_file_base_name tokenizer dataset (model_)?seqlen batch_size
    pad_token_id nsamples iters (minmax_)?lr amp enable_.*_tuning enable_quanted_input gradient_accumulate_steps
    low_gpu_mem_usage scale_dtype damp_.* true_sequential static_groups act_group_aware mse pack_impl
    block_name_to_quantize to_quant_block_names module_name_preceding_first_block cache_block_outputs use_cuda_fp16
    (use|disable)_exllama exllama_config max_input_length do_fuse fuse_max_seq_len modules_to_fuse"""

# Calibration for what Moray quantises only under some flags, or keeps in 16 bits; and what it works out itself.
HARMLESS_TENSORS = [
    *(r"self_attn\." + re.escape(name.format(part)) for name in KV_SCALE_NAMES for part in "qkv"),
    r"self_attn\.(attn\.)?prob_(output_)?scale",
    r"input_(global_)?scale",
    r"weight_shape",
    r"_extra_state",
    r"rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)",
]


def refuse_unread(names: list[str]) -> None:
    if names:
        raise MorayError(
            "the checkpoint has settings or tensors that Moray does not read, so it might answer wrongly: "
            f"{'; '.join(names)}"
        )


def unread_keys(values: dict[str, Any], family: Family, spec: ModelSpec) -> list[str]:
    """Of config.json, with their values."""
    if family.multimodal and isinstance(values.get("text_config"), dict):
        values = text_model(values) | {"text_config": None}
    known = " ".join([*read_keys(family), HARMLESS_KEYS, family.harmless_keys])
    found = list(_unread("", values, known, implied_keys(family, spec)))
    # Of the two spellings only one is read, so the other must agree with it.
    rope = {name: (value,) for name, value in spec.rope}
    rope |= {"type": (spec.rope.rope_type,), "partial_rotary_factor": (spec.partial_rotary_factor,)}
    for name in ("rope_parameters", "rope_scaling"):
        found += _unread(f"{name}.", values.get(name), " ".join(["finetuned", *family.harmless_rope_keys]), rope)
    if quantization := values.get("quantization_config"):
        found += _unread_quantization(quantization)
    return found


def read_keys(family: Family) -> list[str]:
    """`partial_rotary_factor` counts as implied, since it may stand in two places, which must agree."""
    return [*(family.config.model_fields.keys() - {"partial_rotary_factor"}), "rope_theta", "rope_scaling"]


def implied_keys(family: Family, spec: ModelSpec) -> Implied:
    return {
        "partial_rotary_factor": (spec.partial_rotary_factor,),
        "mlp_bias": (False,),
        "is_causal": (True,),
        "is_encoder_decoder": (False,),
        "add_cross_attention": (False,),
        "layer_types": ([mixer.layer_type for mixer in spec.mixers],),
        "num_experts": (spec.routing.experts,),
        "num_local_experts": (spec.routing.experts,),
        "original_max_position_embeddings": (spec.rope.original_max_position_embeddings,),
        **family.implied_keys,
    }


def unread_tensors(checkpoint: Checkpoint, family: Family, spec: ModelSpec) -> list[str]:
    """Once every tensor that the model needs has been read. Names that differ only in numbers may be counted."""
    harmless = re.compile(rf"(.*\.)?({'|'.join(HARMLESS_TENSORS)})")
    parts = family.harmless_tensors(spec, checkpoint.unread)
    names = [name for name in sorted(checkpoint.unread) if not (harmless.fullmatch(name) or name.startswith(parts))]
    names = [name for name in names if not _changes_nothing(checkpoint, name)]
    if len(names) <= MOST_NAMES:
        return names
    alike = defaultdict(list)
    for name in names:
        alike[re.sub(r"\.\d+\.", "..", name)].append(name)
    lines = [f"{first} and {len(rest)} like it" if rest else first for first, *rest in alike.values()]
    return lines if len(lines) <= MOST_NAMES else [*lines[:MOST_NAMES], f"and {len(lines) - MOST_NAMES} other kinds"]


def _changes_nothing(checkpoint: Checkpoint, name: str) -> bool:
    """A zero point of zero, AutoGPTQ's biases of zeros, or a tied head's copy of the embedding."""
    is_bias_of_int4 = name.endswith(".bias") and checkpoint.has(name.removesuffix("bias") + "qweight")
    if is_bias_of_int4 or name.endswith("_zero_point"):
        return not checkpoint.tensor(name).float().any()
    if name.endswith("lm_head.weight") and checkpoint.has(embedding := name.replace("lm_head", "model.embed_tokens")):
        table = checkpoint.tensor(embedding)
        return checkpoint.tensor(name).to(table.dtype).equal(table)
    return False


def _unread_quantization(values: dict[str, Any]) -> Iterator[str]:
    """`read_quantization` has accepted it. How each projection is stored is plain from its tensors."""
    path, method = "quantization_config.", values["quant_method"]
    known = " ".join([*IGNORE_KEYS, "quant_method version producer kv_cache_scheme"])
    implied: Implied = {"kv_cache_quant_algo": ("FP8",), "dequantize": (False,)}
    if method == "fp8":
        known += " weight_block_size"
        implied = {
            **implied,
            "activation_scheme": ("dynamic",) if values.get("weight_block_size") else ("dynamic", "static"),
            "fmt": ("e4m3", "float8_e4m3fn"),
            "scale_fmt": ("float", "ue8m0"),  # powers of two, in either type
            "expert_dtype": ("fp8",),
            **dict.fromkeys(("weight_per_tensor", "act_per_tensor"), (False,)),
        }
    elif method == "modelopt":
        known += " quant_algo quantized_layers config_groups packed_modules_mapping"
        implied = {**implied, "group_size": (16,), "has_zero_point": (False,), "pre_quant_scale": (False,)}
    elif method == "compressed-tensors":
        known += " config_groups format quantization_status global_compression_ratio sparsity_config"
        implied = {**implied, "transform_config": ({"config_groups": {}},)}
        statistics = "global_sparsity sparsity_structure targets ignore registry_requires_subclass"
        yield from _unread(f"{path}sparsity_config.", values.get("sparsity_config"), statistics, {"format": ("dense",)})
    elif method in ("gptq", "awq"):
        known += f" bits group_size sym format checkpoint_format backend {INT4_BOOKKEEPING}"
        known += " zero_point" if method == "awq" else " desc_act dynamic lm_head modules_in_block_to_quantize"
        implied = {"method": (method,), "pack_dtype": ("int32",), "is_marlin_format": (False,), "data_type": ("int",)}
        implied |= {"desc_act": (False,), "lm_head": (False,)}
    yield from _unread(path, values, known, implied)

    yield from _unread_rounding(f"{path}kv_cache_scheme.", values.get("kv_cache_scheme"), "strategy dynamic", 8)
    groups = values.get("config_groups")
    for name, scheme in groups.items() if isinstance(groups, dict) else ():
        group, sizes = f"{path}config_groups.{name}.", "strategy group_size block_structure"
        yield from _unread(group, scheme, "targets format weights input_activations", {})
        if isinstance(scheme, dict):
            bits = {"NVFP4": (4,), "FP8": (8,)}.get(values.get("quant_algo", ""), (4, 8))
            weights = scheme.get("weights") or {}
            integers = method == "compressed-tensors" and weights["type"] == "int"
            yield from _unread_rounding(f"{group}weights.", weights, sizes + " type symmetric" * integers, *bits)
            inputs = scheme.get("input_activations")
            yield from _unread_rounding(f"{group}input_activations.", inputs, f"{sizes} dynamic", *bits)


def _unread_rounding(path: str, values: Any, known: str, *bits: int) -> Iterator[str]:
    """Of compressed-tensors' `QuantizationArgs`."""
    implied = {
        "type": ("float",),
        "num_bits": bits,
        "symmetric": (True,),
        "dynamic": (False,),
        "actorder": (False, "weight", "static"),  # the others store the columns in another order
    }
    return _unread(path, values, f"{known} observer observer_kwargs scale_dtype zp_dtype", implied)


def _unread(path: str, values: Any, known: str, implied: Implied) -> Iterator[str]:
    """`known` has expressions for the keys that are read or harmless. A key that is null or empty says nothing."""
    is_known = re.compile("|".join(known.split())).fullmatch
    if not isinstance(values, dict):
        values, path = {path.removesuffix("."): values}, ""
    for key, value in values.items():
        if not (value in (None, {}, []) or is_known(key) or value in implied.get(key, ())):
            shown = "" if isinstance(value, dict | list) else f" = {json.dumps(value, default=str)[:40]}"
            yield f"{path}{key}{shown}"
