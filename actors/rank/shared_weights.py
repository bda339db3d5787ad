"""A rank's loaded model as a pickle in which the tensors' bytes stay on the GPU, where another process can map them.

Kernels' arguments hold the addresses of tensors and the functions of loaded libraries. Those are made anew too.
An address is a `c_void_p` field of a ctypes structure. One that a model keeps in any other way would go stale.
"""

import ctypes
import io
import os
import pickle
from _ctypes import CFuncPtr
from bisect import bisect_right
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from ray import cloudpickle
from torch import Tensor

from moray.comm import ipc
from moray.engine.worker import LoadedModel
from moray.errors import MorayError
from moray.kernels import hopper

_ClosurePickler: Any = cloudpickle.Pickler


class SharedStorage(NamedTuple):
    address: int
    size: int
    block: ipc.SharedBlock


class SharedWeights(NamedTuple):
    pid: int
    scratch: int
    """The bytes that the rank's steps may yet take from the device."""
    storages: list[SharedStorage]
    """In the order of their addresses."""
    pickled: bytes


def share_weights(loaded: LoadedModel, device: torch.device) -> bytes:
    """A pickled `SharedWeights`. The controller passes it on without importing torch."""
    pickler = _SharingPickler(file := io.BytesIO(), device)
    pickler.dump(loaded)
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        torch.empty(1, device=device).zero_()  # which gives this thread the CUDA context
        storages = [SharedStorage(at, one.nbytes(), ipc.share(one)) for at, one in sorted(pickler.storages.items())]
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
    return pickle.dumps(SharedWeights(os.getpid(), max(loaded.scratch - cached, 0), storages, file.getvalue()))


def place_weights(shared: SharedWeights, places: list[Tensor], device: torch.device) -> LoadedModel:
    """`places` has the bytes of each of its storages, in this process."""
    loaded: LoadedModel = _PlacingUnpickler(shared, places, device).load()
    return loaded


class _Address(NamedTuple):
    value: int


class _SharingPickler(_ClosurePickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, device: torch.device) -> None:
        super().__init__(file)
        self.storages: dict[int, torch.UntypedStorage] = {}
        self._device = device
        self._tensors: list[Tensor] = []  # so that no two have one id

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, _Address):
            return value.value
        if not (isinstance(value, Tensor) and value.device.type == self._device.type and value.numel()):
            return None
        storage = value.untyped_storage()
        self.storages[storage.data_ptr()] = storage
        self._tensors.append(value)
        return id(value), value.data_ptr(), value.dtype, tuple(value.shape), value.stride()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ctypes.CDLL):
            functions = {name: one for name, one in vars(value).items() if isinstance(one, value._FuncPtr)}
            return _open_library, (value._name,), functions, None, None, _update
        if isinstance(value, CFuncPtr) and isinstance(library := _library_of(value), ctypes.CDLL):
            return _find_function, (library._name, vars(value)["__name__"], value.restype, value.argtypes)
        if isinstance(value, ctypes.Structure):
            return type(value), _fields_of(value)
        if isinstance(value, type) and issubclass(value, ctypes._Pointer):
            return ctypes.POINTER, (value._type_,)
        return super().reducer_override(value)


class _PlacingUnpickler(pickle.Unpickler):
    def __init__(self, shared: SharedWeights, places: list[Tensor], device: torch.device) -> None:
        super().__init__(io.BytesIO(shared.pickled))
        self._storages, self._places, self._device = shared.storages, places, device
        self._tensors: dict[int, Tensor] = {}  # by their ids in the rank

    def persistent_load(self, written: Any) -> Any:
        if isinstance(written, int):
            return self._from(written).data_ptr()
        name, address, dtype, shape, strides = written
        if name not in self._tensors:
            rest = self._from(address)
            tensor = torch.empty(0, dtype=dtype, device=self._device)
            offset = int(rest.storage_offset()) // dtype.itemsize
            self._tensors[name] = tensor.set_(rest.untyped_storage(), offset, shape, strides)
        return self._tensors[name]

    def _from(self, address: int) -> Tensor:
        """A storage's bytes from there on."""
        index = bisect_right(self._storages, address, key=lambda storage: storage.address) - 1
        if index < 0 or (offset := address - self._storages[index].address) >= self._storages[index].size:
            raise MorayError(f"a kernel's arguments point to {address:#x}, which is in none of the model's tensors")
        return self._places[index][offset:]


def _fields_of(structure: ctypes.Structure) -> tuple[Any, ...]:
    values = []
    for name, kind, *_ in structure._fields_:
        value = getattr(structure, name)
        values.append(_Address(value) if kind is ctypes.c_void_p and value is not None else value)
    return tuple(values)


def _library_of(function: Any) -> object:
    return next(iter((function._objects or {}).values()), None)


@cache
def _open_library(path: str) -> ctypes.CDLL:
    library = ctypes.CDLL(path)
    library.moray_ready.restype = ctypes.c_char_p
    hopper.check(library.moray_ready())
    return library


def _find_function(path: str, name: str, restype: Any, argtypes: Any) -> Callable[..., Any]:
    function = _open_library(path)[name]
    function.restype = restype
    if argtypes is not None:
        function.argtypes = argtypes
    return function


def _update(library: ctypes.CDLL, functions: dict[str, Any]) -> None:
    vars(library).update(functions)
