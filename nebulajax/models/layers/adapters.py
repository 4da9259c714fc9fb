"""LoRA for one `Linear`: several adapters side by side, of which each token takes its own."""

from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Float

from nebulajax.models.flax_import import nnx
from nebulajax.models.operands import Operand, dtype_of
from nebulajax.models.ops import Matrix, Ops


class Adapters(nnx.Module):
    """A token meets every adapter's first matrix, and all but its own results become zeros.

    So a batch needs no sorting, and a token's result depends on no other's adapter.
    """

    def __init__(
        self, down: Matrix, ups: Sequence[Matrix], sizes: Sequence[int], places: int, rank: int
    ) -> None:
        """A fused matrix has several parts, with so many outputs in `sizes`.

        `down` is `[parts * places * rank, in]`, and each of `ups` is `[size, places * rank]`.
        """
        self.down = nnx.Param(down)
        self.ups = nnx.List([nnx.Param(up) for up in ups])
        self.sizes = tuple(sizes)
        self.places = places
        self.rank = rank

    def __call__(self, x: Operand, ops: Ops) -> Float[Array, "tokens out"]:
        width = self.places * self.rank
        token_places, ops = ops.for_adapters()
        is_own = token_places[:, None] == 1 + jnp.arange(width) // self.rank
        lowered = ops.matmul(x, self.down.get_value())
        added = []
        for part, (up, size) in enumerate(zip(self.ups, self.sizes, strict=True)):
            own = jnp.where(is_own, lowered[:, part * width : (part + 1) * width], 0)
            added.append(ops.matmul(own.astype(dtype_of(x)), up.get_value())[:, :size])
        return jnp.where(token_places[:, None] > 0, jnp.concatenate(added, axis=1), 0)
