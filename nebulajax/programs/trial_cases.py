"""Inputs of a model's own shapes, on which each kernel is held against the reference."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nebulajax.kernels.paged import ProductOps, folded_attention
from nebulajax.kernels.ragged import WHOLE_ROW, Ragged, within_window
from nebulajax.kernels.reference import Kernels
from nebulajax.kv import device
from nebulajax.kv.pages import PAGE_TOKENS, pages_for
from nebulajax.models.layers.mlp import Mixture
from nebulajax.models.loading.formats.random import random_quantized, random_tensor
from nebulajax.models.loading.weights import Weights
from nebulajax.models.operands import Normed, computed
from nebulajax.models.ops import Sight
from nebulajax.models.parts import Attention, Experts
from nebulajax.models.rotary import Projected, rotation_of
from nebulajax.protocol.start import Setup

_MOST_OUTPUTS = 8192
_EXPERTS = 8
_FEW_TOKENS = 8
# So much work that a GPU's cores go round their buffers, where a missing barrier would show.
_KEYS_A_CORE = 2048
_LONG_CONTEXT = 4000
_MOST_ROWS = 256


class Case(NamedTuple):
    """`run` takes some kernels, and what `inputs` made for them."""

    kernel: str
    inputs: Callable[[Kernels], tuple[Any, ...]]
    run: Callable[..., Any]


def cases_for(setup: Setup, *, is_small: bool) -> Iterator[Case]:
    """A few requests that decode, and then a chunk of prefill. An interpreter gets small ones.

    A GPU's attention is also tried under a full load.
    """
    spec = setup.weights.spec.shard(setup.shards)
    width = setup.limits.most_proposals + 1
    batches = [([2, 1], 20)] if is_small else [([width] * 8, 1000), ([150, 1], 5)]
    for counts, context in batches:
        tokens = sum(counts)
        for attention in dict.fromkeys(spec.attentions):
            if attention.shares is None:
                yield _attention(setup, attention, counts, context)
                yield _write_kv(setup, attention, tokens)
            if spec.block and not attention.window:
                yield _attention(
                    setup, folded_attention(attention, spec.block), [1] * len(counts), context
                )
        yield _add_then_norm(setup, tokens)
    yield from _products(setup, [sum(counts) for counts, _ in batches])
    for experts in dict.fromkeys(layer.experts for layer in spec.layers if layer.experts):
        if is_small:
            experts = dataclasses.replace(experts, count=3, chosen=2)
        yield _mixture(setup, experts, _FEW_TOKENS)
    for attention in dict.fromkeys(spec.attentions) if setup.card.cores and not is_small else ():
        context = min(attention.window or _LONG_CONTEXT, _LONG_CONTEXT)
        rows = min(
            setup.card.cores * _KEYS_A_CORE // (attention.kv_heads * context) + 1, _MOST_ROWS
        )
        yield _attention(setup, attention, [1] * rows, context)


def _normal(*shape: int, dtype: Any = np.float32) -> np.ndarray:
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32).astype(dtype)


def _cache(setup: Setup, spec: Attention, pages: int, kernels: Kernels) -> Any:
    like = kernels.cache_shape(pages, spec.kv_heads, spec.head_dim, setup.kv_dtype or setup.dtype)
    return _normal(*like.shape, dtype=setup.kv_dtype or setup.dtype).view(like.dtype)


def _attention(setup: Setup, spec: Attention, counts: list[int], context: int) -> Case:
    rows = len(counts)
    pages = pages_for(context + max(counts))
    tokens = sum(counts)
    shape = (tokens, spec.kv_heads, spec.heads // spec.kv_heads, spec.head_dim)
    table = 1 + np.random.default_rng(0).permutation(rows * pages).reshape(rows, -1)
    batch = Ragged(
        *(jnp.array(column) for column in (context - 3 * np.arange(rows) % context, counts, table))
    )
    if spec.looks_ahead:
        batch = batch._replace(reaches=jnp.arange(1, rows + 1) % 2 * WHOLE_ROW)
    batch = within_window(batch, tokens, spec.window, 0) if spec.window else batch
    sight = Sight.of(spec)._replace(scale=3 * spec.head_dim**-0.5)  # So a few keys decide.

    def inputs(kernels: Kernels) -> tuple[Any, ...]:
        cache = _cache(setup, spec, rows * pages + 1, kernels)
        arranged = jax.jit(kernels.arrange, static_argnums=(0, 3))(shape, cache, batch, max(counts))
        sinks = _normal(spec.heads) if spec.has_sinks else None
        return _normal(*shape, dtype=setup.dtype), cache, arranged, sinks

    def run(kernels: Kernels, queries: Any, cache: Any, arranged: Any, sinks: Any) -> Any:
        return kernels.attention(queries, cache, arranged, max(counts), sight, sinks)

    return Case("attention", inputs, run)


def _write_kv(setup: Setup, spec: Attention, tokens: int) -> Case:
    pages = pages_for(tokens) + 1

    def inputs(kernels: Kernels) -> tuple[Any, ...]:
        slots = np.random.default_rng(0).permutation(pages * PAGE_TOKENS)[:tokens].astype(np.int32)
        rotation = spec.rope and rotation_of(spec.rope, spec.head_dim, jnp.array(slots))
        norm = 1 + _normal(spec.head_dim) / 4 if spec.normed else None
        joined = _normal(tokens, sum(spec.projections.values()))
        return joined, rotation, norm, _cache(setup, spec, pages, kernels), slots

    def run(kernels: Kernels, joined: Any, rotation: Any, norm: Any, cache: Any, slots: Any) -> Any:
        given = Projected(joined, setup.dtype, rotation, norm, norm, 1e-6, None)
        queries, cache = kernels.write_kv(spec, given, cache, slots)
        return queries, device.widen(cache, jnp.float32)

    return Case("write_kv", inputs, run)


def _add_then_norm(setup: Setup, tokens: int) -> Case:
    size = setup.weights.spec.hidden_size
    given = _normal(tokens, size, dtype=setup.dtype), _normal(1, tokens, size)[0], _normal(size)

    def run(kernels: Kernels, x: Any, branch: Any, scale: Any) -> Any:
        added, normed = kernels.add_then_norm(branch, Normed(x, scale, 1e-6))
        return added, computed(normed)

    return Case("add_then_norm", lambda _: given, run)


def _products(setup: Setup, sizes: list[int]) -> Iterator[Case]:
    """The last matrix of each scheme, and the last of the experts."""
    weights = setup.weights
    shapes = setup.weights.spec.shard(setup.shards).tensor_shapes()
    matrices = [name for name, shape in shapes.items() if len(shape) == 2]
    kinds = {(weights.schemes.get(name), ".experts." in name): name for name in matrices}
    for (scheme, is_expert), name in kinds.items():
        if not (scheme or is_expert):
            continue
        shape = (min(shapes[name][0], _MOST_OUTPUTS), shapes[name][1])
        made = [_matrix(weights, name, shape, nth) for nth in range(_EXPERTS if is_expert else 1)]
        kernel = "routed" if is_expert else "matmul"
        run = functools.partial(_product, shape[0])
        for tokens in sizes:
            x = _normal(tokens, shape[1], dtype=setup.dtype)
            yield Case(kernel, functools.partial(_product_inputs, x, tokens, made), run)
        if scheme and not is_expert and setup.card.platform == "gpu":
            x = _normal(setup.card.large_batch_tokens, shape[1], dtype=setup.dtype)
            is_in_fp8 = setup.rounds_to_fp8 and scheme.is_float and made[0].scales.shape[1] == 1
            kernel = "fp8_matmul" if is_in_fp8 else "matmul"
            yield Case(kernel, functools.partial(_product_inputs, x, len(x), made), run)


def _matrix(weights: Weights, name: str, shape: tuple[int, ...], seed: int) -> Any:
    """A random one, of the kind that `name` is."""
    if scheme := weights.schemes.get(name):
        return random_quantized(f"{seed}", shape, scheme=scheme)
    return random_tensor(f"{seed}", shape, dtype=np.dtype(weights.dtype))


def _mixture(setup: Setup, spec: Experts, tokens: int) -> Case:
    """A few matrices take turns in the stacks."""
    weights = setup.weights
    hidden = weights.spec.hidden_size
    names = [name for name in weights.spec.tensor_shapes() if ".experts." in name]

    def stack(part: str, shape: tuple[int, int], kernels: Kernels) -> Any:
        name = [name for name in names if name.endswith(f"{part}.weight")][-1]
        made = [_matrix(weights, name, shape, seed) for seed in range(_EXPERTS - 1)]
        return kernels.place_stack([made[nth % len(made)] for nth in range(spec.count)])

    def inputs(kernels: Kernels) -> tuple[Any, ...]:
        router = _normal(spec.count, hidden) * hidden**-0.5
        tensors = {
            "mlp.router.weight": kernels.place_matrix(router.astype(setup.dtype)),
            "mlp.experts.gate_up_proj.weight": stack("up_proj", (2 * spec.size, hidden), kernels),
            "mlp.experts.down_proj.weight": stack("down_proj", (hidden, spec.size), kernels),
        }
        return _normal(1, tokens, hidden, dtype=setup.dtype)[0], tensors

    def run(kernels: Kernels, x: Any, tensors: Any) -> Any:
        ops: Any = ProductOps(kernels=kernels, live_tokens=jnp.int32(tokens))
        return Mixture(spec, tensors, "mlp", hidden)(x, ops)

    return Case("mixture", inputs, run)


def _product_inputs(
    x: np.ndarray, tokens: int, matrices: list[Any], kernels: Kernels
) -> tuple[Any, ...]:
    if len(matrices) == 1:
        return x, kernels.place_matrix(matrices[0]), np.int32(tokens)
    chosen = np.random.default_rng(0).random((tokens, len(matrices))).argsort()[:, :2]
    return x, kernels.place_stack(matrices), chosen.astype(np.int32), np.int32(tokens)


def _product(outputs: int, kernels: Kernels, *given: Any) -> Any:
    multiply: Any = kernels.matmul if len(given) == 3 else kernels.routed
    return multiply(*given)[:, :outputs]
