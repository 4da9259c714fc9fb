"""Predicts job and transfer times from a profile table, corrected by the times observed."""

from nebulajax.profile import ModelProfile, Workload
from nebulajax.protocol import Copied, Job

_SMOOTHING = 0.25  # The weight of the newest observation.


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
    """One model's costs on one worker."""

    def __init__(self, profile: ModelProfile) -> None:
        self._profile = profile
        self.restore = Link(profile, profile.restore_gb_per_s)
        self.write_back = Link(profile, profile.write_back_gb_per_s)
        # Observed over profiled time, for each job and octave of size. The latest covers the rest.
        self._ratios: dict[tuple[Job, int], float] = {}
        self._latest_ratio = 1.0

    def job_ns(self, workload: Workload) -> int:
        """The paper's phi, in Eq. 4."""
        ratio = self._ratios.get(_kind(workload), self._latest_ratio)
        return round(self._profile.job_ns(workload) * ratio)

    def observe(self, workload: Workload, elapsed_ns: int) -> None:
        if profiled_ns := self._profile.job_ns(workload):
            seen = elapsed_ns / profiled_ns
            ratio = self._ratios.get(_kind(workload), seen)
            self._latest_ratio = self._ratios[_kind(workload)] = ratio + _SMOOTHING * (seen - ratio)


def _kind(workload: Workload) -> tuple[Job, int]:
    return workload.job, workload.tokens.bit_length()
