"""Block scales in the order that Blackwell's tensor cores read them: tiles of 128 rows by 4 scales."""

import torch
from torch import Tensor


def swizzle(scales: Tensor) -> Tensor:
    """One-byte `[n, rows, blocks]`, padded to whole tiles, with row r and block b at

    `[n, r // 128, b // 4, r % 32, r % 128 // 32, b % 4]`.
    """
    count, rows, blocks = scales.shape
    whole = scales.view(torch.uint8)
    if rows % 128 or blocks % 4:
        whole = torch.nn.functional.pad(whole, (0, -blocks % 4, 0, -rows % 128))
    tiles = whole.reshape(count, whole.shape[1] // 128, 4, 32, whole.shape[2] // 4, 4)
    return tiles.transpose(2, 4).contiguous().view(scales.dtype)


def unswizzle(tiles: Tensor) -> Tensor:
    count, bands, columns = tiles.shape[:3]
    return tiles.view(torch.uint8).transpose(2, 4).reshape(count, bands * 128, columns * 4).view(tiles.dtype)
