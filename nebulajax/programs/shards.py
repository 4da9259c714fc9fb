"""Spreads one model over devices: each has some of the heads, of the MLP and of the vocabulary.

A program runs whole on every device, under `shard_map`, so each kernel sees an ordinary small
model. Weights and caches are the devices' own arrays end to end, however a kernel packs them. KV on
its way to or from the host is cut by head, which leaves the store's format as it is on one device.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from nebulajax.models.decoder import SHARDS

WHOLE, STACKED, BY_HEAD = PartitionSpec(), PartitionSpec(SHARDS), PartitionSpec(None, None, SHARDS)


# The class is deprecated in later JAX, and the function is absent from earlier.
_on_one_device = (
    getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
)


class Shards:
    """With one device, nothing changes."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self.devices, self.count = devices, len(devices)
        self._mesh = Mesh(np.array(devices), (SHARDS,))

    def sharding(self, how: PartitionSpec) -> jax.sharding.Sharding:
        if self.count == 1:
            return _on_one_device(self.devices[0])
        return NamedSharding(self._mesh, how)

    def outline(self, tree: Any, how: PartitionSpec) -> Any:
        """Shapes on the devices. If they are `STACKED`, `tree` has one device's."""

        def placed(each: Any) -> jax.ShapeDtypeStruct:
            shape = (each.shape[0] * self.count, *each.shape[1:]) if how is STACKED else each.shape
            return jax.ShapeDtypeStruct(shape, each.dtype, sharding=self.sharding(how))

        return jax.tree.map(placed, tree)

    def spread(self, program: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
        if self.count == 1:
            return program
        return jax.shard_map(
            program, mesh=self._mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )

    def split(self, name: str, tensor: np.ndarray) -> list[np.ndarray]:
        """Each device's part of a checkpoint's tensor."""
        if "norm" in name or self.count == 1:
            return [tensor] * self.count
        if name.split(".")[-2] in ("o_proj", "down_proj"):
            if tensor.ndim == 1:  # The devices' results are summed, so one adds the bias.
                return [tensor, *[np.zeros_like(tensor)] * (self.count - 1)]
            return np.split(tensor, self.count, axis=1)
        if missing := -len(tensor) % self.count:  # Only a vocabulary may not divide.
            tensor = np.pad(tensor, ((0, missing), (0, 0)))
        return np.split(tensor, self.count)

    def stack(
        self, place: Callable[[np.ndarray], jax.Array], parts: Sequence[np.ndarray]
    ) -> jax.Array:
        """`place` moves a part to the default device."""
        if self.count == 1:
            return place(parts[0])
        arrays = []
        for device, part in zip(self.devices, parts, strict=True):
            with jax.default_device(device):
                arrays.append(place(part))
        whole = self.outline(arrays[0], STACKED)
        return jax.make_array_from_single_device_arrays(whole.shape, whole.sharding, arrays)
