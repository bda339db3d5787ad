"""INT4 checkpoints of compressed-tensors, GPTQ and AWQ, and those that mix formats."""

import json
import re
import shutil
import zlib

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from moray.config.engine import EngineConfig
from moray.engine.setup.preflight import preflight_here
from moray.eplb.placement import spread
from moray.errors import MorayError
from moray.models.loader.checkpoint import Checkpoint
from moray.models.loader.formats import read_matrix
from moray.models.registry import read_spec
from moray.quant.tensor import Format
from tests.checkpoints import (
    FP8,
    assert_greedy_matches,
    assert_within_bf16_error,
    edit_tensors,
    oracle,
    random_prompt,
    write_tiny,
)
from tests.engine.experts.test_mover import assert_serves, migrate
from tests.eplb.tables import random_placement
from tests.models.loader.packers import as_awq, as_gptq, round_to_nearest, words
from tests.ranks import Engines, request

PROMPT = random_prompt(70)
GPTQ = {
    "quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False, "static_groups": False,
    "damp_percent": 0.01, "true_sequential": True, "model_name_or_path": None, "model_file_base_name": None,
}  # fmt: skip
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}


def by_gptq(group, symmetric, **options):
    def write(weight):
        *parts, values = round_to_nearest(weight, group, symmetric)
        return as_gptq(*parts, group, **options), values

    return write


def by_awq(group):
    def write(weight):
        *parts, values = round_to_nearest(weight, group, False)
        return as_awq(*parts, group), values

    return write


def int4_scheme(group, symmetric, targets=("Linear",)):
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": group, "symmetric": symmetric}
    return {"targets": list(targets), "weights": weights}


def by_compressed_tensors(scheme, *, modelopt=False):
    """That library rounds, packs and reads back. A name is one of its presets."""
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    from tests.models.loader.test_quantised import as_modelopt, compress

    def write(weight):
        if isinstance(scheme, str):
            stored, values = compress(weight, quantization.preset_name_to_scheme(scheme, ["Linear"]))
            stored = as_modelopt(stored) if modelopt else stored
            return stored | ({"input_scale": torch.tensor([0.05])} if scheme == "FP8" else {}), values
        own = quantization.QuantizationScheme(**scheme)
        groups = weight.float().unflatten(1, (-1, own.weights.group_size))
        scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), own.weights)
        parts = {"weight": weight.float(), "weight_scale": scale.bfloat16().float(), "weight_zero_point": zero}
        stored = PackedQuantizationCompressor.compress(parts, own)
        values = PackedQuantizationCompressor.decompress(stored, own)["weight"]
        return stored | {"weight_scale": scale.bfloat16()}, values

    return write


def compressed(*schemes, ignore=()):
    groups = {f"group_{index}": scheme for index, scheme in enumerate(schemes)}
    format = "pack-quantized" if len(schemes) == 1 else "mixed-precision"
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups, "ignore": list(ignore)}


