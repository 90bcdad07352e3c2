"""Prometheus metrics: the server's own counts, and each loaded engine's `stats()`."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from llamakv.core.results import Result
from llamakv.server.pool import ModelPool

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_Family = type[CounterMetricFamily] | type[GaugeMetricFamily]
_ENGINE: dict[str, tuple[_Family, str]] = {
    "running": (GaugeMetricFamily, "Requests that are being computed."),
    "queued": (GaugeMetricFamily, "Requests that wait."),
    "used_cells": (GaugeMetricFamily, "KV cells in use."),
    "n_ctx": (GaugeMetricFamily, "KV cells in all."),
    "prompt_tokens": (CounterMetricFamily, "Tokens in prompts."),
    "cached_tokens": (CounterMetricFamily, "Prompt tokens that were not computed."),
    "completion_tokens": (CounterMetricFamily, "Generated tokens."),
    "drafted_tokens": (CounterMetricFamily, "Speculated tokens."),
    "accepted_tokens": (CounterMetricFamily, "Speculated tokens that were right."),
    "busy_seconds": (CounterMetricFamily, "Time that the worker was not idle."),
}
_TIER: dict[str, tuple[_Family, str]] = {
    "hits": (CounterMetricFamily, "Requests that took tokens from the tier."),
    "tokens_saved": (CounterMetricFamily, "Tokens that the tier served."),
    "faults": (CounterMetricFamily, "Failed calls and damaged chunks."),
    "bytes": (GaugeMetricFamily, "What the tier holds."),
}


class Metrics(Collector):
    """An app's Prometheus metrics.

    Has a registry of its own, so that several apps can live in one process.
    """

    def __init__(self, pool: ModelPool) -> None:
        self._pool = pool
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self.requests = Counter(
            "llamakv_http_requests",
            "Finished HTTP requests. The status is 499 if the client left.",
            ["route", "status"],
            registry=self._registry,
        )
        self._first_token = self._histogram("first_token", "Time to a reply's first token.")
        self._reply = self._histogram("reply", "Time to a reply's end.")

    def observe(self, model: str, result: Result) -> None:
        self._reply.labels(model).observe(result.timings.total)
        if result.timings.first_token is not None:
            self._first_token.labels(model).observe(result.timings.first_token)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        stats = {name: each.stats() for name, each in self._pool.engines().items() if each.health()}
        loaded = GaugeMetricFamily("llamakv_model_loaded", "1 if it is ready.", labels=["model"])
        for model in self._pool.served:
            loaded.add_metric([model], model in stats)
        yield loaded
        for name, (kind, meaning) in _ENGINE.items():
            family = kind(f"llamakv_{name}", meaning, labels=["model"])
            for model, totals in stats.items():
                family.add_metric([model], getattr(totals, name))
            yield family
        for name, (kind, meaning) in _TIER.items():
            family = kind(f"llamakv_tier_{name}", meaning, labels=["model", "tier"])
            for model, totals in stats.items():
                for tier, counts in totals.tiers.items():
                    family.add_metric([model, tier], getattr(counts, name))
            yield family

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(
            f"llamakv_{name}_seconds", meaning, ["model"], buckets=_SECONDS, registry=self._registry
        )
