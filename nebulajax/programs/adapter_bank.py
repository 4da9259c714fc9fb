"""The arrays that hold a target's adapters. Their shapes are fixed, so none compiles anything."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from nebulajax.kernels.reference import Kernels
from nebulajax.models.decoder import Decoder
from nebulajax.models.flax_import import nnx
from nebulajax.models.layers.adapters import Adapters
from nebulajax.models.layers.linear import Linear
from nebulajax.models.loading.kv_range import within_float16
from nebulajax.models.loading.lora import Adapter, adaptable_shapes
from nebulajax.models.spec import split_axis
from nebulajax.programs.loading import sources_of
from nebulajax.programs.shards import Shards
from nebulajax.protocol.start import Setup

# By each matrix's name on the device: the `down` and the `ups` of its `Adapters`.
Bank = dict[str, tuple[Any, list[Any]]]


class AdapterBank:
    def __init__(self, setup: Setup, kernels: Kernels, shards: Shards) -> None:
        self._setup = setup
        self._kernels = kernels
        self._shards = shards
        self._places = setup.adapter_places
        self._rank = setup.adapter_rank
        self._dtype = np.dtype(setup.adapter_dtype)
        self._shapes = adaptable_shapes(setup.weights.spec.shard(shards.count))  # On one device.
        sources = sources_of(setup.weights) if self._places else {}
        self._parts = {
            name: parts for name, (parts, *_) in sources.items() if parts[0] in self._shapes
        }

    def outline(self) -> Bank:
        """One device's part of what `load` gives, as shapes."""
        width = self._places * self._rank

        def placed(*shape: int) -> Any:
            return self._kernels.placed_shape(jax.ShapeDtypeStruct(shape, self._dtype))

        return {
            name: (
                placed(len(parts) * width, self._shapes[parts[0]][1]),
                [placed(self._shapes[part][0], width) for part in parts],
            )
            for name, parts in self._parts.items()
        }

    def load(self, adapters: Sequence[Adapter | None], setup: Setup) -> Bank:
        """With one for each of the first places. `setup` has the weights that they are added to."""
        is_scaled = any(adapters) and setup.kv_dtype == "float16"
        factors = within_float16(setup.weights).factors if is_scaled else {}
        place = functools.partial(self._shards.stack, self._kernels.place_matrix)
        bank = {}
        for name, parts in self._parts.items():
            pairs = [self._side_by_side(part, adapters, factors) for part in parts]
            downs = zip(*(down for down, _ in pairs), strict=True)
            bank[name] = place([np.concatenate(d) for d in downs]), [place(up) for _, up in pairs]
        return bank

    def attach(self, model: Decoder, bank: Bank) -> None:
        for index, layer in enumerate(model.layers):
            linears = [node for _, node in nnx.iter_graph(layer) if isinstance(node, Linear)]
            for linear in linears:
                if (name := f"model.layers.{index}.{linear.name}.weight") in bank:
                    sizes = [self._shapes[part][0] for part in self._parts[name]]
                    linear.adapters = Adapters(*bank[name], sizes, self._places, self._rank)

    def _side_by_side(
        self, name: str, adapters: Sequence[Adapter | None], factors: Mapping[str, float]
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Every adapter's two matrices for one of the model's, as each device is to have them."""
        outputs, inputs = self._setup.weights.spec.tensor_shapes()[name]
        down = np.zeros((self._places * self._rank, inputs), self._dtype)
        up = np.zeros((outputs, len(down)), self._dtype)
        for place, adapter in enumerate(adapters):
            if low_rank := adapter and adapter.read(name):
                own = slice(place * self._rank, place * self._rank + len(low_rank.down))
                down[own] = low_rank.down
                up[:, own] = low_rank.up * factors.get(name, 1)
        count = self._shards.count
        if split_axis(name) == 1:
            return np.split(down, count, axis=1), [up] * count
        return [down] * count, np.split(up, count)
