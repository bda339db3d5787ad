"""Drives an attention back end through the real scheduler, and says what it should have found."""

from functools import partial

import torch

from moray.attention.cache import FP8, AttentionSpec, Heads, allocate_cache
from moray.attention.shifts import SHORT_ROWS
from moray.comm.tensor_parallel import SingleRank
from moray.engine.runner.inputs import Inputs
from moray.messages.requests import Request
from moray.messages.sampling import SamplingParams
from moray.scheduler.scheduler import Scheduler
from moray.scheduler.sequence import Sequence

SPECS = {
    "gpt-oss": AttentionSpec(64, 8, 64, 0.15, (128, None)),
    "qwen3": AttentionSpec(32, 4, 128, 0.05, (None,)),
    "qwen3.5": AttentionSpec(16, 2, 256, 0.03, (None,)),
    "sinks": AttentionSpec(4, 2, 64, 0.15, (24, None)),
    "blocks": AttentionSpec(10, 1, 128, 0.05, (32, 32, None), blocks=True),
    "long blocks": AttentionSpec(2, 1, 64, 0.15, (160,), blocks=True),
    "odd": AttentionSpec(3, 3, 22, 0.2, (None,)),
    "latent": AttentionSpec(4, 1, 576, 0.05, (None,), latent=512),
    "latent-6": AttentionSpec(6, 1, 576, 0.05, (None,), latent=512),
    "r1": AttentionSpec(128, 1, 576, 0.05, (None,), latent=512),
}

SIZES = [("sinks", (3000, 1e-4)), ("qwen3", (1e-4, 3000)), ("latent", (3000, 3000)), ("latent", (1e-4, 1e-4))]
"""Of keys and values that FP8 cannot hold without scales."""


