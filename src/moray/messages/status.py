"""What the ranks and the controller say about themselves."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moray.messages.requests import Output

State = Literal["loading", "serving", "recovering", "failed", "stopped"]
AGE_BOUNDS = (0.01, 0.1, 1, 5, 10, 30, 60, 120, 300, 600, 1800, 3600)


class Load(NamedTuple):
    running: int
    waiting: int
    kv_usage: float
    """The share of pages that requests hold, from 0 to 1."""


class AgeHistogram(NamedTuple):
    counts: tuple[int, ...] = (0,) * (len(AGE_BOUNDS) + 1)
    seconds: float = 0.0

    def plus(self, age: float) -> "AgeHistogram":
        counts = list(self.counts)
        counts[bisect_left(AGE_BOUNDS, age)] += 1
        return AgeHistogram(tuple(counts), self.seconds + age)


class PageAges(NamedTuple):
    """Of a sample of the KV cache's pages. A page is used when a sequence fills it, or starts from it."""

    lifetime: AgeHistogram = AgeHistogram()
    idle_before_evict: AgeHistogram = AgeHistogram()
    reuse_gap: AgeHistogram = AgeHistogram()


class Totals(NamedTuple):
    """Since the rank started."""

    preemptions: int = 0
    steps: int = 0
    """Those in which some rank of the group had tokens."""
    step_seconds: float = 0.0
    peer_wait_seconds: float = 0.0
    """Spent waiting for the other ranks to agree a step. The straggler is the rank that waits least."""
    all2all_seconds: float = 0.0
    page_ages: PageAges = PageAges()
    graph_steps: int = 0
    """Those of `steps` that replayed a CUDA graph, or one for each stretch between their all2alls."""
    drafts: int = 0
    """The times that a sequence had drafts in a step."""
    draft_tokens: int = 0
    accepted_by_position: tuple[int, ...] = ()
    """Empty without speculation."""


class Report(NamedTuple):
    """A rank's answer to a poll: every output for that client since its last poll, in order."""

    outputs: list[Output]
    load: Load
    dropped: Sequence[str] = ()
    """Requests that the rank has let go of after these outputs. They are sound, and can be submitted again."""
    interrupted: Sequence[str] = ()
    """Requests that were running when the rank's group broke. The rank keeps them."""
    ending: bool = False
    """The rank is about to be ended for a peer's loss. No request was in the failed step but the `interrupted`."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Ray pickles plain tuples nine times as fast as named ones, and the engine waits for the GIL meanwhile."""
        return _report, (list(map(tuple, self.outputs)), *self[1:])


def _report(outputs: list[tuple[Any, ...]], *rest: Any) -> Report:
    return Report(list(map(Output._make, outputs)), *rest)


@dataclass(frozen=True)
class ModelInfo:
    model_type: str
    """As in config.json."""
    vocab_size: int
    max_model_len: int
    """Any request of at most this many tokens, prompt and output together, fits on any rank."""
    eos_ids: frozenset[int]


class RankInfo(NamedTuple):
    """What a rank knows once it has started."""

    model: ModelInfo
    placement: NDArray[np.int64]
    summary: dict[str, Any]
    """The back ends and sizes that it chose, for /moray/status."""


def describe_backends(summary: Mapping[str, Any]) -> str:
    """For the log, from a `RankInfo.summary` or a group's status."""
    return (
        "transport {transport}, carrying {dispatch_format}; {experts} experts on {expert_kernels} kernels, "
        "{weight_format} x {activation_format}; {attention} attention"
    ).format(**summary)


def describe_passed_over(passed_over: Mapping[str, str]) -> list[str]:
    """A line for each reason."""
    names = defaultdict(list)
    for name, reason in passed_over.items():
        names[reason].append(name)
    return [f"passes over {' and '.join(same)}: {reason}" for reason, same in names.items()]


class Heartbeat(NamedTuple):
    """What a rank is doing."""

    phase: str
    seconds: float
    """Spent in this phase so far."""
    step: int = 0
    done: float = 0.0
    """How much of a start-up phase is done, from 0 to 1."""
    load: Load = Load(0, 0, 0.0)
    totals: Totals = Totals()
    stepping: bool = False
    """It is in the step loop, where the step deadline holds."""


Cause = Literal["died", "out_of_memory", "failed", "model_changed", "frozen", "stuck"]


class Fault(NamedTuple):
    """Why a rank was given up, and what it was last known to be doing."""

    rank: int
    cause: Cause
    step: int
    phase: str


@dataclass(frozen=True)
class Topology:
    """The ranks that take requests now. Each change has a higher version."""

    version: int
    state: State
    """`serving` while any group serves."""
    ranks: dict[int, Any]
    """Ray handles of the rank actors that hold requests, by data-parallel rank."""
    model: ModelInfo | None
    """Known from the first time that a group serves."""
    error: str | None = None
    """Why the state is `failed`, or which changed file of the model keeps lost ranks from being replaced."""
    paused: frozenset[int] = frozenset()
    """Those of `ranks` whose group has lost a rank. They keep their requests, and go on when it has recovered."""
    retiring: frozenset[int] = frozenset()
    """Those of `ranks` whose group is about to be removed. They finish their requests, and get no new ones."""
    generations: Mapping[int, str] = field(default_factory=dict)
    """By rank, the name of the generation of its group that serves, or served last. A generation ends only once."""
    cache_tokens: Mapping[int, int] = field(default_factory=dict)
    """By rank, the longest sequence that its KV cache holds now. It may be below `max_model_len` in a short group."""
    size: int = 0
    """The data-parallel size that the deployment is meant to have."""
    group_size: int = 1
    """Data-parallel ranks in each whole group."""
