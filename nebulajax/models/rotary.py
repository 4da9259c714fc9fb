"""From a layer's projections to its queries, keys and values: the heads' norms and rotation."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from nebulajax.models.operands import Normed
from nebulajax.models.parts import Attention
from nebulajax.models.rope import Rope

Heads = Float[Array, "tokens heads head_dim"]
KVHeads = Float[Array, "tokens kv_heads head_dim"]
Positions = Int[Array, " tokens"] | Int[Array, "tokens axes"]


class Rotation(NamedTuple):
    cos: Float[Array, "tokens 1 pairs"]
    sin: Float[Array, "tokens 1 pairs"]
    query_gain: Float[Array, "tokens 1 1"] | None
    # For a kernel that takes whole heads: what multiplies a value, the one `pairs` after it, and
    # the one as far before it.
    factors: Float[Array, "tokens 3 head_dim"]


class Projected(NamedTuple):
    """What `Ops.write_kv` is given."""

    joined: Float[Array, "tokens projections"]  # As `Attention.projections`, end to end.
    dtype: DTypeLike
    rotation: Rotation | None
    query_norm: Float[Array, " head_dim"] | None
    key_norm: Float[Array, " head_dim"] | None
    epsilon: float
    kv_scales: Float[Array, " 2"] | None  # The cache has keys and values divided by these.


def rotation_of(rope: Rope, head_dim: int, positions: Positions) -> Rotation:
    def compute() -> Rotation:
        places = positions.astype(jnp.float32).reshape(len(positions), 1, -1)
        if positions.ndim > 1:
            places = places[:, :, rope.axes(head_dim)]
        angles = places * jnp.asarray(rope.frequencies(head_dim), jnp.float32)
        gain = None
        if rope.query_growth:
            gain = 1 + rope.query_growth * jnp.log1p(places // rope.original_positions)
        cos = jnp.cos(angles) * rope.amplitude
        sin = jnp.sin(angles) * rope.amplitude
        rest = jnp.ones((len(cos), 1, head_dim - 2 * cos.shape[2]))
        zeros = jnp.zeros_like(sin)
        factors = jnp.block([[cos, cos, rest], [-sin, zeros, 0 * rest], [zeros, sin, 0 * rest]])
        return Rotation(cos, sin, gain, factors)

    # Left alone, XLA computes these again for every head of every layer. On the CPU, JAX 0.10
    # fuses through a barrier, but not through a branch.
    return jax.lax.platform_dependent(
        cpu=lambda: jax.lax.cond(positions.ravel()[0] >= 0, compute, compute),
        default=lambda: jax.lax.optimization_barrier(compute()),
    )


def split_heads(
    spec: Attention, given: Projected, norm: Callable[[Normed], Array]
) -> tuple[Heads, tuple[KVHeads, KVHeads] | None]:
    """The queries, and unless it shares another layer's, the keys and values."""

    def prepared(heads: Heads, scale: Array | None, rotation: Rotation | None) -> Heads:
        return _rotate(
            heads if scale is None else norm(Normed(heads, scale, given.epsilon)), rotation
        )

    joined = given.joined.astype(given.dtype)
    rotation = given.rotation
    queries, rest = jnp.split(joined, [spec.projections["q_proj"]], axis=1)
    queries = queries.reshape(len(joined), spec.heads, -1)[:, :, : spec.head_dim]
    queries = prepared(queries, given.query_norm, rotation)
    if rotation is not None and rotation.query_gain is not None:
        queries *= rotation.query_gain.astype(given.dtype)
    of_keys, of_values = (1, 1) if given.kv_scales is None else given.kv_scales.astype(given.dtype)
    if spec.shares is not None:
        return queries * of_keys, None
    both = rest.reshape(len(joined), -1, spec.kv_heads, spec.head_dim)
    keys = prepared(both[:, 0], given.key_norm, rotation)
    values = prepared(both[:, -1], jnp.ones(spec.head_dim) if "v" in spec.normed else None, None)
    return queries * of_keys, (keys / of_keys, values / of_values)


def _rotate(x: Heads, rotation: Rotation | None) -> Heads:
    if rotation is None:
        return x
    cos = rotation.cos
    sin = rotation.sin
    pairs = rotation.cos.shape[-1]
    first, second, rest = jnp.split(x.astype(jnp.float32), [pairs, 2 * pairs], axis=-1)
    rotated = [first * cos - second * sin, second * cos + first * sin, rest]
    return jnp.concatenate(rotated, axis=-1).astype(x.dtype)
