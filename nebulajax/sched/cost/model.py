"""Predicts job and transfer times from a profile table, corrected by the times observed."""

import math

from nebulajax.protocol.messages import Copied, Workload
from nebulajax.sched.cost.profile import ModelProfile

_SMOOTHING = 0.25  # The weight of the newest observation.
_MOST_SURPRISE = 0.5  # As a logarithm, so that one stalled job changes little.
_MOST_PREDICTIONS = 256


class Link:
    """Eq. 9, for one direction: KV tokens times their size, over the effective bandwidth."""

    def __init__(self, profile: ModelProfile, bytes_per_ns: float) -> None:
        self.latency_ns = round(profile.copy_latency_ms * 1e6)
        self.token_ns = profile.kv_token_bytes / bytes_per_ns
        self._token_bytes = profile.kv_token_bytes
        # Averaged apart, so that small copies, which are mostly latency, count for little.
        self._tokens, self._ns = 1.0, self.token_ns

    def time_ns(self, tokens: int) -> int:
        return self.latency_ns + round(tokens * self.token_ns) if tokens else 0

    def observe(self, copied: Copied) -> None:
        if copied.nbytes:
            self._tokens += _SMOOTHING * (copied.nbytes / self._token_bytes - self._tokens)
            self._ns += _SMOOTHING * (max(copied.busy_ns - self.latency_ns, 0) - self._ns)
            self.token_ns = self._ns / self._tokens


class CostModel:
    """One model's costs on one worker.

    A small job is bound by memory and a large one by arithmetic, and a table may be wrong about
    either. So each has its own correction, and a job teaches whichever it depends on. That also
    moves the knee between them, which is what decides the best depth.
    """

    def __init__(self, profile: ModelProfile) -> None:
        self._profile = profile
        self.restore = Link(profile, profile.restore_gb_per_s)
        self.write_back = Link(profile, profile.write_back_gb_per_s)
        self._memory_ratio = self._arithmetic_ratio = 1.0  # Observed over profiled time.
        self._observations = 0
        self._predictions: dict[Workload, int] = {}  # Since the last observation.

    def job_ns(self, workload: Workload) -> int:
        """The paper's phi, in Eq. 4."""
        job_ns = self._predictions.get(workload)
        if job_ns is None:
            stretch = self._arithmetic_ratio / self._memory_ratio
            job_ns = round(self._profile.job_ns(workload, stretch) * self._memory_ratio)
            if len(self._predictions) < _MOST_PREDICTIONS:
                self._predictions[workload] = job_ns
        return job_ns

    def bends(self) -> list[int]:
        """Sizes of a verify job, in tokens, between which its time is linear."""
        stretch = self._arithmetic_ratio / self._memory_ratio
        points = [point.tokens / stretch for point in self._profile.decode]
        return [max(size, 1) for point in points for size in (math.floor(point), math.ceil(point))]

    def observe(self, workload: Workload, elapsed_ns: int) -> None:
        predicted_ns = self.job_ns(workload)
        if predicted_ns <= 0 or elapsed_ns <= 0:
            return
        error = math.log(elapsed_ns / predicted_ns)
        self._observations += 1
        if self._observations == 1:
            self._memory_ratio = math.exp(error)
            self._arithmetic_ratio = math.exp(error)
        else:
            larger = Workload(workload.job, 2 * workload.tokens, workload.passes, workload.context)
            arithmetic = min(max(math.log2(self.job_ns(larger) / predicted_ns), 0), 1)
            step = _SMOOTHING * min(max(error, -_MOST_SURPRISE), _MOST_SURPRISE)
            self._memory_ratio *= math.exp(step * (1 - arithmetic))
            self._arithmetic_ratio *= math.exp(step * arithmetic)
        self._predictions.clear()
