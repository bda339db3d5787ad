"""Finding a model's files on this node, downloading them once if they are on the Hub."""

import json
from pathlib import Path
from typing import Any

from filelock import FileLock
from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from moray.config.engine import EngineConfig
from moray.errors import MorayError

SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
SUBFOLDERS = ["*/*"]  # they hold second copies of the weights, for other runtimes


def fetch(config: EngineConfig, *, weights: bool) -> Path:
    """The folder with the model's config and tokenizer, and its weights if asked for.

    Processes that share a cache take turns, so the first downloads and the rest find the files there.
    """
    folder = Path(config.model).expanduser()
    if folder.is_dir():
        return folder
    try:
        validate_repo_id(config.model)
    except HFValidationError:
        raise MorayError(f"{config.model} is neither a folder nor a Hub id") from None
    cache = Path(config.download_dir or constants.HF_HUB_CACHE).expanduser()
    patterns = [*SMALL_FILES, "model*.safetensors"] if weights else SMALL_FILES
    # Two locks: an ingress that wants the tokenizer should not wait for the weights.
    lock = cache / ".locks" / f"moray--{config.model.replace('/', '--')}--{'weights' if weights else 'config'}.lock"

    def download(*, offline: bool) -> Path:
        found = snapshot_download(
            config.model,
            revision=config.revision,
            cache_dir=cache,
            allow_patterns=patterns,
            ignore_patterns=SUBFOLDERS,
            local_files_only=offline,
        )
        return Path(found)

    try:
        if constants.HF_HUB_OFFLINE:  # nothing will be written, and the cache may be read-only
            return download(offline=True)
        with FileLock(lock):
            return download(offline=False)
    except Exception as error:  # the Hub client passes on whatever its HTTP library raises
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise MorayError(
            f"{config.model} is not a folder here, and fetching it from the Hub failed: {reason}"
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise MorayError(f"{path} is missing") from None
    except (OSError, ValueError) as error:
        raise MorayError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(value, dict):
        raise MorayError(f"{path} must hold a JSON object")
    return value
