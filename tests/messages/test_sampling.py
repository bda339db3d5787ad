import copy
import pickle

import numpy as np
import pytest

from moray import MorayError, RequestOutputKind, SamplingParams, StructuredOutputsParams


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"temperature": -1}, "temperature: must be greater than or equal to 0, and is -1"),
        ({"top_p": float("nan")}, "top_p: must be a finite number"),
        ({"n": 0}, "n: must be greater than 0"),
        ({"logprobs": -2}, "logprobs: must be greater"),
        ({"stop": [""]}, "stop: "),
        ({"max_token": 5}, r"max_token: is not a parameter \(did you mean max_tokens\?\)"),
        ({"bad_words": "x"}, "bad_words: must be a valid list"),
        ({"skip_reading_prefix_cache": True}, "skip_reading_prefix_cache: is not supported; give"),
        ({"thinking_token_budget": 0}, "thinking_token_budget: is not supported"),
        ({"structured_outputs": {}}, "structured_outputs: give exactly one"),
        ({"structured_outputs": {"regexp": "a"}}, "structured_outputs: regexp is not a parameter"),
    ],
)
def test_a_bad_value_is_named_whether_it_is_given_or_assigned(given, message):
    with pytest.raises(MorayError, match=message) as caught:
        SamplingParams(**given)
    assert isinstance(caught.value, ValueError)
    params = SamplingParams()
    with pytest.raises(MorayError, match=message):
        setattr(params, *given.popitem())
    assert params == SamplingParams()


def test_values_that_clash_are_refused_at_once():
    with pytest.raises(MorayError, match="min_tokens: is more than max_tokens, which is 16"):
        SamplingParams(min_tokens=17)
    with pytest.raises(MorayError, match="stop strings need detokenize"):
        SamplingParams(stop="a", detokenize=False)
    with pytest.raises(MorayError, match="exactly one"):
        StructuredOutputsParams(regex="a", choice=["a"])


def test_vllms_spellings_are_taken():
    empty = {"stop": None, "logit_bias": None, "bad_words": [], "allowed_token_ids": None, "extra_args": None}
    assert SamplingParams(**empty, seed=-1, spaces_between_special_tokens=False) == SamplingParams()
    assert SamplingParams.from_optional(n=None, temperature=None, max_tokens=None) == SamplingParams(max_tokens=None)
    params = SamplingParams(
        stop="x",
        logprobs=True,
        prompt_logprobs=-1,
        seed=np.int64(3),
        logit_bias={"7": 1},
        output_kind=RequestOutputKind.DELTA,
        structured_outputs=StructuredOutputsParams(json={"type": "object"}, regex=None, disable_any_whitespace=False),
    )
    assert (params.stop, params.logprobs, params.prompt_logprobs, params.logit_bias) == (["x"], 1, -1, {7: 1})
    assert pickle.loads(pickle.dumps(params)) == copy.copy(params) == params


def test_it_can_be_changed_and_a_clone_is_apart():
    params = SamplingParams(stop=["a"], logprobs=-1)
    clone = params.clone()
    params.max_tokens, params.seed = 99, -1
    params.stop.append("b")
    assert (params.max_tokens, params.seed, params.stop, params.logprobs) == (99, None, ["a", "b"], -1)
    assert (clone.max_tokens, clone.stop, clone.logprobs, SamplingParams().stop) == (16, ["a"], -1, [])


def test_a_request_over_http_cannot_use_minus_one_as_a_count(stage):
    answer = stage.send("/v1/completions", {"prompt": "ab", "prompt_logprobs": -1})
    assert (answer.status, answer.json["error"]["param"]) == (400, "prompt_logprobs")
