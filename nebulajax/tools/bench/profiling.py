"""Profiles a config's models, each in a process like the worker that would run it."""

import datetime
import functools
import os
import platform
import subprocess

import msgspec

from nebulajax.config import Config
from nebulajax.errors import EngineError
from nebulajax.hardware.discovery import Machine
from nebulajax.hardware.processes import python_command
from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.planning.plan import WorkerPlan, make_plan
from nebulajax.planning.profiles import FILE_VERSION
from nebulajax.protocol.messages import Role
from nebulajax.sched.cost.profile import ModelProfile, Profile
from nebulajax.text.progress import progress


def measure_in_worker(module: str, worker: WorkerPlan, model: int, *arguments: str) -> bytes:
    """Runs `nebulajax.tools.<module>` on one of the worker's models, and returns its output."""
    pin = functools.partial(os.sched_setaffinity, 0, worker.cores) if worker.cores else None
    done = subprocess.run(
        python_command(f"nebulajax.tools.{module}", *arguments),
        env=worker.environment,
        input=msgspec.msgpack.encode(worker.start.setups[model]),
        stdout=subprocess.PIPE,
        preexec_fn=pin,
    )
    if done.returncode:
        raise EngineError(f"The measurement ended with status {done.returncode}; see above.")
    return done.stdout


def measure_profile(config: Config, machine: Machine) -> Profile:
    plan = make_plan(config, machine)
    names = {Role.DRAFT: config.draft_model, Role.TARGET: config.model}
    models = {}
    roles = [role for role in Role if any(role in worker.roles for worker in plan.workers)]
    for role in progress("Profiling", roles):
        worker = next(worker for worker in plan.workers if role in worker.roles)
        printed = measure_in_worker("bench.profiler", worker, worker.roles.index(role), "profile")
        measured = msgspec.json.decode(printed, type=ModelProfile)
        models[role] = msgspec.structs.replace(measured, model=names[role])
    cores = f", {config.worker_cores} a worker" if config.worker_cores else ""
    card = plan.workers[-1].start.setups[-1].card
    return Profile(
        version=FILE_VERSION,
        device=f"{card.name} on {platform.machine()} with {os.cpu_count()} cores{cores}",
        memory_bytes=sum(
            models[setup.role].weight_bytes
            + setup.limits.pages * PAGE_TOKENS * plan.workers[-1].token_bytes[setup.role]
            for setup in plan.workers[-1].start.setups
        ),
        target=models[Role.TARGET],
        draft=models.get(Role.DRAFT),
        notes=(f"Measured by nebulajax profile on {datetime.date.today()}.",),
    )