def write_pair(source, root, settings, writers):
    """A quantised checkpoint, and a plain one with its values. A module's writer is the first that finds it."""
    tensors = load_file(source / "model.safetensors")
    packed = dict(tensors)
    for name in [name for name in tensors if name.endswith(".weight") and "vision_tower" not in name]:
        module = name.removesuffix(".weight")
        if write := next((write for pattern, write in writers.items() if re.search(pattern, module)), None):
            stored, tensors[name] = write(packed.pop(name))
            packed |= {f"{module}.{key}": value.data for key, value in stored.items()}
    plain, quantised = (shutil.copytree(source, root / name) for name in ("plain", "quantised"))
    save_file(tensors, plain / "model.safetensors", {"format": "pt"})
    save_file(packed, quantised / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    (quantised / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return quantised, plain


def kimi_k25():
    """As published: the routed experts alone."""
    ignore = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]
    scheme = int4_scheme(32, True)
    return "kimi_k25", "int4_g32", compressed(scheme, ignore=ignore), {r"\.experts\.": by_compressed_tensors(scheme)}


def kimi_k25_without_the_library():
    """For hosts that lack compressed-tensors."""

    def write(weight):
        codes, scales, _, values = round_to_nearest(weight, 32, True)
        return {"weight_packed": words(codes), "weight_scale": scales.half()}, values

    ignore = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*"]
    return "kimi_k25", "int4_g32", compressed(int4_scheme(32, True), ignore=ignore), {r"\.experts\.": write}


def compressed_with_zero_points():
    scheme = int4_scheme(32, False)
    return "mixtral", "uint4_g32", compressed(scheme), {r"(proj|w\d)$": by_compressed_tensors(scheme)}


def gptq_with_its_router_and_head():
    return "qwen3", "int4_g128", GPTQ | {"lm_head": True}, {"(proj|gate|lm_head)$": by_gptq(128, True)}


def gptq_with_zero_points_and_partial_groups():
    settings = GPTQ | {"sym": False, "group_size": 64, "checkpoint_format": "gptq", "pack_dtype": "int32"}
    return "deepseek", "uint4_g64", settings, {"proj(_with_mqa)?$": by_gptq(64, False)}


def awq():
    return "qwen3", "uint4_g128", AWQ | {"modules_to_not_convert": ["mlp.gate", "lm_head"]}, {"proj$": by_awq(128)}


def awq_with_recurrent_layers():
    return "qwen3_next", "uint4_g32", AWQ | {"group_size": 32}, {"proj(_qkvz)?$": by_awq(32)}


def gptq_by_layer():
    """Of three MoE layers, one is unquantised, and one has other groups. So do the keys among attention's inputs."""
    finer = r".*(layers\.2\.mlp|k_proj).*"
    dynamic = {"lm_head": {}, r"-:.*layers\.0\..*": {}, f"+:{finer}": {"bits": 4, "group_size": 32, "sym": False}}
    writers = {r"layers\.0\.": None, f"(?={finer}).*proj$": by_gptq(32, False, version=2)}
    writers["proj$"] = by_gptq(128, True, version=2)
    return "qwen3", "int4_g128", GPTQ | {"dynamic": dynamic, "checkpoint_format": "gptq_v2"}, writers


def compressed_in_three_formats():
    experts = int4_scheme(64, True, [r"re:.*\.experts\..*"])
    rows = {"type": "float", "num_bits": 8, "strategy": "channel"}
    tokens = {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True}
    first = {"targets": [f"model.layers.0.mlp.experts.{e}.{p}_proj" for e in range(8) for p in ("gate", "up", "down")]}
    first |= {"weights": {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}}
    writers = {r"layers\.0\.mlp\.experts": by_compressed_tensors("NVFP4A16")}
    writers |= {r"\.experts\.": by_compressed_tensors(experts), "proj$": by_compressed_tensors("FP8_DYNAMIC")}
    rest = {"targets": ["Linear"], "weights": rows, "input_activations": tokens}
    return "qwen3", "int4_g64", compressed(rest, experts, first), writers


def modelopt_mixed():
    """As Qwen3.6's: static FP8 in attention, and NVFP4 in the MLPs and the LM head."""
    fp8, fp4 = {"quant_algo": "FP8"}, {"quant_algo": "W4A16_NVFP4", "group_size": 16}
    layers = {f"model.layers.{layer}.self_attn.{part}_proj": fp8 for layer in range(3) for part in "qkvo"}
    layers |= {f"model.layers.{layer}.mlp.experts": fp4 for layer in range(3)} | {"lm_head": fp4}
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    writers = {"self_attn.*proj$": by_compressed_tensors("FP8")}
    return "qwen3", "nvfp4", settings, writers | {"(proj|lm_head)$": by_compressed_tensors("NVFP4", modelopt=True)}


QWEN35_EXPERTS = r"language_model.*\.experts\."
QWEN35_PROJECTIONS = r"language_model.*proj(_qkv|_z|_a|_b)?$"


def qwen35_gptq():
    """Qwen's own: the routed experts alone."""
    dynamic = {"lm_head": {}, "model.language_model.embed_tokens": {}}
    dynamic |= {f"-:.*{part}.*": {} for part in ("attn", "shared_expert", "mtp", "visual")}
    settings = GPTQ | {"dynamic": dynamic, "modules_to_not_convert": []}
    return "qwen35", "int4_g128", settings, {QWEN35_EXPERTS: by_gptq(128, True)}


def qwen35_gptq_with_its_delta_nets():
    """With AutoGPTQ's biases of zeros. Four rows of `in_proj_a` or `in_proj_b` fill no word."""

    def write(weight):
        stored, values = by_gptq(64, False)(weight)
        return stored | {"bias": torch.zeros(len(weight))}, values

    return "qwen35", "uint4_g64", GPTQ | {"sym": False, "group_size": 64}, {"_[ab]$": None, QWEN35_PROJECTIONS: write}


def qwen35_awq():
    """Its list spells the unquantised first layer without `language_model`."""
    skipped = ["visual", "linear_attn", "self_attn", "shared_expert", "mlp.gate", "model.layers.0.", "mtp"]
    writers = {r"layers\.0\.": None, QWEN35_EXPERTS: by_awq(128)}
    return "qwen35", "uint4_g128", AWQ | {"modules_to_not_convert": skipped}, writers


def qwen35_nvfp4_with_its_delta_nets():
    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "model.visual*"]}
    return "qwen35", "nvfp4", settings, {QWEN35_PROJECTIONS: by_compressed_tensors("NVFP4", modelopt=True)}


