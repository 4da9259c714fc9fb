"""One pass for all the proposals, which are then chosen from left to right."""

import dataclasses

import jax
import jax.numpy as jnp

from nebulajax.kernels.paged import block_ops_for
from nebulajax.kernels.ragged import Ragged, spread
from nebulajax.kernels.reference import Kernels
from nebulajax.kv.device import Layers
from nebulajax.models.heads import BlockHead
from nebulajax.programs.drafters.proposals import DraftInput, Proposals, once_if
from nebulajax.programs.passes import run_model


def propose(
    model: BlockHead, layers: Layers, draft_input: DraftInput, kernels: Kernels
) -> Proposals:
    unread = draft_input.batch
    rows = len(draft_input.most)
    own = model.own
    starts = unread.starts + unread.counts
    is_live = draft_input.most > 0
    sizes = (draft_input.limits - starts).clip(0, own.block) * is_live
    blocks = Ragged(starts * is_live, sizes, unread.page_table)
    draft_input = draft_input._replace(most=(sizes - own.first_slot).clip(0, draft_input.most))

    def fill(empty: Proposals) -> Proposals:
        given = (
            draft_input.token_ids,
            unread,
            kernels,
            len(draft_input.token_ids) // rows,
            draft_input.features,
        )
        _, layers, _ = run_model(model, empty.layers, *given)
        token = spread(sizes, rows * own.block)
        token_ids = jnp.where(
            token.within > 0, own.mask_token, empty.last_ids(draft_input)[token.row]
        )
        positions, ops = block_ops_for(model.spec, layers, blocks, kernels)
        hidden, layers = model(token_ids, positions, layers, ops)
        slot = spread(draft_input.most, rows * draft_input.depth)
        firsts = jnp.cumsum(draft_input.most) - draft_input.most
        hidden = hidden[blocks.offsets[slot.row] + own.first_slot + slot.within]
        logits = model.logits(hidden, dataclasses.replace(ops, live_tokens=draft_input.most.sum()))

        def extend(so_far: Proposals) -> Proposals:
            picked = spread(wanted := so_far.going(draft_input), rows).row
            slots = (firsts + so_far.counts)[picked]
            previous = so_far.last_ids(draft_input)[picked]
            going = dataclasses.replace(ops, live_tokens=wanted.sum())
            found = model.after(previous, hidden[slots], logits[slots], going)
            return so_far.extended(draft_input, kernels, *found)

        start = empty._replace(layers=[])
        done = jax.lax.while_loop(lambda so_far: so_far.going(draft_input).any(), extend, start)
        return done._replace(layers=layers)

    empty = Proposals.none(layers, draft_input)
    return once_if(is_live.any(), fill, empty) if draft_input.may_be_idle else fill(empty)
