"""The gated delta rule in plain XLA, over a ragged batch. `kv.recurrent.Recurrent` has its state.

A tile of tokens takes matrix products alone, as in section 3.3 of arXiv 2412.06464.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from nebulajax.kernels.ragged import Ragged, spread
from nebulajax.kv.pages import SPARE_PAGE
from nebulajax.kv.recurrent import Recurrent
from nebulajax.models.ops import DeltaWeights
from nebulajax.models.parts import DeltaNet

Recalled = Float[Array, "tokens value_heads value_dim"]

_MOST_ROWS, _MOST_TOKENS = 32, 256  # At a time, which bounds the copies of their states.
_product = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)


def recur(
    spec: DeltaNet,
    entries: Float[Array, "tokens entry"],
    weights: DeltaWeights,
    state: Recurrent,
    batch: Ragged,
    tile_tokens: int,
) -> tuple[Recalled, Recurrent]:
    """Each step takes the next tile of some of the rows that have any left."""
    tokens = len(entries)
    width = min(len(batch.counts), _MOST_ROWS, -(-_MOST_TOKENS // tile_tokens))
    advance = jax.vmap(functools.partial(_advance, spec, weights))

    def step(so_far: tuple[Array, Recalled, Recurrent]) -> tuple[Array, Recalled, Recurrent]:
        done, recalled, state = so_far
        rows, _, live = spread((done < batch.counts).astype(jnp.int32), width)
        counts = jnp.minimum(batch.counts - done, tile_tokens)[rows] * live
        places = (batch.offsets + done)[rows, None] + jnp.arange(tile_tokens)
        owners = jnp.where(live, batch.page_table[rows, 0], SPARE_PAGE)
        own = jax.tree.map(lambda array: array[owners], state)
        given = entries.at[places].get(mode="clip")
        found, own = advance(own, given, (batch.starts + done)[rows], counts)
        places = jnp.where(jnp.arange(tile_tokens) < counts[:, None], places, tokens)
        state = jax.tree.map(lambda array, new: array.at[owners].set(new), state, own)
        return done.at[rows].add(counts), recalled.at[places].set(found, mode="drop"), state

    start = 0 * batch.counts, jnp.zeros((tokens, spec.value_heads, spec.value_dim)), state
    return jax.lax.while_loop(lambda so_far: (so_far[0] < batch.counts).any(), step, start)[1:]


def _advance(
    spec: DeltaNet,
    weights: DeltaWeights,
    state: Recurrent,
    given: Float[Array, "tile entry"],
    start: Int[Array, ""],
    count: Int[Array, ""],
) -> tuple[Recalled, Recurrent]:
    """One row."""
    kept = len(state.log)
    before = spec.conv_width - 1
    end = start + count
    settled = jnp.where(start > 0, state.settled, 0)
    matrices = jnp.where(settled > 0, state.matrices, 0)

    def entries_at(positions: Int[Array, " n"]) -> Float[Array, "n entry"]:
        new = given.at[jnp.maximum(positions - start, 0)].get(mode="clip")
        found = jnp.where(positions[:, None] < start, state.log[positions % kept], new)
        return jnp.where(((positions >= 0) & (positions < end))[:, None], found, 0)

    size = kept - before + len(given)
    entries = entries_at(settled - before + jnp.arange(before + size))
    is_live = settled + jnp.arange(size) < end
    now_settled = jnp.maximum(settled, end - (kept - before))
    recalled, matrices = _delta_rule(
        matrices, now_settled - settled, *_operands(spec, weights, entries, is_live)
    )
    latest = end - 1 - (end - 1 - jnp.arange(kept)) % kept
    log = jnp.where(latest[:, None] >= start, entries_at(latest), state.log)
    own = recalled.swapaxes(0, 1).at[start - settled + jnp.arange(len(given))].get(mode="clip")
    return own, Recurrent(matrices, log, now_settled)


def _operands(
    spec: DeltaNet, weights: DeltaWeights, entries: Float[Array, "before+n entry"], is_live: Array
) -> tuple[Array, ...]:
    """Queries, keys, values, rates of learning and logarithms of decay, each by head."""
    size = len(is_live)
    channels = weights.conv.shape[1]
    keys = spec.convolved["k"]
    taps = [entries[at : at + size, :channels] * tap for at, tap in enumerate(weights.conv)]
    queries, own_keys, values = jnp.split(jax.nn.silu(sum(taps)), [keys, 2 * keys], axis=1)

    def unit(flat: Array) -> Array:
        heads = flat.reshape(size, spec.key_heads, -1)
        heads *= jax.lax.rsqrt((heads * heads).sum(axis=2, keepdims=True) + 1e-6)
        return heads.repeat(spec.value_heads // spec.key_heads, axis=1)

    learning, forgetting = jnp.split(entries[-size:, channels:], 2, axis=1)
    decays = weights.decay_rates * jax.nn.softplus(forgetting + weights.decay_biases)
    operands = [unit(queries) * spec.key_dim**-0.5, unit(own_keys)]
    operands += [values.reshape(size, spec.value_heads, -1)]
    operands += [
        (each * is_live[:, None])[..., None] for each in (jax.nn.sigmoid(learning), decays)
    ]
    return tuple(each.swapaxes(0, 1) for each in operands)


def _delta_rule(
    matrices: Float[Array, "heads key_dim value_dim"],
    taken: Int[Array, ""],
    queries: Float[Array, "heads n key_dim"],
    keys: Float[Array, "heads n key_dim"],
    values: Float[Array, "heads n value_dim"],
    rates: Float[Array, "heads n 1"],
    decays: Float[Array, "heads n 1"],
) -> tuple[Float[Array, "heads n value_dim"], Float[Array, "heads key_dim value_dim"]]:
    """Each token's output, and the matrices after the first `taken` tokens."""
    places = jnp.arange(keys.shape[1])
    faded = jnp.cumsum(decays, axis=1)
    between = jnp.exp(jnp.where(places[:, None] >= places, faded - faded.mT, -jnp.inf))
    errors = rates * (values - jnp.exp(faded) * _product(keys, matrices))
    deltas = _product(_inverse(rates * between * _product(keys, keys.mT)), errors)
    recalled = jnp.exp(faded) * _product(queries, matrices)
    recalled += _product(between * _product(queries, keys.mT), deltas)

    is_taken = places[:, None] < taken
    whole = (decays * is_taken).sum(axis=1, keepdims=True)
    weighted = keys * jnp.exp(jnp.where(is_taken, whole - faded, -jnp.inf))
    return recalled, jnp.exp(whole) * matrices + _product(weighted.mT, deltas)


def _inverse(lower: Float[Array, "heads n n"]) -> Float[Array, "heads n n"]:
    """Of the identity plus what lies below the diagonal, by doubling the blocks that are done."""
    size = lower.shape[-1]
    row, column = jnp.indices((size, size))
    inverse = jnp.broadcast_to(jnp.eye(size), lower.shape)
    for bit in range((size - 1).bit_length()):
        joining = jnp.where(((row ^ column) >> bit == 1) & (row > column), lower, 0)
        inverse -= _product(inverse, _product(joining, inverse))
    return inverse
