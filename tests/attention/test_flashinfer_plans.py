"""Our plans through FlashInfer's own MLA wrapper and all its checks, on a CPU. Only its CUDA module is a stand-in."""

import importlib
import os
import sys
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch

from moray.attention.cache import AttentionSpec, allocate_cache
from moray.comm.tensor_parallel import SingleRank
from moray.engine.runner.inputs import POSITIONS, SLOT_MAPPING, Inputs
from moray.engine.runner.microbatch import split
from moray.messages.requests import PAGE_SIZE, Request
from moray.messages.sampling import SamplingParams
from moray.scheduler.pages import pages_for
from moray.scheduler.scheduler import Scheduler
from moray.scheduler.sequence import Sequence
from tests.attention.steps import Model, assert_right, run

FOLDER = Path(sys.prefix) / "flashinfer"
H100 = SimpleNamespace(shared_memory_per_multiprocessor=233472, shared_memory_per_block_optin=232448)
pytestmark = [
    pytest.mark.skipif(not FOLDER.exists(), reason=f"FlashInfer's source is not in {FOLDER}"),
    pytest.mark.filterwarnings("error:.*MLA.*deprecated:DeprecationWarning"),
]


class CudaModule:
    """Like the real one, it keeps a plan in the integer workspace, and reads the page numbers when it runs."""

    def __init__(self):
        self.plans, self.addresses = {}, []

    def plan(self, floats, ints, pinned, row_starts, page_starts, lengths, heads, width, causal):
        sequences = zip(pairwise(row_starts.tolist()), page_starts.tolist(), lengths.tolist(), strict=False)
        self.plans[ints.data_ptr()] = list(sequences)

    def run(self, floats, ints, info, q_nope, q_pe, ckv, kpe, pages, out, lse, causal, heads, page_size, scale, *_):
        self.addresses.append((ints.data_ptr(), pages.data_ptr()))
        for (start, end), base, length in self.plans[ints.data_ptr()]:
            at = torch.arange(length)
            values, rotary = (part[pages[base + at // page_size], at % page_size].float() for part in (ckv, kpe))
            scores = (q_nope[start:end].float() @ values.T + q_pe[start:end].float() @ rotary.T) * scale
            if causal:
                scores.masked_fill_(at > at[start - end :, None, None], -torch.inf)
            out[start:end] = scores.softmax(2) @ values

    def record(self, step):
        """A CUDA graph launches with the addresses that it captured."""

        def launch():
            self.addresses = []
            return step(), self.addresses

        _, captured = launch()

        def replay():
            result, addresses = launch()
            assert addresses == captured
            return result

        return replay


@cache
def load(home):
    """Our back end and FlashInfer's modules by name. They leave `sys.modules`, where other tests put stand-ins."""

    def take_out():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith(hidden)}

    hidden = ("flashinfer", "pynvml", "moray.attention.flashinfer")
    earlier = take_out()
    sys.modules["pynvml"] = ModuleType("pynvml")
    try:
        with (
            mock.patch.object(sys, "path", [str(FOLDER), *sys.path]),
            mock.patch.dict(os.environ, FLASHINFER_WORKSPACE_BASE=str(home)),
        ):
            importlib.import_module("moray.attention.flashinfer")
    finally:
        modules = take_out()
        sys.modules.update(earlier)
    return modules


@pytest.fixture
def rig(monkeypatch, tmp_path_factory):
    """Our module; the stand-in; and the metadata of every plan that FlashInfer has accepted."""
    modules, cuda, accepted = load(tmp_path_factory.getbasetemp()), CudaModule(), []
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    checks = modules["flashinfer.mla._batch_mla._backends._fa_common"]
    fa2 = modules["flashinfer.mla._batch_mla._backends.fa2_backend"]
    monkeypatch.setattr(checks, "get_compute_capability", lambda device: (9, 0))
    monkeypatch.setattr(checks, "get_device_sm_count", lambda device: 132)
    monkeypatch.setattr(checks, "get_device_properties", lambda device: H100)
    monkeypatch.setattr(fa2, "get_batch_mla_module", lambda *_: cuda)
    empty, wrapper = torch.empty, modules["flashinfer.mla"].BatchMLAPagedAttentionWrapper
    monkeypatch.setattr(torch, "empty", lambda *shape, pin_memory=False, **options: empty(*shape, **options))

    def plan(self, *arguments, original=wrapper.plan, **options):
        original(self, *arguments, **options)
        accepted.append(options["metadata"])

    monkeypatch.setattr(wrapper, "plan", plan)
    return SimpleNamespace(ours=modules["moray.attention.flashinfer"], cuda=cuda, accepted=accepted)


@pytest.mark.parametrize("rows_a_plan", [8192, 3])
@pytest.mark.parametrize("name", ["latent", "latent-6"])
def test_results_match_the_definition(rig, monkeypatch, name, rows_a_plan):
    """Chunked prompts, a cached prefix, and padded graphs that are planned again; in one plan a step, and in many."""
    monkeypatch.setattr(rig.ours, "PLAN_ROWS", rows_a_plan)
    requests = [(0, 100, 105), (1, 1, 20), (0, 49, 60), (2, 33, 50), (3, 5, 9)]
    model = Model(name, torch.bfloat16, "cpu", 105)
    backend = rig.ours.FlashInferAttention(model.spec, model.cache(64), 64)
    assert_right(model, requests, run(model, backend, requests, 40, record=rig.cuda.record), 0.02)


def assert_plans_cover(plans, staged):
    """The last key that the plans show to each row is its own, at its position."""
    positions, slots = [], []
    for plan in plans:
        counts = plan.qo_indptr.diff()
        owners = torch.arange(len(counts)).repeat_interleave(counts)
        at = torch.arange(len(owners)) + (plan.kv_len_arr - plan.qo_indptr[1:])[owners]
        positions += at.tolist()
        slots += (plan.kv_indices[plan.kv_indptr[owners] + at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE).tolist()
    assert positions == staged.table[POSITIONS, : staged.size].tolist()
    assert slots == staged.table[SLOT_MAPPING, : staged.size].tolist()


LOADS = {  # prompt lengths, the budget, and the tensor-parallel size
    "one token over the budget": ([8193], 8192, 1),
    "three prompts over the budget": ([3000] * 3, 8192, 1),
    "the whole context": ([163_000, 7], 8192, 1),
    "more work items than a plan holds": ([40_000, 1, 16_384, 20_000], 65_536, 1),
    "tensor parallel": ([20_001, 3, 500], 8192, 8),
    "many short prompts": ([1] * 17_000, 32_768, 32),
}


@pytest.mark.parametrize("micro_batches", [False, True])
@pytest.mark.parametrize("load", LOADS)
def test_flashinfer_accepts_every_step_of_r1(rig, load, micro_batches):
    lengths, budget, ranks = LOADS[load]
    spec = AttentionSpec(128, 1, 576, 0.1, (None,), latent=512).shard(ranks)
    pages = sum(pages_for(length + 3) for length in lengths) + 64
    kv = allocate_cache(spec, pages, torch.bfloat16, torch.device("cpu"))
    inputs = Inputs(rig.ours.FlashInferAttention(spec, kv, 2 * pages), SingleRank(ranks))
    scheduler = Scheduler(pages, budget, len(lengths), prefix_caching=True)
    for index, length in enumerate(lengths):  # every third has the same tokens, so some find a cached prefix
        scheduler.add(Sequence(Request(str(index), [index % 3] * length, length, 3, 0, frozenset(), SamplingParams())))

    def stage(chunks, rows, graph):
        rig.accepted.clear()
        staged = inputs.stage(chunks, rows, graph=graph)
        assert_plans_cover(rig.accepted, staged)

    stage([], budget // ranks, False)  # the warm-up
    while chunks := scheduler.schedule():
        if len(lengths) > 1 and chunks[0].start > lengths[0]:  # it ends while its step is queued
            scheduler.remove(chunks[0].sequence.request.id)
        tokens = sum(chunk.end - chunk.start for chunk in chunks)
        rows = -(-tokens // ranks)
        if micro_batches and rows > 1:
            first, second = split(chunks, rows // 2 * ranks)
            stage(first, rows // 2, False)
            stage(second, rows - rows // 2, False)
        elif tokens == len(chunks):
            stage(chunks, -(-rows // 8) * 8, True)
        else:
            stage(chunks, rows, False)
        for sequence, _, end, samples in chunks:
            if samples:
                sequence.tokens.append(9)
                sequence.unknown = 0
            if end == sequence.last:
                scheduler.remove(sequence.request.id)
    assert scheduler.load == (0, 0, 0)
