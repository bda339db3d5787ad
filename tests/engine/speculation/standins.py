"""Drafters whose luck a test decides, and the padded path for a draft model."""

from moray.engine.speculation.model_drafter import ModelDrafter
from tests.checkpoints import VOCAB
from tests.engine.standins import RunAgain, as_on_a_gpu


class Prophet:
    """It knows each seed's tokens, and tells them wrongly where `lies(position)`. A draft model's passes still run."""

    def __init__(self, drafter, texts, lies):
        self.drafter, self.texts, self.lies = getattr(drafter, "drafter", drafter), texts, lies
        self.plan, self.follow = self.drafter.plan, self.drafter.follow

    def offer(self, chunk, most):
        offered = self.drafter.offer(chunk, most)
        return offered if isinstance(self.drafter, ModelDrafter) else most

    def draft(self, chunks):
        self.drafter.draft(chunks)
        drafts = {}
        for sequence, start, end, _ in chunks:
            text = self.texts[sequence.request.seed] + [0] * end
            drafts[sequence] = [(text[at] + self.lies(at)) % VOCAB for at in range(start + 1, end)]
        return drafts


def padded(engine, **changes):
    shares = [[-(-tokens // engine.runner.tp_group.size) for tokens in sizes] for sizes in ((1, 4, 8), (16, 48))]
    as_on_a_gpu(engine, *shares, **changes)
    if isinstance(engine.drafter, ModelDrafter):
        engine.drafter.runner.capture_graphs(engine.runner.planner, RunAgain)
