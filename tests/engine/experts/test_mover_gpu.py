"""Migration under CUDA graphs, and the cost of counting load. Run with -s to see the figures."""

import json
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch

from moray.moe.table import TRANSPORTS
from tests.checkpoints import COMMON, FAMILIES, assert_within_bf16_error, random_prompt
from tests.eplb.shuffler import assert_slots_hold, fingerprints, generate_while_shuffling, state_of
from tests.hardware import need
from tests.ranks import Engines, request

pytestmark = pytest.mark.gpu
GPU = {"device": "cuda", "max_num_seqs": 8, "max_num_batched_tokens": 512, "moe_activations": "bf16"}
GPT_OSS_20B = {
    "hidden_size": 2880, "intermediate_size": 2880, "num_local_experts": 32, "num_experts_per_tok": 4,
    "num_attention_heads": 64, "num_key_value_heads": 8, "sliding_window": 128,
}  # fmt: skip


def count_replays(engine):
    engine.replays, forward = 0, engine.runner.forward

    def counted(chunks, rows, plan):
        engine.replays += bool(plan.shapes) and bool(engine.background_task.vote())
        return forward(chunks, rows, plan)

    engine.runner.forward = counted


def differences(result, wanted):
    """Of the logprobs, up to the first token that differs."""
    for mine, theirs in zip(result, wanted, strict=True):
        if mine.token != theirs.token:
            break
        yield abs(mine.logprobs.chosen - theirs.logprobs.chosen)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_mxfp4_experts_move_under_graphs(tiny, transport):
    need(TRANSPORTS[transport])
    budget, folder = 60_001, tiny("gpt_oss")
    flags = GPU | {"all2all_backend": transport, "gpus_per_rank": 0.5, "enable_eplb": True}
    eplb = {"num_redundant_experts": 2, "bytes_per_step": budget}
    with Engines(folder, 2, after=count_replays, eplb_config=eplb, **flags) as group:
        assert group.info.summary["weight_format"] == "mxfp4"
        experts = fingerprints(group, state_of(group).table)
        prompts = [random_prompt(9, seed) for seed in range(60)]
        expected = group.generate([request(prompt, 8) for prompt in prompts])
        results = list(generate_while_shuffling(group, prompts, 8, placements=100))
        assert_slots_hold(group, experts)
        states = [state_of(group, rank) for rank in range(2)]
        flowing = min(min(group.call(lambda engine: engine.background_task.decode_steps, rank)) for rank in range(2))
        replays = group.call(lambda engine: engine.replays)

    errors = np.array([error for index, result in results for error in differences(result, expected[index])])
    peak = max(state.peak_step_bytes for state in states)
    print(
        f"\n{transport}: {states[0].settled} placements, {states[0].moves} moves, {replays} graph replays during them, "
        f"at least {flowing} steps with tokens in each; at most {peak} of {budget} bytes in a step; {len(errors)} "
        f"logprobs differ from the first placement's by {np.median(errors):.4f} in the median, {errors.mean():.4f} "
        f"on average and {errors.max():.4f} at most"
    )
    assert flowing > 0 and replays > 100 and peak <= budget
    assert np.quantile(errors, 0.9) <= 2**-4  # two steps of a bfloat16 logit between 4 and 8
    assert_within_bf16_error(folder, [(prompts[index] + out.tokens, out.logprobs) for index, out in results])


def microseconds(replay):
    """The median time of a call, of many that are queued back to back."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(101)]
    for mark in marks:
        replay()
        mark.record()
    torch.cuda.synchronize()
    return 1000 * np.median([start.elapsed_time(end) for start, end in pairwise(marks)])


def time_a_layer(engine, rows):
    """Its part of the last decode step's graph, and its router with and without counting."""
    from moray.engine.runner.graphs import GraphPool
    from moray.kernels.moe.route import make_router
    from moray.messages.plan import GraphShape

    routers = [layer.moe.router for layer in engine.runner.decoder.layers]
    replay = engine.runner._graphs[GraphShape(rows, False, rows)]
    before = int(routers[0].load.sum())
    replay()
    assert routers[0].load.sum() - before == rows * routers[0].spec.top_k
    x, real = torch.randn(rows, 2880).to(routers[0].weight), torch.tensor(rows, dtype=torch.int32, device="cuda")

    def routing(**change):
        kernels = [make_router(router.state()._replace(**change)) for router in routers] * 25
        return microseconds(GraphPool().capture(lambda: [kernel(x, real, None) for kernel in kernels])) / len(kernels)

    return microseconds(replay) / len(routers), routing(), routing(load=None)


@pytest.mark.slow
def test_a_graph_counts_load_and_what_that_costs(tmp_path):
    """The step includes an output head and a draw, but over a tiny vocabulary, which overstates the share."""
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    (tmp_path / "config.json").write_text(json.dumps(COMMON | FAMILIES["gpt_oss"] | GPT_OSS_20B | layers))
    flags = GPU | {"max_num_seqs": 32, "max_num_batched_tokens": 4096, "kv_cache_memory_bytes": 1 << 28}
    with Engines(tmp_path, load_format="dummy", **flags) as group:
        for rows in (1, 32):
            group.generate([request(random_prompt(128, seed), 4) for seed in range(rows)])
            layer, counting, plain = group.call(partial(time_a_layer, rows=rows))
            print(
                f"\n{rows} rows: a layer takes {layer:.1f} us, and its router {counting:.2f} us with counting and "
                f"{plain:.2f} us without: {(counting - plain) / layer:.2%}"
            )
