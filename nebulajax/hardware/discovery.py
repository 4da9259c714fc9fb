"""Finds the machine's devices and cores, without loading JAX."""

import ctypes
import dataclasses
import importlib.metadata
import importlib.util
import os
import subprocess
from collections.abc import Collection, Sequence
from pathlib import Path

import msgspec

from nebulajax.errors import ConfigError
from nebulajax.hardware.allowance import free_host_bytes
from nebulajax.hardware.cards import Device
from nebulajax.hardware.numa import by_node
from nebulajax.hardware.processes import child_environment, python_command

_PROBE_TIMEOUT_S = 120
_GOOGLE, _GOOGLE_NON_TPUS = "0x1ae0", ("0x0042", "0x001f")  # Its network cards and disks.
_VISIBLE = {"gpu": "CUDA_VISIBLE_DEVICES", "tpu": "TPU_VISIBLE_CHIPS"}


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
    is_probed = platform != "cpu" and may_have_accelerators()
    return Machine(free_host_bytes=free_host_bytes(), devices=_probe() if is_probed else ())


def may_have_accelerators() -> bool:
    """A quick look, since asking JAX takes seconds. Its CUDA plugin is no use without a driver."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return False
    plugins = [plugin.name for plugin in importlib.metadata.entry_points(group="jax_plugins")]
    if any("cuda" not in name or _has_cuda_driver() for name in plugins):
        return True
    return importlib.util.find_spec("libtpu") is not None and has_tpu_chips()


def _has_cuda_driver() -> bool:
    """Loading it, as the plugin would, opens no card."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def has_tpu_chips(bus: Path = Path("/sys/bus/pci/devices")) -> bool:
    """On the PCI bus, where JAX looks too. With none, libtpu would only wait for a cloud's word."""
    return any(
        vendor.read_text().strip() == _GOOGLE
        and vendor.with_name("device").read_text().strip() not in _GOOGLE_NON_TPUS
        for vendor in bus.glob("*/vendor")
    )


def usable_cores() -> list[int]:
    """None on a system that cannot confine a process."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def share_cores(workers: int, each: int | None, taken: Collection[int]) -> list[tuple[int, ...]]:
    """The cores that each worker is confined to, if they are to have `each` to themselves."""
    if each is None:
        return [()] * workers
    cores = by_node([core for core in usable_cores() if core not in taken])
    if workers * each > len(cores):
        raise ConfigError(
            f"{workers} workers with worker_cores={each} need {workers * each} cores, but "
            f"{len(cores)} can be assigned; lower it, or leave it out to share them."
        )
    return [tuple(cores[worker * each : (worker + 1) * each]) for worker in range(workers)]


def _probe() -> tuple[Device, ...]:
    unreserved = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_CLIENT_MEM_FRACTION": "1"}
    try:
        probe = subprocess.run(
            python_command("nebulajax.hardware.probe"),
            env=child_environment() | unreserved,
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
