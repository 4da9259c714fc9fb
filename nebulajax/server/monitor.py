"""What operators watch: Prometheus metrics, by vLLM's names where it has them, and a log line."""

import collections
import contextlib
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from nebulajax.engine.stream import Stream
from nebulajax.outputs import Delta
from nebulajax.server.backlog import Backlog
from nebulajax.server.memory import MemoryGauge

Stats = dict[str, Any]

_SECONDS = [float(f"{digit}e{power}") for power in range(-3, 3) for digit in (1, 2, 3, 5, 7.5)]
_SECONDS += [1000]
_LATENCIES = {
    "request_queue_time": "Until a request was admitted.",
    "time_to_first_token": "From a request's arrival to its first token.",
    "inter_token_latency": "Between a request's deliveries, each of one or more tokens.",
    "request_time_per_output_token": "A request's mean, after its first token.",
    "e2e_request_latency": "From a request's arrival to its end.",
}
_COUNTERS = {
    "vllm:prompt_tokens": ("prompt_tokens", "Prompt tokens admitted."),
    "vllm:generation_tokens": ("generated_tokens", "Tokens generated."),
    "vllm:prefix_cache_queries": ("prompt_tokens", "Prompt tokens admitted."),
    "vllm:prefix_cache_hits": ("cached_tokens", "Prompt tokens that the prefix cache supplied."),
    "vllm:num_preemptions": ("preemptions", "Requests that gave up their host pages."),
    "vllm:spec_decode_num_draft_tokens": ("proposed_tokens", "Proposals verified."),
    "vllm:spec_decode_num_accepted_tokens": ("accepted_tokens", "Proposals accepted."),
    "nebulajax:prefilled_tokens": ("prefilled_tokens", "Prompt tokens computed, chunk by chunk."),
    "nebulajax:rounds": ("rounds", "Times that a request was verified."),
    "nebulajax:migrations": ("migrations", "Jobs that ran a request on another worker."),
    "nebulajax:engine_busy_seconds": ("engine_busy_s", "CPU time of the scheduling thread."),
    "nebulajax:worker_restarts": ("restarts", "Workers started again."),
    "nebulajax:kv_network_bytes": ("network_bytes", "KV copied between hosts."),
    "nebulajax:kv_restored_bytes": ("h2d_bytes", "KV copied from the host store."),
    "nebulajax:kv_written_back_bytes": ("d2h_bytes", "KV copied to the host store."),
}


