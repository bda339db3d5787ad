import json

import pytest
import torch

from moray.bench.ceilings import Ceilings
from moray.moe.experts.base import ExpertSpec
from moray.quant.tensor import Format

pytest.importorskip("triton")
from moray.bench.layer import faults, floor_microseconds

H100 = Ceilings(3.09e12, 767e12, 1423e12)


def test_the_floor_counts_the_experts_hit_or_the_products():
    spec = ExpertSpec(2880, 2880, torch.bfloat16, Format.MXFP4)
    one_token, many = torch.arange(4)[None], torch.arange(8192 * 4).view(-1, 4) % 32
    assert floor_microseconds(spec, [one_token], H100) == pytest.approx(17.1, abs=0.1)
    assert floor_microseconds(spec, [one_token.repeat(8, 1)], H100) == pytest.approx(17.1, abs=0.1)
    assert floor_microseconds(spec, [many], H100) == pytest.approx(2126, abs=1)
    fp8 = ExpertSpec(2880, 2880, torch.bfloat16, Format.MXFP4, Format.FP8_ROW)
    assert floor_microseconds(fp8, [many], H100) == pytest.approx(1146, abs=1)


@pytest.mark.parametrize(
    ("time", "error", "expected"),
    [(11, 0.005, None), (9, 0.005, "floor"), (11, 0.02, "off by"), (11, torch.nan, "off by")],
)
def test_impossible_times_and_wrong_results_are_faults(time, error, expected):
    row = {
        "model": "m",
        "microseconds": {1: time},
        "floor_microseconds": {1: 10},
        "error": {1: error},
        "tolerance": 0.01,
    }
    assert [expected in fault for fault in faults(row)] == ([True] if expected else [])


@pytest.mark.gpu
def test_a_tiny_checkpoint_gives_a_row(tiny):
    from moray.bench.layer import bench_layer

    row = json.loads(json.dumps(bench_layer(tiny("granite"), [1, 40], None, "auto")))
    assert list(row["microseconds"]) == ["1", "40"] and faults(row) == []
