"""The two stored formats: a placement, in JSON, and a trace of load, in NumPy's npz."""

import io
import json
import os
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moray.config.eplb import EplbConfig
from moray.eplb.placement import Placement, PlacementError, check_placement, initial_placement, with_slots
from moray.eplb.volume import file_error
from moray.errors import MorayError

Trace = NDArray[np.int64]
"""`[samples, layers, experts]`: the tokens routed to each expert, in the order of time."""

PLACEMENT_FORMAT = "moray-placement"
PLACEMENT_VERSION = TRACE_VERSION = 1
TOKEN_SAMPLES = 384
"""A trace of single tokens is summed into at most this many samples."""
MAX_EXPERTS = 1 << 14


class DamagedTrace(MorayError):
    """What a crash or a bad disk leaves of an npz file."""


def saved_placement(config: EplbConfig, ranks: int) -> Placement | None:
    """The placement that the settings name, with empty slots added up to the number that they ask for."""
    if config.placement_file is None:
        return None
    table = read_placement_for(config.placement_file, ranks)
    slots = initial_placement(1, int(table.max()) + 1, ranks, config.num_redundant_experts).shape[2]
    return with_slots(table, slots)


def of_one_model(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Each is a count of layers and of experts. A run with `mtp` has one more layer, which is its last."""
    return abs(first[0] - second[0]) <= 1 and first[1] == second[1]


def pad_layers(load: NDArray[np.int64], layers: int) -> NDArray[np.int64]:
    """From `[..., layers, experts]`. The layers that it lacks had no load."""
    return np.pad(load, [*[(0, 0)] * (load.ndim - 2), (0, max(layers - load.shape[-2], 0)), (0, 0)])


def write_placement(path: str | Path, table: Placement) -> None:
    """As JSON, with a line for each layer."""
    head = f'"format": "{PLACEMENT_FORMAT}", "version": {PLACEMENT_VERSION}, "experts": {table.max() + 1}'
    layers = ",\n".join(f"  {json.dumps(layer)}" for layer in table.tolist())
    write_whole(path, f'{{{head}, "placement": [\n{layers}\n]}}\n'.encode())


def read_placement(path: str | Path) -> Placement:
    try:
        content = json.loads(_read(path))
    except (ValueError, RecursionError) as error:
        raise MorayError(f"{path} is not a saved placement: it is not JSON ({error})") from None
    if not isinstance(content, dict) or content.get("format") != PLACEMENT_FORMAT:
        raise MorayError(f'{path} is not a saved placement: it lacks "format": "{PLACEMENT_FORMAT}"')
    _check_version(path, content.get("version"), PLACEMENT_VERSION)
    experts = content.get("experts")
    if type(experts) is not int or not 0 < experts <= MAX_EXPERTS:
        raise MorayError(f'{path}: "experts" must be a whole number from 1 to {MAX_EXPERTS}')
    if "placement" not in content:
        raise MorayError(f'{path} lacks "placement"')
    try:
        return check_placement(content["placement"], experts)
    except PlacementError as error:
        raise MorayError(f"{path}: {error}") from None


def read_placement_for(path: str | Path, ranks: int) -> Placement:
    table = read_placement(path)
    if table.shape[1] != ranks:
        raise MorayError(f"{path} places experts on {table.shape[1]} ranks, and the group has {ranks}")
    return table


def write_trace(path: str | Path, trace: Trace) -> None:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, version=TRACE_VERSION, load=trace)
    write_whole(path, buffer.getvalue())


def read_recording(path: str | Path) -> Trace | None:
    """What a server has recorded here so far, if anything. Any other file is refused, lest it be overwritten."""
    if not exists(path):
        check_writable(path)
        return None
    if "load" not in _arrays(path):
        raise MorayError(f"{path} exists, and is not a trace that a server recorded")
    return read_trace(path)


def read_trace(path: str | Path, experts: int | None = None) -> Trace:
    """Reads what a server records, or `expert_ids[tokens, layers, top_k]`, which leaves the expert count open."""
    arrays = _arrays(path)
    if "version" in arrays:
        _check_version(path, arrays["version"].tolist(), TRACE_VERSION)
    if "load" in arrays:
        trace = _counts(path, "load", arrays["load"], "samples, layers, experts")
        if experts not in (None, trace.shape[2]):
            raise MorayError(f"{path} has {trace.shape[2]} experts, not {experts}")
        return trace
    if "expert_ids" not in arrays:
        raise MorayError(f"{path} is not a trace: it has neither `load` nor `expert_ids`")
    ids = _counts(path, "expert_ids", arrays["expert_ids"], "tokens, layers, top_k")
    limit = experts or MAX_EXPERTS
    if ids.max() >= limit:
        raise MorayError(f"{path} routes to expert {ids.max()}, and the last can be {limit - 1}")
    return _count_tokens(ids, experts or int(ids.max()) + 1)


def _count_tokens(ids: NDArray[np.int64], experts: int) -> Trace:
    """From `ids[tokens, layers, top_k]`."""
    layers = ids.shape[1]
    cells = ids + experts * np.arange(layers)[:, None]  # indices into a flat [layers, experts]
    parts = np.array_split(cells, min(len(ids), TOKEN_SAMPLES))
    return np.stack([np.bincount(part.ravel(), minlength=layers * experts).reshape(layers, -1) for part in parts])


def exists(path: str | Path) -> bool:
    try:
        return Path(path).expanduser().exists()
    except OSError as error:
        raise file_error("read", path, error) from None


def set_aside(path: Path) -> Path:
    try:
        return path.rename(f"{path}.damaged-{uuid.uuid4().hex[:8]}")
    except OSError as error:
        raise file_error("rename", path, error) from None


def check_writable(path: str | Path) -> None:
    """So that a folder that cannot be written is found before serving. It leaves `path` itself alone."""
    target = Path(path).expanduser()
    trial = target.parent / f".{target.name}.{uuid.uuid4().hex[:8]}"
    try:
        trial.touch()
        trial.unlink()
    except OSError as error:
        raise file_error("write", path, error) from None


def write_whole(path: str | Path, content: bytes) -> None:
    """A reader sees the old file or the new one, never a part, even after a power cut."""
    target = Path(path).expanduser()
    partial = target.parent / f".{target.name}.{uuid.uuid4().hex[:8]}"
    try:
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise file_error("write", path, error) from None


def _read(path: str | Path) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise file_error("read", path, error) from None


def _arrays(path: str | Path) -> dict[str, NDArray[Any]]:
    content = _read(path)
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(content)) as archive:
            return {name: np.asarray(archive[name]) for name in ("version", "load", "expert_ids") if name in archive}
    except (ValueError, EOFError, OSError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        kind = DamagedTrace if b"PK\x03\x04".startswith(content[:4].rstrip(b"\0")) else MorayError
        raise kind(f"{path} is not a trace: it is not a whole npz file of numbers ({error})") from None


def _check_version(path: str | Path, found: Any, known: int) -> None:
    if found != known:
        raise MorayError(f"{path} has format version {found!r}, and this Moray reads version {known}")


def _counts(path: str | Path, name: str, array: NDArray[Any], axes: str) -> NDArray[np.int64]:
    if array.ndim != 3 or 0 in array.shape:
        raise MorayError(f"{path}: `{name}` must have the shape [{axes}], none of them 0, and has {list(array.shape)}")
    if array.dtype.kind not in "iu" or array.astype(np.int64).min() < 0:
        raise MorayError(f"{path}: `{name}` must hold whole numbers from 0 up")
    return array.astype(np.int64)
