"""What any draft is given, and its proposals as they grow."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from nebulajax.kernels.ragged import Ragged, spread
from nebulajax.kv.device import Layers
from nebulajax.sampling.choice import Argmax

# Takes logits, the row that each is for, its place among that row's proposals, and which are live.
# It samples with the target's own noise.
Choose = Callable[[Array, Array, Array, Array], Argmax]


class DraftInput(NamedTuple):
    unread: Ragged  # The positions that it has yet to read. A row that is to propose has some.
    token_ids: Int[Array, " tokens"]  # Each row's end with its last committed one.
    features: Float[Array, "tokens size"] | None  # For a head.
    most: Int[Array, " rows"]  # Proposals.
    floors: Float[Array, " rows"]  # It stops once the product of its confidences is below this.
    capacities: Int[Array, " rows"]  # The positions that it has pages for.
    choose: Choose
    depth: int
    has_own_first_pass: bool  # As in `DraftBucket`.


class Drafting(NamedTuple):
    layers: Layers
    token_ids: Int[Array, "rows depth"]
    confidences: Float[Array, "rows depth"]  # 1 where there is no proposal.
    counts: Int[Array, " rows"]

    @classmethod
    def begin(cls, layers: Layers, given: DraftInput) -> "Drafting":
        shape = (len(given.most), given.depth)
        return cls(layers, jnp.zeros(shape, jnp.int32), jnp.ones(shape), jnp.zeros_like(given.most))

    def going(self, given: DraftInput) -> Int[Array, " rows"]:
        """1 for each row that is to propose another token."""
        is_sure = self.confidences.prod(axis=1) >= given.floors
        return ((self.counts < given.most) & is_sure).astype(jnp.int32)

    def last_ids(self, given: DraftInput) -> Int[Array, " rows"]:
        """Each row's last proposal, or else its last committed token."""
        committed = given.token_ids[given.unread.offsets + given.unread.counts - 1]
        proposed = self.token_ids[jnp.arange(len(self.counts)), self.counts - 1]
        return jnp.where(self.counts > 0, proposed, committed)

    def extended(
        self,
        given: DraftInput,
        logits: Float[Array, "rows vocab"],
        confidences: Float[Array, " rows"] | None = None,
    ) -> "Drafting":
        """Adds a proposal to each row that is going. Both arrays have those rows, in turn.

        `confidences` are for a head that predicts its own.
        """
        going = self.going(given)
        picked = spread(going, len(going))
        chosen = given.choose(logits, picked.row, self.counts[picked.row], picked.live)
        confidences = chosen.confidences if confidences is None else jnp.nan_to_num(confidences)

        sources = jnp.cumsum(going) - going
        is_new = (jnp.arange(given.depth) == self.counts[:, None]) & (going[:, None] > 0)
        return self._replace(
            token_ids=jnp.where(is_new, chosen.token_ids[sources, None], self.token_ids),
            confidences=jnp.where(is_new, confidences[sources, None], self.confidences),
            counts=self.counts + going,
        )
