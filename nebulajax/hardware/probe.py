"""Prints the devices that JAX sees, as JSON. It is a process, so that the engine opens none."""

import sys
from typing import Any

import jax
import msgspec

from nebulajax.hardware.cards import Card, Device, nearest_card
from nebulajax.hardware.cuda import CardContext, CudaError, load_driver


def describe(device: Any, driver: Any) -> Device:
    """Whatever the device does not say of itself comes from the nearest known card."""
    major, minor = map(int, str(getattr(device, "compute_capability", "0.0")).split("."))
    nearest = nearest_card(device.device_kind, device.platform, (major, minor))
    limit = (device.memory_stats() or {}).get("bytes_limit", nearest.memory_bytes)
    free, total = _cuda_memory(driver, device.local_hardware_id) or (limit, limit)
    card: Card = msgspec.structs.replace(
        nearest,
        name=device.device_kind,
        memory_bytes=total,
        capability=(major, minor),
        cores=getattr(device, "core_count", nearest.cores),
        shared_bytes=getattr(device, "shared_memory_per_block_optin", nearest.shared_bytes),
    )
    return Device(card, free)


def _cuda_memory(driver: Any, index: int) -> tuple[int, int] | None:
    try:
        return CardContext(driver, index).memory_bytes()
    except CudaError:
        return None


def one_for_each_chip(devices: list[Any]) -> list[Any]:
    """A worker is given whole chips, and JAX shows each core of some TPUs as a device."""
    return [d for d in devices if d.platform != "cpu" and not getattr(d, "core_on_chip", 0)]


def main(*wanted: str) -> None:
    """JAX only logs a plugin that fails, so it is asked for each `wanted` platform by name."""
    devices = one_for_each_chip(jax.local_devices())
    for platform in () if devices else wanted:
        jax.devices(platform)
    driver = load_driver() if jax.default_backend() == "gpu" else None
    print(msgspec.json.encode([describe(device, driver) for device in devices]).decode())


if __name__ == "__main__":
    main(*sys.argv[1:])
