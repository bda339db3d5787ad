"""`quantization_config`, as each tool that quantises checkpoints writes it."""

from dataclasses import replace
from typing import Any

from moray.errors import MorayError
from moray.models.loader.schemes import Modules, Quantization
from moray.moe.experts.base import UNQUANTISED, Scheme
from moray.quant.int4 import Packing
from moray.quant.tensor import INT4, Format

IGNORE_KEYS = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers")
_SUPPORTED = (
    "mxfp4; fp8 by tensor or in 128x128 blocks; ModelOpt's FP8, NVFP4 and mixed precision; compressed-tensors' FP8, "
    "NVFP4 and INT4; and GPTQ and AWQ in 4 bits"
)
_MODELOPT = {
    "FP8": Scheme(Format.FP8_TENSOR, Format.FP8_TENSOR),
    "NVFP4": Scheme(Format.NVFP4, Format.NVFP4),
    "W4A16_NVFP4": Scheme(Format.NVFP4),
}


class _Unsupported(Exception):
    """With what in the config is, unless its formats say it all."""


def read_quantization(config: dict[str, Any] | None) -> Quantization:
    if config is None:
        return Quantization()
    try:
        found = _by_tool(config)
    except _Unsupported as error:
        detail = f" with {error}" if error.args else ""
        raise MorayError(
            f"config.json: this {_describe(config)} is not supported{detail}. Supported are {_SUPPORTED}."
        ) from None
    listed = Modules.of(entry for key in IGNORE_KEYS for entry in _names(config.get(key), key))
    ignored = Modules(listed.names | found.ignored.names, listed.patterns + found.ignored.patterns)
    return replace(found, ignored=ignored)


def _by_tool(config: dict[str, Any]) -> Quantization:
    match config:
        case {"quant_method": "mxfp4"}:
            return Quantization(Scheme(Format.MXFP4))
        case {"quant_method": "fp8", "weight_block_size": [128, 128]}:
            return Quantization(Scheme(Format.FP8_BLOCK, Format.FP8_GROUP))
        case {"quant_method": "fp8"} if config.get("weight_block_size") is None:
            static = config.get("activation_scheme") == "static"
            return Quantization(Scheme(Format.FP8_TENSOR, Format.FP8_TENSOR if static else Format.FP8_ROW))
        case {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}:
            return _modelopt_mixed(config.get("quantized_layers"))
        case {"quant_method": "modelopt", "quant_algo": str(algorithm)} if algorithm in _MODELOPT:
            return Quantization(_MODELOPT[algorithm])
        case {"quant_method": "compressed-tensors", "config_groups": dict(groups)} if groups:
            return _compressed_tensors(groups, config.get("format"))
        case {"quant_method": "gptq", "bits": 4}:
            return _gptq(config)
        case {"quant_method": "awq", "bits": 4}:
            return _awq(config)
    raise _Unsupported


def _describe(config: dict[str, Any]) -> str:
    """The tool, and the number formats that it names."""
    formats = []
    match config:
        case {"quant_algo": str(name)}:
            formats = [name]
        case {"bits": int(bits)}:
            formats = [f"INT{bits}"]
        case {"config_groups": dict(groups)}:
            for group in groups.values():
                match group:
                    case {"weights": {"type": "int" | "float" as kind, "num_bits": int(bits)}}:
                        formats.append(f"INT{bits}" if kind == "int" else f"FP{bits}")
    return f"{config.get('quant_method')!r} quantization" + (f" to {' and '.join(formats)}" if formats else "")


def _names(entries: Any, key: str) -> list[str]:
    if entries and not (isinstance(entries, list) and all(isinstance(entry, str) for entry in entries)):
        raise MorayError(f"config.json: the quantization's {key} must be a list of names, not {entries!r}")
    return entries or []


def _int4(group_size: Any, *, symmetric: Any) -> Scheme:
    if type(group_size) is not int or group_size not in (32, 64, 128):
        raise _Unsupported(f"a group_size of {group_size!r} (32, 64 and 128 are)")
    if not isinstance(symmetric, bool):
        raise _Unsupported(f"{symmetric!r} for whether it is symmetric")
    return Scheme(Format(f"{'int4' if symmetric else 'uint4'}_g{group_size}"))


def _modelopt_mixed(layers: Any) -> Quantization:
    if not layers or not isinstance(layers, dict):
        raise _Unsupported("no quantized_layers")
    names: dict[Scheme, list[str]] = {}
    for name, settings in layers.items():
        match settings:
            case {"quant_algo": str(algorithm), **rest} if algorithm in _MODELOPT and rest in ({}, {"group_size": 16}):
                names.setdefault(_MODELOPT[algorithm], []).append(name)
            case _:
                raise _Unsupported(f"{settings} for {name}")
    return Quantization(rules=tuple((Modules.of(listed), scheme) for scheme, listed in names.items()))


