"""Prometheus metrics. Those that llama.cpp has keep its names, so that its dashboards work."""

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from jaxllm.engine.occupancy import Stats
from jaxllm.engine.output import Output

_COUNTERS = {
    "prompt_n": ("llamacpp:prompt_tokens", "Prompt tokens evaluated."),
    "prompt_ms": ("llamacpp:prompt_seconds", "Time that requests spent on their prompts."),
    "predicted_n": ("llamacpp:tokens_predicted", "Tokens generated."),
    "predicted_ms": ("llamacpp:tokens_predicted_seconds", "Time that requests spent generating."),
    "cache_n": ("jaxllm:prompt_tokens_cached", "Prompt tokens that were reused."),
}
_GAUGES = {
    "llamacpp:prompt_tokens_seconds": "Prompt tokens a second of the last completion.",
    "llamacpp:predicted_tokens_seconds": "Generated tokens a second of the last completion.",
    "llamacpp:kv_cache_usage_ratio": "The share of cells in use, cached prefixes included.",
    "llamacpp:kv_cache_tokens": "Cells in use, cached prefixes included.",
    "llamacpp:requests_processing": "Completions that are running.",
    "llamacpp:requests_deferred": "Completions that are waiting.",
}


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.steps = Counter("llamacpp:n_decode", "Steps of the engine.", registry=registry)
        self.responses = Counter("jaxllm:responses", "HTTP replies.", ["status"], registry=registry)
        self.first_token = Histogram(
            "jaxllm:first_token_seconds", "From the queue to a first token.", registry=registry
        )
        self._ends = Counter("jaxllm:completions", "Completions.", ["reason"], registry=registry)
        self._counters = {key: Counter(*x, registry=registry) for key, x in _COUNTERS.items()}
        self._gauges = {
            name.partition(":")[2]: Gauge(name, text, registry=registry)
            for name, text in _GAUGES.items()
        }

    def count(self, output: Output) -> None:
        timings = output.completion().timings
        self._ends.labels(output.finish_reason).inc()
        # One that was cut short has not evaluated all of its prompt.
        evaluated = min(output.evaluated, len(output.request.tokens)) - output.cached
        for key, counter in self._counters.items():
            amount = max(evaluated, 0) if key == "prompt_n" else timings[key]
            counter.inc(amount / 1000 if key.endswith("_ms") else amount)
        if output.finish_reason in ("stop", "length", "tool_calls"):
            for phase in ("prompt", "predicted"):
                self._gauges[f"{phase}_tokens_seconds"].set(timings[f"{phase}_per_second"])

    def observe(self, stats: Stats) -> None:
        self._gauges["kv_cache_tokens"].set(stats.used)
        self._gauges["kv_cache_usage_ratio"].set(stats.used / stats.cells)
        self._gauges["requests_processing"].set(stats.running)
        self._gauges["requests_deferred"].set(stats.waiting)

    def text(self) -> bytes:
        return generate_latest(self._registry)
