"""`refine` in torch, for CPUs and for GPUs other than Hopper.

It reads `inputs` and the slots' settings on the host, so each filter touches only the rows that ask for it, and
nothing waits for the device.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moray.kernels import ops
from moray.kernels.sampling.state import (
    BANNED,
    DRAWN_ONCE,
    HELD,
    IN_PROMPT,
    MOST_TOP,
    NONE_ALLOWED,
    DrawInputs,
    SamplingState,
    SlotSettings,
)

Array = NDArray[Any]
_SETTINGS = np.dtype([(name, np.float64) for name in SlotSettings._fields])


def refine(
    logits: Tensor,
    inputs: DrawInputs,
    state: SamplingState,
    masks: Tensor | None,
    tokens: Tensor,
    sampled: Tensor | None,
    scores: Tensor,
    draw: Callable[[Tensor, Tensor, Tensor], Tensor] = ops.draw,
) -> None:
    """Replaces the plain draw's token in each row that has a slot, notes it there, and scores the rows that ask.

    `masks` has a set bit for each token that a grammar allows. `sampled` gets the tokens, with 0 for a failed row,
    since the next step may already count on one.
    """
    keys, _, slots, tops, positions, mask_rows = (line[: len(logits)].numpy() for line in inputs)
    if len(rows := np.flatnonzero(slots)):
        index = _send(rows, logits)
        batch = _SlotRows(logits[index].float(), state, slots[rows], positions[rows])
        batch.apply_marks()
        if masks is not None:
            batch.apply_masks(masks, mask_rows[rows])
        batch.add_biases()
        batch.ban_words()
        batch.truncate()
        drawn = draw(batch.values, _send(batch.settings["temperature"], logits, np.float32), _send(keys[rows], logits))
        drawn.masked_fill_(batch.values.amax(1).isneginf(), NONE_ALLOWED)
        batch.note(drawn.clamp(min=0))
        tokens[index] = torch.where(tokens[index] < 0, tokens[index], drawn)
    if len(rows := np.flatnonzero(tops)):
        index = _send(rows, logits)
        count = int(tops.max()) - 1
        chosen, values, likeliest = score(logits[index], tokens[index].clamp(min=0), count)
        scores[index, : 1 + count] = torch.cat([chosen[:, None], values], 1)
        scores[index, 1 + MOST_TOP : 1 + MOST_TOP + count] = likeliest.float()
    if sampled is not None:
        torch.clamp(tokens, min=0, out=sampled[: len(tokens)])


def score(logits: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The logprobs of `tokens`, the `count` largest logprobs, and their tokens. In a tie the lower token is first."""
    vocab = logits.shape[1]
    # torch sums a row in an order that depends on its alignment.
    even = torch.nn.functional.pad(logits, (0, -vocab % 8), value=-torch.inf) if vocab % 8 else logits
    logprobs = even.log_softmax(1, dtype=torch.float32)[:, :vocab]
    chosen = logprobs.gather(1, tokens.long()[:, None])[:, 0]
    if not count:
        return chosen, logprobs[:, :0], logprobs[:, :0].long()
    # `topk` leaves ties to the batch's size. So sort by one int64: the bits of |logprob|, and below them the token.
    keys = logprobs.abs().view(torch.int32).long().bitwise_left_shift_(32)
    likeliest = keys.add_(torch.arange(vocab, device=keys.device)).topk(count, largest=False).indices
    return chosen, logprobs.gather(1, likeliest), likeliest


def _send(values: Array, beside: Tensor, dtype: type | None = None) -> Tensor:
    tensor = torch.from_numpy(np.array(values, dtype))
    return tensor if beside.is_cpu else tensor.pin_memory().to(beside.device, non_blocking=True)


