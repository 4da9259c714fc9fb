"""What an encoder is given for each token of a sequence. These are made on the host."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int


class Tokens(NamedTuple):
    ids: Int[Any, " tokens"]
    types: Int[Any, " tokens"]  # 1 in the second text of a pair, for a model that tells them apart.
    positions: Int[Any, " tokens"]


class Patches(NamedTuple):
    """Those of each group lie together, row by row."""

    pixels: Float[Any, "patches values"]
    places: Int[Any, "patches 2"]  # Its rotary position.
    # Its position's embedding is a weighted sum of rows of a table.
    table_rows: Int[Any, "patches terms"]
    table_weights: Float[Any, "patches terms"]


def in_groups(rows: int, columns: int, side: int) -> Int[np.ndarray, "patches 2"]:
    """Each patch's row and column, in the order that `Patches` has."""
    grid = np.indices((rows, columns), np.int32).transpose(1, 2, 0)
    return grid.reshape(rows // side, side, columns // side, side, 2).swapaxes(1, 2).reshape(-1, 2)
