"""From the host's arrays to the device, without waiting for it."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moray.attention.cache import Ints
from moray.kernels.sampling import draft_twins

CHOICE_WORDS = 2 + 2 * draft_twins.LONGEST_RUN
"""A draft model's rows move by the drafts that were accepted, and then by those that it makes."""


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """Without waiting for the device, which a copy from pageable memory would do."""
    tensor = torch.from_numpy(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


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
            source, target = torch.from_numpy(words), self._place(kind, count, spare)[: len(words)]
            sent = target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)
        self._choosing = None
        if choices is None:
            return sent
        assert self._accepted is not None
        sent, listed = sent.split_with_sizes([count, choices.size])
        self._choosing = sent, listed.view(choices.shape), self._accepted
        self.shift(0)
        return sent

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
