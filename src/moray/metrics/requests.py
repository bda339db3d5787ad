"""What the ingress replicas measure. Each sends its tally on and starts afresh, and the controller adds them up."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric

LABELS = ["model_name", "engine"]
REASONS = ("stop", "length", "abort", "error")
SECONDS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640)
INTER_TOKEN_SECONDS = (
    0.001,
    0.0025,
    0.005,
    0.0075,
    0.01,
    0.015,
    0.025,
    0.05,
    0.075,
    0.1,
    0.15,
    0.2,
    0.3,
    0.5,
    1,
    2.5,
    5,
    10,
    80,
)
REQUEST_SECONDS = (0.1, 0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
TOKENS = tuple(step * 10**power for power in range(6) for step in (1, 2, 5))

COUNTERS = {
    "prompt_tokens": "Prompt tokens of the sequences that have begun.",
    "generation_tokens": "Tokens generated.",
    "prefix_cache_queries": "Prompt tokens looked up in the prefix cache.",
    "prefix_cache_hits": "Prompt tokens found in the prefix cache.",
}
HISTOGRAMS: dict[str, tuple[tuple[float, ...], str]] = {
    "time_to_first_token_seconds": (SECONDS, "From a request's arrival to its first token."),
    "inter_token_latency_seconds": (INTER_TOKEN_SECONDS, "From one token's arrival at the ingress to the next one's."),
    "e2e_request_latency_seconds": (REQUEST_SECONDS, "From a request's arrival to its last token."),
    "request_queue_time_seconds": (SECONDS, "How long a request waited on its rank before it first ran."),
    "request_prompt_tokens": (TOKENS, "The prompt lengths of finished requests."),
    "request_generation_tokens": (TOKENS, "The output lengths of finished requests."),
}


class Histogram:
    """Takes no lock, unlike the client library's, which matters once for every token."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds, self.counts, self.total = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


@dataclass
class Tally:
    """Of one data-parallel rank."""

    counts: Counter[str] = field(default_factory=Counter)
    """By the names in COUNTERS and REASONS, and `moved`."""
    histograms: dict[str, Histogram] = field(
        default_factory=lambda: {name: Histogram(bounds) for name, (bounds, _) in HISTOGRAMS.items()}
    )

    def begin(self, prompt: int, cached: int | None, queued: float, elapsed: float) -> None:
        """At a sequence's first output. `cached` is None without a prefix cache."""
        self.counts["prompt_tokens"] += prompt
        if cached is not None:
            self.counts.update(prefix_cache_queries=prompt, prefix_cache_hits=cached)
        self.histograms["request_queue_time_seconds"].observe(queued)
        self.histograms["time_to_first_token_seconds"].observe(elapsed)

    def finish(self, reason: str, prompt: int, output: int, elapsed: float) -> None:
        self.counts[reason] += 1
        if reason in ("stop", "length"):
            self.histograms["e2e_request_latency_seconds"].observe(elapsed)
            self.histograms["request_prompt_tokens"].observe(prompt)
            self.histograms["request_generation_tokens"].observe(output)

    def add(self, other: "Tally") -> None:
        self.counts.update(other.counts)
        for name, theirs in other.histograms.items():
            ours = self.histograms[name]
            ours.counts = [a + b for a, b in zip(ours.counts, theirs.counts, strict=True)]
            ours.total += theirs.total


class RequestMetrics:
    def __init__(self, prefix: str, model_name: str) -> None:
        self._prefix, self._model_name = prefix, model_name
        self._tallies: defaultdict[int, Tally] = defaultdict(Tally)

    def add(self, tallies: dict[int, Tally]) -> None:
        for engine, tally in tallies.items():
            self._tallies[engine].add(tally)

    def families(self, engines: int) -> Iterator[Metric]:
        """Every series exists from the start, or else `rate` would miss its first rise."""
        rows = [([self._model_name, str(e)], self._tallies[e]) for e in sorted({*range(engines), *self._tallies})]
        for name, text in COUNTERS.items():
            counter = CounterMetricFamily(self._prefix + name, text, labels=LABELS)
            for labels, tally in rows:
                counter.add_metric(labels, tally.counts[name])
            yield counter
        ended = CounterMetricFamily(
            f"{self._prefix}request_success", "Sequences that have ended.", labels=[*LABELS, "finished_reason"]
        )
        moved = CounterMetricFamily("moray_requests_moved", "Sequences taken from a lost rank.", labels=LABELS)
        for labels, tally in rows:
            moved.add_metric(labels, tally.counts["moved"])
            for reason in REASONS:
                ended.add_metric([*labels, reason], tally.counts[reason])
        yield from (ended, moved)
        for name, (bounds, text) in HISTOGRAMS.items():
            histogram = HistogramMetricFamily(self._prefix + name, text, labels=LABELS)
            edges = [*(str(float(bound)) for bound in bounds), "+Inf"]
            for labels, tally in rows:
                seen = tally.histograms[name]
                histogram.add_metric(labels, list(zip(edges, accumulate(seen.counts), strict=True)), seen.total)
            yield histogram
