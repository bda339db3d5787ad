"""The decoder's and the sampler's small kernels: their torch twins, and the choice by device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from moray.kernels.dense.twins import Delta, Normed, Projector, quantise
from moray.quant.rows import InputFormat

NO_TOKEN = -1
"""Drawn from a row that holds NaN or +inf, or no finite logit."""


def known_tokens(tokens: Tensor, sampled: Tensor) -> Tensor:
    """A token that has not left the device stands as -1 - (its row in `sampled`)."""
    return torch.where(tokens < 0, sampled.index_select(0, (-1 - tokens).clamp_(min=0)), tokens)


def token_ids(tokens: Tensor, sampled: Tensor, vocab: int) -> Tensor:
    """Safe to look up in a table of the vocabulary, even after a draw that gave `NO_TOKEN`."""
    return known_tokens(tokens, sampled).clamp_(0, vocab - 1)


def embed(
    tokens: Tensor, sampled: Tensor, table: Tensor, first: int, positions: Tensor, frequencies: Tensor, gain: float
) -> tuple[Tensor, Tensor]:
    """Each row's embedding, and its float32 `[cos or sin, pairs]` for RoPE.

    `table` has the tokens from `first` on. The others get zeros.
    """
    places = known_tokens(tokens, sampled) - first
    nearest = places.clamp(0, len(table) - 1)
    angles = positions[:, None] * frequencies
    rotations = torch.stack([angles.cos(), angles.sin()], 1) * gain
    return table.index_select(0, nearest).masked_fill_((nearest != places)[:, None], 0), rotations


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight.float()).to(x.dtype)


class AddRmsNorm(Protocol):
    def __call__(
        self, residual: Tensor, delta: Delta, weight: Tensor, eps: float, scale: float, to: InputFormat,
        keep_plain: bool, tap: Tensor | None = None,
    ) -> Normed:  # fmt: skip
        """Add `scale * delta` to `[rows, hidden]` in place, and return the normalised sum as the next layer takes it.

        The first rows of `tap`, which may be some columns of a wider tensor, get a copy of the sum.
        """


class Draw(Protocol):
    def __call__(self, logits: Tensor, temperatures: Tensor, keys: Tensor, ids: Tensor | None = None) -> Tensor:
        """One int32 token for each row, by the Gumbel-max rule; temperature 0 is greedy.

        A token's noise is a hash of its id and of the row's int64 key, so a draw does not depend on the batch. Logits
        for a part of the vocabulary come with their int32 `ids`.
        """


def add_rms_norm_to(
    residual: Tensor, delta: Delta, weight: Tensor, eps: float, scale: float, to: InputFormat, keep_plain: bool,
    tap: Tensor | None = None,
) -> Normed:  # fmt: skip
    if isinstance(delta, tuple):
        delta = delta[0].float() + delta[1].float()
    if delta is not None:
        residual += delta if scale == 1 else scale * delta.float()  # `alpha` would fuse in some columns only
    if tap is not None:
        tap[: len(residual)] = residual
    plain = rms_norm(residual, weight, eps)
    return Normed(quantise(plain, to), plain if keep_plain or not to.quantised else None)


def rotate(x: Tensor, rotations: Tensor) -> Tensor:
    """`[rows, heads, dim]` by float32 `[rows, cos or sin, dim / 2]`; column i pairs with column i + dim / 2."""
    (low, high), (cos, sin) = x.chunk(2, -1), rotations[:, :, None].unbind(1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)


def _mix(x: Tensor) -> Tensor:
    """A bijection of 32-bit words, held in int64, in which every input bit reaches every output bit."""
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & 0xFFFFFFFF
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & 0xFFFFFFFF
    return x ^ (x >> 16)


def draw(logits: Tensor, temperatures: Tensor, keys: Tensor, ids: Tensor | None = None) -> Tensor:
    scores = logits.to(torch.float32, copy=True)
    ids = torch.arange(logits.shape[1], device=logits.device) if ids is None else ids.long()
    for row in temperatures.nonzero().flatten().tolist():
        bits = _mix((_mix(ids ^ (keys[row] & 0xFFFFFFFF)) + (keys[row] >> 32)) & 0xFFFFFFFF)
        uniform = ((bits.float() + 0.5) * 2**-32).clamp(max=1 - 2**-24)
        scores[row] -= temperatures[row] * torch.log(-torch.log1p(-uniform))
    best, columns = scores.max(1)
    return torch.where(best.isfinite(), ids[columns], NO_TOKEN).int()


@dataclass(frozen=True)
class Ops:
    embed: Callable[[Tensor, Tensor, Tensor, int, Tensor, Tensor, float], tuple[Tensor, Tensor]]
    token_ids: Callable[[Tensor, Tensor, int], Tensor]
    add_rms_norm_to: AddRmsNorm
    draw: Draw
    project: Projector
    deterministic: bool
    """A row's bits may not depend on the other rows of its step, or on their number."""
    fused: bool = True
    """These are kernels, and not their twins."""

    @staticmethod
    def twins(*, deterministic: bool = False) -> "Ops":
        return Ops(embed, token_ids, add_rms_norm_to, draw, Projector(deterministic), deterministic, fused=False)

    @staticmethod
    def on(device: torch.device, *, deterministic: bool = False) -> "Ops":
        if device.type != "cuda":
            return Ops.twins(deterministic=deterministic)
        from moray.kernels.dense import embed as embedding
        from moray.kernels.dense import norm
        from moray.kernels.dense.projector import GpuProjector
        from moray.kernels.sampling import gumbel as sample

        project = GpuProjector(device, deterministic)
        return Ops(embedding.embed, embedding.token_ids, norm.add_rms_norm_to, sample.draw, project, deterministic)
