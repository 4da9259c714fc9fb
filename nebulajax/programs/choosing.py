"""Chooses a token from each row of logits, under its request's options.

Every position gets its argmax. Those that sample, or have any other option, are then done again, a
slice of them at a time. So options cost only the requests that use them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from nebulajax.kernels.reference import Kernels
from nebulajax.programs.loops import once_if
from nebulajax.programs.slot_table import Field, Rows, SlotTable
from nebulajax.sampling import masks, penalties
from nebulajax.sampling.choice import Argmax, score
from nebulajax.sampling.filters import transform
from nebulajax.sampling.logprobs import Logprobs, logprobs_of, no_logprobs
from nebulajax.sampling.noise import TargetIds

# If fewer of a draft's greedy rows have penalties or biases, it drafts without them. Applying them
# in each of its passes would cost the other rows more than those few gain in acceptance.
LEAST_EDITED_SHARE = 1 / 8


class Samples(NamedTuple):
    """What each row of logits is for. Padding comes last."""

    slots: Int[Array, " samples"]
    positions: Int[Array, " samples"]  # Of the token to choose.
    known: Int[Array, " samples"]  # The penalties count so many of the slot's tokens.
    is_live: Bool[Array, " samples"]


class Constraints(NamedTuple):
    """The tokens that each sample may be, as `worker/masks.py` has worked them out."""

    allowed: UInt32[Array, "masks words"]
    # Where a model may call a tool or answer, the tokens that begin a call. Its unmasked choice
    # stands if it is one of them, and only otherwise does `allowed` apply.
    calls: UInt32[Array, "masks words"]
    indexes: Int[Array, " samples"]  # In those two.
    is_constrained: Bool[Array, " samples"]
    may_call: Bool[Array, " samples"]


class Choices(NamedTuple):
    chosen: Argmax
    logprobs: Logprobs | None  # A target's, for the requests that want them.


class Chooser(NamedTuple):
    table: SlotTable
    kernels: Kernels
    slice_size: int
    # For a draft with another tokenizer. Penalties and biases name the target's tokens, so it
    # drafts without them.
    target_ids: TargetIds | None = None

    def for_draft(self, logits: Float[Array, "samples vocab"], samples: Samples) -> Argmax:
        """A draft runs unmasked, which can only lower its acceptance."""
        rows = self.table.rows(samples.slots)
        plain = Choices(self.kernels.argmax(logits, samples.is_live.sum()), None)
        is_wanted = samples.is_live & (rows.floats(Field.TEMPERATURE) > 0)
        if self.target_ids is None:
            has_edits = samples.is_live & _has_edits(rows, samples.positions)
            are_edits_common = has_edits.sum() >= LEAST_EDITED_SHARE * samples.is_live.sum()
            is_wanted |= has_edits & are_edits_common
        chosen = self._in_slices(logits, samples, None, is_wanted, plain).chosen
        if self.target_ids is None:
            return chosen
        translated = self.target_ids.token_ids.at[chosen.token_ids].get(mode="clip")
        return chosen._replace(token_ids=jnp.minimum(translated, self.target_ids.vocab_size - 1))

    def for_target(
        self,
        logits: Float[Array, "samples vocab"],
        argmax: Argmax,
        samples: Samples,
        constraints: Constraints,
    ) -> Choices:
        """A sample that may be a call is chosen twice: with its mask, and then without."""
        size, vocab = logits.shape
        has_options = self.table.rows(samples.slots).ints(Field.HAS_OPTIONS) > 0
        is_wanted = jnp.concatenate([has_options, constraints.may_call]) & jnp.tile(
            samples.is_live, 2
        )
        plain = Choices(argmax, no_logprobs(size, vocab))
        twice = jax.tree.map(lambda array: jnp.concatenate([array, array]), plain)
        both = self._in_slices(logits, samples, constraints, is_wanted, twice)

        unmasked = both.chosen.token_ids[size:]
        is_call = constraints.may_call & masks.allows(
            constraints.calls, constraints.indexes, unmasked
        )
        standing = jnp.arange(size) + jnp.where(is_call, size, 0)
        return jax.tree.map(lambda array: array[standing], both)

    def _in_slices(
        self,
        logits: Float[Array, "samples vocab"],
        samples: Samples,
        constraints: Constraints | None,
        is_wanted: Bool[Array, " items"],
        choices: Choices,
    ) -> Choices:
        """Replaces the choices of the wanted items. An item is a sample, or its unmasked twin."""
        size = len(logits)
        items = len(is_wanted)
        count = is_wanted.sum()
        ranks = jnp.where(is_wanted, jnp.cumsum(is_wanted) - 1, items)
        wanted_items = jnp.zeros(items, jnp.int32).at[ranks].set(jnp.arange(items), mode="drop")

        def choose_slice(carry: tuple[Array, Choices]) -> tuple[Array, Choices]:
            done, choices = carry
            # The last slice repeats its last item.
            picked = wanted_items[jnp.minimum(done + jnp.arange(self.slice_size), count - 1)]
            sources = picked % size
            allowed = None
            if constraints is not None:
                is_constrained = constraints.is_constrained[sources] & (picked < size)
                allowed = (constraints.allowed, constraints.indexes[sources], is_constrained)
            part = Samples(*(column[sources] for column in samples))
            found = self._choose(logits[sources], part, allowed)
            choices = jax.tree.map(lambda old, new: old.at[picked].set(new), choices, found)
            return done + self.slice_size, choices

        start = (jnp.zeros_like(count), choices)
        return jax.lax.while_loop(lambda carry: carry[0] < count, choose_slice, start)[1]

    def _choose(
        self,
        logits: Float[Array, "slice vocab"],
        samples: Samples,
        allowed: tuple[Array, Array, Array] | None,
    ) -> Choices:
        rows = self.table.rows(samples.slots)
        edited = logits
        if self.target_ids is None:
            edited = once_if(
                _has_edits(rows, samples.positions).any(),
                lambda logits: _edit(logits, self.table, rows, samples),
                logits,
            )
        if allowed is not None:
            table, indexes, is_constrained = allowed
            edited = once_if(
                is_constrained.any(),
                lambda logits: masks.apply(logits, table[indexes], is_constrained),
                edited,
            )
        scores = score(
            edited, samples.positions, rows.sampling, self.target_ids, self.kernels.add_noise
        )
        chosen = self.kernels.argmax(scores, jnp.int32(len(scores)))
        if allowed is None:
            return Choices(chosen, None)
        logprobs = once_if(
            rows.ints(Field.WANTS_LOGPROBS).any(),
            lambda _: logprobs_of(_reported(logits, edited, rows), chosen.token_ids),
            no_logprobs(*logits.shape),
        )
        return Choices(chosen, logprobs)


def _reported(
    logits: Float[Array, "rows vocab"], edited: Float[Array, "rows vocab"], rows: Rows
) -> Float[Array, "rows vocab"]:
    """The model's own logits, or those that a row is sampled from, if it asks for them."""
    is_processed = rows.ints(Field.PROCESSES_LOGPROBS)[:, None] > 0
    return once_if(
        is_processed.any(),
        lambda logits: jnp.where(is_processed, transform(edited, rows.sampling), logits),
        logits,
    )


