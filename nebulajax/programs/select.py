"""Chooses which proposals a round verifies, from the draft's, lookup's and the grammars'.

It writes them into the slot table, just beyond each request's committed tokens.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from nebulajax.programs.drafters.lookup import Matches, look_up
from nebulajax.programs.loops import once_if
from nebulajax.programs.round_inputs import Drafts, GuidanceArrays
from nebulajax.programs.slot_table import Field, Rows, SlotTable
from nebulajax.protocol.messages import Limits
from nebulajax.protocol.steps import HIGHEST_CHANCE, LONGEST_MATCH


class Guess(NamedTuple):
    """One drafter's next tokens for each row."""

    token_ids: Int[Array, "rows depth"]
    chances: Float[Array, "rows depth"]  # That each is accepted, if all before it are.
    counts: Int[Array, " rows"]

    @property
    def survivals(self) -> Float[Array, "rows depth"]:
        """The chance that each token is accepted along with all before it."""
        depth = self.chances.shape[1]
        # As a mask, since a cumulative product takes several kernels.
        products = jnp.where(jnp.tri(depth, dtype=bool), self.chances[:, None], 1).prod(axis=2)
        return jnp.where(jnp.arange(depth) < self.counts[:, None], products, 0)


class Proposals(NamedTuple):
    slots: Int[Array, " rows"]
    is_live: Bool[Array, " rows"]  # The others are padding, have ended, or are out of pages.
    lengths: Int[Array, " rows"]
    counts: Int[Array, " rows"]  # Of proposals to verify.
    # All that the last round can have committed, and then the proposals. Masks are made from them.
    nearby_tokens: Int[Array, "rows 2*depth+1"]
    # The round judges each drafter's guess, whether or not that is what it verifies.
    draft: Guess
    lookup: Guess
    match_lengths: Int[Array, " rows"]

    @property
    def samples(self) -> Int[Array, " rows"]:
        """How many tokens the target reads for each row, and chooses."""
        return jnp.where(self.is_live, 1 + self.counts, 0)


class Room(NamedTuple):
    """In the target's pass."""

    proposals: Int[Array, ""]
    chunk_tokens: Int[Array, ""]  # That it reads besides.


def select(
    table: SlotTable,
    slots: Int[Array, " rows"],
    drafts: Drafts,
    forced: Drafts,
    guidance: GuidanceArrays,
    room: Room,
    limits: Limits,
    platform: str,
) -> tuple[SlotTable, Proposals]:
    """`forced` has the tokens that each row's grammar leaves no choice about."""
    rows = table.rows(slots)
    lengths = rows.lengths
    longest = jnp.minimum(rows.ints(Field.MAX_LENGTH) - 1, rows.ints(Field.TARGET_CAPACITY))
    is_live = lengths <= longest
    depth = limits.most_proposals
    most = (longest - lengths).clip(0, depth)

    draft = _draft_guess(rows, _widened(drafts, depth), guidance, most)
    table = table.with_tokens(slots, lengths, draft.token_ids)
    chosen = draft
    lookup = draft._replace(counts=jnp.zeros_like(most))
    match_lengths = jnp.zeros_like(most)
    if limits.lookup_depth:
        lookup, match_lengths, chosen = _with_lookup(table, rows, draft, guidance, most, platform)
        chosen = _with_forced(chosen, _widened(forced, depth), most)
        table = table.with_tokens(slots, lengths, chosen.token_ids)

    counts = chosen.counts
    if depth:
        counts = once_if(
            guidance.trims & counts.any(),
            lambda _: _likeliest(chosen, is_live.sum(), guidance, room, platform),
            counts,
        )
    nearby = lengths[:, None] + jnp.arange(-depth - 1, depth)
    nearby_tokens = table.tokens_at(slots, nearby)
    return table, Proposals(
        slots, is_live, lengths, counts, nearby_tokens, draft, lookup, match_lengths
    )


def _widened(drafts: Drafts, depth: int) -> Drafts:
    padding = ((0, 0), (0, depth - drafts.token_ids.shape[1]))
    return Drafts(
        jnp.pad(drafts.token_ids, padding), jnp.pad(drafts.confidences, padding), drafts.counts
    )


def _draft_guess(
    rows: Rows, drafts: Drafts, guidance: GuidanceArrays, most: Int[Array, " rows"]
) -> Guess:
    """A chance is a confidence to a fitted power, as `sched/speculation/acceptance.py` explains."""
    exponents = jnp.exp(guidance.calibration + rows.floats(Field.CALIBRATION))
    chances = jnp.minimum(drafts.confidences, HIGHEST_CHANCE) ** exponents[:, None]
    return Guess(drafts.token_ids, chances, jnp.minimum(drafts.counts, most))


