"""A device that is not there, for XLA's real compilers to compile for."""

import contextlib
import unittest.mock
from collections.abc import Iterator
from typing import Any

import jax
from jax.experimental import topologies

from nebulajax.hardware.cards import Card

# By compute capability: threads on a core, MiB of L2 cache, and GHz.
_DETAILS = {
    (8, 0): (2048, 40, 1.41),
    (8, 6): (1536, 6, 1.70),
    (8, 9): (1536, 72, 2.52),
    (9, 0): (2048, 50, 1.98),
    (10, 0): (2048, 126, 1.97),
    (12, 0): (1536, 96, 2.41),
}


@contextlib.contextmanager
def absent_devices(card: Card, count: int) -> Iterator[list[Any]]:
    """Lower inside it. Use a process for each card, as JAX remembers what it made for the last."""
    if card.platform == "gpu":
        topology = topologies.get_topology_desc(
            platform="cuda", target_config=_target_config(card), topology=f"1x1x{count}"
        )
    else:
        topology = topologies.get_topology_desc("v5e:2x2" if count <= 4 else "v5e:2x4", "tpu")
    platform = "cuda" if card.platform == "gpu" else card.platform
    described = jax.sharding.AbstractDevice(card.name, 1, platform)
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=described)
    # A sharded program has a mesh of its own, which names the device.
    with (
        jax.sharding.use_abstract_mesh(mesh) if count == 1 else contextlib.nullcontext(),
        _as_architecture(card.capability) if card.platform == "gpu" else contextlib.nullcontext(),
    ):
        yield list(topology.devices[:count])


def _as_architecture(capability: tuple[int, int]) -> Any:
    """With no device Mosaic GPU assumes Hopper, and has no public way to be told otherwise."""
    from jax.experimental.mosaic.gpu import core, utils

    owner = utils if hasattr(utils, "_infer_arch") else core
    return unittest.mock.patch.object(owner, "_infer_arch", lambda: capability)


def _target_config(card: Card) -> str:
    """XLA's `GpuTargetConfigProto`."""
    threads, l2_mib, ghz = _DETAILS[card.capability]
    major, minor = card.capability
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    fields = {
        "core_count": card.cores,
        "fpus_per_core": 64 if card.capability == (8, 0) else 128,
        "clock_rate_ghz": ghz,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": threads,
        "registers_per_block_limit": 65_536,
        "registers_per_core_limit": 65_536,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 65_535,
        "block_dim_limit_z": 65_535,
        "shared_memory_per_block": 49_152,
        "shared_memory_per_block_optin": card.shared_bytes,
        "shared_memory_per_core": card.shared_bytes + 1024,
        "l2_cache_size": l2_mib << 20,
        "device_memory_size": card.memory_bytes,
        "memory_bandwidth": round(card.memory_bytes_per_ns * 1e9),
        **dict.fromkeys(
            ("driver_version", "runtime_version", "compile_time_toolkit_version"), '"13.0.0"'
        ),
        "cuda_compute_capability": f"{{ major: {major} minor: {minor} {features} }}",
    }
    device = " ".join(f"{name}: {value}" for name, value in fields.items())
    return (
        f'gpu_device_info {{ {device} }} platform_name: "CUDA" '
        f'device_description_str: "{card.name}"'
    )
