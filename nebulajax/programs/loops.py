"""Control flow that updates large arrays in place."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

StateT = TypeVar("StateT")


def once_if(
    is_wanted: Bool[Array, ""], change: Callable[[StateT], StateT], state: StateT
) -> StateT:
    """Applies `change` if it is wanted, by a loop of one trip or none. A branch would copy."""

    def trip(carry: tuple[StateT, Array]) -> tuple[StateT, Array]:
        return change(carry[0]), jnp.zeros((), bool)

    return jax.lax.while_loop(lambda carry: carry[1], trip, (state, is_wanted))[0]
