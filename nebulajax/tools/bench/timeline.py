"""A trace for people to look at: in Perfetto, or as a picture."""

import json
from collections.abc import Iterator
from pathlib import Path

from matplotlib.figure import Figure

from nebulajax.sched.interface import JobRecord
from nebulajax.sim.figures import Trace

FILE_VERSION = 1

_COLOURS = {
    "prefill": "#999999",
    "draft": "#e69f00",
    "verify": "#0072b2",
    "restore": "#009e73",
    "write-back": "#cc79a7",
}


def _spans(job: JobRecord) -> Iterator[tuple[str, int, int]]:
    stamps = job.stamps
    yield job.workload.job.value, stamps.started_ns, stamps.finished_ns
    if job.restored_bytes:
        yield "restore", stamps.prepared_ns, stamps.restored_ns
    if job.written_bytes:
        yield "write-back", stamps.finished_ns, stamps.retired_ns


def write_perfetto(trace: Trace, path: Path) -> None:
    """Chrome's trace format, which ui.perfetto.dev opens. Each worker has three tracks."""
    origin = trace.requests[0].arrival_ns
    tracks = ("jobs", "restore", "write-back")
    events = [
        {"ph": "M", "name": "thread_name", "pid": worker, "tid": tid, "args": {"name": track}}
        for worker in sorted({job.worker for job in trace.jobs})
        for tid, track in enumerate(tracks)
    ]
    events += [
        {
            "ph": "X",
            "name": name,
            "pid": job.worker,
            "tid": tracks.index(name) if name in tracks else 0,
            "ts": (start - origin) / 1e3,
            "dur": (end - start) / 1e3,
            "args": {"role": job.role, "rows": job.rows, "restored_bytes": job.restored_bytes},
        }
        for job in trace.jobs
        for name, start, end in _spans(job)
    ]
    path.write_text(json.dumps({"version": FILE_VERSION, "traceEvents": events}))


def draw_timeline(trace: Trace, path: Path, start_ns: int, end_ns: int) -> None:
    """The middle of the window: about 30 jobs of each worker, with transfers beneath them."""
    origin = trace.requests[0].arrival_ns
    workers = sorted({job.worker for job in trace.jobs})
    jobs = [job for job in trace.jobs if start_ns < job.stamps.finished_ns <= end_ns]
    first = max(len(jobs) // 2 - 15 * len(workers), 0)
    figure = Figure(figsize=(11, min(1.2 + 0.5 * len(workers), 40)), layout="constrained")
    axes = figure.subplots()
    legend = {}
    for job in jobs[first : first + 30 * len(workers)]:
        for name, start, end in _spans(job):
            band = {"restore": (0.22, 0.12), "write-back": (0.36, 0.12)}.get(name, (-0.4, 0.6))
            legend[name] = axes.broken_barh(
                [((start - origin) / 1e9, (end - start) / 1e9)],
                (job.worker + band[0], band[1]),
                facecolor=_COLOURS[name],
                edgecolor="white" if band[0] < 0 else "none",
            )
    axes.set(xlabel="seconds", ylabel="worker", yticks=workers)
    axes.invert_yaxis()
    figure.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=5)
    figure.savefig(path)
