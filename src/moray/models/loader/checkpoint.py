"""Named tensors from safetensors files. They are mapped, so only the bytes that a rank copies are read."""

import math
import zlib
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from moray.errors import MorayError
from moray.hub import read_json

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INDEX = "model.safetensors.index.json"


class Source(Protocol):
    def has(self, name: str) -> bool: ...

    def read(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None, *, row: int | None = None
    ) -> Tensor:
        """A read-only tensor, or one index of its first dimension. Without `dtype`, any float type will do."""

    def release(self) -> None:
        """Let go of what has been read, so that a rank's resident memory holds one layer and not the model."""


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._open: dict[Path, Any] = {}
        self._file_of = {name: path for path in self._paths() for name in self._file(path).keys()}  # noqa: SIM118

    def release(self) -> None:
        self._open.clear()

    def _file(self, path: Path) -> Any:
        try:
            if path not in self._open:
                self._open[path] = safe_open(path, "pt")
            return self._open[path]
        except FileNotFoundError:
            raise MorayError(f"{path} is missing, though {INDEX} names it") from None
        except (SafetensorError, OSError) as error:
            raise MorayError(f"{path} is damaged or incomplete ({error}). Download it again.") from None

    def _paths(self) -> list[Path]:
        if (self.folder / INDEX).exists():
            files = read_json(self.folder / INDEX).get("weight_map")
            if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
                raise MorayError(f"{self.folder / INDEX} has no weight_map from tensors to files")
            return [self.folder / name for name in sorted(set(files.values()))]
        if paths := sorted(self.folder.glob("*.safetensors")):
            return paths
        raise MorayError(f"{self.folder} holds no .safetensors file. Pickled checkpoints (.bin, .pt) are never read.")

    def has(self, name: str) -> bool:
        return name in self._file_of

    def read(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None, *, row: int | None = None
    ) -> Tensor:
        if name not in self._file_of:
            raise MorayError(f"the checkpoint in {self.folder} lacks the tensor {name}")
        tensor: Tensor = self._file(self._file_of[name]).get_tensor(name)
        both_scalars = tensor.numel() == 1 and math.prod(shape) == 1  # tools store one as [], [1] or [1, 1]
        if tensor.shape != shape and not both_scalars:
            raise MorayError(f"the tensor {name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        if tensor.dtype not in ([dtype] if dtype else FLOATS):
            raise MorayError(f"the tensor {name} is {tensor.dtype}, but config.json implies {dtype or 'a float type'}")
        return tensor.view(shape) if row is None else tensor[row]


class DummyCheckpoint:
    """`--load-format dummy`: random tensors that depend on their names alone, and so agree on every rank."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def has(self, name: str) -> bool:
        return False

    def release(self) -> None:
        pass

    def read(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None, *, row: int | None = None
    ) -> Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(f"{self.seed} {name} {row}".encode()))
        shape = shape if row is None else shape[1:]
        if "scale" in name:
            return torch.full(shape, 120 if dtype == torch.uint8 else 2**-4).to(dtype or torch.float32)
        if dtype == torch.uint8:
            return torch.randint(256, shape, dtype=dtype, generator=generator)
        if "norm" in name:
            return torch.ones(shape)
        return (torch.randn(shape, generator=generator) * (0.3 if dtype else 0.02)).to(dtype or torch.bfloat16)
