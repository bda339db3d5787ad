"""CUDA IPC as files that processes map. Memory that `allocate` did not give is shared as it is at that moment."""

import tempfile

import torch

from moray.comm import ipc


def install(folder):
    """Returns the files of what is allocated or mapped, by address."""
    files = {}

    def new_file(size):
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            return file.name, torch.from_file(file.name, shared=True, size=size, dtype=torch.uint8)

    def allocate(size, device):
        path, mapped = new_file(size)
        files[mapped.data_ptr()] = path
        return mapped.fill_(255)

    def share(storage):
        if (path := files.get(storage.data_ptr())) is None:
            path, mapped = new_file(storage.nbytes())
            mapped.untyped_storage().copy_(storage)
        return ipc.SharedBlock(path.encode(), storage.data_ptr(), storage.nbytes())

    def map_block(block, device):
        mapped = torch.from_file(path := block.handle.decode(), shared=True, size=block.size, dtype=torch.uint8)
        files[mapped.data_ptr()] = path
        return mapped

    ipc.allocate, ipc.share, ipc.map_block = allocate, share, map_block
    ipc.free = ipc.unmap = lambda memory: files.pop(memory.data_ptr())
    return files