class Monitor(Collector):
    def __init__(self, model: str, stats: Callable[[], Stats], backlog: Backlog) -> None:
        self._model = model
        self._stats = stats
        self.backlog = backlog
        self._memory = MemoryGauge()
        self._statuses = collections.Counter[int]()
        self._logged_statuses = collections.Counter[int]()
        self.registry = prometheus_client.CollectorRegistry()
        self.registry.register(self)
        prometheus_client.ProcessCollector(registry=self.registry)
        self._latencies = {
            name: prometheus_client.Histogram(
                f"vllm:{name}_seconds",
                text,
                ["model_name"],
                registry=self.registry,
                buckets=_SECONDS,
            ).labels(model)
            for name, text in _LATENCIES.items()
        }
        self._finished = prometheus_client.Counter(
            "vllm:request_success",
            "Outputs that ended, by reason.",
            ["model_name", "finished_reason"],
            registry=self.registry,
        )
        self._logged = stats()
        self._logged_s = time.monotonic()

    def count_status(self, status: int) -> None:
        self._statuses[status] += 1

    async def watch(self, stream: Stream, n: int, arrival_s: float) -> AsyncGenerator[Delta, None]:
        """Yields the stream's deltas."""
        latencies = self._latencies
        unfinished = n * len(stream.prompt_token_ids)
        seen: dict[tuple[int, int], tuple[float, float, int]] = {}  # First, last and later tokens.
        try:
            async with contextlib.aclosing(stream.__aiter__()) as deltas:
                async for delta in deltas:
                    now = time.monotonic()
                    key = (delta.prompt_index, delta.index)
                    first, last, later = seen.get(key, (now, None, 0))
                    if last is None:  # One that ends with no token has done nothing but wait.
                        waited_s = delta.queued_s if delta.token_ids else now - arrival_s
                        latencies["request_queue_time"].observe(waited_s)
                        self.backlog.usual_wait_s = waited_s
                    if delta.token_ids and last is None:
                        latencies["time_to_first_token"].observe(now - arrival_s)
                    elif delta.token_ids and last:
                        later += len(delta.token_ids)
                        latencies["inter_token_latency"].observe(now - last)
                    seen[key] = (first, now, later)
                    if delta.finish_reason:
                        unfinished -= 1
                        self._finished.labels(self._model, delta.finish_reason).inc()
                        latencies["e2e_request_latency"].observe(now - arrival_s)
                        if later:
                            latencies["request_time_per_output_token"].observe(
                                (now - first) / later
                            )
                    yield delta
        finally:
            self._finished.labels(self._model, "abort").inc(unfinished)

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        family = self._family
        counter = CounterMetricFamily
        gauge = GaugeMetricFamily
        yield family(counter, "nebulajax:requests_refused", "With 429.", self.backlog.refused)
        statuses = [((status,), count) for status, count in self._statuses.copy().items()]
        yield family(counter, "nebulajax:http_responses", "By status.", statuses, "status")
        yield family(gauge, "nebulajax:memory_bytes", "Workers included.", self._memory.read())
        for kind, key, text in [
            (counter, "jobs", "Images or texts encoded."),
            (counter, "tokens", "Their tokens."),
            (counter, "restarts", "Times that its process died."),
            (gauge, "waiting_tokens", "In jobs that have yet to begin."),
        ]:
            values = [((encoder["name"],), encoder[key]) for encoder in stats["encoders"]]
            yield family(kind, f"nebulajax:encoder_{key}", text, values, "encoder")
        if "workers" in stats:
            yield from self._of_generating(stats)

    def _family(self, kind: Any, name: str, text: str, values: Any, *labels: str) -> Metric:
        metric = kind(name, text, labels=["model_name", *labels])
        for own, value in values if labels else [((), values)]:
            metric.add_metric([self._model, *map(str, own)], value)
        return metric

    def _of_generating(self, stats: Stats) -> Iterator[Metric]:
        workers = stats["workers"]
        queued = stats["queued_requests"]
        family = self._family
        counter = CounterMetricFamily
        gauge = GaugeMetricFamily
        for name, (key, text) in _COUNTERS.items():
            yield family(counter, name, text, stats[key])
        running = stats["active_requests"] - queued
        drafts = stats["proposed_by_position"][0]
        yield family(counter, "vllm:spec_decode_num_drafts", "Rounds with proposals.", drafts)
        yield family(gauge, "vllm:num_requests_running", "Admitted requests.", max(running, 0))
        yield family(gauge, "vllm:num_requests_waiting", "Requests that await admission.", queued)
        yield family(
            gauge, "vllm:kv_cache_usage_perc", "Of the host store.", stats["host_kv_usage"]
        )
        for name, key in [
            ("vllm:spec_decode_num_accepted_tokens_per_pos", "accepted_by_position"),
            ("nebulajax:proposed_tokens_per_pos", "proposed_by_position"),
        ]:
            places = [((place,), count) for place, count in enumerate(stats[key])]
            yield family(counter, name, "By place in a round.", places, "position")
        for kind, name, text, values in [
            (counter, "busy_seconds", "Time in jobs.", [each["busy_s"] for each in workers]),
            (gauge, "kv_usage", "Of its device's cache.", [each["kv_usage"] for each in workers]),
            (gauge, "ready", "1 if it serves.", [each["state"] == "ready" for each in workers]),
        ]:
            labelled = [((w["index"], w["role"]), v) for w, v in zip(workers, values, strict=True)]
            yield family(kind, f"nebulajax:worker_{name}", text, labelled, "worker", "role")

    def log_line(self) -> str | None:
        """About the time since the last call. None if nothing happened."""
        before = self._logged
        since_s = self._logged_s
        after = self._stats()
        self._logged_s = time.monotonic()
        self._logged = after
        seconds = self._logged_s - since_s

        def gain(name: str) -> float:
            return after[name] - before[name]

        statuses = self._statuses - self._logged_statuses
        self._logged_statuses = self._statuses.copy()
        refusals = [f"{statuses[status]} with {status}" for status in statuses if status >= 400]
        if "workers" not in after:
            return f"refused {', '.join(refusals)}" if refusals else None
        if not (gain("generated_tokens") or after["active_requests"] or refusals):
            return None
        busy: dict[str, list[float]] = {}
        earlier = {worker["index"]: worker["busy_s"] for worker in before["workers"]}
        for worker in after["workers"]:
            busy_s = worker["busy_s"] - earlier.get(worker["index"], 0)
            busy.setdefault(worker["role"], []).append(busy_s / seconds)
        queued = after["queued_requests"]
        proposed = gain("proposed_tokens")
        parts = [
            f"{max(after['active_requests'] - queued, 0)} running, {queued} queued",
            f"{gain('generated_tokens') / seconds:.1f} tokens/s out, "
            f"{gain('prefilled_tokens') / seconds:.1f} in",
            f"{gain('accepted_tokens') / proposed:.0%} accepted" if proposed else "no proposals",
            ", ".join(f"{role} {sum(own) / len(own):.0%} busy" for role, own in busy.items()),
            f"host KV {after['host_kv_usage']:.1%} used, "
            f"{(gain('h2d_bytes') + gain('d2h_bytes')) / seconds / 1e6:.1f} MB/s moved",
        ]
        if refusals:
            parts.append(f"refused {', '.join(refusals)}")
        return " | ".join(parts)
