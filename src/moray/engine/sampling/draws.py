"""What a draw needs beside the logits: a temperature, and a key made of the request's seed and the token's position."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moray.engine.sampling.filters import COLDEST
from moray.models.decoder import Decoder
from moray.scheduler.sequence import Chunk


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def draw_words(chunks: list[Chunk], rows: int) -> NDArray[np.int32]:
    """The keys and then the temperatures of the tokens that follow these chunks, padded to `rows` or a little more."""
    room = rows + rows % 2  # so that the temperatures start on a 16-byte bound
    words = np.zeros(3 * room, np.int32)
    requests = [chunk.sequence.request for chunk in chunks]
    seeds = np.array([request.seed for request in requests], np.uint64)
    words.view(np.uint64)[: len(chunks)] = _mix(_mix(seeds) + np.array([chunk.end for chunk in chunks], np.uint64))
    temperatures = [request.params.temperature for request in requests]
    words.view(np.float32)[2 * room :][: len(chunks)] = [value * (value >= COLDEST) for value in temperatures]
    return words


def draw(decoder: Decoder, logits: Tensor, words: Tensor, sampled: Tensor) -> Tensor:
    """A token for each row, which is also left in `sampled` for the next step."""
    rows, split = len(logits), len(words) // 3 * 2
    keys, temperatures = words[:split].view(torch.int64), words[split:].view(torch.float32)
    tokens = decoder.ops.draw(logits, temperatures[:rows], keys[:rows])
    # A failed row's request ends on the host, but the next step may already count on a token from it.
    torch.clamp(tokens, min=0, out=sampled[:rows])
    return tokens