def _with_lookup(
    table: SlotTable,
    rows: Rows,
    draft: Guess,
    guidance: GuidanceArrays,
    most: Int[Array, " rows"],
    platform: str,
) -> tuple[Guess, Int[Array, " rows"], Guess]:
    """Lookup's own guess, the lengths of its matches, and the guess to propose.

    That is the draft's, extended by lookup, unless lookup alone should commit more tokens.
    """
    size, depth = draft.token_ids.shape
    lengths = jnp.where(most > 0, rows.lengths, 0)
    with_draft = jnp.where(draft.counts > 0, lengths + draft.counts, 0)
    both_lengths = jnp.concatenate([lengths, with_draft])
    both = look_up(table, jnp.tile(rows.slots, 2), both_lengths, depth, platform)
    alone = _lookup_guess(Matches(*(array[:size] for array in both)), guidance, most)
    extension = _lookup_guess(
        Matches(*(array[size:] for array in both)), guidance, most - draft.counts
    )

    places = jnp.arange(depth) - draft.counts[:, None]

    def after_draft(drafted: Array, following: Array) -> Array:
        moved = jnp.take_along_axis(following, jnp.maximum(places, 0), axis=1)
        return jnp.where(places < 0, drafted, moved)

    extended = Guess(
        after_draft(draft.token_ids, extension.token_ids),
        after_draft(draft.chances, extension.chances),
        draft.counts + extension.counts,
    )
    is_alone_better = alone.survivals.sum(axis=1) > extended.survivals.sum(axis=1)
    chosen = Guess(
        jnp.where(is_alone_better[:, None], alone.token_ids, extended.token_ids),
        jnp.where(is_alone_better[:, None], alone.chances, extended.chances),
        jnp.where(is_alone_better, alone.counts, extended.counts),
    )
    return alone, both.lengths[:size], chosen


def _lookup_guess(matches: Matches, guidance: GuidanceArrays, most: Int[Array, " rows"]) -> Guess:
    """Each token that is accepted makes the match one longer."""
    depth = matches.token_ids.shape[1]
    lengths = jnp.minimum(matches.lengths[:, None] + jnp.arange(depth), LONGEST_MATCH)
    chances = jnp.minimum(guidance.lookup_chances[lengths], HIGHEST_CHANCE)
    return Guess(matches.token_ids, chances, jnp.minimum(matches.counts, most))


def _with_forced(guess: Guess, forced: Drafts, most: Int[Array, " rows"]) -> Guess:
    """Forced tokens come first. The guess goes on after them only if it began with them too."""
    counts = jnp.minimum(forced.counts, most)
    is_forced = jnp.arange(guess.token_ids.shape[1]) < counts[:, None]
    agrees = (~is_forced | (guess.token_ids == forced.token_ids)).all(axis=1)
    return Guess(
        jnp.where(is_forced, forced.token_ids, guess.token_ids),
        jnp.where(is_forced, forced.confidences, guess.chances),
        jnp.where(agrees, jnp.maximum(guess.counts, counts), counts),
    )


def _likeliest(
    guess: Guess, live_rows: Int[Array, ""], guidance: GuidanceArrays, room: Room, platform: str
) -> Int[Array, " rows"]:
    """How many of each row's proposals to keep: the likeliest, for the most tokens a second.

    A row's survivals only fall, so any number of the likeliest is a prefix of each row's.
    """
    survivals = guess.survivals.ravel()
    # If each proposal were the last to be kept. A row commits one token whatever is verified.
    kept, expected_accepted = _ranked(survivals, platform)
    expected_tokens = live_rows + expected_accepted

    def pass_ns(tokens: Array) -> Array:
        return guidance.round_ns.at[tokens].get(mode="clip")

    # A chunk takes its own time whatever is proposed, so that is no reason to propose more.
    chunk_ns = pass_ns(live_rows + room.chunk_tokens) - pass_ns(live_rows)

    def round_ns(proposals: Array) -> Array:
        return pass_ns(live_rows + proposals + room.chunk_tokens) - chunk_ns

    fits = (survivals > 0) & (kept <= room.proposals)
    rates = jnp.where(fits, expected_tokens / round_ns(kept), 0)
    best = rates.argmax()
    best_count = jnp.where(rates[best] > live_rows / round_ns(0 * best), kept[best], 0)
    return (kept <= best_count).reshape(guess.chances.shape).sum(axis=1)


def _ranked(
    survivals: Float[Array, " proposals"], platform: str
) -> tuple[Int[Array, " proposals"], Float[Array, " proposals"]]:
    """Each one's rank from 1, the earlier first in a tie, and the sum of all up to that rank.

    An accelerator compares every pair, which takes it one kernel where a sort would take many.
    """
    places = jnp.arange(len(survivals))
    if platform == "cpu":
        in_order, order = jax.lax.top_k(survivals, len(survivals))
        ranks = jnp.zeros_like(places).at[order].set(places, unique_indices=True)
        return ranks + 1, jnp.cumsum(in_order)[ranks]
    is_tie_before = (survivals == survivals[:, None]) & (places <= places[:, None])
    is_up_to = (survivals > survivals[:, None]) | is_tie_before
    return is_up_to.sum(axis=1), jnp.where(is_up_to, survivals, 0).sum(axis=1)
