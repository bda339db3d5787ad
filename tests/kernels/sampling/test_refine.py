"""`refine`, as the Hopper kernel (or its emulation) and as the torch twin, against a float64 reference."""

from array import array

import numpy as np
import pytest
import torch

from moray.engine.sampling.slots import load_slots, slot_settings
from moray.kernels import ops
from moray.kernels.sampling import hopper, twins
from moray.kernels.sampling.state import (
    LINES,
    MASK_ROWS,
    MOST_TOP,
    NONE_ALLOWED,
    POSITIONS,
    SCORE_COLUMNS,
    SLOTS,
    TOPS,
    DrawInputs,
    SamplingState,
)
from moray.messages.requests import Request
from moray.messages.sampling import SamplingParams
from moray.scheduler.sequence import Sequence
from tests.kernels.devices import DEVICE, ON_GPU
from tests.kernels.emulation import hopper_or_emulation

VOCABS = [272, 49155, 201088, 248320] if ON_GPU else [4099]


@pytest.fixture(params=["kernel", "twin"])
def kind(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "kernel":
        hopper_or_emulation(monkeypatch)
    return request.param


def sequence(prompt=(0,), output=(), stop_ids=(), allowed=None, words=(), grammar=None, **params):
    fields = [*prompt, *output], len(prompt), 1000, 0, frozenset(stop_ids), SamplingParams(**params), grammar
    return Sequence(Request("", *fields, allowed_ids=allowed and array("i", allowed), bad_words=tuple(words)))


class Batch:
    """Sequences in slots, a row each."""

    def __init__(self, kind, sequences, vocab):
        self.sequences, self.where = sequences, DEVICE if kind == "kernel" else torch.device("cpu")
        self.refine = hopper.refine if kind == "kernel" else twins.refine
        self.state = SamplingState.allocate(len(sequences), vocab, DEVICE, self.where)
        for part in self.state[1:]:
            part.fill_(77)  # what an earlier sequence left
        found = [(1 + row, one, slot_settings(one.request, vocab)) for row, one in enumerate(sequences)]
        self.slots = [slot if settings else 0 for slot, _, settings in found]
        if arrivals := [arrival for arrival in found if arrival[2]]:
            load_slots(self.state, arrivals)

    def draw(self, logits, keys, masks=None, plain=None):
        rows = len(logits)
        lines = np.zeros((LINES, rows + rows % 2), np.int32)
        lines[:2].reshape(-1).view(np.int64)[:rows] = keys
        counts = [one.request.params.logprobs for one in self.sequences]
        lines[SLOTS, :rows], lines[TOPS, :rows] = self.slots, [0 if count is None else count + 1 for count in counts]
        lines[POSITIONS, :rows] = [len(one.tokens) for one in self.sequences]
        if masks:
            lines[MASK_ROWS, list(masks)] = np.arange(1, len(masks) + 1)
            bits = np.stack([np.pad(mask, (0, -len(mask) % 32)) for mask in masks.values()])
            masks = torch.from_numpy(np.packbits(bits, 1, bitorder="little").view(np.int32)).to(DEVICE)
        tokens = torch.tensor(plain or [0] * rows, dtype=torch.int32, device=DEVICE)
        sampled, self.scores = torch.full_like(tokens, -7), torch.zeros(rows, SCORE_COLUMNS, device=DEVICE)
        inputs = DrawInputs.of(torch.from_numpy(lines).to(self.where))
        self.refine(logits.to(DEVICE), inputs, self.state, masks, tokens, sampled, self.scores)
        assert torch.equal(sampled, tokens.clamp(min=0))
        return tokens.tolist()


def edited(logits, one):
    """In float64, after penalties, biases and bans."""
    request, x = one.request, logits.double().numpy().copy()
    params, output = request.params, one.tokens[request.prompt_len :]
    seen, counts = list(set(one.tokens)), np.bincount(output, minlength=len(x))
    x[seen] = np.where(x[seen] > 0, x[seen] / params.repetition_penalty, x[seen] * params.repetition_penalty)
    x -= counts * params.frequency_penalty + (counts > 0) * params.presence_penalty
    for token, bias in params.logit_bias.items():
        x[token] += bias
    if request.allowed_ids:
        x[np.setdiff1d(np.arange(len(x)), request.allowed_ids)] = -np.inf
    if len(output) < params.min_tokens:
        x[list(request.stop_ids)] = -np.inf
    for *begun, last in request.bad_words:
        if len(begun) <= len(output) and output[len(output) - len(begun) :] == begun:
            x[last] = -np.inf
    return x


def kept(x, params):
    keep = np.isfinite(x)
    if not params.temperature:
        return keep
    if 0 < params.top_k < len(x):
        keep &= x >= np.sort(x)[-params.top_k]
    weights = np.exp((x - x.max()) / params.temperature) * keep
    if params.top_p < 1:
        _, which = np.unique(-x, return_inverse=True)
        masses = np.bincount(which, weights)
        keep &= (np.cumsum(masses) - masses)[which] < params.top_p * weights.sum()
    return keep & (weights >= params.min_p)


def reference(x, params, key):
    bits = ops._mix((ops._mix(torch.arange(len(x)) ^ (key & 0xFFFFFFFF)) + (key >> 32)) & 0xFFFFFFFF).numpy()
    noise = -np.log(-np.log1p(-(bits + 0.5) / 2**32))
    return int(np.where(kept(x, params), x + params.temperature * noise, -np.inf).argmax())


def favouring(token):
    """A key under which this token has the largest noise that there is, 22.9."""
    high = -int(ops._mix(torch.tensor(int(token)))) & 0xFFFFFFFF
    return (high << 32) - (2**64 if high >> 31 else 0)


def random_keys(count):
    return torch.randint(-(2**63), 2**63 - 1, (count,)).tolist()


FILTERS = [
    {"top_k": 1},
    {"top_k": 20},
    {"top_k": 200, "temperature": 2},
    {"top_p": 0.9},
    {"top_p": 0.03, "temperature": 1.7},
    {"min_p": 0.05, "temperature": 0.8},
    {"min_p": 1},
    {"temperature": 0.6, "top_p": 0.95, "top_k": 20},
    {"temperature": 3, "top_p": 0.5, "top_k": 128, "min_p": 0.3},
    {"top_k": 9, "top_p": 0.8, "logit_bias": {token: token / 301 for token in range(256)}},
]


@pytest.mark.parametrize("vocab", VOCABS)
@pytest.mark.parametrize("shape", ["flat", "peaked", "tied", "negative"])
def test_the_last_token_kept_and_the_first_one_dropped_are_those_of_float64(kind, vocab, shape):
    normal = torch.randn(vocab)
    row = {"flat": normal / 2, "peaked": normal * 3, "tied": (normal * 0.3).round(), "negative": normal - 9}[shape]
    row, sequences, keys, expected = row.bfloat16(), [], [], []
    for params in FILTERS:
        x = edited(row, one := sequence(**params))
        keep = kept(x, one.request.params)
        last = np.flatnonzero(x == x[keep].min())[-1]
        for token in (last, np.where(keep, -np.inf, x).argmax()):
            sequences.append(one)
            keys.append(favouring(token))
            expected.append(reference(x, one.request.params, keys[-1]))
        assert expected[-2] == last
    assert Batch(kind, sequences, vocab).draw(row.repeat(len(keys), 1), keys) == expected


def mixed_batch(vocab):
    few = range(vocab - 5, vocab)
    words = [(vocab - 1,), (vocab - 2, vocab - 3), (vocab - 4, vocab - 4, vocab - 2), (vocab - 5,) * 32]
    biases = {token: 0.01 * (token % 37) for token in range(0, vocab, -(-vocab // 1024))}
    return [
        sequence(few, temperature=0, repetition_penalty=1.9, logprobs=3),
        sequence(few, [vocab - 1] * 3, temperature=0.3, frequency_penalty=0.9, presence_penalty=0.7, top_k=4),
        sequence([vocab - 2], temperature=2, allowed=few, words=words),
        sequence([1], [vocab - 5] * 30, temperature=0, words=words, logit_bias={vocab - 5: 50}),
        sequence(stop_ids=few, min_tokens=3, temperature=0.1),
        sequence(logit_bias=biases, top_p=0.7, repetition_penalty=0.5, logprobs=0),
    ]


@pytest.mark.parametrize("vocab", VOCABS)
def test_the_draws_keep_the_slots_up_to_date(kind, vocab):
    batch = Batch(kind, sequences := mixed_batch(vocab), vocab)
    for step in range(40 if ON_GPU or kind == "twin" else 6):
        logits, keys = torch.randn(len(sequences), vocab), random_keys(len(sequences))
        logits[:, -5:] += 7
        logits = logits.bfloat16()
        cases = zip(logits, sequences, keys, strict=True)
        expected = [reference(edited(row, one), one.request.params, key) for row, one, key in cases]
        assert batch.draw(logits, keys) == expected
        for one, token in zip(sequences, expected, strict=True):
            one.tokens.append(token)
        if step % 17 == 4:  # as after a preemption
            batch = Batch(kind, sequences, vocab)


@pytest.mark.parametrize("vocab", VOCABS)
def test_masks_failures_and_rows_that_ask_for_nothing(kind, vocab):
    logits, keys = torch.randn(6, vocab).bfloat16(), random_keys(6)
    sequences = [
        sequence(),
        sequence(grammar=True),
        sequence(top_k=50, top_p=0.9, grammar=True),
        sequence(allowed=[3], words=[(3,)], top_p=0.5, logprobs=1),
        sequence(top_p=0.5, logprobs=1),
        sequence(allowed=[5, 6], top_k=40),
    ]
    masks = {2: np.arange(vocab) >= vocab - 3, 1: np.arange(vocab) % 3 == 1}
    logits[4, 7] = torch.nan
    tokens = Batch(kind, sequences, vocab).draw(logits, keys, masks, plain=[9, 0, 0, 0, ops.NO_TOKEN, 0])
    expected = {0: 9, 3: NONE_ALLOWED, 4: ops.NO_TOKEN}
    for row in (1, 2, 5):
        x = np.where(masks.get(row, True), edited(logits[row], sequences[row]), -np.inf)
        expected[row] = reference(x, sequences[row].request.params, keys[row])
    assert dict(enumerate(tokens)) == expected


@pytest.mark.parametrize("vocab", VOCABS)
def test_logprobs_are_of_the_unchanged_logits_and_the_same_in_any_batch(kind, vocab):
    logits = (torch.randn(4, vocab) * 3).bfloat16()
    logits[1] = logits[1].round().clamp(max=2)
    logits[2, 4:] = -torch.inf
    counts = [0, MOST_TOP, 6, 5]
    sequences = [*(sequence(logprobs=n) for n in counts[:3]), sequence(logprobs=5, temperature=0, logit_bias={8: 99})]
    batch = Batch(kind, sequences, vocab)
    tokens = batch.draw(logits, [1] * 4, plain=[vocab - 1, 1, 2, 0])
    assert tokens == [vocab - 1, 1, 2, 8]
    for row, (count, scores) in enumerate(zip(counts, batch.scores.cpu(), strict=True)):
        exact = logits[row].double().log_softmax(0)
        top = exact.sort(descending=True, stable=True).indices[:count].tolist()
        assert scores[1 + MOST_TOP :][:count].tolist() == top
        torch.testing.assert_close(scores[: 1 + count].double(), exact[[tokens[row], *top]], atol=1e-5, rtol=0)
    alone = Batch(kind, sequences[3:], vocab)
    alone.draw(logits[3:].clone(), [1])
    used = [*range(6), *range(1 + MOST_TOP, 6 + MOST_TOP)]
    assert torch.equal(alone.scores[0, used], batch.scores[3, used])


@pytest.mark.parametrize("params", [FILTERS[7], FILTERS[8], {"top_p": 0.6}, {"min_p": 0.02}])
def test_draws_follow_the_filtered_distribution(kind, params):
    if kind == "kernel" and not ON_GPU:
        pytest.skip("the emulation is too slow for so many draws")
    vocab, rounds = (151936, 80) if ON_GPU else (272, 40)
    row, one = (torch.randn(vocab) * 2).bfloat16(), sequence(**params)
    x = edited(row, one)
    keep = kept(x, one.request.params)
    batch, logits = Batch(kind, [one] * 256, vocab), row.to(DEVICE).repeat(256, 1)
    counts = np.bincount([token for _ in range(rounds) for token in batch.draw(logits, random_keys(256))], None, vocab)
    assert not counts[~keep].any()
    weights = np.exp(x[keep] / one.request.params.temperature)
    expected = weights / weights.sum() * counts.sum()
    _, bins = np.unique(np.cumsum(expected) // 50, return_inverse=True)  # rare tokens count together
    chi_squared = (np.bincount(bins, counts[keep] - expected) ** 2 / np.bincount(bins, expected)).sum()
    assert torch.special.gammaincc(torch.tensor(bins.max() / 2), torch.tensor(chi_squared / 2)) > 1e-4
