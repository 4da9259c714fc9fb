"""The small steps between a layer's matmuls, each as one launch where XLA would make several."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from nebulajax.kernels.gpu.mosaic import THREADS, Gpu, Ref, load_flat
from nebulajax.kv.device import Flat
from nebulajax.models.operands import Normed
from nebulajax.models.parts import Attention
from nebulajax.models.quantization.quantized import FLOAT8_MAX
from nebulajax.models.rotary import Heads, Projected

_WIDEST = 64 * THREADS  # A row must fit the registers.


def can_add_then_norm(size: int) -> bool:
    return size % THREADS == 0 and size <= _WIDEST


def add_then_norm(
    gpu: Gpu, branch: Float[Array, "tokens size"], normed: Normed
) -> tuple[Array, Array]:
    x = normed.x
    vector = math.gcd(branch.shape[1] // THREADS, 4)

    def body(place: list[Any], x: Ref, branch: Ref, scale: Ref, added: Ref, out: Ref) -> None:
        own, more = (
            load_flat(each.at[place[0]], vector).astype(jnp.float32) for each in (x, branch)
        )
        added[place[0]] = total = (own + more).astype(x.dtype)
        unit = _unit(total.astype(jnp.float32), normed.epsilon)
        out[place[0]] = (unit * load_flat(scale, vector)).astype(x.dtype)

    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    kernel = gpu.kernel(body, "add_then_norm", {"token": len(x)}, out_type=(like, like))
    return kernel(x, branch, normed.scale)


def _unit(x: Array, epsilon: float) -> Array:
    return x * lax.rsqrt((x * x).sum() * (1 / x.shape[0]) + epsilon)


def can_write_kv(spec: Attention, given: Projected) -> bool:
    is_usual = given.rotation is None or given.rotation.query_gain is None
    return is_usual and spec.head_dim % THREADS == 0 and spec.shares is None


def write_kv(
    gpu: Gpu, spec: Attention, given: Projected, cache: Flat, slots: Int[Array, " tokens"]
) -> tuple[Heads, Flat]:
    """A program takes one token's queries, key and value for one KV head."""
    tokens = len(slots)
    group = spec.heads // spec.kv_heads
    rotation = given.rotation
    pairs = rotation.cos.shape[2] if rotation else 0
    optional = (rotation and rotation.factors, given.query_norm, given.key_norm, given.kv_scales)
    cache_ref = jax.new_ref(cache.reshape(-1, cache.shape[2]))
    by_head = gpu.kernel(
        functools.partial(_write_kv, spec, given.epsilon, pairs, cache_ref),
        "write_kv",
        {"token": tokens, "head": spec.kv_heads},
        # As attention reads them, so that XLA has nothing left to transpose.
        out_type=jax.ShapeDtypeStruct((spec.kv_heads, tokens, group, spec.head_dim), given.dtype),
        scratch_types=[plgpu.SMEM((2 * spec.head_dim,), jnp.float32)],
    )(given.joined, slots, optional)
    queries = by_head.swapaxes(0, 1).reshape(tokens, spec.heads, -1)
    return queries, jax.freeze(cache_ref).reshape(cache.shape)


def _write_kv(
    spec: Attention,
    epsilon: float,
    pairs: int,
    cache: Ref,
    place: list[Any],
    joined: Ref,
    slots: Ref,
    optional: tuple[Ref, ...],
    queries: Ref,
    twice: Ref,  # A head twice over, from which each thread reads its value's partners.
) -> None:
    (token, kv_head) = place
    size = spec.head_dim
    group = queries.shape[2]
    factors, query_norm, key_norm, kv_scales = optional
    load = functools.partial(load_flat, vector=1)

    def head(start: Any, norm: Ref, *, rotates: bool = True) -> Array:
        x = load(joined.at[token, pl.ds(start, size)]).astype(jnp.float32)
        x = x if norm is None else _unit(x, epsilon) * load(norm)
        if not (pairs and rotates):
            return x
        twice[pl.ds(0, size)] = twice[pl.ds(size, size)] = x
        terms = x, load(twice.at[pl.ds(pairs, size)]), load(twice.at[pl.ds(size - pairs, size)])
        first, after, before = (each * load(factors.at[token, n]) for n, each in enumerate(terms))
        return first + after + before

    of_keys, of_values = (1.0, 1.0) if kv_scales is None else (kv_scales[0], kv_scales[1])
    for member in range(group):
        query = head((kv_head * group + member) * size * (1 + spec.is_gated), query_norm)
        queries[kv_head, token, member] = (query * of_keys).astype(queries.dtype)
    start = spec.projections["q_proj"] + kv_head * size
    value = head(start + spec.projections.get("v_proj", 0), None, rotates=False)
    value = _unit(value, epsilon) if "v" in spec.normed else value
    for plane, own in enumerate((head(start, key_norm) * (1 / of_keys), value * (1 / of_values))):
        own = (
            _to_e4m3(own).astype(jnp.uint8) if cache.dtype == jnp.uint8 else own.astype(cache.dtype)
        )
        cache[slots[token], pl.ds((2 * kv_head + plane) * size, size)] = own


def _to_e4m3(x: Array) -> Array:
    """The nearest, as bits. A card before Ada has no instruction for it."""

    def bits_of(floats: Array) -> Array:
        return lax.bitcast_convert_type(floats, jnp.int32)

    size = jnp.minimum(jnp.abs(x), FLOAT8_MAX)
    bits = bits_of(size)
    normal = (bits + 0x7FFFF + (bits >> 20 & 1) >> 20) - (120 << 3)
    subnormal = bits_of(size + 2.0**14) & 0xF  # That sum's last place is the least step.
    return jnp.where(size < 2.0**-6, subnormal, normal) | bits_of(x) >> 24 & 0x80
