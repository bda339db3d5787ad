"""From the host's arrays to the device, without waiting for it."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moray.attention.cache import Ints
from moray.kernels.sampling import draft_twins

CHOICE_WORDS = 2 + 2 * draft_twins.LONGEST_RUN
"""A draft model's rows move by the drafts that were accepted, and then by those that it makes."""
RING_WORDS = 1 << 18


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """Without waiting for the device, which a copy from pageable memory would do."""
    tensor = torch.from_numpy(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


class PinnedRing:
    """Pinned memory for small uploads, since allocating it takes as long as the copy's launch.

    One half is filled while the copies from the other are under way.
    """

    def __init__(self) -> None:
        self._halves = [torch.empty(RING_WORDS, dtype=torch.int32, pin_memory=True) for _ in range(2)]
        self._array, self._used = self._halves[0].numpy(), 0
        self._other_is_free = torch.cuda.Event()

    def hold(self, words: Ints) -> Tensor:
        """For a copy on the current stream, which must be queued before the next call."""
        if len(words) > RING_WORDS:
            return torch.from_numpy(words).pin_memory()
        if self._used + len(words) > RING_WORDS:
            self._other_is_free.synchronize()
            self._other_is_free.record()
            self._halves.reverse()
            self._array, self._used = self._halves[0].numpy(), 0
        first, end = self._used, self._used + len(words)
        self._array[first:end], self._used = words, end + -end % 64
        return self._halves[0][first:end]


class Uploader:
    """Sends int32 words in one copy, to a new place or to one that a graph holds."""

    def __init__(self, device: torch.device, accepted: Tensor | None = None) -> None:
        """`accepted` is for words with choices."""
        self._device, self._accepted = device, accepted
        self._newest = torch.empty(0, dtype=torch.int32, device=device)
        self._fixed: dict[Hashable, Tensor] = {}
        self._choosing: tuple[Tensor, Tensor, Tensor] | None = None  # for the words that it sent last
        self._choose: Callable[[Tensor, Tensor, Tensor, int], None] = draft_twins.choose
        if accepted is not None and device.type == "cuda":
            from moray.kernels.sampling.drafts import choose

            self._choose = choose

    def send(self, words: Ints, choices: Ints | None = None, kind: Hashable = None, spare: int = 0) -> Tensor:
        """All words of a `kind` land at one address. They may outnumber its first by `spare`, which have no choices."""
        count = len(words)
        if choices is not None:
            words = np.concatenate([words, choices.ravel()])
        if kind is None:
            sent = upload(words, self._device)
        else:
            sent = self._place(kind, count, spare)[: len(words)].copy_(self._hold(words), non_blocking=True)
        self._choosing = None
        if choices is None:
            return sent
        assert self._accepted is not None
        sent, listed = sent.split_with_sizes([count, choices.size])
        self._choosing = sent, listed.view(choices.shape), self._accepted
        self.shift(0)
        return sent

    @cached_property
    def _hold(self) -> Callable[[Ints], Tensor]:
        return PinnedRing().hold if self._device.type == "cuda" else torch.from_numpy

    def shift(self, further: int) -> None:
        """Chooses again for the words that it sent last, as if so many more drafts had been accepted."""
        if self._choosing:
            self._choose(*self._choosing, further)

    def _place(self, kind: Hashable, count: int, spare: int) -> Tensor:
        if kind not in self._fixed:  # graphs run one at a time, so they share a buffer that is large enough
            size = count + spare + (0 if self._accepted is None else count * CHOICE_WORDS)
            if len(self._newest) < size:
                self._newest = self._newest.new_empty(size)
            self._fixed[kind] = self._newest
        return self._fixed[kind]
