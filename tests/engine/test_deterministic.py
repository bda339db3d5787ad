"""`--deterministic`: a request's tokens and logprobs have the same bits however it is served."""

import numpy as np
import pytest

from moray.moe.table import TRANSPORTS
from tests.checkpoints import assert_within_bf16_error, random_prompt
from tests.hardware import need
from tests.ranks import Engines, request

SETTINGS = [
    {"temperature": 0, "logprobs": 5},
    {"temperature": 1, "top_p": 0.8, "repetition_penalty": 1.2},
    {"temperature": 0.7, "prompt_logprobs": 2},
]
SHUFFLED = np.array([[[7, 0, 2, 5, -1], [1, 3, 4, 6, 0]], [[2, 4, 1, 0, 7], [3, -1, 6, 5, 7]]])


def probes(longest):
    lengths = 1, 37, longest
    return [request(random_prompt(n), 9, seed=n, **params) for n, params in zip(lengths, SETTINGS, strict=True)]


def bits(result):
    return [(output.token, output.logprobs, output.prompt_logprobs) for output in result]


def alone(engines, longest):
    return [bits(engines.generate([probe], 0)[0]) for probe in probes(longest)]


def assert_same_in_a_crowd(engines, expected, longest):
    """The second time from the prefix cache; then resumed, so that decoded tokens are computed as a prompt."""
    for crowd in (14, 3):
        others = [request(random_prompt(3 + 7 * n, crowd), 2 + n, temperature=1) for n in range(crowd)]
        results = engines.generate([*others[:2], *probes(longest), *others[2:]])
        assert [bits(result) for result in results[2:5]] == expected
    tokens = [token for token, _, _ in expected[1]]
    resumed = request(random_prompt(37), 9, seed=37, output=tokens[:4], **SETTINGS[1])
    assert bits(engines.generate([resumed])[0]) == expected[1][4:]


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_fp8", "deepseek", "qwen35_fp8"])
def test_the_batch_the_chunks_the_cache_and_the_layout_change_no_bit(tiny, family):
    with Engines(tiny(family), deterministic=True, enable_prefix_caching=False) as engines:
        expected = alone(engines, 70)
    flags = {"max_num_batched_tokens": 29, "all2all_max_tokens": 20}
    with Engines(
        tiny(family), 2, placement=SHUFFLED if family == "gpt_oss" else None, deterministic=True, **flags
    ) as engines:
        assert_same_in_a_crowd(engines, expected, 70)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "transport"),
    [("gpt_oss", "alltoall"), ("gpt_oss", "deepep_low_latency"), ("qwen3_fp8", "nvshmem"), ("deepseek", "alltoall")],
)
def test_on_a_gpu_graphs_and_transports_change_no_bit_either(tiny, family, transport):
    need(TRANSPORTS[transport])
    flags = {"device": "cuda", "deterministic": True, "max_num_seqs": 16}
    with Engines(tiny(family), enforce_eager=True, max_num_batched_tokens=1024, **flags) as engines:
        expected = alone(engines, 700)
    flags |= {"gpus_per_rank": 0.5, "all2all_backend": transport, "max_num_batched_tokens": 150}
    with Engines(tiny(family), 2, placement=SHUFFLED if family == "gpt_oss" else None, **flags) as engines:
        assert engines.info.summary["graphs"]
        assert_same_in_a_crowd(engines, expected, 700)
    if family != "qwen3_fp8":  # whose activations are rounded further
        sequences = [
            (probe.tokens + [token for token, _, _ in found], [scores.chosen for _, scores, _ in found])
            for probe, found in zip(probes(700), expected, strict=True)
        ]
        assert_within_bf16_error(tiny(family), sequences)


def test_nor_does_a_rows_place_in_a_tp_group_of_four(tiny):
    flags = {"deterministic": True, "tensor_parallel_size": 4, "enable_prefix_caching": False}
    with Engines(tiny("deepseek"), **flags) as engines:
        assert_same_in_a_crowd(engines, alone(engines, 40), 40)
