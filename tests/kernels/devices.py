"""Kernels run on the GPU when there is one, and otherwise in Triton's interpreter, which has no bfloat16."""

import os

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
