"""The files that a start reads beyond config.json and the placement, checked by the start's own code."""

from dataclasses import replace
from pathlib import Path

from moray.config.serve import ServeConfig
from moray.engine.setup.preflight import ResolvedConfig
from moray.eplb.recorder import Recorder
from moray.frontend.frontend import Frontend
from moray.hub import has_weights, is_local
from moray.models.registry import open_weights
from moray.tokenizer_files import tokenizer_path

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt")  # a start refuses the last two by name


def check_files(config: ServeConfig, resolved: ResolvedConfig) -> dict[str, str]:
    """Raises as the start would, and downloads no weights. Gives what is not here to check, with the reason."""
    folder, spec, unchecked = resolved.folder, resolved.spec, {}
    if config.load_format != "dummy":
        if _has_weights(config, folder):
            weights = replace(open_weights(folder, spec), fp8_cache=resolved.weights.fp8_cache)
            weights.check()
            if (draft := config.speculative_config.model) and not Path(draft).expanduser().is_dir():
                unchecked["draft weights"] = f"{draft} is on the Hub"
            elif resolved.drafter:
                resolved.drafter.check(weights)
        else:
            unchecked["weights"] = f"they are not in {folder}"
    only_small_files = "weights" in unchecked or config.load_format == "dummy"
    if only_small_files and not config.skip_tokenizer_init and not tokenizer_path(folder).exists():
        unchecked["tokenizer"] = f"{folder} has no tokenizer.json, which a start needs without --skip-tokenizer-init"
        without = {"skip_tokenizer_init": True, "tool_call_parser": "none", "reasoning_parser": "none"}
        config = config.model_copy(update=without)
    Frontend(config, pin=resolved.model.files.pin)
    if config.eplb_config.trace_file:
        Recorder(config.eplb_config.trace_file).check_model(resolved.num_moe_layers, spec.routing.experts)
    return unchecked


def _has_weights(config: ServeConfig, folder: Path) -> bool:
    """In the user's folder, some of them must be all of them. In the Hub's cache, a start would fetch the rest."""
    if is_local(config):
        return any(path.suffix in WEIGHT_SUFFIXES for path in folder.iterdir())
    return has_weights(folder)
