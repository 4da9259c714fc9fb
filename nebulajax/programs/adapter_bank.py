"""The arrays that hold a target's adapters. Their shapes are fixed, so none compiles anything."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from nebulajax.kernels.reference import Kernels
from nebulajax.models.decoder import Decoder
from nebulajax.models.flax_import import nnx
from nebulajax.models.layers.linear import Linear
from nebulajax.models.loading.kv_range import within_float16
from nebulajax.models.loading.lora import Adapter, LowRank, adaptable_shapes
from nebulajax.models.ops import LowRanks
from nebulajax.models.spec import split_axis
from nebulajax.programs.loading import sources_of
from nebulajax.programs.shards import Shards
from nebulajax.protocol.start import Setup

Bank = dict[str, LowRanks]  # By each matrix's name on the device.


class AdapterBank:
    def __init__(self, setup: Setup, kernels: Kernels, shards: Shards) -> None:
        self._setup = setup
        self._kernels = kernels
        self._shards = shards
        self._shapes = adaptable_shapes(setup.weights.spec.shard(shards.count))  # On one device.
        sources = sources_of(setup.weights) if setup.adapter_places else {}
        self._parts = {
            name: parts for name, (parts, *_) in sources.items() if parts[0] in self._shapes
        }

    def outline(self) -> Bank:
        """One device's part of what `load` gives, as shapes."""
        dtype = self._kernels.stored_dtype(self._setup.adapter_dtype)
        make = functools.partial(jax.ShapeDtypeStruct, dtype=dtype)
        return {name: self._made_by(make, parts) for name, parts in self._parts.items()}

    def load(self, adapters: Sequence[Adapter | None], setup: Setup) -> Bank:
        """With one for each of the first places. `setup` has the weights that they are added to."""
        is_scaled = any(adapters) and setup.kv_dtype == "float16"
        factors = within_float16(setup.weights).factors if is_scaled else {}
        stored = self._kernels.stored_dtype(setup.adapter_dtype)

        def place(low_ranks: LowRanks) -> LowRanks:
            return jax.device_put(jax.tree.map(lambda array: array.view(stored), low_ranks))

        return {
            name: self._shards.stack(place, self._by_device(parts, adapters, factors))
            for name, parts in self._parts.items()
        }

    def attach(self, model: Decoder, bank: Bank) -> None:
        for index, layer in enumerate(model.layers):
            linears = [node for _, node in nnx.iter_graph(layer) if isinstance(node, Linear)]
            for linear in linears:
                if (name := f"model.layers.{index}.{linear.name}.weight") in bank:
                    linear.adapters = nnx.Param(bank[name])

    def _made_by(self, make: Callable[[tuple[int, ...]], Any], parts: list[str]) -> Any:
        """One device's `LowRanks`, with whatever `make` gives for each shape."""
        places = self._setup.adapter_places
        rank = self._setup.adapter_rank
        sizes = tuple(self._shapes[part][0] for part in parts)
        inputs = self._shapes[parts[0]][1]
        return LowRanks(
            make((places, len(parts) * rank, inputs)), make((places, rank, sum(sizes))), sizes
        )

    def _by_device(
        self, parts: list[str], adapters: Sequence[Adapter | None], factors: Mapping[str, float]
    ) -> list[LowRanks]:
        zeros = functools.partial(np.zeros, dtype=self._setup.adapter_dtype)
        by_device = [self._made_by(zeros, parts) for _ in range(self._shards.count)]
        first_output = 0
        for index, part in enumerate(parts):
            outputs = slice(first_output, first_output + self._shapes[part][0])
            first_output = outputs.stop
            first_rank = index * self._setup.adapter_rank
            for place, adapter in enumerate(adapters):
                if not (whole := adapter.read(part) if adapter else None):
                    continue
                rank = len(whole.down)
                for stacks, own in zip(by_device, self._split(part, whole), strict=True):
                    stacks.downs[place, first_rank : first_rank + rank] = own.down
                    stacks.ups[place, :rank, outputs] = own.up.T * factors.get(part, 1)
        return by_device

    def _split(self, name: str, whole: LowRank) -> list[LowRank]:
        count = self._shards.count
        if split_axis(name) == 1:
            return [whole._replace(down=down) for down in np.split(whole.down, count, axis=1)]
        return [whole._replace(up=up) for up in np.split(whole.up, count)]
