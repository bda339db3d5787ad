"""Drafters whose luck a test decides, and the padded path for a draft model."""

from functools import partial

import numpy as np

from moray.attention.reference import TorchAttention
from moray.attention.shifts import Shifts
from moray.engine.sampling.sampler import Samples
from moray.engine.speculation.model_drafter import ModelDrafter
from tests.checkpoints import VOCAB
from tests.engine.standins import RunAgain, as_on_a_gpu


class Prophet:
    """It knows each seed's tokens, and tells them wrongly where `lies(position)`. A draft model's passes still run."""

    def __init__(self, engine, texts, lies):
        self.drafter, self.texts, self.lies = getattr(engine.drafter, "drafter", engine.drafter), texts, lies
        self.plan, self.follow, self.accepted = self.drafter.plan, self.drafter.follow, engine.runner.draws.accepted
        self.lagged = 0

    def offer(self, chunk, most, lag):
        return self.drafter.offer(chunk, most, lag) if isinstance(self.drafter, ModelDrafter) else most

    def draft(self, chunks, lags):
        if isinstance(self.drafter, ModelDrafter):
            self.drafter.draft(chunks, lags)
        drafts = {}
        for sequence, start, end, _ in chunks:
            text = self.texts[sequence.request.seed] + [0] * end
            moved = int(self.accepted[lags[sequence].place]) if sequence in lags else 0
            drafts[sequence] = [(text[at] + self.lies(at)) % VOCAB for at in range(start + moved + 1, end + moved)]
            self.lagged += sequence in lags
        return drafts


def let_shift(attention):
    """The torch back end then takes positions from the description, as the kernels do."""
    if not isinstance(attention, TorchAttention):
        return

    graphs = {}

    def attend(step, *arguments):
        metadata, words = step
        moved = metadata._replace(positions=words.numpy().copy())
        return TorchAttention.plan(attention, moved, words, graph=False)(*arguments)

    def plan(metadata, words, *, graph):
        step = graphs.setdefault((metadata.kind, words.untyped_storage().data_ptr()), []) if graph else []
        step[:] = metadata, words
        return partial(attend, step)

    def shifts(metadata, words, moves, *, graph):
        return Shifts(np.arange(len(words)), metadata.rows, words[:, None] + moves[metadata.rows])

    attention.describe, attention.graph_words = (lambda metadata, graph: metadata.positions), partial(int, 64)
    attention.plan, attention.shifts = plan, shifts


def never_ready(engine):
    """As if the device took longer over a step than the host."""
    Samples.ready = lambda _: False


def ahead(engine):
    """Each step is queued before the last one's drafts are counted."""
    let_shift(engine.runner.attention)
    if isinstance(engine.drafter, ModelDrafter):
        let_shift(engine.drafter.runner.attention)
    engine.runs_ahead, engine.eager_waits = hasattr(engine.runner.attention, "shifts"), False
    never_ready(engine)


def padded(engine, **changes):
    shares = [[-(-tokens // engine.runner.tp_group.size) for tokens in sizes] for sizes in ((1, 4, 8), (16, 48))]
    ahead(engine)
    as_on_a_gpu(engine, *shares, **changes)
    engine.verifier.capture_graphs(RunAgain())
    if isinstance(engine.drafter, ModelDrafter):
        engine.drafter.runner.capture_graphs(engine.runner.planner, RunAgain)
