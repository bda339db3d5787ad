"""Rotary position embeddings, plain or stretched by YaRN."""

import math
from typing import Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor


class Rope(BaseModel):
    """config.json's `rope_parameters`."""

    model_config = ConfigDict(frozen=True)

    rope_type: Literal["default", "yarn"]
    rope_theta: float = Field(gt=1)
    factor: PositiveFloat = 1.0
    original_max_position_embeddings: PositiveInt | None = None
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True
    attention_factor: PositiveFloat | None = None

    @model_validator(mode="after")
    def _check_yarn(self) -> Self:
        if self.rope_type == "yarn" and self.original_max_position_embeddings is None:
            raise ValueError("YaRN needs original_max_position_embeddings")
        return self

    @property
    def stretched_length(self) -> int:
        return int(self.factor * (self.original_max_position_embeddings or 0)) if self.rope_type == "yarn" else 0

    def table(self, length: int, dim: int) -> Tensor:
        """float32 `[positions, cos or sin, dim / 2]`."""
        frequencies = 1 / self.rope_theta ** (torch.arange(0, dim, 2) / dim)
        gain = 1.0
        if self.rope_type == "yarn":
            # Pairs that turn often within the trained length keep their speed; those that turn rarely are slowed.
            fast, slow = (self._pair_turning(turns, dim) for turns in (self.beta_fast, self.beta_slow))
            if self.truncate:
                fast, slow = math.floor(fast), math.ceil(slow)
            fast, slow = max(fast, 0), min(slow, dim - 1)
            slowed = ((torch.arange(dim // 2) - fast) / (slow - fast or 1e-3)).clamp(0, 1)
            frequencies = torch.lerp(frequencies, frequencies / self.factor, slowed)
            gain = self.attention_factor or 1 + 0.1 * math.log(max(self.factor, 1))
        angles = torch.arange(length)[:, None] * frequencies
        return torch.stack([angles.cos(), angles.sin()], 1) * gain

    def _pair_turning(self, turns: float, dim: int) -> float:
        """The index of the pair that makes this many turns over the trained length."""
        assert self.original_max_position_embeddings
        return dim / 2 * math.log(self.original_max_position_embeddings / (2 * math.pi * turns), self.rope_theta)