class _SlotRows:
    """The rows that have a slot. Each filter changes `values`, their float32 logits."""

    def __init__(self, values: Tensor, state: SamplingState, slots: Array, positions: Array) -> None:
        self.values, self._state, self._slots, self._positions = values, state, slots, positions
        self.settings = state.settings.numpy()[slots].view(_SETTINGS)[:, 0]

    def apply_marks(self) -> None:
        """The repetition penalty looks at prompt and output, the other two at the output alone."""
        if not len(rows := np.flatnonzero(self.settings["marked"])):
            return
        settings, index = self.settings[rows], self._send(rows)
        marks = self._state.marks[self._send(self._slots[rows]), : self.values.shape[1]]
        repetition, frequency, presence = (self._column(settings[n]) for n in ("repetition", "frequency", "presence"))
        forbidden = self._column(BANNED + HELD * (self._positions[rows] < settings["held_until"]), np.int32)
        x = self.values[index]
        x = torch.where(marks >= IN_PROMPT, torch.where(x > 0, x / repetition, x * repetition), x)
        x -= (marks // DRAWN_ONCE * frequency).add_(presence).mul_(marks >= DRAWN_ONCE)
        self.values[index] = x.masked_fill_(marks & forbidden != 0, -torch.inf)

    def apply_masks(self, masks: Tensor, mask_rows: Array) -> None:
        rows = np.flatnonzero(mask_rows)
        index, packed = self._send(rows), masks[self._send(mask_rows[rows] - 1)]
        bits = (packed[..., None] >> torch.arange(32, dtype=torch.int32, device=packed.device)) & 1
        allowed = bits.flatten(1)[:, : self.values.shape[1]]
        self.values[index] = self.values[index].masked_fill_(allowed == 0, -torch.inf)

    def add_biases(self) -> None:
        if entries := self._entries(self.settings["biases"]):
            rows, slots, places = entries
            self.values[rows, self._state.bias_tokens[slots, places]] += self._state.bias_amounts[slots, places]

    def ban_words(self) -> None:
        if entries := self._entries(self.settings["bad_words"]):
            rows, slots, places = entries
            words = self._state.bad_words[slots, places]
            length = words.shape[1]
            behind = self._send((self._positions[:, None] - np.arange(1, length)) % length)
            begun = ((words[:, 1:] < 0) | (words[:, 1:] == self._state.recent[slots[:, None], behind[rows]])).all(1)
            cells = rows * self.values.shape[1] + words[:, 0]
            self.values.view(-1).index_add_(0, cells, torch.where(begun, -torch.inf, 0.0))

    def truncate(self) -> None:
        """Top-k, then top-p over what is left, then min-p. Ties with the last token kept are kept too."""
        top_k, top_p = self.settings["top_k"], self.settings["top_p"]
        for asking in (top_k > 0, (top_k == 0) & (top_p < 1)):  # only the second kind needs a sort
            if len(rows := np.flatnonzero(asking)):
                index = self._send(rows)
                x = self.values[index]
                self.values[index] = x.masked_fill_(x < self._least_kept(x, self.settings[rows]), -torch.inf)
        if (self.settings["min_p_gap"] > -np.inf).any():
            floor = self.values.amax(1, keepdim=True) + self._column(self.settings["min_p_gap"], np.float64)
            self.values.masked_fill_(self.values < floor, -torch.inf)

    def note(self, tokens: Tensor) -> None:
        slots, recent = self._send(self._slots), self._state.recent
        self._state.marks[slots, tokens] += DRAWN_ONCE  # a slot that uses no marks never reads them
        recent[slots, self._send(self._positions % recent.shape[1])] = tokens

    def _least_kept(self, x: Tensor, settings: Array) -> Tensor:
        counts = np.where(settings["top_k"], settings["top_k"], x.shape[1]).astype(np.int64)
        best = x.topk(int(counts.max())).values if settings["top_k"].any() else x.sort(descending=True).values
        kth = best.gather(1, self._column(counts - 1, np.int64))
        # As integers, the sums do not depend on the order of adding, which torch picks by the batch's size.
        weights = ((best - best[:, :1]) / self._column(settings["temperature"])).exp_().mul_(2.0**40).long()
        tied = weights.gather(1, self._column(counts - 1, np.int64)) * (x == kth).sum(1, keepdim=True)
        running = weights.mul_(best > kth).cumsum_(1)
        top_p = self._column(settings["top_p"], np.float64)
        nucleus = ((running[:, -1:] + tied) * top_p).ceil_().long()
        last = (running[:, :-1] < nucleus).sum(1, keepdim=True)
        return torch.where(top_p < 1, best.gather(1, last).maximum(kth), kth)

    def _entries(self, counts: Array) -> tuple[Tensor, ...]:
        """The row, the slot and the place in it of each entry, where each row has so many. Empty if none has any."""
        if not counts.any():
            return ()
        rows, places = np.nonzero(np.arange(counts.max()) < counts[:, None])
        return self._send(np.stack([rows, self._slots[rows], places])).unbind()

    def _send(self, indices: Array) -> Tensor:
        return _send(indices, self.values, np.int64)

    def _column(self, numbers: Array, dtype: type = np.float32) -> Tensor:
        return _send(numbers[:, None], self.values, dtype)
