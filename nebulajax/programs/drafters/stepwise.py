"""A pass for each proposal, as a model drafts, and a head that feeds its own state back.

Depth is a trip count, so it needs no program of its own. The first pass also catches up.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from nebulajax.kernels.ragged import spread
from nebulajax.kernels.reference import Kernels
from nebulajax.kv.device import Layers
from nebulajax.models.decoder import Decoder
from nebulajax.models.heads import Head
from nebulajax.programs.drafters.drafting import Drafting, DraftInput
from nebulajax.programs.passes import run_model


class _State(NamedTuple):
    drafting: Drafting
    fed_back: Float[Array, "rows hidden"] | None  # A head's stand-in for the next feature.


def propose(model: Decoder, layers: Layers, given: DraftInput, kernels: Kernels) -> Drafting:
    rows = len(given.most)
    fed_back = None
    if isinstance(model, Head):
        fed_back = jnp.zeros((rows, model.spec.hidden_size), model.dtype)
    state = _State(Drafting.begin(layers, given), fed_back)

    width = len(given.token_ids) // rows
    if given.has_own_first_pass:
        state = _one_pass(model, given, kernels, width, state)
        width = 1
    next_pass = functools.partial(_one_pass, model, given, kernels, width)
    done = jax.lax.while_loop(lambda state: state.drafting.going(given).any(), next_pass, state)
    return done.drafting


def _one_pass(
    model: Decoder, given: DraftInput, kernels: Kernels, width: int, state: _State
) -> _State:
    """Adds a proposal to each row that is going. The pass has `width` tokens for each row."""
    drafting, fed_back = state
    unread = given.unread
    rows = len(given.most)
    going = drafting.going(given)
    is_first = drafting.counts == 0
    counts = jnp.where(is_first, unread.counts, 1) * going
    ends = unread.starts + unread.counts + drafting.counts
    batch = unread._replace(starts=(ends - counts) * going, counts=counts)

    token = spread(counts, width * rows)
    is_given = is_first[token.row]
    places = unread.offsets[token.row] + token.within
    token_ids = jnp.where(is_given, given.token_ids[places], drafting.last_ids(given)[token.row])
    features = None
    if given.features is not None and fed_back is not None:
        features = jnp.where(is_given[:, None], given.features[places], fed_back[token.row])
    hidden, layers, ops = run_model(
        model, drafting.layers, token_ids, batch, kernels, width, features
    )

    last_hidden = hidden[(batch.offsets + counts - 1)[spread(going, rows).row]]
    logits = model.logits(last_hidden, dataclasses.replace(ops, live_tokens=going.sum()))
    if isinstance(model, Head):
        logits = model.in_target_order(logits)
        fed_back = model.as_feature(last_hidden, ops)[jnp.cumsum(going) - going]
    return _State(drafting._replace(layers=layers).extended(given, logits), fed_back)
