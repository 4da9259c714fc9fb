"""What any draft is asked, and its answer as it grows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from nebulajax.kernels.ragged import Ragged, spread
from nebulajax.kernels.reference import Kernels
from nebulajax.kv.device import Layers
from nebulajax.sampling.choice import score
from nebulajax.sampling.filters import SamplingRows
from nebulajax.sampling.penalties import Edits


class DraftInput(NamedTuple):
    batch: Ragged  # The positions that it has yet to read. A row that is to propose has some.
    token_ids: Int[Array, " tokens"]  # Each row's end with its last committed one.
    features: Float[Array, "tokens size"] | None  # For a head.
    most: Int[Array, " rows"]
    floors: Float[Array, " rows"]  # As in `messages.RowInput`.
    limits: Int[Array, " rows"]  # The positions that it has pages for.
    sampling: SamplingRows | None
    edits: Edits | None
    depth: int
    may_be_idle: bool  # It must then cost nothing.


class Proposals(NamedTuple):
    layers: Layers
    token_ids: Int[Array, "rows depth"]  # -1 where there is none.
    confidences: Float[Array, "rows depth"]  # 1 there.
    counts: Int[Array, " rows"]

    @classmethod
    def none(cls, layers: Layers, draft_input: DraftInput) -> "Proposals":
        table = (len(draft_input.most), draft_input.depth)
        return cls(layers, jnp.full(table, -1), jnp.ones(table), jnp.zeros_like(draft_input.most))

    def going(self, draft_input: DraftInput) -> Int[Array, " rows"]:
        """1 for each row that is to propose another."""
        is_sure = self.confidences.prod(axis=1) >= draft_input.floors
        return ((self.counts < draft_input.most) & is_sure).astype(jnp.int32)

    def last_ids(self, draft_input: DraftInput) -> Int[Array, " rows"]:
        committed = draft_input.token_ids[draft_input.batch.offsets + draft_input.batch.counts - 1]
        proposed = self.token_ids[jnp.arange(len(self.counts)), self.counts - 1]
        return jnp.where(self.counts > 0, proposed, committed)

    def extended(
        self,
        draft_input: DraftInput,
        kernels: Kernels,
        logits: Float[Array, "rows vocab"],
        confidences: Float[Array, " rows"] | None = None,
    ) -> "Proposals":
        """Both arrays have the rows that are going, in turn. The noise is the target's own."""
        wanted = self.going(draft_input)
        edits = draft_input.edits
        source = jnp.cumsum(wanted) - wanted
        size = len(wanted)
        if edits is not None:
            moved = jnp.append(jnp.where(wanted > 0, source, size), size)
            # Not by slicing, which XLA makes into a copy that breaks the loop's CUDA graph.
            is_row, places = jnp.arange(2)[:, None] == 0, moved.at[edits.places].get(mode="clip")
            edits = edits._replace(places=jnp.where(is_row, places, edits.places))
        if draft_input.sampling is not None:
            lengths = (
                draft_input.batch.starts
                + draft_input.batch.counts
                + (draft_input.features is not None)
            )
            rows = spread(wanted, size).row
            sampling = jax.tree.map(lambda column: column[rows], draft_input.sampling)
            logits = score(logits, (lengths + self.counts)[rows], sampling, edits)
        chosen = kernels.best(logits, wanted.sum())
        sureness = chosen.confidences if confidences is None else jnp.nan_to_num(confidences)
        is_new = (jnp.arange(draft_input.depth) == self.counts[:, None]) & (wanted[:, None] > 0)
        return self._replace(
            token_ids=jnp.where(is_new, chosen.token_ids[source, None], self.token_ids),
            confidences=jnp.where(is_new, sureness[source, None], self.confidences),
            counts=self.counts + wanted,
        )


def once_if(is_wanted: Bool[Array, ""], change: Callable[[Any], Any], state: Any) -> Any:
    """A loop of one trip or none, since a branch would copy the cache."""
    return jax.lax.while_loop(
        lambda own: own[1], lambda own: (change(own[0]), jnp.zeros((), bool)), (state, is_wanted)
    )[0]
