"""Predicts job and transfer times from a profile table, corrected by the times observed."""

import bisect
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from nebulajax.protocol import Copied, Job, RowInput

_SMOOTHING = 0.25  # The weight of the newest observation.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Profile:
    """One model on one kind of device."""

    pass_ns: tuple[tuple[int, int], ...]  # (tokens, time) of one forward pass, two or more.
    context_token_ns: float  # Added to a pass for each token of KV that it reads.
    kv_token_bytes: int
    link_bytes_per_ns: float
    link_latency_ns: int


class Workload(NamedTuple):
    """The paper's z: what a job's time depends on."""

    job: Job
    tokens: int  # In one pass.
    passes: int
    context: int

    @classmethod
    def of(cls, job: Job, rows: Sequence[RowInput]) -> "Workload":
        context = sum(row.start for row in rows)
        if job is Job.DRAFT:
            depths = [row.samples for row in rows if row.tokens]
            return cls(job, len(depths), max(depths, default=0), context)
        tokens = sum(len(row.tokens) for row in rows)
        return cls(job, tokens, min(tokens, 1), context)


class Link:
    """Eq. 9, for one direction: KV tokens times their size, over the effective bandwidth."""

    def __init__(self, profile: Profile) -> None:
        self._latency_ns = profile.link_latency_ns
        self._token_bytes = profile.kv_token_bytes
        # Averaged apart, so that small copies, which are mostly latency, count for little.
        self._bytes = float(profile.kv_token_bytes)
        self._ns = self._bytes / profile.link_bytes_per_ns

    def time_ns(self, tokens: int) -> int:
        if not tokens:
            return 0
        return self._latency_ns + int(tokens * self._token_bytes * self._ns / self._bytes)

    def observe(self, copied: Copied) -> None:
        if copied.nbytes:
            self._bytes += _SMOOTHING * (copied.nbytes - self._bytes)
            self._ns += _SMOOTHING * (max(copied.busy_ns - self._latency_ns, 0) - self._ns)


class CostModel:
    """One worker's costs."""

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self.restore, self.write_back = Link(profile), Link(profile)
        # Observed over profiled time, for each job and octave of size. The latest covers the rest.
        self._ratios: dict[tuple[Job, int], float] = {}
        self._latest_ratio = 1.0

    def job_ns(self, workload: Workload) -> int:
        """The paper's phi, in Eq. 4."""
        ratio = self._ratios.get(_kind(workload), self._latest_ratio)
        return int(self._profiled_ns(workload) * ratio)

    def observe(self, workload: Workload, elapsed_ns: int) -> None:
        if workload.passes:
            seen = elapsed_ns / self._profiled_ns(workload)
            ratio = self._ratios.get(_kind(workload), seen)
            self._latest_ratio = self._ratios[_kind(workload)] = ratio + _SMOOTHING * (seen - ratio)

    def _profiled_ns(self, workload: Workload) -> float:
        table = self._profile.pass_ns
        right = min(max(bisect.bisect_left(table, (workload.tokens, 0)), 1), len(table) - 1)
        (tokens_a, ns_a), (tokens_b, ns_b) = table[right - 1], table[right]
        one_pass = ns_a + (ns_b - ns_a) * max(workload.tokens - tokens_a, 0) / (tokens_b - tokens_a)
        return workload.passes * (one_pass + workload.context * self._profile.context_token_ns)


def _kind(workload: Workload) -> tuple[Job, int]:
    return workload.job, workload.tokens.bit_length()
