"""Prints the devices that JAX sees, as JSON. It is a process, so that the engine opens none."""

import json

import jax


def main() -> None:
    devices = jax.local_devices()
    found = {
        "platform": devices[0].platform,
        "has_bfloat16": all(float(getattr(d, "compute_capability", 8)) >= 8 for d in devices),
        "device_bytes": [(device.memory_stats() or {}).get("bytes_limit", 0) for device in devices],
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main()
