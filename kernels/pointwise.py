"""Activations whose bits do not depend on where in a tensor a value lies.

On a CPU, torch's own take the last values of each stretch through scalar code, which rounds differently. Its `exp`
does not, and the rest here is correctly rounded.
"""

import torch
from torch import Tensor


def sigmoid(x: Tensor) -> Tensor:
    return x.float().neg().exp_().add_(1).reciprocal_().to(x.dtype)


def silu(x: Tensor) -> Tensor:
    wide = x.float()
    return (wide / wide.neg().exp_().add_(1)).to(x.dtype)


def sqrt_softplus(x: Tensor) -> Tensor:
    """In float64, whose last bits do not reach the result."""
    return torch.nn.functional.softplus(x.double()).sqrt_().to(x.dtype)
