"""Tries a config on this machine's devices, from the kernels up. One failure stops nothing."""

import contextlib
import datetime
import functools
import importlib.metadata
import json
import platform
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec

from nebulajax.config import Config
from nebulajax.engine.llm import InternalLLM
from nebulajax.errors import EngineError, NebulaError
from nebulajax.hardware.discovery import Machine
from nebulajax.params import SamplingParams
from nebulajax.planning.plan import WorkerPlan, make_plan
from nebulajax.sim.figures import summarize, window_of
from nebulajax.text.progress import progress
from nebulajax.tools.bench.load import EngineSubject, Subject, UrlSubject, run_load
from nebulajax.tools.bench.profiling import measure_in_worker
from nebulajax.tools.bench.prompts import synthetic_prompts
from nebulajax.tools.selftest import exactness
from nebulajax.tools.selftest.page import is_ok
from nebulajax.version import package_version

FILE_VERSION = 1
_KEPT_S = 20  # For each part that is still to come, and for ending the last.
_FEW_REQUESTS = (1, 32)

Facts = dict[str, Any]


def run_selftest(
    config: Config, machine: Machine, requests: int, seconds: float
) -> Iterator[Facts]:
    """Yields the report so far, after each part. Those that tell most come first."""
    end_s = time.monotonic() + seconds
    plan = make_plan(config, machine)
    kinds = {
        (setup.role, setup.card.name): (worker, index)
        for worker in plan.workers
        for index, setup in enumerate(worker.start.setups)
    }

    def on_devices(*names: str) -> dict[str, Callable[[], Facts]]:
        return {
            f"{role} {part} on {card}": functools.partial(_in_worker, *kinds[role, card], part)
            for part in names
            for role, card in kinds
        }

    parts = on_devices("kernels")
    parts["end to end"] = functools.partial(_end_to_end, config, machine, requests)
    parts["exactness"] = functools.partial(exactness.in_float32, config)
    parts["16 bits"] = functools.partial(exactness.in_16_bits, config)
    parts |= on_devices("attention", "jobs")
    devices = msgspec.to_builtins(machine.devices)
    yield from _run(parts, end_s, {"devices": devices, "config": msgspec.to_builtins(config)})


def load_a_server(subject: UrlSubject, requests: int, seconds: float) -> Iterator[Facts]:
    """The end-to-end part alone, for a server that has the devices."""
    parts = {"end to end": lambda: _under_load(subject, requests)}
    return _run(parts, time.monotonic() + seconds, {"served_model": subject.model})


def _run(parts: Mapping[str, Callable[[], Facts]], end_s: float, subject: Facts) -> Iterator[Facts]:
    report: Facts = {
        "version": FILE_VERSION,
        "ok": False,
        "date": str(datetime.date.today()),
        "nebulajax": package_version(),
        "jax": importlib.metadata.version("jax"),
        "system": f"Python {platform.python_version()}, {platform.platform()}",
        **subject,
        "parts": {},
    }
    for name, part in progress("Testing", parts.items()):
        left_s = end_s - time.monotonic()
        to_come = len(parts) - len(report["parts"])
        try:
            with _within(max(left_s - _KEPT_S * to_come, left_s / (to_come + 1), 0.01)):
                report["parts"][name] = part()
        except NebulaError as error:
            report["parts"][name] = {"ok": False, "error": str(error)}
        report["ok"] = len(report["parts"]) == len(parts) and is_ok(report["parts"])
        yield report


@contextlib.contextmanager
def _within(seconds: float) -> Iterator[None]:
    def stop(*_: object) -> None:
        raise EngineError(f"It was stopped after {seconds:.0f} s; run again, or raise --minutes.")

    before = signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def _in_worker(worker: WorkerPlan, model: int, part: str) -> Facts:
    return json.loads(measure_in_worker("selftest.on_device", worker, model, part).splitlines()[-1])


def _end_to_end(config: Config, machine: Machine, requests: int) -> Facts:
    with InternalLLM.from_config(config, machine) as llm:
        found = _under_load(EngineSubject(llm), requests)
        stats = llm.stats()
    return found | {
        "ok": stats["compiles_after_warmup"] == 0,
        "acceptance": stats["accepted_tokens"] / max(stats["proposed_tokens"], 1),
    }


def _under_load(subject: Subject, requests: int) -> Facts:
    """The paper's workload: prompts of 20 tokens, all at once, with 128 new tokens each.

    Before it come the same for a few requests.
    """
    params = SamplingParams(max_tokens=128, temperature=0, ignore_eos=True)

    def figures(count: int) -> Facts:
        trace = run_load(subject, synthetic_prompts(count, 20, seed=count), params)
        return summarize(trace, *window_of(trace, "whole", count), subject.workers)

    found = {f"at {count}": figures(count) for count in _FEW_REQUESTS if count < requests}
    return figures(requests) | found | {"requests": requests}
