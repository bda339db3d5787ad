"""Sampling through the engine, against transformers' distributions and logits processors."""

import pytest
import torch
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from tests.checkpoints import VOCAB, oracle, random_prompt, reference_logprobs
from tests.engine.standins import as_on_a_gpu
from tests.ranks import Engines, request

PROMPT = random_prompt(17)


@pytest.fixture(scope="module")
def engines(tiny):
    with Engines(tiny("qwen3"), 2, after=as_on_a_gpu) as running:
        yield running


@pytest.fixture(scope="module")
def model(tiny):
    return oracle(tiny("qwen3"))


@pytest.mark.parametrize(
    ("params", "warpers"),
    [
        ({"temperature": 1}, []),
        ({"temperature": 0.6}, []),
        ({"temperature": 1, "top_k": 5}, [TopKLogitsWarper(5)]),
        ({"temperature": 1.3, "top_p": 0.5}, [TopPLogitsWarper(0.5)]),
        ({"temperature": 1, "min_p": 0.2}, [MinPLogitsWarper(0.2)]),
        ({"temperature": 2, "top_k": 12, "top_p": 0.7}, [TopKLogitsWarper(12), TopPLogitsWarper(0.7)]),
        ({"temperature": 1, "top_k": 10**6, "top_p": 1e-30}, [TopKLogitsWarper(1)]),
    ],
)
def test_draws_follow_the_distribution(engines, model, params, warpers):
    draws = 2000
    results = engines.generate([request(PROMPT, 1, seed=seed, logprobs=None, **params) for seed in range(draws)])
    counts = torch.bincount(torch.tensor([result.tokens[0] for result in results]), minlength=VOCAB)
    scores = reference_logprobs(model, PROMPT)[-1:] / params["temperature"]
    for warper in warpers:
        scores = warper(None, scores)
    expected = draws * scores[0].softmax(0)
    assert not counts[expected == 0].any()
    assert ((counts - expected).abs() <= 4 * expected.sqrt() + 2).all()


def test_a_seeded_request_is_the_same_on_any_rank_in_any_batch_and_after_resuming(engines):
    settings = {"seed": 2**63 - 1, "temperature": 1, "top_p": 0.9, "frequency_penalty": 0.5, "presence_penalty": 0.5}
    (alone,) = engines.generate([request(PROMPT, 30, **settings)], rank=0)
    others = [request(PROMPT, 10 + seed, **settings | {"seed": seed}) for seed in range(5)]
    *rest, crowded = engines.generate([*others, request(PROMPT, 30, **settings)], rank=1)
    (resumed,) = engines.generate([request(PROMPT, 30, output=alone.tokens[:11], **settings)])
    assert crowded.tokens == alone.tokens == alone.tokens[:11] + resumed.tokens
    assert len({tuple(result.tokens[:10]) for result in [alone, *rest]}) == 6


def test_penalties_and_bias_change_the_choice_but_not_the_reported_logprobs(engines, model):
    bias = {7: 9.0, 100: 7.0}
    settings = {"repetition_penalty": 1.3, "frequency_penalty": 0.7, "presence_penalty": 0.4, "logit_bias": bias}
    result, plain = engines.generate([request(PROMPT, 40, logprobs=2, **settings), request(PROMPT, 40)], rank=0)
    tokens = list(PROMPT)
    for output in result:
        with torch.inference_mode():
            logits = model(torch.tensor([tokens])).logits[:, -1]
            scores = RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([tokens]), logits.clone())[0]
            counts = torch.bincount(torch.tensor(tokens[len(PROMPT) :], dtype=torch.long), minlength=VOCAB)
            scores -= 0.7 * counts + 0.4 * (counts > 0)
            scores[list(bias)] += torch.tensor(list(bias.values()))
        assert output.token == scores.argmax()
        assert output.logprobs.chosen == pytest.approx(logits[0].log_softmax(0)[output.token].item(), abs=1e-3)
        assert [token for token, _ in output.logprobs.top] == logits[0].topk(2).indices.tolist()
        tokens.append(output.token)
    assert 1 < result.tokens.count(7) < 30
    assert plain.tokens == engines.generate([request(PROMPT, 40)])[0].tokens


def test_min_tokens_holds_back_stop_tokens(engines):
    (result,) = engines.generate([request(PROMPT, 20, stop_ids=[7], logit_bias={7: 100}, min_tokens=4)])
    assert (result.tokens.index(7), len(result), result[-1].finish) == (4, 5, "stop")


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 1e-300},
        {"temperature": 1000, "top_p": 0.5},
        {"temperature": 1, "repetition_penalty": 0.001},
        {"temperature": 1, "repetition_penalty": 1000},
        {"temperature": 1e-4, "min_p": 1},
    ],
)
def test_extreme_settings_still_give_tokens(engines, params):
    (result,) = engines.generate([request(PROMPT, 3, **params)])
    assert (len(result.tokens), result[-1].finish) == (3, "length")
