"""`--enable-dbo`: a large step as two micro-batches."""

import pytest

from moray.moe.transports.alltoall import AllToAll
from tests.checkpoints import assert_greedy_matches, assert_within_bf16_error, oracle, random_prompt, write_tiny
from tests.ranks import Engines, request

SPLIT = {"enable_dbo": True, "dbo_prefill_token_threshold": 16}


def log_transfers(_):
    """Keeps, for each send, how many transfers are open with it."""
    AllToAll.open, AllToAll.most_open = 0, []

    def logged(send):
        def call(*arguments):
            receive = send(*arguments)
            AllToAll.open += 1
            AllToAll.most_open.append(AllToAll.open)

            def done():
                AllToAll.open -= 1
                return receive()

            return done

        return call

    AllToAll.dispatch, AllToAll.combine = logged(AllToAll.dispatch), logged(AllToAll.combine)


def serve(engines):
    """On rank 0, the cut falls within a prefix that the next prompt takes from the same step. The other is idle."""
    shared = random_prompt(48)
    uneven = [request(shared + random_prompt(3), 3), request(shared + random_prompt(9), 3)]
    results = engines.generate(uneven, 0)
    mixed = [request(random_prompt(length, 1), 4) for length in (1, 37, 51, 2, 20)]
    return zip(uneven + mixed, results + engines.generate(mixed), strict=True)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("gpt_oss", {"all2all_backend": "alltoall", "all2all_max_tokens": 25}),  # halves with unequal rounds
        ("deepseek", {"all2all_backend": "naive", "tensor_parallel_size": 2}),
    ],
)
def test_split_steps_give_the_same_tokens_and_really_overlap(tmp_path, family, flags):
    folder = write_tiny(tmp_path, family)
    model = oracle(folder)
    with Engines(folder, 2, before=log_transfers, **SPLIT, **flags) as engines:
        for sent, result in serve(engines):
            assert_greedy_matches(model, sent.tokens, result.tokens, result.logprobs)
        if flags["all2all_backend"] == "alltoall":
            assert [engines.call(lambda _: set(AllToAll.most_open), rank) for rank in (0, 1)] == [{1, 2}] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["alltoall", "deepep_high_throughput"])
def test_split_steps_on_a_gpu(tmp_path, transport):
    if transport != "alltoall":
        pytest.importorskip("deep_ep")
    folder = write_tiny(tmp_path, "qwen3")
    flags = {"device": "cuda", "gpus_per_rank": 0.5, "max_num_seqs": 4, "max_num_batched_tokens": 256}
    with Engines(folder, 2, all2all_backend=transport, **SPLIT, **flags) as engines:
        sequences = [(sent.tokens + result.tokens, result.logprobs) for sent, result in serve(engines)]
    assert_within_bf16_error(folder, sequences)
