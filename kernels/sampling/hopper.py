"""`refine` on Hopper, in one launch that a CUDA graph can hold: calls into csrc/sampling/refine.cu."""

from ctypes import Structure, byref, c_char_p, c_void_p

import torch
from torch import Tensor

from moray.kernels import hopper
from moray.kernels.sampling.state import MOST_TOP, DrawInputs, SamplingState

SOURCE = "sampling/refine.cu"


class _RefineCall(Structure):
    _fields_ = hopper.fields(
        "logits keys slots tops positions mask_rows masks "
        "settings marks bias_tokens bias_amounts bad_words recent tokens sampled scores",
        "rows vocab stride marks_stride most_biases most_words word_length most_top",
    )


def refine(
    logits: Tensor,
    inputs: DrawInputs,
    state: SamplingState,
    masks: Tensor | None,
    tokens: Tensor,
    sampled: Tensor | None,
    scores: Tensor,
) -> None:
    """See its twin. All operands are on the device."""
    assert logits.dtype == torch.bfloat16 and logits.stride(1) == 1
    if not len(logits):
        return
    tensors = (logits, inputs.keys, *inputs[2:], masks, *state, tokens, sampled, scores)
    widths = (state.marks.shape[1], state.bias_tokens.shape[1], *state.bad_words.shape[1:], MOST_TOP)
    call = _RefineCall(*map(hopper.address, tensors), *logits.shape, logits.stride(0), *widths)
    function = hopper.open_library(SOURCE, (), logits.device).moray_refine
    function.restype = c_char_p
    hopper.check(function(byref(call), c_void_p(hopper.stream(logits.device))))
