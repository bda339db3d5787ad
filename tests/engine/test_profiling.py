"""The profiler ranges of steps and layers."""

from collections import Counter
from contextlib import contextmanager

import torch

from moray.kernels import profiling
from moray.moe.layer import take_turns
from tests.checkpoints import assert_greedy_matches, oracle, random_prompt
from tests.ranks import Engines, request

MOE_PARTS = {"route": 1, "dispatch": 2, "experts": 1, "combine": 2}  # a transfer has a send and a receive


def start(engine):
    engine.profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    engine.profile.start()


def stop(engine):
    """How often each range ran, by its path: the ranges around it, and its name."""

    def path(event):
        if event is None:
            return ()
        return (*path(event.cpu_parent), event.name)

    engine.profile.stop()
    return Counter(path(event) for event in engine.profile.events() if event.is_user_annotation)


def profiled(folder, ranks, item, **flags):
    """Rank 0's ranges while it serves this request."""
    with Engines(folder, ranks, **flags) as engines:
        engines.call(start)
        (result,) = engines.generate([item], 0)
        found = engines.call(stop)
    assert_greedy_matches(oracle(folder), item.tokens, result.tokens, result.logprobs)
    return found


def test_a_step_shows_its_phases_and_each_layers_parts(tiny):
    ranges = profiled(tiny("qwen3"), 1, request(random_prompt(9), 3))
    for phase in ("forward", "sample", "collect"):
        assert ranges["step", phase] == 3
    assert min(ranges["step", phase] for phase in ("schedule", "agree", "publish")) >= 3
    for layer in (0, 1):
        assert ranges["step", "forward", f"layer {layer} attention"] == 3
        for part, count in MOE_PARTS.items():
            assert ranges["step", "forward", f"layer {layer} moe", part] == 3 * count


def test_ranges_nest_when_two_micro_batches_take_turns(tiny):
    flags = {"enable_dbo": True, "dbo_prefill_token_threshold": 16, "all2all_backend": "alltoall"}
    ranges = profiled(tiny("qwen3"), 2, request(random_prompt(60), 1), **flags)
    expected = {}
    for batch in ("micro-batch 0", "micro-batch 1"):
        expected[batch,] = 5  # it pauses twice in each of two layers
        for layer in (0, 1):
            expected[batch, f"layer {layer} attention"] = 1
            expected[batch, f"layer {layer} moe"] = 3
            expected |= {(batch, f"layer {layer} moe", part): count for part, count in MOE_PARTS.items()}
    inside = {path[2:]: count for path, count in ranges.items() if path[:2] == ("step", "forward") and path[2:]}
    assert {path: count for path, count in inside.items() if not path[-1].startswith("gloo:")} == expected


def two_stages():
    with profiling.profile_range("send"):
        pass
    yield
    return "result"


def test_without_a_profiler_nothing_is_recorded_or_wrapped(monkeypatch):
    monkeypatch.setattr(torch.autograd.profiler, "record_function", None)
    monkeypatch.setattr(torch.cuda.nvtx, "range", None)
    stages = two_stages()
    assert profiling.profile_stages("pass", stages) is stages
    assert take_turns([stages]) == ["result"]


def test_under_nsight_systems_the_ranges_go_to_nvtx(monkeypatch):
    log = []

    @contextmanager
    def nvtx_range(name):
        log.append(f"{name}(")
        yield
        log.append(")")

    monkeypatch.setattr(profiling, "_UNDER_NSIGHT", True)
    monkeypatch.setattr(torch.cuda.nvtx, "range", nvtx_range)
    assert take_turns([profiling.profile_stages(name, two_stages()) for name in "ab"]) == ["result"] * 2
    assert "".join(log) == "a(send())b(send())a()b()"