def _has_edits(rows: Rows, positions: Int[Array, " rows"]) -> Bool[Array, " rows"]:
    has_biases = rows.ints(Field.BIAS_COUNT) > 0
    has_penalty = rows.ints(Field.HAS_PENALTY) > 0
    return has_biases | has_penalty | (positions < rows.ints(Field.MIN_LENGTH))


def _edit(
    logits: Float[Array, "rows vocab"], table: SlotTable, rows: Rows, samples: Samples
) -> Float[Array, "rows vocab"]:
    """Applies biases, then the penalties, and then `min_tokens`."""
    slots = rows.slots
    bias_values = table.bias_values[slots].view(jnp.float32)
    logits = penalties.add(
        logits, table.bias_tokens[slots], bias_values, rows.ints(Field.BIAS_COUNT)
    )

    occurrences = penalties.count_occurrences(
        lambda positions: table.tokens_at(slots, positions),
        lengths=samples.known * rows.ints(Field.HAS_PENALTY),
        prompt_lengths=rows.ints(Field.PROMPT_LENGTH),
        vocab=logits.shape[1],
    )
    logits = penalties.penalize(
        logits,
        occurrences,
        repetition=rows.floats(Field.REPETITION_PENALTY),
        frequency=rows.floats(Field.FREQUENCY_PENALTY),
        presence=rows.floats(Field.PRESENCE_PENALTY),
    )

    is_too_soon = samples.positions < rows.ints(Field.MIN_LENGTH)
    banned = jnp.where(is_too_soon, rows.ints(Field.STOP_COUNT), 0)
    return penalties.ban(logits, table.stop_tokens[slots], banned)
