"""Ends a round: chooses the target's tokens, accepts the proposals that equal them, and commits.

Each position is chosen under the penalties and the mask of the tokens before it, proposals
included. So the output is what decoding one token at a time would give.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from nebulajax.kernels.ragged import spread
from nebulajax.programs.choosing import Chooser, Constraints, Samples
from nebulajax.programs.select import Guess, Proposals
from nebulajax.programs.slot_table import Field, Rows, SlotTable
from nebulajax.protocol.messages import NOT_FINITE, Role
from nebulajax.protocol.steps import LONGEST_MATCH
from nebulajax.sampling.choice import Argmax
from nebulajax.sampling.logprobs import Logprobs

UNCONSTRAINED = -1

_LEARNING_RATE = 0.1  # Of a request's own calibration.
_CALIBRATION_LIMIT = 3.0


class MaskTable(NamedTuple):
    """As in `Constraints`, for each place of each row. Only a row with masks has any written."""

    allowed: UInt32[Array, "batch_rows*width words"]
    calls: UInt32[Array, "batch_rows*width words"]


class ConstrainedRows(NamedTuple):
    # The places that have a mask, beyond which nothing is committed, or else `UNCONSTRAINED`.
    counts: Int[Array, " batch_rows"]
    may_call: Int[Array, " batch_rows"]


class Counts(NamedTuple):
    """For each row. They cross to the host as one array."""

    is_live: Int[Array, " rows"]
    committed: Int[Array, " rows"]
    drafted: Int[Array, " rows"]
    draft_hits: Int[Array, " rows"]
    proposed: Int[Array, " rows"]
    accepted: Int[Array, " rows"]
    draft_valid: Int[Array, " rows"]
    has_ended: Int[Array, " rows"]


class Committed(NamedTuple):
    counts: Int[Array, "counts rows"]  # The fields of `Counts`.
    token_ids: Int[Array, "rows width"]
    calibrations: Float[Array, " rows"]
    draft_verdicts: Float[Array, " 3"]  # The first three fields of `Verdicts`.
    lookup_verdicts: Int[Array, "2 longest_match+1"]  # The other two.
    logprobs: Logprobs  # For each row's places.


def commit(
    chooser: Chooser,
    proposals: Proposals,
    logits: Float[Array, "verify_tokens vocab"],
    argmax: Argmax,
    masks: MaskTable,
    constrained_rows: ConstrainedRows,
) -> tuple[SlotTable, Committed]:
    table = chooser.table
    rows = table.rows(proposals.slots)
    lengths = proposals.lengths
    width = proposals.draft.token_ids.shape[1] + 1
    chosen, logprobs = _choose(chooser, proposals, logits, argmax, masks, constrained_rows, width)

    # The proposals that the target chose too are accepted, and its next choice follows them.
    places = jnp.arange(width - 1)
    proposed = proposals.nearby_tokens[:, width:]
    judged = jnp.where(
        constrained_rows.counts == UNCONSTRAINED, proposals.samples, constrained_rows.counts
    )
    is_accepted = (proposed == chosen[:, :-1]) & (places < judged[:, None] - 1)
    accepted = _first(~is_accepted)
    first_stop = _first(_is_stop(table, rows, chosen))
    committed = jnp.minimum(jnp.minimum(accepted, first_stop) + 1, judged)

    new_lengths = lengths + committed
    max_lengths = rows.ints(Field.MAX_LENGTH)
    has_ended = (first_stop < committed) | (new_lengths == max_lengths)

    draft_tries, draft_hits = _judge(proposals.draft, chosen, committed)
    overconfidence = jnp.where(draft_tries, proposals.draft.chances - draft_hits, 0).sum(axis=1)
    calibrations = rows.floats(Field.CALIBRATION) + _LEARNING_RATE * overconfidence
    calibrations = calibrations.clip(-_CALIBRATION_LIMIT, _CALIBRATION_LIMIT)
    draft_valid = jnp.minimum(lengths + draft_hits.sum(axis=1), new_lengths - 1)
    if Role.DRAFT in table.pages:  # In a pool only the scheduler knows how far the draft has read.
        draft_valid = jnp.minimum(draft_valid, rows.ints(Field.DRAFT_VALID))

    changes = {
        Field.LENGTH: new_lengths,
        Field.MAX_LENGTH: jnp.where(has_ended, 0, max_lengths),
        Field.DRAFT_VALID: draft_valid,
        Field.CALIBRATION: calibrations,
    }
    table = table.with_fields(rows.slots, proposals.is_live, changes)
    # The accepted proposals are in their places already.
    next_tokens = jnp.take_along_axis(chosen, accepted[:, None], axis=1)
    table = table.with_tokens(rows.slots, lengths + accepted, jnp.maximum(next_tokens, 0))

    counts = Counts(
        is_live=proposals.is_live,
        committed=committed,
        drafted=proposals.draft.counts,
        draft_hits=draft_hits.sum(axis=1),
        proposed=proposals.counts,
        accepted=accepted,
        draft_valid=draft_valid,
        has_ended=has_ended & proposals.is_live,
    )
    draft_rejections = draft_tries & ~draft_hits
    return table, Committed(
        counts=jnp.stack(counts, dtype=jnp.int32),
        token_ids=chosen,
        calibrations=calibrations,
        draft_verdicts=jnp.stack([draft_hits.sum(), draft_rejections.sum(), overconfidence.sum()]),
        lookup_verdicts=_lookup_verdicts(proposals, chosen, committed),
        logprobs=logprobs,
    )


def write_masks(
    masks: MaskTable, indexes: Int[Array, " slice"], bits: UInt32[Array, "slice words"]
) -> MaskTable:
    """`indexes` count through the first array and then the second. Padding lies beyond both."""
    size = len(masks.allowed)
    in_calls = jnp.where(indexes >= size, indexes - size, size)
    return MaskTable(
        masks.allowed.at[indexes].set(bits, mode="drop"),
        masks.calls.at[in_calls].set(bits, mode="drop"),
    )


def _choose(
    chooser: Chooser,
    proposals: Proposals,
    logits: Float[Array, "verify_tokens vocab"],
    argmax: Argmax,
    masks: MaskTable,
    constrained_rows: ConstrainedRows,
    width: int,
) -> tuple[Int[Array, "rows width"], Logprobs]:
    """The target's choice after each row's last committed token, and after each proposal."""
    sample = spread(proposals.samples, len(logits))
    positions = proposals.lengths[sample.row] + sample.within
    samples = Samples(proposals.slots[sample.row], positions, positions, sample.live)
    is_constrained = sample.within < constrained_rows.counts[sample.row]
    constraints = Constraints(
        allowed=masks.allowed,
        calls=masks.calls,
        indexes=sample.row * width + sample.within,
        is_constrained=is_constrained,
        may_call=is_constrained & (constrained_rows.may_call[sample.row] > 0),
    )
    choices = chooser.for_target(logits, argmax, samples, constraints)

    offsets = jnp.cumsum(proposals.samples) - proposals.samples
    by_row = offsets[:, None] + jnp.arange(width)
    chosen = choices.chosen.checked(NOT_FINITE)
    return jax.tree.map(lambda array: array.at[by_row].get(mode="clip"), (chosen, choices.logprobs))


def _first(is_so: Bool[Array, "rows n"]) -> Int[Array, " rows"]:
    """The first place in each row where it is so, or else the row's size."""
    size = is_so.shape[1]
    return jnp.where(is_so, jnp.arange(size), size).min(axis=1, initial=size)


