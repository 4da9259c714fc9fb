"""Finds the machine's devices without loading JAX, and gives each worker its own."""

import dataclasses
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from collections.abc import Collection, Sequence

import msgspec

from nebulajax.cards import Device
from nebulajax.errors import ConfigError
from nebulajax.runtime.free_memory import free_host_bytes

_PROBE_TIMEOUT_S = 120
_FIRST_TPU_PORT = 8476
_VISIBLE = {"gpu": "CUDA_VISIBLE_DEVICES", "tpu": "TPU_VISIBLE_CHIPS"}
TPU_BOUNDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1", 8: "2,4,1"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Machine:
    free_host_bytes: int
    devices: tuple[Device, ...] = ()  # The visible accelerators, in order.
    device_ids: tuple[str, ...] = ()  # The driver's, unless this process's environment has them.

    @property
    def platform(self) -> str:
        return self.devices[0].card.platform if self.devices else "cpu"

    def ids_of(self, devices: Sequence[int]) -> list[str]:
        ids = self.device_ids or visible_ids(self.platform)
        return [ids[device] if ids else str(device) for device in devices]


def visible_ids(platform: str) -> tuple[str, ...]:
    chosen = os.environ.get(_VISIBLE.get(platform, ""), "")
    return tuple(each.strip() for each in chosen.split(",") if each.strip())


def inspect_machine(platform: str) -> Machine:
    """Looks for accelerators, unless `platform` is `cpu`."""
    has_plugin = importlib.metadata.entry_points(group="jax_plugins")
    is_possible = has_plugin or importlib.util.find_spec("libtpu")
    is_wanted = platform != "cpu" and os.environ.get("JAX_PLATFORMS") != "cpu"
    return Machine(
        free_host_bytes=free_host_bytes(),
        devices=_probe() if is_possible and is_wanted else (),
    )


def python_command(module: str) -> list[str]:
    """`-m` rather than multiprocessing, whose spawn would run the user's script again."""
    return [sys.executable, "-P", "-m", module]


def worker_environment(
    platform: str, ids: Sequence[str] = ("0",), *, share: float = 1, native_threads: bool = False
) -> dict[str, str]:
    """JAX reads all of this as it loads, so it must be set from outside.

    `ids` are its devices', and `share` is of a GPU's memory. The CPU acts as that many devices.
    """
    environment = {
        **_child_environment(),
        "JAX_ENABLE_COMPILATION_CACHE": "0",  # `worker.program_cache` takes its place.
        "JAX_NUM_CPU_DEVICES": str(len(ids) if platform == "cpu" else 1),
        "JAX_PLATFORMS": "cuda" if platform == "gpu" else platform,
        "JAX_ENABLE_X64": "0",
        "OPENBLAS_NUM_THREADS": "1",
    }
    if native_threads:
        environment["PJRT_NPROC"] = "1"  # XLA's pool would fight the kernels' for the cores.
    if platform == "cpu":  # Huge pages for XLA's arrays: fewer faults, and fewer TLB misses.
        environment.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
    if platform == "gpu":
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(ids)
        environment["XLA_CLIENT_MEM_FRACTION"] = f"{share:.4f}"
        environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"  # One piece cannot fragment.
    if platform == "tpu":
        environment["TPU_VISIBLE_CHIPS"] = ",".join(ids)
        environment["TPU_CHIPS_PER_PROCESS_BOUNDS"] = TPU_BOUNDS[len(ids)]
        environment["TPU_PROCESS_BOUNDS"] = TPU_BOUNDS[1]
        port = str(_FIRST_TPU_PORT + int(ids[0]))
        environment["TPU_PROCESS_PORT"] = port
        environment["TPU_PROCESS_ADDRESSES"] = f"localhost:{port}"
        environment |= {"CLOUD_TPU_TASK_ID": "0", "ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}
    return environment


def usable_cores() -> list[int]:
    """None on a system that cannot confine a process."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def share_cores(workers: int, each: int | None, taken: Collection[int]) -> list[tuple[int, ...]]:
    """The cores that each worker is confined to, if they are to have `each` to themselves."""
    if each is None:
        return [()] * workers
    cores = [core for core in usable_cores() if core not in taken]
    if workers * each > len(cores):
        raise ConfigError(
            f"{workers} workers with worker_cores={each} need {workers * each} cores, but "
            f"{len(cores)} can be assigned; lower it, or leave it out to share them."
        )
    return [tuple(cores[worker * each : (worker + 1) * each]) for worker in range(workers)]


def _child_environment() -> dict[str, str]:
    # The child must import the same packages, however this process found them.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    environment.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", None)  # JAX refuses it beside its new name.
    return environment


def _probe() -> tuple[Device, ...]:
    unreserved = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_CLIENT_MEM_FRACTION": "1"}
    try:
        probe = subprocess.run(
            python_command("nebulajax.worker.probe"),
            env=_child_environment() | unreserved,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_PROBE_TIMEOUT_S,
            check=True,
        )
    except subprocess.SubprocessError as error:
        last_line = str(getattr(error, "stderr", None) or error).strip().splitlines()[-1]
        raise ConfigError(
            f"JAX cannot open this machine's devices ({last_line}); check the driver, or set "
            "platform=cpu."
        ) from None
    return msgspec.json.decode(probe.stdout.splitlines()[-1], type=tuple[Device, ...])
