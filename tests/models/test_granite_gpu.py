"""Granite's first four layers, with their real weights and on real text, through the GPU's kernels.

On a host without the whole checkpoint, MORAY_TEST_GRANITE_CUT names a folder that `cut` has written.
"""

import json
import os
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from moray.quant.quantise import quantise
from moray.quant.tensor import Format
from tests.checkpoints import assert_errors_within
from tests.kernels.cases import decode
from tests.ranks import Engines, request

pytestmark = [pytest.mark.gpu, pytest.mark.granite]
DEVICE, LAYERS, NEW_TOKENS = "cuda", 4, 32
FLAGS = {"dtype": "bfloat16", "max_model_len": 1024, "max_num_seqs": 8, "max_num_batched_tokens": 256}
LICENSE = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())
TEXTS = [
    LICENSE[:2500],  # longer than the token budget
    LICENSE[5000:5600],
    LICENSE[8000:8300],
    "The capital of France is",
    "def fibonacci(n):\n    if n < 2:\n        return n\n    return fibonacci(n - 1) + fibonacci(n - 2)\n",
    "Question: Tom has 3 apples and buys 12 more. How many has he now? Answer: 3 + 12 = 15.",
    "Der Zug nach Hamburg fährt heute zwanzig Minuten später ab, weil es in der Nacht geschneit hat.",
]


def cut(source, folder):
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": LAYERS}))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, folder / name)
    dropped = tuple(f"model.layers.{layer}." for layer in range(LAYERS, config["num_hidden_layers"]))
    with safe_open(source / "model.safetensors", "pt") as file:
        names = file.keys()
        tensors = {name: file.get_tensor(name) for name in names if not name.startswith(dropped)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def folder(request, tmp_path_factory):
    if given := os.environ.get("MORAY_TEST_GRANITE_CUT"):
        return Path(given)
    return cut(request.getfixturevalue("granite"), tmp_path_factory.mktemp("granite"))


class RoundedMoE(torch.nn.Module):
    """Granite's MoE block, with the experts' weights and the inputs of their GEMMs rounded to these formats."""

    def __init__(self, tensors, layer, top_k, dtype, weights, activations):
        super().__init__()

        def read(name):
            return tensors[f"model.layers.{layer}.block_sparse_moe.{name}.weight"]

        self.router, self.top_k, self.activations = read("router.layer").to(dtype), top_k, activations
        self.experts = [
            [decode(quantise(matrix, weights)).to(dtype) for matrix in (*gate_up.chunk(2), down)]
            for gate_up, down in zip(read("input_linear"), read("output_linear"), strict=True)
        ]

    def forward(self, x):
        def rounded(rows):
            return quantise(rows, self.activations).dequantise(x.dtype)

        rows = x.flatten(0, 1)
        logits, chosen = (rows @ self.router.T).float().topk(self.top_k)
        shares, inputs, out = logits.softmax(1), rounded(rows), torch.zeros_like(rows, dtype=torch.float32)
        for expert, (gate, up, down) in enumerate(self.experts):
            tokens, choices = (chosen == expert).nonzero(as_tuple=True)
            if len(tokens):
                inner = torch.nn.functional.silu(inputs[tokens] @ gate.T) * (inputs[tokens] @ up.T)
                out.index_add_(0, tokens, (rounded(inner) @ down.T) * shares[tokens, choices, None])
        return out.to(x.dtype).view_as(x)


class NoMoE(torch.nn.Module):
    def forward(self, x):
        return torch.zeros_like(x)


@torch.inference_mode()
def reference(folder, sequences, dtype, formats=None, *, experts=True):
    """transformers' logprobs of every token but each sequence's first. Without `formats`, the MoE is its own."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager").to(DEVICE)
    tensors, top_k = load_file(folder / "model.safetensors", DEVICE), model.config.num_experts_per_tok
    for index, layer in enumerate(model.model.layers):
        if not experts:
            layer.block_sparse_moe = NoMoE()
        elif formats:
            layer.block_sparse_moe = RoundedMoE(tensors, index, top_k, dtype, *formats)
    found = []
    for tokens in sequences:
        ids = torch.tensor(tokens, device=DEVICE)
        found.append(model(ids[None, :-1]).logits[0].float().log_softmax(1).gather(1, ids[1:, None])[:, 0].cpu())
    return torch.cat(found)


def count_steps(engine):
    engine.kinds, forward = Counter(), engine.runner.forward

    def counted(chunks, rank, plan):
        decoding = all(chunk.end - chunk.start == 1 for chunk in chunks)
        engine.kinds["decode" if decoding else "prompt", "graph" if plan.shapes else "eager"] += 1
        return forward(chunks, rank, plan)

    engine.runner.forward = counted


@pytest.mark.parametrize(
    ("quantization", "weights", "activations"),
    [
        pytest.param(None, Format.PLAIN, Format.PLAIN, id="bf16"),
        pytest.param("fp8", Format.FP8_BLOCK, Format.FP8_GROUP, id="fp8"),
        pytest.param("mxfp4", Format.MXFP4, Format.PLAIN, id="mxfp4"),
    ],
)
def test_agrees_with_transformers(folder, quantization, weights, activations):
    """The tolerance is how far transformers strays from float32 when it runs in bfloat16 and these formats."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompts = [tokenizer.encode(text).ids for text in TEXTS]
    # Four layers mostly repeat the last token with a logprob of 0, which would compare nothing. So the draws are hot.
    requests = [
        request(prompt, NEW_TOKENS, seed=seed, temperature=100, top_k=50, prompt_logprobs=0)
        for seed, prompt in enumerate(prompts)
    ]
    with Engines(folder, after=count_steps, device=DEVICE, quantization=quantization, **FLAGS) as engines:
        results = engines.generate(requests)
        summary, kinds = engines.info.summary, engines.call(lambda engine: engine.kinds)
    print(summary, dict(kinds))
    assert (summary["weight_format"], summary["activation_format"]) == (weights, activations)
    if DEVICE == "cuda":
        assert summary["experts"].startswith("moray")
        assert kinds["decode", "graph"] >= NEW_TOKENS - 1
        assert not kinds["decode", "eager"]

    sequences, ours, decoded = [], [], []
    for prompt, result in zip(prompts, results, strict=True):
        sequences.append(prompt + result.tokens)
        ours += [entry.chosen for entry in result[0].prompt_logprobs] + result.logprobs
        decoded += [False] * len(prompt) + [True] * (NEW_TOKENS - 1)
    ours, decoded = torch.tensor(ours), torch.tensor(decoded)

    rounded = reference(folder, sequences, torch.bfloat16, (weights, activations))
    truths = {"the checkpoint's weights": reference(folder, sequences, torch.float32)}
    if quantization:  # a tighter test, as the weights' own rounding drops out
        truths["rounded weights"] = reference(folder, sequences, torch.float32, (weights, Format.PLAIN))
    for name, exact in truths.items():
        for phase, mask in (("prompts", ~decoded), ("decode steps", decoded)):
            print(f"{quantization or 'bf16'}, {phase}, against float32 on {name}:")
            assert_errors_within((ours - exact)[mask].abs(), (rounded - exact)[mask].abs())

    exact = truths["the checkpoint's weights"]
    without_experts = (reference(folder, sequences, torch.float32, experts=False) - exact).abs().median()
    print(f"without the experts the median error would be {without_experts:.3f}")
    assert without_experts > 4 * (rounded - exact).abs().median(), "the test cannot see the experts"
