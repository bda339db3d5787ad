"""DeepSeek-V4 at full width in its published formats, cut to one layer of each kind and a few experts, on one GPU."""

from contextlib import ExitStack

import pytest
import torch

from moray.moe.table import TRANSPORTS
from moray.quant.quantise import quantise
from moray.quant.tensor import Format
from tests.checkpoints import assert_errors_within, oracle, random_prompt, reference_logprobs
from tests.engine.test_compressed_attention import write_rank
from tests.hardware import need
from tests.ranks import Engines, request

pytestmark = pytest.mark.gpu
DEVICE, NEW_TOKENS = "cuda", 48
FLASH = {"n_routed_experts": 16, "vocab_size": 8192}
PRO = FLASH | {"hidden_size": 7168, "moe_intermediate_size": 3072, "n_routed_experts": 8, "num_attention_heads": 128}
PRO |= {"o_groups": 16, "q_lora_rank": 1536, "index_topk": 1024, "routed_scaling_factor": 2.5}
IN_FP8 = ("q_a_proj", "q_b_proj", "self_attn.kv_proj", "o_a_proj", "o_b_proj", "shared_experts.")


def rounded(x, format):
    return quantise(x.flatten(0, -2), format).dequantise(x.dtype).view_as(x)


def reference(folder, sequences, formats=None):
    """In float32; or in bfloat16, with the dense layers' inputs in FP8, and the experts' in the two `formats`."""
    model = oracle.__wrapped__(folder, DEVICE, torch.bfloat16 if formats else torch.float32)
    with ExitStack() as hooks:
        for name, module in model.named_modules() if formats else ():
            if isinstance(module, torch.nn.Linear) and any(part in name for part in IN_FP8):
                hooks.enter_context(module.register_forward_pre_hook(lambda _, x: rounded(x[0], Format.FP8_GROUP)))
            elif name.endswith(".experts"):
                hooks.enter_context(module.register_forward_pre_hook(lambda _, x: (rounded(x[0], formats[0]), *x[1:])))
                module._apply_gate = lambda both, gate=module._apply_gate: rounded(gate(both), formats[1])
        rows = [reference_logprobs(model, tokens[:-1], NEW_TOKENS) for tokens in sequences]
    return torch.cat(
        [some[range(NEW_TOKENS), tokens[-NEW_TOKENS:]] for some, tokens in zip(rows, sequences, strict=True)]
    )


@pytest.mark.parametrize(
    ("sizes", "fmt", "longest", "activations"),
    [
        pytest.param(FLASH, "fp8", 2600, Format.FP8_ROW, id="flash"),
        pytest.param(PRO, "nvfp4", 1100, Format.PLAIN, id="pro-nvfp4"),
    ],
)
def test_two_ranks_over_deepep_agree_with_transformers(tmp_path, monkeypatch, sizes, fmt, longest, activations):
    """Flash's longest context passes its top-k. The tolerance is how far transformers strays with the same rounding."""
    need(TRANSPORTS["deepep_low_latency"])
    folder, long = write_rank(tmp_path, monkeypatch, fmt, **sizes), random_prompt(longest, vocab=8192)
    torch.cuda.empty_cache()
    first = [long, *(random_prompt(length, vocab=8192) for length in (5, 100, 300, 17, 220))]
    second = [long[:kept] + random_prompt(new, vocab=8192) for kept, new in ((longest - 200, 7), (176, 60))]
    flags = {"all2all_backend": "deepep_low_latency", "gpus_per_rank": 0.5, "all2all_max_tokens": 128}
    flags |= {"max_num_seqs": 4, "max_num_batched_tokens": 250, "max_model_len": 4096, "kv_cache_memory_bytes": 1 << 29}
    with Engines(folder, 2, device=DEVICE, **flags) as engines:
        summary = engines.info.summary
        results = engines.generate([request(prompt, NEW_TOKENS, temperature=1) for prompt in first])
        results += engines.generate([request(prompt, NEW_TOKENS, temperature=1) for prompt in second], 0)
    assert (summary["transport"], summary["activation_format"]) == ("deepep_low_latency", activations)
    assert [result[0].cached_tokens for result in results[-2:]] == [(longest - 200) // 16 * 16, 176]
    sequences = [prompt + result.tokens for prompt, result in zip(first + second, results, strict=True)]
    both = reference(folder, sequences + [tokens[-NEW_TOKENS - 3 :] for tokens in sequences])
    exact, forgetful = both.chunk(2)
    errors = (torch.tensor([result.logprobs for result in results]).flatten() - exact).abs()
    print(f"{summary['graphs']} graphs; without the context the median error is {(forgetful - exact).abs().median()}")
    assert_errors_within(errors, (reference(folder, sequences, (activations, activations)) - exact).abs())
    assert (forgetful - exact).abs().median() > 3 * errors.median(), "attention matters too little for this test"
