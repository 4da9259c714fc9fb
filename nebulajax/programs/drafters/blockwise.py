"""One pass for all the proposals, which are then chosen from left to right."""

import dataclasses

import jax
import jax.numpy as jnp

from nebulajax.kernels.paged import block_ops_for
from nebulajax.kernels.ragged import Ragged, spread
from nebulajax.kernels.reference import Kernels
from nebulajax.kv.device import Layers
from nebulajax.models.heads import BlockHead
from nebulajax.programs.drafters.proposals import Asked, Proposals, once_if
from nebulajax.programs.passes import run_model


def propose(model: BlockHead, layers: Layers, asked: Asked, kernels: Kernels) -> Proposals:
    unread = asked.batch
    rows = len(asked.most)
    own = model.own
    starts = unread.starts + unread.counts
    is_live = asked.most > 0
    sizes = (asked.limits - starts).clip(0, own.block) * is_live
    blocks = Ragged(starts * is_live, sizes, unread.page_table)
    asked = asked._replace(most=(sizes - own.first_slot).clip(0, asked.most))

    def fill(empty: Proposals) -> Proposals:
        given = (asked.token_ids, unread, kernels, len(asked.token_ids) // rows, asked.features)
        _, layers, _ = run_model(model, empty.layers, *given)
        token = spread(sizes, rows * own.block)
        token_ids = jnp.where(token.within > 0, own.mask_token, empty.last_ids(asked)[token.row])
        positions, ops = block_ops_for(model.spec, layers, blocks, kernels)
        hidden, layers = model(token_ids, positions, layers, ops)
        slot = spread(asked.most, rows * asked.depth)
        firsts = jnp.cumsum(asked.most) - asked.most
        hidden = hidden[blocks.offsets[slot.row] + own.first_slot + slot.within]
        logits = model.logits(hidden, dataclasses.replace(ops, live_tokens=asked.most.sum()))

        def extend(so_far: Proposals) -> Proposals:
            picked = spread(wanted := so_far.going(asked), rows).row
            slots = (firsts + so_far.counts)[picked]
            previous = so_far.last_ids(asked)[picked]
            going = dataclasses.replace(ops, live_tokens=wanted.sum())
            found = model.after(previous, hidden[slots], logits[slots], going)
            return so_far.extended(asked, kernels, *found)

        start = empty._replace(layers=[])
        done = jax.lax.while_loop(lambda so_far: so_far.going(asked).any(), extend, start)
        return done._replace(layers=layers)

    empty = Proposals.none(layers, asked)
    return once_if(is_live.any(), fill, empty) if asked.may_be_idle else fill(empty)
