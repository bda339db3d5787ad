"""The gated delta net's kernels against their twin."""

import pytest
import torch

from moray.kernels.gdn import twins
from moray.kernels.gdn.operands import DeltaStates, DeltaWeights, DeltaWork
from moray.quant.rows import Fp8Rows, InputFormat
from moray.quant.tensor import Format
from tests.kernels.cases import assert_close
from tests.kernels.devices import ON_GPU
from tests.kernels.gdn.steps import plan, random_layer, random_rows, settled

fused = pytest.importorskip("moray.kernels.gdn.fused")
PLAIN, TOLERANCE = InputFormat(), 0.012 if ON_GPU else 1e-4
STEPS = {
    "decoding": ([(1, 1, 1), (1, 0, 2), (1, 3, 4), (1, 3, 5), (1, 0, 0)], []),
    "prompts": ([(130, 1, 1), (1, 2, 2), (2, 3, 3), (64, 0, 4), (5, 0, 0)], []),
    # The source is overwritten by the first snapshot, and by the end of a run whose first rows need it.
    "snapshots": ([(70, 1, 2), (3, 3, 3)], [(0, 1), (1, 4), (66, 5), (70, 6), (71, 7)]),
    "drafts": ([(4, 1, 1), (1, 2, 2), (6, 3, 4), (2, 0, 0)], [(0, 5), (1, 6), (2, 7), (5, 8), (9, 3)]),
    "more runs than programs": ([(2 + slot % 3, slot, slot) for slot in range(1, 12)], []),
}


def on_cpu(parts):
    return [part.float().cpu().clone() if part.is_floating_point() else part.cpu() for part in parts]


def check(weights, states, work, qkvz, ba, to=PLAIN, tolerance=TOLERANCE):
    expected_states = DeltaStates(*on_cpu(states))
    expected_states.recurrent[1:] = settled(expected_states)
    expected = twins.gated_delta_net(
        *on_cpu([qkvz, ba]), DeltaWeights(*on_cpu(weights[:4]), weights.eps), expected_states,
        DeltaWork(*on_cpu(work[:3]), work.stepwise), PLAIN,
    )  # fmt: skip
    out = fused.gated_delta_net(qkvz, ba, weights, states, work, to)
    assert isinstance(out, Fp8Rows) == to.quantised
    assert_close((out.dequantise() if to.quantised else out).cpu(), expected, tolerance)
    after = DeltaStates(*on_cpu(states))
    assert all(part[0].isnan().all() for part in after)
    assert torch.equal(after.conv[1:], expected_states.conv[1:])
    matrices = settled(after), expected_states.recurrent[1:]
    assert_close(*(part.flatten(0, 1).flatten(1) for part in matrices), TOLERANCE)


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("room", [0, 16])
def test_a_step_gives_the_twins_rows_and_states(name, room):
    torch.manual_seed(0)
    spec, weights, cache = random_layer(*((4, 8) if ON_GPU else (1, 2)), slots=12)
    sequences, snapshots = STEPS[name]
    rows = random_rows(spec, sum(count for count, _, _ in sequences))
    check(weights, cache.layers[0], plan(cache, sequences, snapshots, room), *rows)


@pytest.mark.parametrize(("deterministic", "room"), [(False, 0), (True, 0), (False, 2), (True, 2)])
def test_the_result_is_quantised_for_the_output_projection(deterministic, room):
    torch.manual_seed(1)
    spec, weights, cache = random_layer(2, 4, slots=4)
    cache.deterministic = deterministic
    work = plan(cache, [(1, 1, 1), (6, 2, 2)], [(3, 3)], room)
    check(weights, cache.layers[0], work, *random_rows(spec, 7), InputFormat(Format.FP8_GROUP), 0.04)


def test_updates_that_decoding_leaves_pending_reach_every_later_reader():
    torch.manual_seed(5)
    spec, weights, cache = random_layer(1, 2, slots=5)
    (states,), stays = cache.layers, [(1, 1, 1), (1, 2, 2)]
    steps = [stays] * 7 + [[(1, 1, 3), (3, 1, 4), (2, 2, 2)], [*stays, (1, 3, 3), (1, 4, 4)]]
    writes = 0
    for sequences in steps:
        before = states.recurrent[1].clone()
        check(weights, states, plan(cache, sequences), *random_rows(spec, sum(count for count, _, _ in sequences)))
        writes += not torch.equal(before, states.recurrent[1])
    assert writes == 1
    check(weights, states, plan(cache, [(2, 1, 1), (3, 2, 4)], [(2, 3)], room=2), *random_rows(spec, 5))


def test_a_repeated_token_that_is_never_forgotten_stays_accurate():
    torch.manual_seed(2)
    spec, weights, cache = random_layer(1, 1, slots=2)
    qkvz, ba = (part.repeat(128, 1) for part in random_rows(spec, 1))
    ba[:, 0] = 8
    check(weights, cache.layers[0], plan(cache, [(128, 0, 1)]), qkvz, ba)


def test_deterministic_bits_do_not_depend_on_the_cuts():
    torch.manual_seed(3)
    spec, weights, cache = random_layer(*((4, 8) if ON_GPU else (1, 1)), slots=4)
    cache.deterministic = True
    length, (states,) = 300 if ON_GPU else 12, cache.layers
    qkvz, ba = random_rows(spec, length)
    whole = fused.gated_delta_net(qkvz, ba, weights, states, plan(cache, [(length, 0, 1)], [(4, 3)]), PLAIN)
    pieces = [
        fused.gated_delta_net(
            qkvz[start:end].clone(), ba[start:end].clone(), weights, states,
            plan(cache, [(end - start, source, 2)]), PLAIN,
        )
        for start, end, source in ((0, 1, 0), (1, 5, 2), (5, 6, 3), (6, length, 2))
    ]  # fmt: skip
    assert torch.equal(torch.cat(pieces), whole)
    assert all(torch.equal(part[1], part[2]) for part in states[:2])


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [(16, 32), (2, 8)])
def test_long_prompts_beside_decoding_at_published_sizes(heads):
    torch.manual_seed(4)
    spec, weights, cache = random_layer(*heads, slots=40)
    sequences = [(1, slot, slot) for slot in range(1, 30)] + [(1500, 0, 30), (333, 31, 32)]
    work = plan(cache, sequences, [(1052, 33)], room=64)
    check(weights, cache.layers[0], work, *random_rows(spec, 29 + 1833))
