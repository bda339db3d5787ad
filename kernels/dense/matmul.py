"""Matrix products in plain torch: the quickest form on a CPU, and one whose bits do not depend on the batch."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import torch
from torch import Tensor

from moray.kernels.operands import ceil_div

Matmul = Callable[[Tensor, Tensor], Tensor]
"""`[rows, in]` and a weight `[out, in]` to a contiguous `[rows, out]`."""

_FEW_ROWS = range(2, 11) if torch.backends.mkl.is_available() else range(0)
_BAND = 16  # for so few rows, MKL is faster on bands of the weight that stay in the cache while it repacks them
_TILE_ROWS, _TILE_OUTPUTS = 16, 256
_SHARED_FROM = 1 << 22  # multiplications, below which handing tiles to other threads costs more than it saves


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    if x.shape[0] in _FEW_ROWS and x.is_cpu and x.dtype == torch.float32 and weight.shape[0] % _BAND == 0:
        bands = weight.view(-1, _BAND, weight.shape[1])
        return torch.bmm(x.expand(bands.shape[0], -1, -1), bands.mT).transpose(0, 1).flatten(1).contiguous()
    return torch.nn.functional.linear(x, weight)


def invariant_matmul(x: Tensor, weight: Tensor) -> Tensor:
    """On a CPU, a row's bits depend on that row and the weight alone.

    BLAS picks its order of summation by shape, alignment and thread count. So each of its calls here has one shape,
    aligned operands and one thread, and it is the tiles that are spread over the threads.
    """
    if not len(x):
        return x.new_empty(0, len(weight))
    rows = x.new_zeros(ceil_div(len(x), _TILE_ROWS) * _TILE_ROWS, x.shape[1])
    rows[: len(x)] = x
    if weight.data_ptr() % 64 or not weight.is_contiguous():
        weight = weight.clone(memory_format=torch.contiguous_format)
    threads, bands = torch.get_num_threads(), weight.split(_TILE_OUTPUTS)
    spread = _pool(threads).map if threads > 1 and len(rows) * weight.numel() >= _SHARED_FROM else map
    try:
        torch.set_num_threads(1)
        return torch.cat([band.T[: len(x)] for band in spread(partial(_band, rows), bands)], 1).contiguous()
    finally:
        torch.set_num_threads(threads)


def _band(rows: Tensor, weight: Tensor) -> Tensor:
    return torch.cat([weight @ tile.T for tile in rows.split(_TILE_ROWS)], 1)


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "matmul", torch.set_num_threads, (1,))
