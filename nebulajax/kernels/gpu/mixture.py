"""A mixture of experts for a few tokens, in four kernels and one sum.

Each expert's tile has a place for every token, so nothing is sorted or gathered. The kernels score
the experts, rank them, multiply and gate, and multiply again. An expert that no token chose is not
read.
"""

import functools
import operator
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from nebulajax.kernels.gpu import mosaic
from nebulajax.kernels.gpu.matmul import LEAST_TILE, cuts_for
from nebulajax.kernels.gpu.mosaic import ROWS, THREADS, Gpu, Ref, load_flat
from nebulajax.kernels.gpu.packing import BLOCK
from nebulajax.kernels.gpu.tiles import Strip, aligned, as_stack, scratch_for, tiles_of
from nebulajax.kernels.reference import MASKED
from nebulajax.models.operands import gated
from nebulajax.models.ops import Affine, MixtureWeights
from nebulajax.models.parts import Experts

MOST_TOKENS = 16

Ranks = Int[Array, "tokens experts"]  # From 0 for the best. Padding has chosen none.


def can_mix(spec: Experts, x: Float[Array, "tokens hidden"], weights: MixtureWeights) -> bool:
    matrices = (weights.router.matrix, weights.gate_up.matrix, weights.down.matrix)
    is_reordered = any(getattr(matrix, "order", None) is not None for matrix in matrices)
    is_whole_tiles = spec.size % ROWS == 0 and x.shape[1] % ROWS == 0
    return len(x) <= MOST_TOKENS and is_whole_tiles and not is_reordered


def can_score(router: Any) -> TypeGuard[Array]:
    """Whether its matrix is whole tiles as it lies. Otherwise the scores must be given."""
    return isinstance(router, jax.Array) and not (len(router) % THREADS or router.shape[1] % BLOCK)


def scores_in_parts(
    gpu: Gpu, x: Float[Array, "tokens in"], router: Float[Array, "experts in"]
) -> Float[Array, "cuts tokens experts"]:
    """Their sum is the product."""
    x = _in_a_tile(x, router)
    outputs, blocks = tiles_of(router)
    cuts = cuts_for(gpu, outputs, blocks)
    steps = blocks // cuts

    def body(place: list[Any], x: Ref, stack: Ref, out: Ref, *scratch: Any) -> None:
        output_tile, cut = place
        sums = Strip(gpu, stack, 0, output_tile, x.dtype).multiply(
            x, 0, scratch, cut * steps, steps
        )
        for token in range(x.shape[0]):
            out[cut, token, aligned(output_tile, ROWS)] = _column(gpu, sums, token, x.dtype)

    return gpu.kernel(
        body,
        "score_experts",
        {"outputs": outputs, "cut": cuts},
        out_type=jax.ShapeDtypeStruct((cuts, len(x), len(router)), jnp.float32),
        scratch_types=scratch_for(gpu, len(x), x.dtype),
    )(x, as_stack(router))


def mix(
    gpu: Gpu,
    spec: Experts,
    x: Float[Array, "tokens hidden"],
    scores: Float[Array, "cuts _ experts"],
    weights: MixtureWeights,
    live_tokens: Int[Array, ""],
) -> Float[Array, "tokens hidden"]:
    """`scores` lack the router's bias."""
    tokens, hidden = x.shape
    x = _in_a_tile(x, weights.gate_up.matrix)
    ranks, shares = _rank(gpu, spec, scores, weights.router.bias, len(x), live_tokens)
    raised = _raise(gpu, spec, x, weights.gate_up, ranks)
    by_rank = _lower(gpu, spec, raised, weights, ranks, shares)[:tokens, :, :hidden]
    total = functools.reduce(operator.add, [by_rank[:, rank] for rank in range(spec.chosen)])
    return jnp.where(jnp.arange(tokens)[:, None] < live_tokens, total, 0)  # Padding is unwritten.


def _rank(
    gpu: Gpu,
    spec: Experts,
    scores: Float[Array, "cuts _ experts"],
    bias: Float[Array, " experts"] | None,
    tokens: int,
    live_tokens: Int[Array, ""],
) -> tuple[Ranks, Float[Array, "tokens experts"]]:
    """With each expert's share of the output. A program takes a token, and a thread an expert."""
    width = spec.count + -spec.count % THREADS
    padding = ((0, 0), (0, tokens - scores.shape[1]), (0, width - spec.count))
    scores = jnp.pad(scores, padding, constant_values=MASKED)
    bias = None if bias is None else jnp.pad(bias, padding[-1])

    def body(
        place: list[Any], parts: Ref, bias: Ref, live: Ref, ranks: Ref, shares: Ref, twice: Ref
    ) -> None:
        (token,) = place
        terms = [parts.at[cut, token] for cut in range(parts.shape[0])]
        terms += [] if bias is None else [bias]
        own = sum(load_flat(term, 1).astype(jnp.float32) for term in terms)
        own = jnp.where(own == own, own, MASKED)  # NaN has no rank, and reaches the output anyway.
        twice[pl.ds(0, width)] = twice[pl.ds(width, width)] = own
        layout = plgpu.Layout.WG_STRIDED((width,), vec_size=1)
        expert = plgpu.broadcasted_iota(jnp.int32, (width,), 0, layout=layout)

        def count_rival(distance: Any, rank: Array) -> Array:
            rival = load_flat(twice.at[pl.ds(distance, width)], 1)
            wins_a_tie = expert + distance >= width  # It has gone round, and so is an earlier one.
            return rank + jnp.where((rival > own) | ((rival == own) & wins_a_tie), 1, 0)

        rank = jax.lax.fori_loop(1, width, count_rival, 0 * expert)
        relative = jnp.exp(own - jnp.where(rank == 0, own, 0).sum())
        counted = jnp.where(rank < spec.chosen, relative, 0) if spec.renormalizes else relative
        shares[token] = relative * (1 / counted.sum())
        ranks[token] = rank + jnp.where(token < live[0], 0, spec.chosen)

    return gpu.kernel(
        body,
        "rank_experts",
        {"token": tokens},
        out_type=tuple(jax.ShapeDtypeStruct((tokens, width), t) for t in (jnp.int32, jnp.float32)),
        scratch_types=[plgpu.SMEM((2 * width,), jnp.float32)],
    )(scores, bias, live_tokens[None])


