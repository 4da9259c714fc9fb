"""Gathers what `LLM.stats` and the server's `/stats` report."""

import dataclasses
import time
from collections.abc import Iterable
from typing import Any

from nebulajax.config import Config
from nebulajax.engine.supervised_worker import SupervisedWorker
from nebulajax.engine.supervisor import Supervisor
from nebulajax.kv.pages import PageAllocator
from nebulajax.kv.prefixes import SharedPages
from nebulajax.sched.scheduler import Scheduler
from nebulajax.sched.speculation.advice import advise


def collect_stats(
    scheduler: Scheduler, supervisor: Supervisor, config: Config, *, unfinished: int, busy_s: float
) -> dict[str, Any]:
    """`unfinished` counts the requests, and `busy_s` is the engine's thread's time."""
    workers = supervisor.workers.values()
    host_pools = [store.pages for store in scheduler.fleet.stores.values()]
    return {
        **dataclasses.asdict(scheduler.counters),
        "active_requests": unfinished,
        "queued_requests": len(scheduler.admission.queued),
        "host_pages_in_use": sum(pool.capacity - pool.free for pool in host_pools),
        "host_kv_usage": _highest_usage(host_pools),
        "compiles_after_warmup": sum(worker.compiles_after_warmup for worker in workers),
        "restarts": supervisor.restarts,
        "engine_busy_s": busy_s,
        "workers": [_worker_stats(worker, scheduler, supervisor) for worker in workers],
        "advice": advise(scheduler.speculation, unfinished, config.target_devices),
    }


def _worker_stats(
    worker: SupervisedWorker, scheduler: Scheduler, supervisor: Supervisor
) -> dict[str, Any]:
    busy_s = 0.0
    kv_usage = 0.0
    if worker.index < len(scheduler.workers):  # It learns of a new worker once that is ready.
        scheduled = scheduler.workers[worker.index]
        busy_s = worker.busy.read(scheduled.busy_ns / 1e9, time.monotonic())
        kv_usage = _highest_usage(lane.page_pool.pages for lane in scheduled.lanes.values())
    launched = worker.launched
    # A dead worker's pid may be another process's by now.
    is_running = worker.index in supervisor.channels
    return {
        "index": worker.index,
        "role": worker.role,
        "host": launched.address if launched else None,
        "pid": launched.pid if launched and is_running else None,
        "state": worker.state,
        "restarts": worker.restarts,
        "busy_s": busy_s,
        "kv_usage": kv_usage,
    }


def _highest_usage(pools: Iterable[SharedPages | PageAllocator]) -> float:
    return max((1 - pool.free / pool.capacity for pool in pools), default=0)
