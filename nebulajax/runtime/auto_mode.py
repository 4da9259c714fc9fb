"""`mode=auto`: asks the planner how to use this machine's devices."""

from typing import Any

from nebulajax.cards import CPU, GIB
from nebulajax.config import Config
from nebulajax.errors import ConfigError
from nebulajax.profile import FILE_VERSION, Profile
from nebulajax.protocol import Role
from nebulajax.runtime.devices import Machine, usable_cores
from nebulajax.runtime.models import open_models, profile_of
from nebulajax.sim import planner
from nebulajax.sim.scenario import Scenario

_REQUESTS_A_DEVICE = 4
_CPU_WORKER_BYTES = 2 * GIB  # Besides weights: the process, and some KV.


def planned_options(config: Config, machine: Machine) -> dict[str, Any]:
    """The winner of `launch.plan`, but for its depth, which the scheduler chooses better."""
    smallest = min(machine.devices, key=lambda device: device.free_bytes, default=None)
    card = smallest.card if smallest and config.platform != "cpu" else CPU
    models = {role: profile_of(config, role, m, card) for role, m in open_models(config).items()}
    if config.platform == "cpu":
        each_bytes = sum(model.weight_bytes for model in models.values()) + _CPU_WORKER_BYTES
        by_cores = len(usable_cores()) // config.worker_cores if config.worker_cores else 1
        devices = max(min(by_cores, machine.free_host_bytes // each_bytes), 1)
        memory_bytes = machine.free_host_bytes // devices
    else:
        devices = len(machine.devices)
        memory_bytes = int(config.gpu_memory_utilization * card.memory_bytes)
    profile = Profile(
        version=FILE_VERSION,
        device=config.platform,
        memory_bytes=memory_bytes,
        target=models[Role.TARGET],
        draft=models.get(Role.DRAFT) if config.depth and config.draft_workers else None,
    )
    requests = config.planned_requests or _REQUESTS_A_DEVICE * devices
    workload = Scenario(profile=profile, transfers="profiled", requests=requests)
    try:
        results = map(planner.evaluate, planner.shortlist(workload, devices))
    except ConfigError:  # Nothing fits, which the memory plan explains better.
        return {"mode": "plain", "target_workers": 1}
    options = max(results, key=lambda each: each["tokens_per_s"])["options"]
    options.pop("depth", None)
    for limit in options.keys() & {"max_draft_batch", "max_target_batch"}:
        options[limit] = max(options[limit], getattr(config, limit))  # More requests may come.
    return options
