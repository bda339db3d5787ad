"""What comes before and after latent attention, in plain torch. `fused` has the same functions as Triton kernels.

RoPE turns neighbouring columns together, as DeepSeek's checkpoints have it, so no weights need reordering.
"""

import torch
from torch import Tensor

from moray.kernels.dense.matmul import invariant_matmul
from moray.kernels.dense.twins import quantise
from moray.kernels.mla.layout import LATENT, PAGE, page_offsets
from moray.kernels.mla.operands import LATENT_EPS, HeadWeights, PagedLatents, RowList
from moray.kernels.ops import rms_norm
from moray.quant.rows import Activations, Fp8Rows, InputFormat
from moray.quant.tensor import Format

E4M3 = torch.float8_e4m3fn


class LatentOps:
    def __init__(self, deterministic: bool) -> None:
        self.deterministic = deterministic

    def normalise(
        self,
        compressed: Tensor,
        norms: tuple[Tensor, Tensor],
        rotations: Tensor,
        to: InputFormat,
        latents: Tensor | tuple[PagedLatents, Tensor],
    ) -> Activations:
        """From `[rows, q_lora_rank + kv_lora_rank + rope]` to the input of `q_b_proj`.

        The normalised latent and the rotated key go to `latents`: rows, or a cache with the rows' slots. `q_lora_rank`
        may be 0.
        """
        q, kv, k_rot = compressed.tensor_split([len(norms[0]), len(norms[0]) + len(norms[1])], 1)
        rows = torch.cat([rms_norm(kv, norms[1], LATENT_EPS), _rotate(k_rot[:, None], rotations)[:, 0]], 1)
        if isinstance(latents, Tensor):
            latents.copy_(rows)
        else:
            (pages, scale, by_rows), slots = latents
            if pages.dtype == E4M3:
                rows = (rows.float() * (1 / scale)).clamp(-448, 448).to(E4M3)
            if by_rows:
                _bits(pages)[slots] = _bits(rows)
            else:
                _bits(pages).view(-1)[_places(pages, slots)] = _bits(rows)
        return quantise(rms_norm(q, norms[0], LATENT_EPS), to)

    def absorb(self, q: Tensor, weights: HeadWeights, rotations: Tensor, out: Tensor, picked: RowList | None) -> None:
        """Queries `[rows, heads, key_dim + rope]` to `[picked rows, heads, kv_lora_rank + rope]`, rotated."""
        q, rotations = q[_rows(picked)], rotations[_rows(picked)]
        keys = weights.widen(q.dtype)[:, : weights.key_dim]
        out[: len(q), :, : keys.shape[2]] = self._per_head(q[..., : weights.key_dim], keys)
        out[: len(q), :, keys.shape[2] :] = _rotate(q[..., weights.key_dim :], rotations)

    def project(self, attended: Tensor, weights: HeadWeights, out: Activations, picked: RowList | None) -> None:
        """Results `[picked rows, heads, kv_lora_rank]` to their rows of `[rows, heads * value_dim]`.

        `out` may be `fp8_group` if each head's values are whole groups.
        """
        attended = attended if picked is None else attended[: int(picked.real)]
        values = self._per_head(attended, weights.widen(attended.dtype)[:, weights.key_dim :].mT).flatten(1)
        if isinstance(out, Tensor):
            out[_rows(picked)] = values
        elif len(values):
            rounded = Fp8Rows.of(values, InputFormat(Format.FP8_GROUP))
            _bits(out.codes)[_rows(picked)] = _bits(rounded.codes)
            out.scales[:, : len(out)][:, _rows(picked)] = rounded.scales[:, : len(values)]

    def rotate(self, q: Tensor, rotations: Tensor) -> None:
        """RoPE on the last columns of `[rows, heads, key_dim + rope]`, in place."""
        q_rot = q[..., -2 * rotations.shape[2] :]
        q_rot.copy_(_rotate(q_rot, rotations))

    def gather(
        self, cache: PagedLatents, pages: Tensor, live: Tensor, to: InputFormat, dtype: torch.dtype
    ) -> tuple[Activations, Tensor]:
        """These pages' tokens as the input of `kv_b_proj`, and their rotated keys. Only `live` tokens matter."""
        slots = (pages[:, None] * PAGE + torch.arange(PAGE, device=pages.device)).flatten()
        rows = _bits(cache.pages).view(-1)[_places(cache.pages, slots)].view(cache.pages.dtype)
        latents, k_rot = (rows.float() * cache.scale).to(dtype).tensor_split([LATENT], 1)
        return quantise(latents.contiguous(), to), k_rot.contiguous()

    def _per_head(self, x: Tensor, weights: Tensor) -> Tensor:
        """`[rows, heads, in]` times `[heads, in, out]`."""
        if self.deterministic:
            return torch.stack([invariant_matmul(x[:, head], weight.T) for head, weight in enumerate(weights)], 1)
        return (x.transpose(0, 1) @ weights).transpose(0, 1)


def _rotate(x: Tensor, rotations: Tensor) -> Tensor:
    (even, odd), (cos, sin) = torch.unflatten(x, 2, (-1, 2)).unbind(3), rotations[:, :, None].unbind(1)
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], 3).flatten(2).to(x.dtype)


def _rows(picked: RowList | None) -> Tensor | slice:
    return slice(None) if picked is None else picked.rows[: int(picked.real)].long()


def _bits(x: Tensor) -> Tensor:
    """torch cannot index FP8."""
    return x.view(torch.uint8) if x.dtype == E4M3 else x


def _places(pages: Tensor, slots: Tensor) -> Tensor:
    offsets = page_offsets(pages.dtype == E4M3, pages.device)
    return (slots // PAGE).long()[:, None] * offsets.numel() + offsets[slots % PAGE]
