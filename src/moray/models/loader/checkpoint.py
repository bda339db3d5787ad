"""Named tensors from safetensors files. They are mapped, so only the bytes that a rank copies are read."""

import json
import math
import zlib
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from moray.errors import MorayError
from moray.hub import INDEX, weight_files, weight_map
from moray.messages.pin import Span
from moray.model_files import FileStamp, ModelFiles, file_stamp, refuse_if_rewritten

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
PACKED = (torch.int8, torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)
"""Other types under which MXFP4's bytes are saved."""


class Source(Protocol):
    def has(self, name: str) -> bool: ...

    def read(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None, *, row: int | None = None
    ) -> Tensor:
        """A read-only tensor, or one index of its first dimension. Without `dtype`, any float type will do."""

    def release(self) -> None:
        """Let go of what has been read, so that a rank's resident memory holds one layer and not the model.

        Raises ModelChanged if any of it differs from what the deployment first loaded, so use nothing before this.
        """

    def take_check(self) -> Callable[[], None]:
        """The check that `release` would make now, for another thread to make once it has copied the tensors."""


class _Mapping(NamedTuple):
    tensors: Any
    stamp: FileStamp | None


class Checkpoint:
    def __init__(self, folder: Path, files: ModelFiles | None = None, rename: Callable[[str], str] = str) -> None:
        """With `files`, `release` holds every tensor that has been read against the deployment's pin.

        Each tensor also goes by the name that `rename` makes of its own.
        """
        self.folder, self._files = folder, files
        self._open: dict[str, _Mapping] = {}
        self._file_of: dict[str, str] = {}
        self._spans: dict[str, Span] = {}
        self._stored_as: dict[str, str] = {}
        self._unverified: defaultdict[str, set[Span]] = defaultdict(set)
        spans = {}
        for file in weight_files(folder):
            self._file(file)  # it checks the header
            spans[file] = _read_spans(folder / file)
        index = weight_map(folder)
        for file, in_file in spans.items():
            for name, span in in_file.items():
                listed = index.get(name, file)
                if listed != file and name in spans[listed]:
                    continue  # a stale copy: the index names another
                if name in self._file_of:
                    self._refuse_if_different(name, file)
                self._file_of[name], self._spans[name] = file, span
        self.unread = set(self._file_of)
        self._stored_as = {other: name for name in self._file_of if (other := rename(name)) not in self._file_of}

    def _refuse_if_different(self, name: str, file: str) -> None:
        """Two checkpoints in one folder would otherwise be served as a mix."""
        one, other = self.tensor(name), self._file(file).get_tensor(name)
        if not one.flatten().view(torch.uint8).equal(other.flatten().view(torch.uint8)):
            raise MorayError(
                f"{self._file_of[name]} and {file} in {self.folder} hold different tensors named {name}, "
                f"and no {INDEX} says which is the model's. Remove the other file."
            )

    def release(self) -> None:
        check = self.take_check()
        self._open.clear()
        check()

    def take_check(self) -> Callable[[], None]:
        read, self._unverified = self._unverified, defaultdict(set)
        mapped = {file: self._open[file].stamp for file in read}

        def check() -> None:
            if self._files:
                for file, spans in read.items():
                    self._files.verify_tensors(file, spans)
                    refuse_if_rewritten(self.folder / file, mapped[file])

        return check

    def _file(self, file: str) -> Any:
        """A mapping outlasts a check only if the file is untouched, since the next check reads that and not this."""
        mapping = self._open.get(file)
        if mapping and (not self._files or file in self._unverified):
            return mapping.tensors
        if self._files:
            self._files.verify([file])
        path = self.folder / file
        try:
            stamp = file_stamp(path)
            if not mapping or mapping.stamp != stamp:
                mapping = self._open[file] = _Mapping(safe_open(path, "pt"), stamp)
        except FileNotFoundError:
            raise MorayError(f"{path} is missing, though {INDEX} names it") from None
        except (SafetensorError, OSError) as error:
            raise MorayError(f"{path} is damaged or incomplete ({error}). Download it again.") from None
        return mapping.tensors

    def has(self, name: str) -> bool:
        return name in self._file_of or name in self._stored_as

    def tensor(self, name: str) -> Tensor:
        """Whatever its shape and type. It does not count as read."""
        name = self._stored_as.get(name, name)
        tensor: Tensor = self._file(self._file_of[name]).get_tensor(name)
        return tensor

    def read(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None, *, row: int | None = None
    ) -> Tensor:
        name = self._stored_as.get(name, name)
        if name not in self._file_of:
            raise MorayError(f"the checkpoint in {self.folder} lacks the tensor {name}")
        tensor = self.tensor(name)
        if dtype == torch.uint8 and tensor.dtype in PACKED:
            tensor = tensor.view(torch.uint8)
        elif dtype == torch.int64 and tensor.dtype == torch.int32:
            tensor = tensor.long()
        elif tensor.dtype == torch.float8_e8m0fnu:  # `ue8m0` scales, which float32 holds exactly
            tensor = tensor.float()
        both_scalars = tensor.numel() == 1 and math.prod(shape) == 1  # tools store one as [], [1] or [1, 1]
        if tensor.shape != shape and not both_scalars:
            raise MorayError(f"the tensor {name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        if tensor.dtype not in ([dtype] if dtype else FLOATS):
            raise MorayError(f"the tensor {name} is {tensor.dtype}, but config.json implies {dtype or 'a float type'}")
        self.unread.discard(name)
        start, stop = self._spans[name]
        if row is not None:
            row_bytes = (stop - start) // shape[0]
            start, stop = start + row * row_bytes, start + (row + 1) * row_bytes
        self._unverified[self._file_of[name]].add((start, stop))
        return tensor.view(shape) if row is None else tensor[row]


def _read_spans(path: Path) -> dict[str, Span]:
    """Where each tensor lies, which the safetensors library does not tell."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = file.tell()
    header.pop("__metadata__", None)
    return {name: (data + entry["data_offsets"][0], data + entry["data_offsets"][1]) for name, entry in header.items()}


class DummyCheckpoint:
    """`--load-format dummy`: random tensors that depend on their names alone, and so agree on every rank."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def has(self, name: str) -> bool:
        return False

    def release(self) -> None:
        pass

    def take_check(self) -> Callable[[], None]:
        return lambda: None

    def read(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None, *, row: int | None = None
    ) -> Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(f"{self.seed} {name} {row}".encode()))
        shape = shape if row is None else shape[1:]
        if "scale" in name:
            return torch.full(shape, 120 if dtype == torch.uint8 else 2**-4).to(dtype or torch.float32)
        if dtype == torch.uint8:
            return torch.randint(256, shape, dtype=dtype, generator=generator)
        if dtype in (torch.int32, torch.int64):
            return torch.randint(-(2**31), 2**31, shape, dtype=dtype, generator=generator)
        if "norm" in name:
            return torch.ones(shape)
        return (torch.randn(shape, generator=generator) * (0.3 if dtype else 0.02)).to(dtype or torch.bfloat16)