def qwen36_mixed():
    """As NVIDIA publishes it: static FP8 in both mixers, and NVFP4 in the MLPs and the LM head."""
    fp8, fp4 = {"quant_algo": "FP8"}, {"quant_algo": "W4A16_NVFP4", "group_size": 16}
    linear = [f"linear_attn.{part}" for part in ("in_proj_qkv", "in_proj_z", "out_proj")]
    mlps = ["mlp.experts", *(f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down"))]
    layers = {"lm_head": fp4}
    for layer, mixer in enumerate([linear, [f"self_attn.{part}_proj" for part in "qkvo"], linear]):
        formats = dict.fromkeys(mixer, fp8) | dict.fromkeys(mlps, fp4)
        layers |= {f"model.language_model.layers.{layer}.{name}": format for name, format in formats.items()}
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    writers = {"language_model.*attn.*proj(_qkv|_z)?$": by_compressed_tensors("FP8")}
    writers["(language_model.*proj|lm_head)$"] = by_compressed_tensors("NVFP4", modelopt=True)
    return "qwen35", "nvfp4", settings, writers


UNIFORM = [
    kimi_k25, compressed_with_zero_points, gptq_with_its_router_and_head, gptq_with_zero_points_and_partial_groups, awq,
    awq_with_recurrent_layers, kimi_k25_without_the_library,
]  # fmt: skip
QWEN35 = [qwen35_gptq, qwen35_gptq_with_its_delta_nets, qwen35_awq, qwen35_nvfp4_with_its_delta_nets, qwen36_mixed]
MIXED = [gptq_by_layer, compressed_in_three_formats, modelopt_mixed]


@pytest.fixture(scope="module")
def written(tiny, tmp_path_factory):
    found = {}

    def write(case):
        if case not in found:
            family, format, settings, writers = case()
            root = tmp_path_factory.mktemp(case.__name__)
            source = write_tiny(root / "source", family, num_hidden_layers=3) if case in MIXED else tiny(family)
            found[case] = (*write_pair(source, root, settings, writers), format)
        return found[case]

    return write


@pytest.mark.parametrize("case", UNIFORM + MIXED + QWEN35)
def test_matches_transformers_under_tp(written, case):
    quantised, plain, format = written(case)
    with Engines(quantised, tensor_parallel_size=2, moe_activations="bf16", max_num_batched_tokens=29) as engines:
        assert engines.info.summary["weight_format"] == format
        (result,) = engines.generate([request(PROMPT, 10)])
    assert_greedy_matches(oracle(plain), PROMPT, result.tokens, result.logprobs)


@pytest.mark.parametrize("case", [awq, gptq_by_layer])
def test_experts_move_and_outlive_a_rank(written, case):
    quantised, plain, _ = written(case)
    eplb = {"num_redundant_experts": 1, "staging_bytes": 1}  # so that records of all sizes pass through one row
    with Engines(quantised, 3, enable_eplb=True, eplb_config=eplb) as group:
        layers, _, slots = group.info.placement.shape
        table = random_placement(np.random.default_rng(0), layers, 8, 3, slots, full=True)
        assert all(state.failure is None and state.moves for state in migrate(group, table))
        assert_serves(group, plain, 1)
        group.regroup([0], spread(table, 2))
        (result,) = group.generate([request(PROMPT, 10)], 1)
    assert_greedy_matches(oracle(plain), PROMPT, result.tokens, result.logprobs)


@pytest.mark.parametrize(
    ("case", "experts", "attention"),
    [
        (compressed_in_three_formats, ["nvfp4 plain", "int4_g64 plain", "int4_g64 plain"], "fp8_row"),
        (modelopt_mixed, ["nvfp4 plain"] * 3, "fp8_tensor"),
    ],
)
def test_each_part_takes_the_activations_that_it_declares(written, case, experts, attention):
    def formats(engine):
        decoder = engine.runner.decoder
        found = [" ".join(layer.experts.spec.scheme) for layer in decoder.moe_layers]
        return found, {str(layer.mixer.o_proj.takes.format) for layer in decoder.layers}

    with Engines(written(case)[0]) as engines:
        assert engines.call(formats) == (experts, {attention})


def test_flags_that_would_round_tokens_for_a_16_bit_layer(tiny, tmp_path):
    """FP8 on the wire is `auto`'s choice only where every layer's experts would round to it anyway."""

    def dispatch_format(settings, **flags):
        spec_of(tiny, tmp_path, settings)
        config = {"model": str(tmp_path), "device": "cpu", "data_parallel_size": 2, "load_format": "dummy"}
        return preflight_here(EngineConfig.parse(config | flags), check=False).backends.format

    assert dispatch_format(FP8) == "fp8_group"
    assert dispatch_format(FP8 | {"modules_to_not_convert": ["model.layers.1.mlp.experts"]}) == "plain"
    with pytest.raises(MorayError, match="does not go with uint4_g128 experts"):
        dispatch_format(AWQ, moe_activations="fp8")


def test_dummy_weights_give_finite_logprobs(written):
    with Engines(written(awq)[0], load_format="dummy") as engines:
        (result,) = engines.generate([request(PROMPT, 3)])
    assert len(result.logprobs) == 3 and np.isfinite(result.logprobs).all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [gptq_with_its_router_and_head, awq, gptq_by_layer, kimi_k25_without_the_library, qwen35_gptq_with_its_delta_nets],
)
def test_on_a_gpu(written, case):
    quantised, plain, _ = written(case)
    prompts = [random_prompt(length) for length in (3, 70, 300)]
    with Engines(quantised, device="cuda", kv_cache_memory_bytes=1 << 26, max_num_seqs=8) as engines:
        results = engines.generate([request(prompt, 60) for prompt in prompts])
    sequences = [(prompt + result.tokens, result.logprobs) for prompt, result in zip(prompts, results, strict=True)]
    assert_within_bf16_error(plain, sequences)


@pytest.mark.parametrize(
    ("packing", "pack", "sums"),
    [
        ("awq", as_awq, {"qweight": 904586684, "qzeros": 2323341323, "scales": 3459375510}),
        ("gptq", as_gptq, {"qweight": 2262071313, "qzeros": 1925443854, "scales": 3459375510, "g_idx": 2248643303}),
    ],
)
def test_reads_a_matrix_as_the_libraries_pack_it(tmp_path, packing, pack, sums):
    """The names and CRCs are those of AutoAWQ 0.2.7's `WQLinear_GEMM.from_linear` and AutoGPTQ 0.7.1's `pack`."""
    index = torch.arange(32 * 64).view(32, 64)
    codes, zeros, scales = index * index // 7 % 16, 1 + index[:, :2] * 5 // 3 % 15, (1 + index[:, :2] % 11) / 64
    stored = pack(codes, scales, zeros, 32)
    assert {name: zlib.crc32(tensor.numpy().tobytes()) for name, tensor in stored.items()} == sums
    for zero_points in (zeros, zeros - 1):  # GPTQModel's zero points of 0 borrow from their neighbours
        save_file(
            {f"a.{k}": v for k, v in pack(codes, scales, zero_points, 32).items()}, tmp_path / "model.safetensors"
        )
        found = read_matrix(Checkpoint(tmp_path), "a", (32, 64), Format.UINT4_G32, packing).dequantise()
        assert torch.equal(found, (codes - zero_points.repeat_interleave(32, 1)) * scales.repeat_interleave(32, 1))


def test_gptq_as_other_tools_write_it(written, tmp_path):
    """Qwen3.5's has zero points of 8 where the format says 7, and AutoGPTQ gives each projection a bias of zeros."""

    def change(tensors):
        for name in [name for name in tensors if name.endswith("proj.qzeros")]:
            tensors[name] += 0x11111111
            tensors[name.replace("qzeros", "bias")] = torch.zeros(8 * tensors[name].shape[1])
            del tensors[name.replace("qzeros", "g_idx")]

    quantised, plain, _ = written(gptq_with_its_router_and_head)
    folder = shutil.copytree(quantised, tmp_path / "model")
    edit_tensors(folder, change)
    with Engines(folder) as engines:
        (result,) = engines.generate([request(PROMPT, 10)])
    assert_greedy_matches(oracle(plain), PROMPT, result.tokens, result.logprobs)


@pytest.mark.parametrize(("name", "message"), [("g_idx", "act-order"), ("qzeros", "says that it is symmetric")])
def test_tensors_that_contradict_the_config_are_refused(tmp_path, name, message):
    stored, _ = by_gptq(32, True)(torch.randn(8, 64))
    stored[name].view(-1)[1] += 1
    save_file({f"a.{key}": value for key, value in stored.items()}, tmp_path / "model.safetensors")
    with pytest.raises(MorayError, match=message):
        read_matrix(Checkpoint(tmp_path), "a", (8, 64), Format.INT4_G32, "gptq").dequantise()


def with_weights(**changes):
    scheme = int4_scheme(32, True)
    return compressed(scheme | {"weights": scheme["weights"] | changes})


def spec_of(tiny, folder, settings):
    config = json.loads((tiny("qwen3") / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return read_spec(folder)


MODELOPT = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (GPTQ | {"desc_act": True}, "act-order (desc_act)"),
        (GPTQ | {"bits": 8}, "'gptq' quantization to INT8"),
        (GPTQ | {"group_size": -1}, "group_size of -1"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"dynamic": {"+:.*o_proj": {"bits": 8}}}, "{'bits': 8} for +:.*o_proj"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "malformed"),
        (GPTQ | {"dynamic": {"-:.*down_proj": {}}}, "model.layers.0.mlp.experts.7.down_proj is plain"),
        (AWQ | {"version": "gemv"}, "version 'gemv'"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        ({"quant_method": "auto-round", "bits": 4}, "'auto-round' quantization to INT4"),
        (with_weights(actorder="group"), "act-order (actorder)"),
        (with_weights(num_bits=8), "quantization to INT8"),
        (with_weights(strategy="channel", group_size=None), "group_size of None"),
        (with_weights() | {"format": "marlin-24"}, "format 'marlin-24'"),
        (compressed(int4_scheme(32, True) | {"input_activations": {"num_bits": 8}}), "quantised input_activations"),
        (compressed(int4_scheme(32, True, ["Embedding"])), "target 'Embedding'"),
        (MODELOPT, "no quantized_layers"),
        (MODELOPT | {"quantized_layers": {"lm_head": {"quant_algo": "W4A8_AWQ"}}}, "'W4A8_AWQ'} for lm_head"),
    ],
)
def test_what_is_not_supported_is_refused_from_the_config_alone(tiny, tmp_path, settings, named):
    with pytest.raises(MorayError, match=re.escape(named)):
        spec_of(tiny, tmp_path, settings)


@pytest.mark.parametrize(
    ("settings", "layers"),
    [
        (GPTQ | {"desc_act": True, "static_groups": True}, ["int4_g128"] * 2),
        (GPTQ | {"dynamic": {"lm_head": {}, "-:.*attn.*": {}, "-:.*shared_expert.*": {}}}, ["int4_g128"] * 2),
        (GPTQ | {"modules_in_block_to_quantize": [["self_attn.q_proj"], ["self_attn.o_proj"]]}, ["plain"] * 2),
        (AWQ | {"version": "GEMM", "modules_to_not_convert": ["model.layers.1."]}, ["uint4_g128", "plain"]),
        (with_weights(actorder="weight"), ["int4_g32"] * 2),
    ],
)
def test_the_config_gives_each_layer_its_format(tiny, tmp_path, settings, layers):
    experts = spec_of(tiny, tmp_path, settings).experts
    assert [experts.in_layer(layer).weights for layer in range(2)] == layers


@pytest.mark.parametrize("name", ["GPTQConfig", "AwqConfig"])
def test_a_config_that_transformers_saved(tiny, tmp_path, name):
    import transformers

    settings = json.loads(json.dumps(getattr(transformers, name)(bits=4, desc_act=False).to_dict()))
    assert spec_of(tiny, tmp_path, settings).experts.weights.endswith("int4_g128")


def test_published_checkpoints_quantise_all_their_experts_alike(test_data):
    """Their long lists of other modules select no expert by mistake."""
    formats = {}
    for path in sorted(test_data.glob("real/*/config.json")):
        try:
            spec = read_spec(path.parent)
        except MorayError:  # tests/cli/test_dry_run.py says which may be
            continue
        assert not spec.experts.other_layers, path
        assert (spec.experts.weights is Format.PLAIN) == (not spec.quantization.schemes), path
        formats[path.parent.name] = spec.experts.weights, spec.experts.dense
    assert formats["moonshotai--Kimi-K2.5"] == ("int4_g32", None)
    assert formats["nvidia--Qwen3.6-35B-A3B-NVFP4"] == ("nvfp4", ("fp8_tensor", "fp8_tensor"))