def _gptq(config: dict[str, Any]) -> Quantization:
    def scheme(settings: dict[str, Any]) -> Scheme:
        if settings.get("desc_act") and not settings.get("static_groups"):  # static groups keep their columns
            raise _Unsupported("act-order (desc_act)")
        return _int4(settings.get("group_size"), symmetric=settings.get("sym", True))

    layout = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
    if layout not in ("gptq", "gptq_v2"):
        raise _Unsupported(f"the checkpoint_format {layout!r}")
    packing: Packing = "gptq" if layout == "gptq" else "gptq_v2"
    default, dynamic = scheme(config), config.get("dynamic") or {}
    if not isinstance(dynamic, dict):
        raise _Unsupported(f"{dynamic!r} for dynamic")
    ignored = [f"re:{key[2:]}" for key in dynamic if key.startswith("-:")]
    rules = []
    for key, changes in dynamic.items():
        if not key.startswith("-:"):
            if not isinstance(changes, dict) or changes.get("bits", 4) != 4:
                raise _Unsupported(f"{changes} for {key}")
            rules.append((Modules.of([f"re:{key.removeprefix('+:')}"]), scheme(config | changes)))
    if config.get("lm_head"):
        rules.append((Modules.of(["lm_head"]), default))
    else:
        ignored.append("lm_head")
    if stages := config.get("modules_in_block_to_quantize"):  # Optimum's: names within a layer, and no others
        key = "modules_in_block_to_quantize"
        listed = stages if isinstance(stages, list) else [stages]
        rules.append((Modules.of(name for stage in listed for name in _names(stage, key)), default))
        default = UNQUANTISED
    return Quantization(default, tuple(rules), Modules.of(ignored), packing)


def _awq(config: dict[str, Any]) -> Quantization:
    for key in ("version", "format", "checkpoint_format"):
        if str(config.get(key) or "gemm").lower() != "gemm":
            raise _Unsupported(f"the {key} {config[key]!r} ('gemm' is)")
    if config.get("backend") == "llm-awq":
        raise _Unsupported("the backend 'llm-awq'")
    return Quantization(_int4(config.get("group_size"), symmetric=not config.get("zero_point", True)), packing="awq")


def _compressed_tensors(groups: dict[str, Any], format: Any) -> Quantization:
    """As in that library, a module's name counts before an expression, and that before its class."""
    default, by_name, by_expression = UNQUANTISED, [], []
    for group in groups.values():
        scheme = _compressed_scheme(group)
        stored = group.get("format") or format or "pack-quantized"
        if scheme.weights in INT4 and stored not in ("pack-quantized", "mixed-precision"):
            raise _Unsupported(f"the format {stored!r} ('pack-quantized' is)")
        names = []
        for target in _names(group.get("targets"), "targets") or ["Linear"]:
            if target == "Linear":
                default = scheme
            elif target.startswith("re:"):
                by_expression.append((target, scheme))
            elif target[:1].isupper():
                raise _Unsupported(f"the target {target!r}")
            else:
                names.append(target)
        if names:
            by_name.append((Modules.of(names), scheme))
    return Quantization(default, (*by_name, *((Modules.of([one]), scheme) for one, scheme in sorted(by_expression))))


def _compressed_scheme(group: Any) -> Scheme:
    match group:
        case {"weights": {"type": "int", "num_bits": 4} as rounding}:
            if group.get("input_activations"):
                raise _Unsupported("quantised input_activations")
            if rounding.get("actorder") in (True, "group", "dynamic"):
                raise _Unsupported("act-order (actorder)")
            return _int4(rounding.get("group_size"), symmetric=rounding.get("symmetric", True))
        case {"weights": {"type": "float", "num_bits": 4, "group_size": 16}}:
            weights = Format.NVFP4
        case {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}:
            weights = Format.FP8_ROW
        case {"weights": {"type": "float", "num_bits": 8, "strategy": "tensor"}}:
            weights = Format.FP8_TENSOR
        case {"weights": {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [128, 128]}}:
            weights = Format.FP8_BLOCK
        case _:
            raise _Unsupported
    match group.get("input_activations"):
        case None:
            return Scheme(weights)
        case {"type": "float", "num_bits": 4}:
            return Scheme(weights, Format.NVFP4)
        case {"type": "float", "num_bits": 8, "strategy": "token"}:
            return Scheme(weights, Format.FP8_ROW)
        case {"type": "float", "num_bits": 8, "strategy": "group", "group_size": 128}:
            return Scheme(weights, Format.FP8_GROUP)
        case {"type": "float", "num_bits": 8, "strategy": "tensor", "dynamic": False}:
            return Scheme(weights, Format.FP8_TENSOR)
        case {"type": "float", "num_bits": 8, "strategy": "tensor", "dynamic": True}:
            # One scale measured over the batch would let one request change another's rounding.
            return Scheme(weights, Format.FP8_ROW)
    raise _Unsupported("such input_activations")
