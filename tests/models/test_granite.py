"""Granite's real weights in float32, against transformers."""

import pytest
import torch

from tests.ranks import Engines, request

pytestmark = pytest.mark.granite
TEXTS = [
    "The capital of France is",
    "def fibonacci(n):\n",
    "Question: Tom has 3 apples and buys 12 more. How many now?",
]
COUNT = 24


@pytest.fixture(scope="module")
def expected(granite):
    """(prompt, tokens, logprobs) from `generate`."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(granite)
    model = AutoModelForCausalLM.from_pretrained(granite, dtype=torch.float32)
    options = {"do_sample": False, "max_new_tokens": COUNT, "output_logits": True, "return_dict_in_generate": True}
    answers = []
    for text in TEXTS:
        prompt = tokenizer(text).input_ids
        out = model.generate(torch.tensor([prompt]), **options)
        logprobs = torch.cat(out.logits).log_softmax(1).max(1).values
        answers.append((prompt, out.sequences[0, len(prompt) :].tolist(), logprobs))
    return answers


@pytest.mark.parametrize("ranks", [2, *(pytest.param(ranks, marks=pytest.mark.slow) for ranks in (1, 3))])
def test_writes_the_same_greedy_tokens(granite, expected, ranks):
    with Engines(granite, ranks) as engines:
        stop_ids = engines.info.model.eos_ids
        results = engines.generate([request(prompt, COUNT, stop_ids=stop_ids) for prompt, _, _ in expected])
        slots = engines.call(lambda engine: engine.runner.decoder.layers[0].moe.experts.slots)
    assert slots == -(-32 // ranks)
    for result, (_, tokens, logprobs) in zip(results, expected, strict=True):
        assert result.tokens == tokens
        error = (torch.tensor(result.logprobs) - logprobs).abs().max()
        print(f"{len(tokens)} tokens, largest logprob error {error:.1e}")
        assert error < 0.002
