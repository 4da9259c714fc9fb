"""Spreads one model over devices: each has some of the heads, of the MLP and of the vocabulary.

A program runs whole on every device, under `shard_map`, so each kernel sees an ordinary small
model. Weights and caches are the devices' own arrays end to end, however a kernel packs them. KV on
its way to or from the host is cut by head, which leaves the store's format as it is on one device.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from nebulajax.models.decoder import SHARDS
from nebulajax.models.loading.weights import Tensor
from nebulajax.models.quantization.quantized import Quantized, split_inputs
from nebulajax.models.spec import split_axis

WHOLE = PartitionSpec()
STACKED = PartitionSpec(SHARDS)
BY_HEAD = PartitionSpec(None, None, SHARDS)


# The class is deprecated in later JAX, and the function is absent from earlier.
_on_one_device = (
    getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
)


class Shards:
    """The devices that one model spans. With only one, its methods change nothing."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self.devices = devices
        self.count = len(devices)
        self._mesh = Mesh(np.array(devices), (SHARDS,))

    def sharding(self, how: PartitionSpec) -> jax.sharding.Sharding:
        if self.count == 1:
            return _on_one_device(self.devices[0])
        return NamedSharding(self._mesh, how)

    def outline(self, tree: Any, how: PartitionSpec) -> Any:
        """Shapes on the devices. If they are `STACKED`, `tree` has one device's."""

        def placed(array: Any) -> jax.ShapeDtypeStruct:
            shape = array.shape
            if how is STACKED:
                shape = (shape[0] * self.count, *shape[1:])
            return jax.ShapeDtypeStruct(shape, array.dtype, sharding=self.sharding(how))

        return jax.tree.map(placed, tree)

    def spread(self, program: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
        """Makes a program run on every device. `inputs` and `outputs` say how arrays are split."""
        if self.count == 1:
            return program
        return jax.shard_map(
            program, mesh=self._mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )

    def split(self, name: str, tensor: Tensor) -> Sequence[Tensor]:
        """Each device's part of a checkpoint's tensor."""
        if self.count == 1 or (axis := split_axis(name)) is None:
            return [tensor] * self.count
        if axis == 1:
            if isinstance(tensor, Quantized):
                return split_inputs(tensor, self.count)
            if tensor.ndim == 1:  # The devices' results are summed, so one adds the bias.
                return [tensor, *[np.zeros_like(tensor)] * (self.count - 1)]
            return np.split(tensor, self.count, axis=1)

        def rows(array: np.ndarray, index: int) -> np.ndarray:
            size = -(-len(array) // self.count)  # Only a vocabulary may not divide.
            part = array[index * size : (index + 1) * size]
            return np.pad(part, [(0, size - len(part))] + [(0, 0)] * (array.ndim - 1))

        cuts = [functools.partial(rows, index=index) for index in range(self.count)]
        return [tensor.map(cut) if isinstance(tensor, Quantized) else cut(tensor) for cut in cuts]

    def stack(self, place: Callable[[Any], Any], parts: Sequence[Any]) -> Any:
        """Puts each part on its device with `place`, and joins them as one `STACKED` array."""
        if self.count == 1:
            return place(parts[0])
        arrays = []
        for device, part in zip(self.devices, parts, strict=True):
            with jax.default_device(device):
                arrays.append(place(part))
        return jax.tree.map(self._join, *arrays)

    def _join(self, *arrays: jax.Array) -> jax.Array:
        whole = self.outline(arrays[0], STACKED)
        return jax.make_array_from_single_device_arrays(whole.shape, whole.sharding, list(arrays))
