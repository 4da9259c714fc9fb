"""Compiles the programs of a worker's seated requests: a round for each bucket, and copies."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int

from nebulajax.hardware.tuning import tuning_for
from nebulajax.kernels.paged import gather
from nebulajax.kv.banks import BANKS
from nebulajax.kv.device import Layers
from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.programs.buckets import Bucket, round_buckets
from nebulajax.programs.compiling import Programs
from nebulajax.programs.round_step import Stage, Table, edit_table, run_round
from nebulajax.programs.seat_table import SeatTable
from nebulajax.programs.shards import BY_HEAD, STACKED, WHOLE
from nebulajax.protocol.messages import Role

_GATHER_TOKENS = [pages * PAGE_TOKENS for pages in (1, 4, 16)]


class RoundPrograms:
    def __init__(self, programs: Mapping[Role, Programs]) -> None:
        self._programs = programs
        self.target = programs[Role.TARGET]
        self.layout = SeatTable(self.target.setup.limits)
        self.buckets = round_buckets(self.target.setup)
        # The most of a write-back that is on its way. It takes the room of the banks' new KV.
        self.gathered_tokens = BANKS * tuning_for(self.target.setup.card.platform).prefill_tokens
        self.gather_sizes = [each for each in _GATHER_TOKENS if 4 * each <= self.gathered_tokens]
        table = jax.ShapeDtypeStruct(self.layout.shape, np.int32)
        self._table, self._cells = self.target.shards.outline(
            (table, self.layout.no_edits()), WHOLE
        )

    def compile_rounds(
        self, options: Mapping[str, Any], on_progress: Callable[[float], None]
    ) -> dict[Bucket, jax.stages.Compiled]:
        facts = (
            *(each.setup.limits for each in self._programs.values()),
            *(each.facts for each in self._programs.values()),
        )
        tracers = {
            (repr(facts), each): functools.partial(self.trace_round, each) for each in self.buckets
        }
        compiled = self.target.compile_all(tracers, options, on_progress)
        return dict(zip(self.buckets, compiled.values(), strict=True))

    def compile_edit(self) -> jax.stages.Compiled:
        """For more changes than a round takes."""
        jitted = jax.jit(edit_table, donate_argnums=0)
        trace = functools.partial(jitted.trace, self._table, self._cells)
        return self.target.compile(("edit", self.layout.shape), trace, {})

    def compile_gather(self, role: Role, size: int) -> jax.stages.Compiled:
        trace = functools.partial(self.trace_gather, role, size)
        return self._programs[role].compile(("gather", size), trace, {})

    def trace_round(self, bucket: Bucket) -> jax.stages.Traced:
        """It takes each model's arrays and cache, the table, cells to change, and chunks."""

        def program(
            arrays: dict[Role, list[Array]],
            layers: dict[Role, Layers],
            table: Table,
            cells: Int[Array, "3 edits"],
            chunked: dict[Role, Int[Array, " 3*chunks+tokens"]],
        ) -> Any:
            stages = {
                role: Stage(
                    own.model(arrays[role]),
                    layers[role],
                    own.kernels,
                    own.setup.limits,
                    chunked.get(role),
                )
                for role, own in self._programs.items()
            }
            depth = self.target.setup.limits.depth
            return run_round(stages, edit_table(table, cells), self.layout, bucket, depth)

        spread = self.target.shards.spread(
            program, (STACKED, STACKED, WHOLE, WHOLE, WHOLE), (STACKED, WHOLE, WHOLE)
        )
        weights = {role: own.weights for role, own in self._programs.items()}
        empty = self.target.shards.outline(self.layout.pack_chunks(), WHOLE)
        chunked = dict.fromkeys(self._programs, empty) if bucket.is_mixed else {}
        caches = {role: own.cache for role, own in self._programs.items()}
        return jax.jit(spread, donate_argnums=(1, 2)).trace(
            weights, caches, self._table, self._cells, chunked
        )

    def trace_gather(self, role: Role, size: int) -> jax.stages.Traced:
        own = self._programs[role]
        program = functools.partial(
            gather, own.setup.weights.spec.shard(own.shards.count), own.kernels
        )
        slots = own.shards.outline(jax.ShapeDtypeStruct((2, size), np.int32), WHOLE)
        return jax.jit(own.shards.spread(program, (STACKED, WHOLE), BY_HEAD)).trace(
            own.cache, slots
        )
