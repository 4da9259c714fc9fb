"""What a converter did to a tensor as it wrote it, and how loading undoes that."""

import dataclasses
import math
from typing import Any

import numpy as np

from nebulajax.models.quantization.quantized import Quantized


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conversion:
    # The stored rows, taken as an array of this shape, have had its middle two axes swapped.
    swapped: tuple[int, int, int, int] | None = None
    swaps_columns: bool = False  # That is so of the columns instead.
    is_negated_exponential: bool = False
    shape: tuple[int, ...] | None = None  # The original's, if it lost its axes of size 1.

    def undo(self, tensor: Any) -> Any:
        if self.swapped:
            places = np.arange(math.prod(self.swapped)).reshape(self.swapped).swapaxes(1, 2)
            tensor = self._reordered(tensor, places.ravel())
        if self.is_negated_exponential:
            with np.errstate(divide="ignore"):
                tensor = np.log(-tensor.astype(np.float32))
        return tensor.reshape(self.shape) if self.shape else tensor

    def _reordered(self, tensor: Any, places: np.ndarray) -> Any:
        """`places` has where each original row or column is stored."""
        if not isinstance(tensor, Quantized):
            return tensor.take(places, axis=int(self.swaps_columns))
        if self.swaps_columns:  # They share scales, so they stay, and the inputs move.
            return tensor._replace(order=np.argsort(places).astype(np.int32))
        return tensor.map(lambda array: array[places])
