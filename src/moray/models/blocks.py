"""The dense parts of a layer. Under tensor parallelism each rank has some heads, and yields a partial sum."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from moray.attention.cache import Attention
from moray.kernels.ops import Ops, rotate
from moray.models.linear import Linear
from moray.models.spec import Latent

LATENT_EPS = 1e-6  # DeepSeek's inner norms do not follow the config


class Places(NamedTuple):
    """Where one step's rows stand, in the forms that attention needs."""

    rotations: Tensor  # float32 [rows, cos or sin, pairs]
    cache_rows: Tensor  # int32 [rows]
    query_scales: Tensor | None  # [rows, 1, 1], for the layers that do not rotate


@dataclass(frozen=True)
class GroupedAttention:
    """Groups of query heads share a key and a value head."""

    ops: Ops
    layer: int
    qkv: Linear
    output: Linear
    head_norms: Tensor | None
    eps: float
    sinks: Tensor | None
    rotates: bool

    def __call__(self, x: Tensor, places: Places, attention: Attention) -> Tensor:
        cache = attention.cache[self.layer]
        kv_heads, dim = cache.shape[-2:]
        qkv = self.qkv(x).view(len(x), -1, dim)
        rotations = places.rotations if self.rotates else None
        self.ops.rotate_and_store(qkv, rotations, places.cache_rows, cache, self.head_norms, self.eps)
        queries = qkv[:, : -2 * kv_heads]
        if not self.rotates and places.query_scales is not None:
            queries *= places.query_scales
        return self.output(attention(self.layer, queries, self.sinks).flatten(1))


@dataclass(frozen=True)
class LatentAttention:
    """All heads attend to one compressed row a token: its expansion is applied to the queries and results instead."""

    ops: Ops
    layer: int
    sizes: Latent
    compress: Linear  # to the query's latent, the shared latent, and the rotary key
    query_norm: Tensor
    latent_norm: Tensor
    queries: Linear
    to_latent: Tensor  # [heads, plain_dim, kv_rank]
    from_latent: Tensor  # [heads, kv_rank, value_dim]
    output: Linear

    def __call__(self, x: Tensor, places: Places, attention: Attention) -> Tensor:
        sizes = self.sizes
        query, latent, key = self.compress(x).split([sizes.query_rank, sizes.kv_rank, sizes.rotary_dim], 1)
        row = torch.cat([self._norm(latent, self.latent_norm), rotate(key[:, None], places.rotations)[:, 0]], 1)
        attention.cache[self.layer].view(-1, row.shape[1])[places.cache_rows] = row

        heads = self.queries(self._norm(query, self.query_norm)).view(len(x), len(self.to_latent), -1)
        plain, rotary = heads.split([sizes.plain_dim, sizes.rotary_dim], 2)
        absorbed = (plain.transpose(0, 1) @ self.to_latent).transpose(0, 1)
        mixed = attention(self.layer, torch.cat([absorbed, rotate(rotary, places.rotations)], 2), None)
        return self.output((mixed.transpose(0, 1) @ self.from_latent).transpose(0, 1).flatten(1))

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.ops.add_rms_norm(x.clone(memory_format=torch.contiguous_format), None, weight, LATENT_EPS, 1.0)
