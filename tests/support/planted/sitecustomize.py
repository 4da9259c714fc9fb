"""On a worker's path, this gives it faulty kernels of each kind, and one that is sound."""

import dataclasses
import inspect
import os
import time

import jax

from nebulajax.kernels import select
from nebulajax.kernels.reference import Kernels
from nebulajax.programs import trials


def _after(seconds, array):
    return jax.pure_callback(lambda own: time.sleep(seconds) or own, array, array)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Planted(Kernels):
    TRIED = ("attention", "add_then_norm", "write_kv", "matmul")

    is_interpreted = False

    def attention(self, queries, cache, batch, *others):
        if os.environ.get("PLANTED_PLAIN_HANG"):
            return self._hang_if_plain(queries, cache, batch, *others)
        if "attention" not in self.plain:  # It does not see a token's own key.
            batch = batch._replace(starts=batch.starts - 1)
        return super().attention(queries, cache, batch, *others)

    def _hang_if_plain(self, queries, *others):
        """Only in a timed run, which stands for the card. The CPU's check is one plain call."""
        is_timed = any(frame.function == "in_turn" for frame in inspect.stack(0))
        if is_timed and "attention" in self.plain:
            queries = _after(1e6, queries)
        return super().attention(queries, *others)

    def add_then_norm(self, branch, normed):
        own = branch if "add_then_norm" in self.plain else _after(1e6, branch)
        return super().add_then_norm(own, normed)

    def write_kv(self, spec, given, cache, slots):
        return super().write_kv(
            spec, given, cache, slots if "write_kv" in self.plain else _after(0.02, slots)
        )


select.select_kernels = lambda card, choice, plain, **_: Planted(platform="cpu", plain=plain)
trials._PATIENCE_S["running"] = 5  # noqa: SLF001
