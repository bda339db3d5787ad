"""The gated delta net in plain torch, a token at a time: the CPU's path, and the reference for the GPU's."""

from collections.abc import Iterator

import torch
from torch import Tensor

from moray.kernels.gdn.operands import L2_EPS, NULL_SLOT, DeltaStates, DeltaWeights, DeltaWork
from moray.kernels.pointwise import sigmoid, silu
from moray.quant.rows import Activations, InputFormat


def gated_delta_net(
    qkvz: Tensor, ba: Tensor, weights: DeltaWeights, states: DeltaStates, work: DeltaWork, to: InputFormat
) -> Activations:
    """From the input projections' results to the output projection's input, `[rows, value heads * value_dim]`.

    `qkvz` has the convolution's channels and then the norm's gate, and `ba` is `[rows, 2 * value heads]`. Both are
    contiguous. The result is in the format `to` where that saves a kernel, and plain otherwise.
    """
    channels = weights.conv.shape[1]
    by_head = _channels_by_head(channels, *states.recurrent.shape[1:])
    taps = weights.conv[:, by_head]
    b, a = ba.float().chunk(2, 1)
    betas, decays = sigmoid(b), (weights.rates * _softplus(a + weights.dt_bias)).exp()
    mixed = qkvz.new_empty(len(qkvz), len(weights.rates), len(weights.gain), dtype=torch.float32)
    for source, blocks in _sequences(work):
        if source == NULL_SLOT:
            recent, state = (torch.zeros_like(part[source]) for part in states[:2])
        else:
            recent, state = (part[source].clone() for part in states[:2])
        recent = recent.transpose(0, 1)
        for rows, target in blocks:
            window = torch.cat([recent, qkvz[rows, by_head]])
            _recur(_convolve(window, taps), betas[rows], decays[rows], state, mixed[rows])
            recent = window[len(window) - len(recent) :]
            if target != NULL_SLOT:
                states.conv[target], states.recurrent[target] = recent.transpose(0, 1), state
    normed = mixed * (mixed.square().mean(2, keepdim=True) + weights.eps).rsqrt() * weights.gain
    return (normed.flatten(1) * silu(qkvz[:, channels:].float())).to(qkvz.dtype)


def _sequences(work: DeltaWork) -> Iterator[tuple[int, list[tuple[slice, int]]]]:
    """Each one's source, and its blocks with their targets."""
    for row, source, target, _ in work.singles.tolist():
        if row >= 0:
            yield source, [(slice(row, row + 1), target)]
    blocks = [(slice(row, row + count), target) for row, count, target, _ in work.blocks.tolist()]
    for first, count, source, _ in work.runs.tolist():
        if count:
            yield source, blocks[first : first + count]


def _channels_by_head(channels: int, heads: int, key_dim: int, value_dim: int) -> Tensor:
    """For each value head, those of its query, key and value. Each key head serves a run of value heads."""
    both, values = torch.arange(channels).split([channels - heads * value_dim, heads * value_dim])
    both = both.view(2, -1, key_dim)
    return torch.cat([*both.repeat_interleave(heads // both.shape[1], 1), values.view(heads, value_dim)], 1)


def _softplus(x: Tensor) -> Tensor:
    return x.clamp(min=0) + x.abs().neg().exp().log1p()


def _convolve(window: Tensor, taps: Tensor) -> Tensor:
    wide, rows = window.float(), len(window) - len(taps) + 1
    total = wide[:rows] * taps[0]
    for index in range(1, len(taps)):
        total += wide[index : index + rows] * taps[index]
    return silu(total)


def _recur(qkv: Tensor, betas: Tensor, decays: Tensor, state: Tensor, out: Tensor) -> None:
    """The delta rule, which updates `state` in place."""
    key_dim = state.shape[1]
    both, values = qkv[..., : 2 * key_dim].unflatten(2, (2, key_dim)), qkv[..., 2 * key_dim :]
    both = both * (both.square().sum(3, keepdim=True) + L2_EPS).rsqrt()
    queries, keys = both[..., None].unbind(2)
    queries = queries * key_dim**-0.5
    for row, key in enumerate(keys):
        state *= decays[row, :, None, None]
        correction = (values[row] - (state * key).sum(1)) * betas[row, :, None]
        state += key * correction[:, None]
        out[row] = (state * queries[row]).sum(1)
