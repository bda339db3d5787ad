"""`moray serve` of seven layers of DeepSeek-R1 at full width, as two ranks on one GPU over DeepEP."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
import torch

from moray.bench import synth
from tests.checkpoints import random_prompt
from tests.server import serve

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("deep_ep"), reason="needs DeepEP")]
FLAGS = (
    "--device cuda -dp 2 --gpus-per-rank 0.5 --skip-tokenizer-init --max-model-len 32768 "
    "--kv-cache-memory-bytes 1073741824"
)
TRANSPORT, NEW_TOKENS = "deepep", 24
LONG = [8193, 20_000]  # the default budget is 8,192 tokens a step
SHORT = [3000, 3000, 3000, 1, 2, 15, 16, 17, *range(30, 830, 40)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """With attention strong enough that a wrong context shows in the logprobs."""
    monkeypatch.setattr(synth, "ATTENTION_GAIN", 0.5)
    synth.write_checkpoint("r1-rank", tmp_path / "r1-rank", "fp8", None)
    torch.cuda.empty_cache()
    yield tmp_path / "r1-rank"
    shutil.rmtree(tmp_path / "r1-rank")


def few_tokens(length, first):
    """Attention over thousands of different tokens averages to nothing. Over four it does not."""
    return random.Random(first).choices(range(first, first + 4), k=length)


def at_once(function, *arguments):
    with ThreadPoolExecutor(len(arguments[0])) as pool:
        return list(pool.map(function, *arguments))


def test_answers_a_mix_with_prompts_over_the_budget(folder):
    """Each answer is scored again as part of a prompt, on the other rank, where it is cut into other chunks."""
    prompts = [few_tokens(n // 2, 10 + 8 * i) + few_tokens(n - n // 2, 14 + 8 * i) for i, n in enumerate(LONG)]
    prompts += [random_prompt(length, seed, synth.R1_RANK["vocab_size"]) for seed, length in enumerate(SHORT)]
    ranks = [index % 2 for index in range(len(prompts))]
    assert len(prompts) == 30

    def generate(prompt, rank):
        choice = server.complete(prompt, rank, max_tokens=NEW_TOKENS, logprobs=0)
        assert len(choice["token_ids"]) == NEW_TOKENS
        return prompt + choice["token_ids"], choice["logprobs"]["token_logprobs"]

    def score(tokens, rank):
        choice = server.complete(tokens, 1 - rank, max_tokens=1, logprobs=0, echo=True)
        return choice["logprobs"]["token_logprobs"][len(tokens) - NEW_TOKENS : len(tokens)]

    with serve(folder, *FLAGS.split(), patience=450) as server:
        sequences, logprobs = zip(*at_once(generate, prompts, ranks), strict=True)
        scored = at_once(score, sequences[::-1], ranks[::-1])[::-1]
        altered = [few_tokens(n // 2, 100) + tokens[n // 2 :] for n, tokens in zip(LONG, sequences, strict=False)]
        misled = at_once(score, altered, ranks[: len(LONG)])
        (group,) = server.request("/moray/status")["groups"]
    print(json.dumps(group))
    assert TRANSPORT in group["transport"]
    assert (group["state"], group["restarts"]) == ("serving", 0)

    logprobs = torch.tensor(logprobs)
    errors = (torch.tensor(scored) - logprobs).abs().median(1).values
    effects = (torch.tensor(misled) - logprobs[: len(LONG)]).abs().median(1).values
    for prompt, error in zip(prompts, errors, strict=True):
        print(f"{len(prompt)} tokens: the two logprobs of an answer's token differ by {error:.4f} in the median")
    print(f"with another first half, those of the long prompts would differ by {effects.tolist()}")
    assert errors.max() < effects.min() / 4
