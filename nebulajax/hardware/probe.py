"""Prints the devices that JAX sees, as JSON. It is a process, so that the engine opens none."""

import ctypes
from typing import Any

import jax
import msgspec

from nebulajax.hardware.cards import Card, Device, nearest_card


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
    """Free and total bytes. JAX does not say how much a display or another program holds."""
    device = ctypes.c_int()
    context = ctypes.c_void_p()
    free = ctypes.c_size_t()
    total = ctypes.c_size_t()
    failed = (
        driver is None
        or driver.cuDeviceGet(ctypes.pointer(device), index)
        or driver.cuDevicePrimaryCtxRetain(ctypes.pointer(context), device)
        or driver.cuCtxSetCurrent(context)
        or driver.cuMemGetInfo_v2(ctypes.pointer(free), ctypes.pointer(total))
    )
    return None if failed else (free.value, total.value)


def one_for_each_chip(devices: list[Any]) -> list[Any]:
    """A worker is given whole chips, and JAX shows each core of some TPUs as a device."""
    return [d for d in devices if d.platform != "cpu" and not getattr(d, "core_on_chip", 0)]


def main() -> None:
    devices = one_for_each_chip(jax.local_devices())
    try:
        driver = ctypes.CDLL("libcuda.so.1") if jax.default_backend() == "gpu" else None
    except OSError:
        driver = None
    print(msgspec.json.encode([describe(device, driver) for device in devices]).decode())


if __name__ == "__main__":
    main()