class Model:
    """Rows that depend on a sequence's one token and on the position, so that equal prompts can share pages."""

    def __init__(self, name, dtype, device, length, sizes=None):
        """`sizes` are those of the keys and the values. They come with scales for an FP8 cache."""
        self.spec = spec = SPECS[name]
        self.dtype, self.device = dtype, torch.device(device)
        torch.manual_seed(0)
        all_heads = spec.heads + spec.kv_heads * (1 if spec.latent else 2)
        self.qkv = torch.randn(length + 64, all_heads, spec.head_dim, device=device).to(dtype)
        angles = torch.rand(length, spec.head_dim // 2, device=device) * 6
        self.rotations, self.scales = torch.stack([angles.cos(), angles.sin()], 1), 1 + angles[:, 0] / 6
        normed, sunk = name in ("qwen3", "qwen3.5", "blocks"), name in ("gpt-oss", "sinks")
        self.norms = (1 + torch.rand(2, spec.head_dim, device=device)).to(dtype) if normed else None
        self.sinks = 2 + 2 * torch.randn(spec.heads, device=device) if sunk else None
        self.kv_scales = {"k_scale": 1.0, "v_scale": 1.0}
        if sizes:
            self._resize(*sizes)

    def _resize(self, key_size, value_size):
        spec = self.spec
        self.kv_scales = {"k_scale": key_size / 37, "v_scale": value_size / 37}
        if not spec.latent:
            self.qkv[:, -spec.kv_heads :] *= value_size
        if self.norms is None:
            self.qkv[:, : spec.heads] /= key_size
            self.qkv[:, spec.heads : spec.heads + spec.kv_heads] *= key_size
        else:
            self.norms[0] /= key_size
            self.norms[1] *= key_size

    def cache(self, pages, dtype=None):
        """Full of NaN, as an earlier request may leave it."""
        cache = allocate_cache(self.spec, pages, dtype or self.dtype, self.device)
        cache.view(torch.uint8).fill_(255)
        return cache

    def heads(self, layer, positions):
        if self.spec.latent:
            return Heads(**self.kv_scales)
        if layer == 2:
            return Heads(query_scales=self.scales[positions], **self.kv_scales)
        return Heads(self.norms, 1e-6, self.rotations[positions], None, self.sinks, **self.kv_scales)

    def forward(self, staged):
        rows = staged.rows(torch.zeros(1, dtype=torch.int32, device=self.device))
        found, positions = [], rows.positions % len(self.rotations)  # padding may be longer than any sequence
        for layer in range(len(self.spec.windows)):
            qkv = self.qkv[positions + rows.tokens + layer]
            found.append(staged.attention(layer, qkv, rows.slot_mapping, self.heads(layer, positions)))
        return torch.stack(found, 1)

    def expected(self, token, length, cache_dtype=None):
        """`[length, layers, heads, width]`, from the definition."""
        spec, at, found = self.spec, torch.arange(length, device=self.device), []
        for layer, window in enumerate(spec.windows):
            qkv, heads = self.qkv[at + token + layer].float(), self.heads(layer, at)
            parts = [qkv[:, : spec.heads], qkv[:, spec.heads :][:, : spec.kv_heads]]
            for which in range(2):
                x = parts[which]
                if heads.norms is not None:
                    x = x / (x.square().mean(2, keepdim=True) + heads.eps).sqrt() * heads.norms[which]
                if heads.rotations is not None:
                    turned = torch.complex(*x.chunk(2, 2)) * torch.complex(*heads.rotations.unbind(1))[:, None]
                    x = torch.cat([turned.real, turned.imag], 2)
                parts[which] = x * heads.query_scales[:, None, None] if layer == 2 and not which else x
            queries, keys, values = (x.to(self.dtype) for x in (*parts, qkv[:, -spec.kv_heads :, : spec.latent]))
            if cache_dtype == FP8:
                keys, values = (
                    (x.float() * (1 / scale)).to(FP8).float() * scale
                    for x, scale in ((keys, heads.k_scale), (values, heads.v_scale))
                )
            queries, keys, values = (x.float().repeat_interleave(spec.heads // x.shape[1], 1).transpose(0, 1)
                                     for x in (queries, keys, values))  # fmt: skip
            seen = at <= at[:, None]
            if window:
                seen &= at // window == at[:, None] // window if spec.blocks else at > at[:, None] - window
            sunk = torch.zeros(spec.heads, device=self.device) if heads.sinks is None else heads.sinks.exp()
            for some in torch.arange(spec.heads, device=self.device).split(8 if length > 1000 else 64):
                weights = (queries[some] @ keys[some].mT).mul_(spec.scale).exp_().masked_fill_(~seen, 0)
                found.append(weights @ values[some] / (weights.sum(2, keepdim=True) + sunk[some, None, None]))
        return torch.cat(found).transpose(0, 1).unflatten(1, (-1, spec.heads))


def run(model, backend, requests, budget, *, record=None):
    """For each (token, prompt length, whole length), its rows by position.

    `record` makes a step replayable: any that only decodes, and if the back end allows, any that is not full.
    """
    scheduler = Scheduler(
        backend.cache.shape[2],
        budget,
        len(requests),
        prefix_caching=True,
        attention_windows=model.spec.attention_windows,
    )
    found, inputs, graphs = {}, Inputs(backend, SingleRank()), {}
    for index, (token, prompt, length) in enumerate(requests):
        request = Request(str(index), [token] * prompt, prompt, length - prompt + 1, 0, frozenset(), SamplingParams())
        scheduler.add(sequence := Sequence(request))
        found[sequence] = {}
    while chunks := scheduler.schedule():
        rows = sum(chunk.end - chunk.start for chunk in chunks)
        if record and (rows == len(chunks) or (backend.mixes and rows < budget)):
            rows, room = kind = 1 << (rows - 1).bit_length(), 0 if rows == len(chunks) else len(requests) + 1
            if room and 16 < sum(chunk.end - chunk.start for chunk in chunks) <= SHORT_ROWS:
                rows, room = kind = SHORT_ROWS, room
            if kind not in graphs:
                graphs[kind] = record(partial(model.forward, inputs.stage([], rows, graph=True, room=room)))
            inputs.stage(chunks, rows, graph=True, room=room)
            results = iter(graphs[kind]().clone())
        else:
            results = iter(model.forward(inputs.stage(chunks, rows, graph=False)))
        for sequence, start, end, samples in chunks:
            found[sequence].update(zip(range(start, end), results, strict=False))
            if samples:
                sequence.tokens.append(sequence.tokens[0])
                sequence.unknown = 0
            if end == sequence.last:
                scheduler.remove(sequence.request.id)
    assert scheduler.load == (0, 0, 0)
    return list(found.values())


def assert_right(model, requests, results, tolerance, cache_dtype=None):
    expected = {}
    for (token, _, length), rows in zip(requests, results, strict=True):
        if token not in expected:
            expected[token] = model.expected(token, max(r[2] for r in requests if r[0] == token), cache_dtype)
        assert length - 1 in rows
        truth = expected[token][list(rows)]
        errors = ((torch.stack(list(rows.values())).float() - truth).norm(dim=3) / truth.norm(dim=3)).nan_to_num(9)
        assert errors.max() < tolerance, (token, list(rows)[errors.flatten(1).amax(1).argmax()], errors.amax((0, 2)))


def assert_same_bits(first, second):
    """On the positions that both computed."""
    shared = sorted(first.keys() & second.keys())
    assert shared
    unequal = torch.ne(*(torch.stack([rows[at] for at in shared]) for rows in (first, second))).flatten(1).any(1)
    assert not [at for at, differs in zip(shared, unequal.tolist(), strict=True) if differs]
