"""The projection's arithmetic, and the steps that it times."""

import pytest
import torch

from moray.bench import projection

SMALL = projection.R1 | {
    "vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128,
    "n_routed_experts": 16, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2, "num_attention_heads": 2,
    "num_key_value_heads": 2, "q_lora_rank": 128,
}  # fmt: skip


def test_a_step_is_the_sum_of_its_layers_and_their_all2alls():
    rows = projection.project(projection.Times(400, 200, {8: 809, 64: 513}))
    assert rows[8] == rows[64] | {"moe_layer_us": 809}
    assert rows[8]["step_ms"] == 0.4 + 3 * 0.2 + 58
    assert rows[8]["tokens_per_s_per_gpu"] == pytest.approx(128 / 0.059)


def test_each_timed_step_runs_and_a_layer_is_the_difference(monkeypatch):
    monkeypatch.setattr(projection, "TOKENS", 4)
    monkeypatch.setattr(projection, "CONTEXT", 32)
    clock = iter([10, 50, 30, 16])

    def timer(work):
        logits = work()
        assert logits.shape == (4, 256) and logits.isfinite().all()
        return next(clock)

    assert projection.time_rank(SMALL, [2, 4], torch.device("cpu"), timer) == (10, 3, {2: 20, 4: 10})
