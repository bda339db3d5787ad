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


class Draws:
    def __init__(self, decoder: Decoder, rows: int) -> None:
        self._ops = decoder.ops
        self.sampled = torch.zeros(rows, dtype=torch.int32, device=decoder.embedding.device)
        self.nbytes = self.sampled.nbytes

    def pack(self, chunks: list[Chunk], rows: int) -> NDArray[np.int32]:
        """The keys and then the temperatures of the tokens that follow these chunks, padded to `rows` or more."""
        room = rows + rows % 2  # so that the temperatures start on a 16-byte bound
        packed = np.zeros(3 * room, np.int32)
        keys, temperatures = packed[: 2 * room].view(np.uint64), packed[2 * room :].view(np.float32)
        requests = [chunk.sequence.request for chunk in chunks]
        seeds = np.array([request.seed for request in requests], np.uint64)
        positions = np.array([chunk.end for chunk in chunks], np.uint64)
        keys[: len(chunks)] = _mix(_mix(seeds) + positions)
        asked = [request.params.temperature for request in requests]
        temperatures[: len(chunks)] = [value if value >= COLDEST else 0.0 for value in asked]
        return packed

    def draw(self, logits: Tensor, packed: Tensor) -> Tensor:
        """A token for each row, which is also left in `sampled` for the next step."""
        rows, split = len(logits), len(packed) // 3 * 2  # a key takes two int32, and a temperature one
        keys, temperatures = packed[:split].view(torch.int64), packed[split:].view(torch.float32)
        tokens = self._ops.draw(logits, temperatures[:rows], keys[:rows])
        # A failed row's request ends on the host, but the next step may already count on a token from it.
        torch.clamp(tokens, min=0, out=self.sampled[:rows])
        return tokens
