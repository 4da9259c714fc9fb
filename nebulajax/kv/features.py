"""The features that a target keeps for its head, in arrays that are shaped like a layer's KV.

So they are written back, restored and shared with the KV, by code that knows nothing of them. They
are held as their bits, and never in fewer than 16.
"""

import math

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from nebulajax.kv import device
from nebulajax.kv.pages import PAGE_TOKENS


def _dtype_in(stores: list[device.LayerCache]) -> DTypeLike:
    return jnp.float32 if stores[0].dtype.itemsize == 4 else jnp.bfloat16


def write_features(
    stores: list[device.LayerCache],
    slots: Int[Array, " tokens"],
    features: Float[Array, "tokens size"],
) -> list[device.LayerCache]:
    bits = features.astype(_dtype_in(stores)).view(stores[0].dtype)
    shape = stores[0].shape
    room = len(stores) * math.prod(shape[1:]) // PAGE_TOKENS
    rows = jnp.pad(bits, ((0, 0), (0, room - bits.shape[1])))
    rows = rows.reshape(len(bits), len(stores), -1, shape[-1])
    return [device.write(each, slots, rows[:, nth]) for nth, each in enumerate(stores)]


def read_features(
    stores: list[device.LayerCache], slots: Int[Array, " tokens"], size: int
) -> Float[Array, "tokens size"]:
    rows = [device.read(each, slots).reshape(len(slots), -1) for each in stores]
    return jnp.concatenate(rows, axis=1).view(_dtype_in(stores))[:, :size]
