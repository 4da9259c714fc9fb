"""Finds the machine's devices and cores, without loading JAX."""

import dataclasses
import importlib.metadata
import importlib.util
import logging
import os
import re
import subprocess
from collections.abc import Collection, Sequence
from pathlib import Path

import msgspec

from nebulajax.errors import ConfigError
from nebulajax.hardware.allowance import free_host_bytes
from nebulajax.hardware.cards import Device
from nebulajax.hardware.cuda import load_driver
from nebulajax.hardware.numa import by_node
from nebulajax.hardware.processes import child_environment, python_command

_log = logging.getLogger(__name__)

_DEVICE_FILES = Path("/dev")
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
    """Looks for accelerators, unless `platform` is `cpu`. One that JAX cannot use is an error."""
    devices: tuple[Device, ...] = ()
    if platform != "cpu" and may_have_accelerators():
        devices = _probe(["cuda"] if _has_cuda_plugin() and has_nvidia_card() else [])
    if platform == "auto" and not devices and has_nvidia_card():
        _log.warning(
            "This machine has an NVIDIA card, but JAX's CUDA plugin is not installed, so the CPU "
            "is used. Install nebulajax with its cuda12 or cuda13 extra, or set platform=cpu."
        )
    return Machine(free_host_bytes=free_host_bytes(), devices=devices)


def may_have_accelerators() -> bool:
    """A quick look, since asking JAX takes seconds."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return False
    if any("cuda" not in name for name in _plugins()):
        return True
    if _has_cuda_plugin() and (has_nvidia_card() or load_driver()):
        return True
    return importlib.util.find_spec("libtpu") is not None and has_tpu_chips()


def _plugins() -> list[str]:
    return [plugin.name for plugin in importlib.metadata.entry_points(group="jax_plugins")]


def _has_cuda_plugin() -> bool:
    return any("cuda" in name for name in _plugins())


def has_nvidia_card() -> bool:
    """By its device file, unless the environment hides it. WSL has one file for any card."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    if is_hidden or os.environ.get("JAX_PLATFORMS") == "cpu":
        return False
    is_in_wsl = (_DEVICE_FILES / "dxg").exists() and load_driver() is not None
    return is_in_wsl or any(_DEVICE_FILES.glob("nvidia[0-9]*"))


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


def _probe(wanted: Sequence[str]) -> tuple[Device, ...]:
    unreserved = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_CLIENT_MEM_FRACTION": "1"}
    try:
        probe = subprocess.run(
            python_command("nebulajax.hardware.probe", *wanted),
            env=child_environment() | unreserved,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_PROBE_TIMEOUT_S,
            check=True,
        )
    except subprocess.SubprocessError as error:
        said = str(getattr(error, "stderr", None) or error).strip()
        # A plugin's own failure comes first, and JAX's last words only follow from it.
        reasons = re.findall(r"^[\w.]*(?:Error|Exception): (.+)", said, re.MULTILINE)
        reason = "; ".join(dict.fromkeys(reasons)) or said.splitlines()[-1]
        raise ConfigError(
            f"JAX cannot open this machine's devices ({reason:.800}); check the driver and JAX's "
            "install, or set platform=cpu."
        ) from None
    return msgspec.json.decode(probe.stdout.splitlines()[-1], type=tuple[Device, ...])