def _raise(
    gpu: Gpu, spec: Experts, x: Float[Array, "tokens in"], gate_up: Affine, ranks: Ranks
) -> Float[Array, "experts*tokens size"]:
    """The gated products, as the next kernel reads them. Unchosen experts' are left unwritten."""
    tokens = len(x)
    half = spec.size // ROWS
    width = spec.size + -spec.size % BLOCK

    def body(
        place: list[Any], x: Ref, gate_up: Affine, ranks: Ref, out: Ref, *scratch: Any
    ) -> None:
        expert, output_tile = place

        def write(values: Array) -> None:
            for token in range(tokens):
                column = _column(gpu, values, token, x.dtype).astype(x.dtype)
                mosaic.store(out.at[expert * tokens + token, aligned(output_tile, ROWS)], column)

        @pl.when(_is_chosen(spec, ranks, expert) & (output_tile < half))
        def multiply() -> None:
            gate, up = (
                _affine(
                    Strip(gpu, gate_up.matrix, expert, tile, x.dtype), gate_up.bias, x, 0, scratch
                )
                for tile in (output_tile, half + output_tile)
            )
            write(gated(gate, up, spec.activation))

        if width > spec.size:
            pl.when(output_tile >= half)(lambda: write(gpu.zeros(tokens, x.dtype)))

    return gpu.kernel(
        body,
        "raise_experts",
        {"expert": spec.count, "outputs": width // ROWS},
        out_type=jax.ShapeDtypeStruct((spec.count * tokens, width), x.dtype),
        scratch_types=scratch_for(gpu, tokens, x.dtype),
    )(x, gate_up, ranks)


def _lower(
    gpu: Gpu,
    spec: Experts,
    raised: Float[Array, "experts*tokens size"],
    weights: MixtureWeights,
    ranks: Ranks,
    shares: Float[Array, "tokens experts"],
) -> Float[Array, "tokens k out"]:
    """Each chosen expert's output times its share, in the order of their ranks."""
    tokens = len(ranks)
    outputs, _ = tiles_of(weights.down.matrix)

    def body(
        place: list[Any],
        x: Ref,
        down: Affine,
        scales: Ref,
        ranks: Ref,
        shares: Ref,
        out: Ref,
        *scratch: Any,
    ) -> None:
        expert, output_tile = place

        def write(sums: Array, token: int) -> None:
            share = shares[token, expert]
            share = share if scales is None else share * scales[expert].astype(jnp.float32)
            column = _column(gpu, sums, token, x.dtype) * share
            out[token, ranks[token, expert], aligned(output_tile, ROWS)] = column

        @pl.when(_is_chosen(spec, ranks, expert))
        def multiply() -> None:
            strip = Strip(gpu, down.matrix, expert, output_tile, x.dtype)
            sums = _affine(strip, down.bias, x, expert, scratch)
            for token in range(tokens):
                pl.when(ranks[token, expert] < spec.chosen)(functools.partial(write, sums, token))

    return gpu.kernel(
        body,
        "lower_experts",
        {"expert": spec.count, "outputs": outputs},
        out_type=jax.ShapeDtypeStruct((tokens, spec.chosen, outputs * ROWS), jnp.float32),
        scratch_types=scratch_for(gpu, tokens, raised.dtype),
    )(raised, weights.down, weights.expert_scales, ranks, shares)


def _in_a_tile(x: Float[Array, "tokens in"], matrix: Any) -> Array:
    return jnp.pad(x, ((0, -len(x) % LEAST_TILE), (0, tiles_of(matrix)[1] * BLOCK - x.shape[1])))


def _is_chosen(spec: Experts, ranks: Ref, expert: Any) -> Array:
    best = functools.reduce(jnp.minimum, [ranks[token, expert] for token in range(ranks.shape[0])])
    return best < spec.chosen


def _affine(
    strip: Strip, bias: Ref, x: Ref, token_tile: Any, scratch: tuple[Any, ...]
) -> Float[Array, "rows tokens"]:
    sums = strip.multiply(x, token_tile, scratch, 0, tiles_of(strip.stack)[1])
    if bias is None:
        return sums
    layout = strip.gpu.sums_layout(x.dtype)
    column = mosaic.load(bias.at[strip.expert, aligned(strip.outputs, ROWS)], layout.reduce(1))
    return sums + mosaic.widen_rows(column.astype(jnp.float32), sums.shape[1], layout)


def _column(gpu: Gpu, sums: Float[Array, "rows tokens"], token: int, dtype: Any) -> Array:
    """One token's. It can then be written as a row, where the tile would need a transpose."""
    tokens = plgpu.broadcasted_iota(jnp.int32, sums.shape, 1, layout=gpu.sums_layout(dtype))
    return jnp.where(tokens == token, sums, 0).sum(axis=1)