def _is_stop(
    table: SlotTable, rows: Rows, token_ids: Int[Array, "rows width"]
) -> Bool[Array, "rows width"]:
    stops = table.stop_tokens[rows.slots]
    is_set = jnp.arange(stops.shape[1]) < rows.ints(Field.STOP_COUNT)[:, None]
    stops = jnp.where(is_set, stops, NOT_FINITE)
    return (token_ids[:, :, None] == stops[:, None]).any(axis=2) | (token_ids == NOT_FINITE)


def _judge(
    guess: Guess, chosen: Int[Array, "rows width"], committed: Int[Array, " rows"]
) -> tuple[Bool[Array, "rows depth"], Bool[Array, "rows depth"]]:
    """Which of a guess's tokens the committed ones put to the test, and which of those were right.

    The first token that was not verified is tested too, by the target's own next one.
    """
    places = jnp.arange(guess.token_ids.shape[1])
    is_known = places < jnp.minimum(guess.counts, committed)[:, None]
    first_miss = _first(guess.token_ids != chosen[:, :-1])[:, None]
    return is_known & (places <= first_miss), is_known & (places < first_miss)


def _lookup_verdicts(
    proposals: Proposals, chosen: Int[Array, "rows width"], committed: Int[Array, " rows"]
) -> Int[Array, "2 longest_match+1"]:
    tries, hits = _judge(proposals.lookup, chosen, committed)
    lengths = proposals.match_lengths[:, None] + jnp.arange(tries.shape[1])
    has_length = jnp.minimum(lengths, LONGEST_MATCH)[:, :, None] == jnp.arange(LONGEST_MATCH + 1)
    return (jnp.stack([tries, hits])[..., None] & has_length).sum(axis=(1, 2))
