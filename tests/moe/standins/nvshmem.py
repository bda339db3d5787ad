"""Symmetric memory as files that all ranks map, under our own kernels built for the CPU."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.kernels.emulation import hopper_or_emulation
from tests.moe.standins import provide
from tests.moe.standins.signatures import bound


class NvshmemError(Exception):
    pass


def emulate_kernels(library):
    """`library` is the path of a build that another process made."""
    import ctypes

    from moray.kernels import hopper

    hopper_or_emulation(patch := pytest.MonkeyPatch())
    patch.setattr(hopper, "open_library", lambda *_, loaded=ctypes.CDLL(library): loaded)  # noqa: B008


def install(folder, unreachable=()):
    real, files = bound("nvshmem"), {}

    @real
    def get_unique_id():
        return tempfile.mkdtemp(dir=folder)

    @real
    def init(device, uid, rank, nranks, initializer_method):
        assert initializer_method == "uid" and not core.started, "NVSHMEM starts once"
        core.started = Path(uid), rank

    @real
    def tensor(shape, dtype, except_on_del):
        root, rank = core.started
        name = f"{root}/{len(files)}-"
        heap = torch.from_file(f"{name}{rank}", shared=True, size=shape[0], dtype=dtype).fill_(255)
        files[heap.data_ptr()] = name, heap
        torch.distributed.barrier()
        return heap

    @real
    def get_peer_tensor(tensor, peer_pe):
        if peer_pe in unreachable:
            raise NvshmemError
        return torch.from_file(f"{files[tensor.data_ptr()][0]}{peer_pe}", True, len(tensor), dtype=tensor.dtype)

    provide("cuda.core", Device=lambda index: SimpleNamespace(set_current=lambda: None))
    functions = {function.__name__: function for function in (get_unique_id, init, tensor, get_peer_tensor)}
    core = provide("nvshmem.core", NvshmemError=NvshmemError, started=None, **functions)
    return core
