"""Kernels run on the GPU when there is one, and otherwise in Triton's interpreter, which has no bfloat16."""

import inspect
import os
from importlib.util import find_spec

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"


def _with_boolean_masks(access):
    signature = inspect.signature(access)

    def call(self, *arguments, **options):
        bound = signature.bind(self, *arguments, **options)
        mask = bound.arguments["mask"]
        bound.arguments["mask"] = type(mask)(mask.data.astype(bool), mask.dtype)
        return access(*bound.args, **bound.kwargs)

    return call


if not ON_GPU and find_spec("triton"):
    from triton.runtime.interpreter import InterpreterBuilder

    # Triton 3.9's interpreter turns a scalar comparison into integers when it broadcasts it, then refuses that mask.
    for _name in ("create_masked_load", "create_masked_store", "create_atomic_rmw"):
        setattr(InterpreterBuilder, _name, _with_boolean_masks(getattr(InterpreterBuilder, _name)))
