"""CPU stand-ins for GPU libraries. They enforce each library's documented contract, and prove nothing beyond it."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch


def provide(name, **members):
    """Make `import name` give these members in this process."""
    module = sys.modules[name] = ModuleType(name)
    module.__dict__.update(members, __spec__=ModuleSpec(name, None), __path__=[])
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules.get(parent) or provide(parent), child, module)
    return module


def everyone(value):
    """Each rank's value. Tensors travel as bytes, since not all types can be pickled."""
    flat, structure = torch.utils._pytree.tree_flatten(value)
    packed = [(v.contiguous().view(-1).view(torch.uint8).numpy(), v.dtype, v.shape) for v in flat]
    gathered = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(gathered, packed)

    def tensor(data, dtype, shape):
        out = torch.zeros(shape, dtype=dtype)
        out.view(-1).view(torch.uint8).copy_(torch.from_numpy(data))
        return out

    return [structure.unflatten([tensor(*part) for part in parts]) for parts in gathered]


def garbage(*shape, dtype):
    """NaN in every float type."""
    return torch.full((*shape[:-1], shape[-1] * dtype.itemsize), 255, dtype=torch.uint8).view(dtype)


def require(tensor, dtype, *shape):
    assert (tensor.dtype, tuple(tensor.shape), tensor.is_contiguous()) == (dtype, shape, True)


def tile_offsets(rows, blocks):
    """Where each scale of a matrix lies in the 128 x 4 swizzle, and the size of the whole."""
    row, block, across = torch.arange(rows)[:, None], torch.arange(blocks), -(-blocks // 4)
    tile = row // 128 * across + block // 4
    return tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4, -(-rows // 128) * across * 512


def blackwell_layout(codes, scales):
    """`[slots, rows, any]` NVFP4 codes and scales as the permuted views that DeepEP and FlashInfer return."""
    slots, rows, blocks = scales.shape
    offsets, size = tile_offsets(rows, blocks)
    tiles = garbage(slots, size, dtype=torch.uint8)
    tiles[:, offsets] = scales.view(torch.uint8)
    return codes.permute(1, 2, 0), tiles.view(slots, -(-rows // 128), -1, 32, 4, 4).permute(3, 4, 1, 5, 2, 0)


def slot_rows(ids, rank, slots):
    """For each of this rank's slots, the (sender, token, choice) of its rows; in no order that a caller may rely on."""
    return [
        [(sender, *at) for sender, one in enumerate(ids) for at in (one == rank * slots + slot).nonzero().tolist()][
            ::-1
        ]
        for slot in range(slots)
    ]


def weighted_sum(y, rows, weights):
    """The collective half of an expert-major combine."""
    places = torch.tensor([place for slot in rows for place in slot], dtype=torch.int64).view(-1, 3)
    results = torch.cat([y[slot, : len(used)] for slot, used in enumerate(rows)])
    out = torch.zeros(len(weights), y.shape[2])
    for their_places, their_results in everyone((places, results)):
        for (sender, token, choice), result in zip(their_places.tolist(), their_results, strict=True):
            if sender == torch.distributed.get_rank():
                out[token] += weights[token, choice] * result.float()
    return out.to(y.dtype)
