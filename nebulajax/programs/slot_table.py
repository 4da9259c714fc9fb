"""The slot table, which lives on the device: each request's tokens, options and pages.

Every array has a row for each slot, and then a spare row of zeros for padding. All hold int32,
floats as their bits, so that any change is one kind of scatter.
"""

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from nebulajax.kernels.ragged import Ragged, spread
from nebulajax.kv.pages import pages_for
from nebulajax.params import MAX_BIASES
from nebulajax.protocol.messages import Limits, Role
from nebulajax.protocol.steps import MOST_STOP_TOKENS, REFERENCE_TOKENS
from nebulajax.sampling.filters import SamplingRows


class Field(enum.IntEnum):
    """The columns of `SlotTable.fields`."""

    # Rounds change these.
    LENGTH = 0  # Of the prompt and all that is committed.
    MAX_LENGTH = enum.auto()  # 0 once the request has ended.
    DRAFT_VALID = enum.auto()
    CALIBRATION = enum.auto()
    # Grants change these: the tokens that each model has pages for.
    TARGET_CAPACITY = enum.auto()
    DRAFT_CAPACITY = enum.auto()
    REFERENCE_LENGTH = enum.auto()  # Each new reference changes it.
    # The rest is set when a request joins.
    PROMPT_LENGTH = enum.auto()
    TEMPERATURE = enum.auto()
    TOP_K = enum.auto()
    TOP_P = enum.auto()
    MIN_P = enum.auto()
    KEY_LOW = enum.auto()
    KEY_HIGH = enum.auto()
    HAS_OPTIONS = enum.auto()  # Whether it needs more than the argmax of its logits.
    HAS_PENALTY = enum.auto()
    PRESENCE_PENALTY = enum.auto()
    FREQUENCY_PENALTY = enum.auto()
    REPETITION_PENALTY = enum.auto()
    MIN_LENGTH = enum.auto()  # Stop tokens are banned at positions below this.
    STOP_COUNT = enum.auto()
    BIAS_COUNT = enum.auto()
    WANTS_LOGPROBS = enum.auto()
    PROCESSES_LOGPROBS = enum.auto()
    ADAPTER = enum.auto()
    POSITION_SHIFT = enum.auto()  # Of the tokens that follow all its images.


class SlotTable(NamedTuple):
    fields: Int[Array, "slots fields"]
    tokens: Int[Array, "slots context"]  # A round's proposals lie just beyond the length.
    reference: Int[Array, "slots reference"]  # As in `Reference`.
    stop_tokens: Int[Array, "slots stops"]
    bias_tokens: Int[Array, "slots biases"]
    bias_values: Int[Array, "slots biases"]
    pages: dict[Role, Int[Array, "slots pages"]]

    def rows(self, slots: Int[Array, " rows"]) -> "Rows":
        return Rows(slots, self.fields[slots])

    def tokens_at(
        self, slots: Int[Array, " rows"], positions: Int[Array, "rows n"]
    ) -> Int[Array, "rows n"]:
        """A position beyond either end gives some token."""
        return self.tokens.at[slots[:, None], jnp.maximum(positions, 0)].get(mode="clip")

    def tokens_of(
        self, slots: Int[Array, " rows"], batch: Ragged, size: int, lag: int = 0
    ) -> Int[Array, " tokens"]:
        """A ragged batch's tokens, end to end. A head's are `lag` positions on."""
        token = spread(batch.counts, size)
        positions = batch.starts[token.row] + token.within + lag
        return self.tokens.at[slots[token.row], positions].get(mode="clip")

    def adapters_of(
        self, slots: Int[Array, " rows"], batch: Ragged, size: int
    ) -> Int[Array, " tokens"]:
        token = spread(batch.counts, size)
        return jnp.where(token.live, self.fields[slots[token.row], Field.ADAPTER], 0)

    def with_tokens(
        self, slots: Int[Array, " rows"], starts: Int[Array, " rows"], tokens: Int[Array, "rows n"]
    ) -> "SlotTable":
        positions = starts[:, None] + jnp.arange(tokens.shape[1])
        written = self.tokens.at[slots[:, None], positions].set(tokens, mode="drop")
        return self._replace(tokens=written)

    def with_fields(
        self, slots: Int[Array, " rows"], is_changed: Bool[Array, " rows"], values: dict[Field, Any]
    ) -> "SlotTable":
        rows = jnp.where(is_changed, slots, len(self.fields))
        columns = np.array(list(values))
        bits = jnp.stack([value.view(jnp.int32) for value in values.values()], axis=1)
        return self._replace(fields=self.fields.at[rows[:, None], columns].set(bits, mode="drop"))


class Rows(NamedTuple):
    """The fields of some slots."""

    slots: Int[Array, " rows"]
    fields: Int[Array, "rows fields"]

    def ints(self, field: Field) -> Int[Array, " rows"]:
        return self.fields[:, field]

    def floats(self, field: Field) -> Float[Array, " rows"]:
        return self.fields[:, field].view(jnp.float32)

    @property
    def lengths(self) -> Int[Array, " rows"]:
        return self.ints(Field.LENGTH)

    @property
    def sampling(self) -> SamplingRows:
        return SamplingRows(
            temperature=self.floats(Field.TEMPERATURE),
            top_k=self.ints(Field.TOP_K),
            top_p=self.floats(Field.TOP_P),
            min_p=self.floats(Field.MIN_P),
            key=self.fields[:, Field.KEY_LOW : Field.KEY_HIGH + 1].view(jnp.uint32),
        )


def table_shapes(limits: Mapping[Role, Limits]) -> SlotTable:
    """For a worker with these models."""
    slots = min(model.slots for model in limits.values()) + 1
    positions = max(model.context + model.most_proposals + 1 for model in limits.values())

    def array(columns: int) -> Any:
        return jax.ShapeDtypeStruct((slots, columns), np.int32)

    return SlotTable(
        fields=array(len(Field)),
        tokens=array(positions),
        reference=array(REFERENCE_TOKENS),
        stop_tokens=array(MOST_STOP_TOKENS),
        bias_tokens=array(MAX_BIASES),
        bias_values=array(MAX_BIASES),
        pages={role: array(pages_for(model.context)) for role, model in limits.items()},
    )


def edit_table(table: SlotTable, cells: Int[Array, "2 edits"]) -> SlotTable:
    """Sets cells, which are numbered through all the arrays in turn. Padding lies beyond them."""
    places, values = cells
    arrays, structure = jax.tree.flatten(table)
    edited = []
    first = 0
    for array in arrays:
        within = jnp.where(places >= first, places - first, array.size)
        edited.append(array.ravel().at[within].set(values, mode="drop").reshape(array.shape))
        first += array.size
    return jax.tree.unflatten(structure, edited)
