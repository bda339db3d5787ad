"""How far FP8 activations may move a tiny model's logprobs."""

from contextlib import ExitStack

import torch

from moray.quant.quantise import quantise
from tests.checkpoints import oracle, reference_logprobs


def assert_within_fp8_error(folder, prompt, logprobs, format):
    """Off, but by at most half as much again as transformers when its projections' and experts' inputs are rounded."""
    model = oracle(folder)

    def score():
        return reference_logprobs(model, prompt)[range(len(prompt) - 1), prompt[1:]][-len(logprobs) :]

    def rounded(_, inputs):
        x, *rest = inputs
        return quantise(x.flatten(0, -2), format).dequantise(x.dtype).view_as(x), *rest

    exact = score()
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith(("_proj", "in_proj_qkv", "in_proj_z", ".experts")):
                hooks.enter_context(module.register_forward_pre_hook(rounded))
        theirs = (score() - exact).abs().median()
    ours = (torch.tensor(logprobs) - exact).abs().median()
    print(f"median error: ours {ours:.4f}, theirs {theirs:.4f}")
    assert 1e-3 < ours < 1.5 * theirs
