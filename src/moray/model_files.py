"""One process's view of the model's files. Whatever it reads is held against the deployment's pin.

Only contents count, so copies on other nodes and files that were merely touched pass, unless that happens in the middle
of a read. Small files are summed whole. A file of weights is sampled whenever it is opened, and each tensor is summed
whole by the rank that has just loaded it. So no rank reads much more than it needs, and no byte that differs gets into
a model.
"""

import os
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moray.config.engine import EngineConfig
from moray.errors import ModelChanged, MorayError
from moray.hub import INDEX, cached_snapshot, fetch, has_weights, is_local, weight_files
from moray.messages.pin import ModelPin, Span
from moray.tokenizer_files import TOKENIZER_FILES

CONFIG_FILES = ("config.json", "hf_quant_config.json", "generation_config.json")
TEXT_FILES = (
    *TOKENIZER_FILES, "special_tokens_map.json", "chat_template.jinja", "chat_template.json", "generation_config.json",
)  # fmt: skip
SAMPLES, SAMPLE_BYTES = 16, 1 << 18
MOST_THREADS, THREAD_BYTES = 8, 32 << 20
BUFFER_BYTES = 8 << 20
"""Each read takes the GIL from the thread that packs experts, so there are few."""


class FileStamp(NamedTuple):
    inode: int
    size: int
    modified: int
    changed: int


@dataclass
class _Version:
    """What has been summed of a file, and need not be again until the file system reports a change."""

    stamp: FileStamp | None
    checksum: int | None
    tensors: set[Span] = field(default_factory=set)
    suspect: bool = False
    """It was another file, or has been written to, since this process first saw it."""


class ModelFiles:
    def __init__(self, config: EngineConfig, pin: ModelPin | None = None) -> None:
        """Without a pin, this resolves the revision and makes one. With one, it needs the Hub only for absent files."""
        self._versions: dict[str, _Version] = {}
        if pin is None:
            self.folder = fetch(config, weights=False)
            self.pin = ModelPin(None if is_local(config) else self.folder.name)
            self._config = config.model_copy(update={"revision": self.pin.commit})
            self.verify(CONFIG_FILES + TEXT_FILES)
        else:
            self.pin = pin.copy()
            self._config = config.model_copy(update={"revision": pin.commit})
            self.folder = self._find_folder()

    def verify(self, names: Iterable[str]) -> None:
        """Raises ModelChanged for the first of these files that is not as the deployment first saw it."""
        for name in names:
            self.pin.add_file(name, self._version(name).checksum, str(self.folder / name))

    @contextmanager
    def reading(self, names: tuple[str, ...]) -> Iterator[Path]:
        """The folder. The files are verified before, so that a change is named as one, and after, lest one slip in."""
        self.verify(names)
        yield self.folder
        self.verify(names)

    def fetch_weights(self) -> None:
        """Download what is absent, and verify every file of weights."""
        if self.pin.commit and not has_weights(self.folder):
            fetch(self._config, weights=True)
        known = self._weight_files
        self.verify([INDEX, *known])
        names = weight_files(self.folder)
        if known:  # so that any other counts as added
            self.pin.files.update({name: None for name in names if name not in known})
        self.verify(names)

    def verify_tensors(self, name: str, spans: Iterable[Span]) -> None:
        """Call this once they have been copied: it then covers a change during the copy, and reads no disk."""
        version, path = self._version(name), self.folder / name
        self.verify([name])
        new = sorted(set(spans) - version.tensors)
        threads = min(1 + sum(stop - start for start, stop in new) // THREAD_BYTES, MOST_THREADS)
        checksums: dict[Span, int] = {}
        with ThreadPoolExecutor(threads, "checksum") as pool:
            for some in pool.map(partial(_sum_spans, path), [new[first::threads] for first in range(threads)]):
                checksums |= some
        self.pin.add_tensors(name, checksums, str(path))
        version.tensors.update(new)
        self.verify([name])

    def audit(self) -> None:
        """Raise if a rank would, were it to load now. This reads the whole of any file that has been written to."""
        self.verify([*CONFIG_FILES, INDEX, *self._weight_files])
        for name, checksums in list(self.pin.tensors.items()):
            if self._version(name).suspect:
                self.verify_tensors(name, list(checksums))

    @property
    def _weight_files(self) -> list[str]:
        """Empty until some rank has seen them."""
        files = self.pin.files
        return [name for name in list(files) if name.endswith(".safetensors") and files[name] is not None]

    def _find_folder(self) -> Path:
        if self.pin.commit is None:
            folder = Path(self._config.model).expanduser()
            if not folder.is_dir():
                raise MorayError(f"the model's folder {folder} is not on this node")
            return folder
        folder = cached_snapshot(self._config, self.pin.commit)
        needed = [name for name in CONFIG_FILES + TEXT_FILES if self.pin.files.get(name) is not None]
        if all((folder / name).exists() for name in needed):
            return folder
        return fetch(self._config, weights=False)

    def _version(self, name: str) -> _Version:
        path, last = self.folder / name, self._versions.get(name)
        try:
            stamp = file_stamp(path)
            if last is not None and last.stamp == stamp:
                return last
            version = _Version(stamp, None if stamp is None else _sum_file(path), suspect=last is not None)
        except OSError as error:
            raise MorayError(f"{path} cannot be read: {error.strerror}") from None
        self._versions[name] = version
        return version


def file_stamp(path: Path) -> FileStamp | None:
    """Any write changes it, even one that puts the modification time back. None if there is no such file."""
    try:
        found = path.stat()
    except FileNotFoundError:
        return None
    return FileStamp(found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def refuse_if_rewritten(path: Path, before: FileStamp | None) -> None:
    """Its checksums then say nothing of what was read. A new owner or mode does not count."""
    now = file_stamp(path)
    if not (now and before and now._replace(changed=before.changed) == before):
        raise ModelChanged(f"{path} was written to or touched while a rank was reading it")


def _sum_file(path: Path) -> int:
    """Of a large file of weights: its size, its header, and evenly spaced samples."""
    size = path.stat().st_size
    spans = [(0, size)]
    if path.suffix == ".safetensors" and size > SAMPLES * SAMPLE_BYTES:
        with path.open("rb") as file:
            header_end = min(8 + int.from_bytes(file.read(8), "little"), size)
        starts = [(size - SAMPLE_BYTES) * index // (SAMPLES - 1) for index in range(SAMPLES)]
        spans = [(0, header_end), *((start, start + SAMPLE_BYTES) for start in starts)]
    checksums = _sum_spans(path, spans)
    return zlib.crc32(repr([size, *(checksums[span] for span in spans)]).encode())


def _sum_spans(path: Path, spans: list[Span]) -> dict[Span, int]:
    """Through a buffer: mapped pages would count as the rank's memory."""
    longest = max((stop - start for start, stop in spans), default=0)
    buffer, checksums = np.empty(min(longest, BUFFER_BYTES), np.uint8).data, {}
    try:
        with path.open("rb", buffering=0) as file:
            for start, stop in spans:
                checksum = 0
                for offset in range(start, stop, BUFFER_BYTES):
                    count = os.preadv(file.fileno(), [buffer[: stop - offset]], offset)
                    checksum = zlib.crc32(buffer[:count], checksum)
                checksums[start, stop] = checksum
    except OSError as error:
        raise MorayError(f"{path} cannot be read: {error.strerror}") from None
    return checksums
