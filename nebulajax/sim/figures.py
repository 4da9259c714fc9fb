"""The trace of a run, and every figure that is reported from it over a window of time."""

import dataclasses
import itertools
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from nebulajax.errors import ConfigError
from nebulajax.protocol.messages import Job, Role
from nebulajax.sched.cost.profile import Profile
from nebulajax.sched.interface import JobRecord


@dataclasses.dataclass(slots=True)
class RequestRecord:
    arrival_ns: int
    deliveries: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # (time, tokens)
    finished: bool = False


@dataclasses.dataclass
class Trace:
    jobs: list[JobRecord] = dataclasses.field(default_factory=list)
    requests: list[RequestRecord] = dataclasses.field(default_factory=list)


def window_of(trace: Trace, kind: str, outstanding: int) -> tuple[int, int]:
    """The `whole`, `authors` or `closed_loop` window, as `sim.run` describes them."""
    ends = sorted(each.deliveries[-1][0] for each in trace.requests if each.finished)
    start_ns = trace.requests[0].arrival_ns
    end_ns = ends[-1]
    if kind == "authors":
        # Under cohorts, the requests that are still queued do not count.
        firsts = [each.deliveries[0][0] for each in trace.requests if each.deliveries]
        start_ns = max(first for first in firsts if first <= ends[0])
        end_ns = ends[0]
    if kind == "closed_loop":
        start_ns = ends[outstanding - 1]
        end_ns = ends[3 * outstanding - 1]
    if start_ns >= end_ns:
        raise ConfigError(f"The {kind} window is empty for this workload; use window=whole.")
    return start_ns, end_ns


def summarize(
    trace: Trace, start_ns: int, end_ns: int, workers: int, profile: Profile | None = None
) -> dict[str, Any]:
    """The requests' figures, and the workers' if the trace has jobs."""
    figures = _request_figures(trace.requests, start_ns, end_ns)
    if not trace.jobs:
        return figures
    span_ns = end_ns - start_ns
    overlaps = [
        (job, overlap)
        for job in trace.jobs
        if (overlap := _overlap(job.stamps.started_ns, job.stamps.finished_ns, start_ns, end_ns))
    ]
    ended = [job for job in trace.jobs if start_ns < job.stamps.finished_ns <= end_ns]
    outstanding_ns = sum(
        _overlap(each.arrival_ns, _end_of(each, end_ns), start_ns, end_ns)
        for each in trace.requests
    )
    figures |= {
        "rounds_per_s": 1e9 * sum(j.rows for j in ended if j.workload.job is Job.VERIFY) / span_ns,
        "idle_share": idle_share(trace.jobs, start_ns, end_ns, workers),
        "sm_utilization": _sm_utilization(overlaps, profile, workers * span_ns),
        # Eq. H.2. Queued requests count in the denominator.
        "service_fraction": sum(job.rows * ns for job, ns in overlaps) / max(outstanding_ns, 1),
        "h2d_bytes": sum(job.restored_bytes for job in ended),
        "d2h_bytes": sum(job.written_bytes for job in ended),
    }
    for role, stage in ((Role.DRAFT, Job.DRAFT), (Role.TARGET, Job.VERIFY)):
        jobs = [job for job in ended if job.workload.job is stage]
        if jobs:
            busy_ns = sum(ns for job, ns in overlaps if job.role is role)
            devices = len({job.worker for job in trace.jobs if job.role is role})
            busy = {"busy_fraction": busy_ns / (devices * span_ns)}
            figures[role.value] = busy | _stage_figures(jobs, trace.jobs)
    return figures


def idle_share(jobs: Iterable[JobRecord], start_ns: int, end_ns: int, workers: int) -> float:
    """Of the workers' time, in which their devices had nothing to run. Packing counts as idle."""
    busy_ns = sum(
        _overlap(each.finished_ns - each.device_ns, each.finished_ns, start_ns, end_ns)
        for each in (job.stamps for job in jobs)
    )
    return max(1 - busy_ns / (workers * (end_ns - start_ns)), 0)


