"""A pass for each proposal, as a model drafts, and a head that feeds its own state back.

Depth is a trip count, so it needs no program of its own. The first pass also catches up.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from nebulajax.kernels.ragged import Ragged, spread
from nebulajax.kernels.reference import Kernels
from nebulajax.kv.device import Layers
from nebulajax.models.decoder import Decoder
from nebulajax.models.heads import Head
from nebulajax.programs.drafters.proposals import DraftInput, Proposals, once_if
from nebulajax.programs.passes import run_model

_State = tuple[Proposals, Float[Array, "rows hidden"] | None]  # With what a head feeds back.


def propose(model: Decoder, layers: Layers, draft_input: DraftInput, kernels: Kernels) -> Proposals:
    unread = draft_input.batch
    rows = len(draft_input.most)

    def extend(width: int, state: _State) -> _State:
        so_far, fed_back = state
        wanted = so_far.going(draft_input)
        is_first = so_far.counts == 0
        counts = jnp.where(is_first, unread.counts, 1) * wanted
        ends = unread.starts + unread.counts + so_far.counts
        batch = Ragged((ends - counts) * wanted, counts, unread.page_table)
        token = spread(counts, width * rows)
        is_given = is_first[token.row]
        places = unread.offsets[token.row] + token.within
        token_ids = jnp.where(
            is_given, draft_input.token_ids[places], so_far.last_ids(draft_input)[token.row]
        )
        features = None
        if draft_input.features is not None and fed_back is not None:
            features = jnp.where(
                is_given[:, None], draft_input.features[places], fed_back[token.row]
            )
        hidden, layers, ops = run_model(
            model, so_far.layers, token_ids, batch, kernels, width, features
        )
        last = hidden[(batch.offsets + counts - 1)[spread(wanted, rows).row]]
        logits = model.logits(last, dataclasses.replace(ops, live_tokens=wanted.sum()))
        if isinstance(model, Head):
            logits = model.in_target_order(logits)
            fed_back = model.as_feature(last, ops)[jnp.cumsum(wanted) - wanted]
        return so_far._replace(layers=layers).extended(draft_input, kernels, logits), fed_back

    is_head = isinstance(model, Head)
    width = len(draft_input.token_ids) // rows
    empty = jnp.zeros((rows, model.spec.hidden_size), model.dtype) if is_head else None
    state = Proposals.none(layers, draft_input), empty
    if not draft_input.may_be_idle:
        state = extend(width, state)
        width = 1
    elif is_head:  # A model has little to catch up on, and too many layers to compile them twice.
        state = once_if(draft_input.most.any(), functools.partial(extend, width), state)
        width = 1
    step = functools.partial(extend, width)
    return jax.lax.while_loop(lambda own: own[0].going(draft_input).any(), step, state)[0]
