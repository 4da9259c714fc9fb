"""One pass over a block for all the proposals, which are then chosen from left to right."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from nebulajax.kernels.paged import block_ops_for
from nebulajax.kernels.ragged import Ragged, spread
from nebulajax.kernels.reference import Kernels
from nebulajax.kv.device import Layers
from nebulajax.programs.drafters.drafting import Drafting, DraftInput
from nebulajax.programs.passes import run_model


def propose(model: Any, layers: Layers, given: DraftInput, kernels: Kernels) -> Drafting:
    """`model` is a head whose spec has a block, with `after` as in `drafters/dflash/head.py`."""
    head = model.own
    unread = given.unread
    rows = len(given.most)
    width = len(given.token_ids) // rows
    _, layers, _ = run_model(model, layers, given.token_ids, unread, kernels, width, given.features)

    # A block is a row's last token and then masks. It is cut short where the row's pages end.
    is_live = given.most > 0
    starts = jnp.where(is_live, unread.starts + unread.counts, 0)
    sizes = jnp.where(is_live, (given.capacities - starts).clip(0, head.block), 0)
    blocks = Ragged(starts, sizes, unread.page_table)
    given = given._replace(most=(sizes - head.first_slot).clip(0, given.most))
    drafting = Drafting.begin([], given)
    token = spread(sizes, rows * head.block)
    token_ids = jnp.where(token.within > 0, head.mask_token, drafting.last_ids(given)[token.row])
    positions, ops = block_ops_for(model.spec, layers, blocks, kernels)
    hidden, layers = model(token_ids, positions, layers, ops)

    proposal = spread(given.most, rows * given.depth)
    hidden = hidden[blocks.offsets[proposal.row] + head.first_slot + proposal.within]
    logits = model.logits(hidden, dataclasses.replace(ops, live_tokens=given.most.sum()))
    firsts = jnp.cumsum(given.most) - given.most

    def extend(drafting: Drafting) -> Drafting:
        going = drafting.going(given)
        picked = spread(going, rows).row
        places = (firsts + drafting.counts)[picked]
        previous = drafting.last_ids(given)[picked]
        going_ops = dataclasses.replace(ops, live_tokens=going.sum())
        return drafting.extended(
            given, *model.after(previous, hidden[places], logits[places], going_ops)
        )

    done = jax.lax.while_loop(lambda drafting: drafting.going(given).any(), extend, drafting)
    return done._replace(layers=layers)