def _request_figures(
    requests: Sequence[RequestRecord], start_ns: int, end_ns: int
) -> dict[str, Any]:
    tokens = 0
    longest_ns = 0
    first_token_ns = []
    per_token_ns = []
    for request in requests:
        times = [request.arrival_ns, *(time for time, _ in request.deliveries)]
        tokens += sum([count for time, count in request.deliveries if start_ns < time <= end_ns])
        if len(times) > 1 and start_ns < times[1] <= end_ns:
            first_token_ns.append(times[1] - times[0])
        later = sum([count for _, count in request.deliveries[1:]])
        if later and start_ns < _end_of(request, end_ns) <= end_ns:
            per_token_ns.append((times[-1] - times[1]) / later)
        # A wait that is still going on at the end counts too.
        waits = itertools.pairwise(times if request.finished else [*times, end_ns])
        longest_ns = max([longest_ns, *(b - a for a, b in waits if b > start_ns and a < end_ns)])
    return {
        "seconds": (end_ns - start_ns) / 1e9,
        "tokens_per_s": 1e9 * tokens / (end_ns - start_ns),
        "longest_wait_s": longest_ns / 1e9,
        "time_to_first_token_ms": _percentiles(first_token_ns),
        "time_per_token_ms": _percentiles(per_token_ns),
    }


def _stage_figures(jobs: list[JobRecord], all_jobs: list[JobRecord]) -> dict[str, float | None]:
    """The rows of the paper's Table 1, and the exposed wait of Eq. G.1."""
    free_since: dict[int, int] = {}  # A job's id(), to the end of the one before on its worker.
    stage_free_since: dict[int, int] = {}
    last: dict[int, int] = {}
    last_of_role: dict[tuple[int, Role], int] = {}
    for job in sorted(all_jobs, key=lambda job: job.stamps.started_ns):
        free_since[id(job)] = last.get(job.worker, 0)
        if (job.worker, job.role) in last_of_role:
            stage_free_since[id(job)] = last_of_role[job.worker, job.role]
        last[job.worker] = last_of_role[job.worker, job.role] = job.stamps.finished_ns
    return {
        "mean_batch": statistics.fmean(job.rows for job in jobs),
        "mean_job_ms": _mean_ms(job.stamps.finished_ns - job.stamps.started_ns for job in jobs),
        "mean_gap_ms": _mean_ms(
            job.stamps.started_ns - stage_free_since[id(job)]
            for job in jobs
            if id(job) in stage_free_since
        ),
        "exposed_kv_wait_ms": _mean_ms(
            max(job.stamps.restored_ns - max(job.stamps.fed_ns, free_since[id(job)]), 0)
            for job in jobs
        ),
    }


def _sm_utilization(
    overlaps: list[tuple[JobRecord, int]], profile: Profile | None, total_ns: int
) -> float | None:
    """Eq. C.1 and H.1. None unless the profile has the SM activity of every job."""
    weighted = 0.0
    for job, ns in overlaps:
        activity = profile.of(job.role).sm_activity(job.workload) if profile else None
        if activity is None:
            return None
        weighted += activity * ns
    return weighted / total_ns


def _end_of(request: RequestRecord, otherwise_ns: int) -> int:
    return request.deliveries[-1][0] if request.finished else otherwise_ns


def _overlap(from_ns: int, to_ns: int, start_ns: int, end_ns: int) -> int:
    return max(min(to_ns, end_ns) - max(from_ns, start_ns), 0)


def _mean_ms(nanoseconds: Iterable[int]) -> float | None:
    values = list(nanoseconds)
    return statistics.fmean(values) / 1e6 if values else None


def _percentiles(nanoseconds: Sequence[float]) -> dict[str, float] | None:
    if not nanoseconds:
        return None
    return {f"p{rank}": float(np.percentile(nanoseconds, rank)) / 1e6 for rank in (50, 90, 99)}
