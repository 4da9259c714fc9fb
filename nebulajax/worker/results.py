"""Reads a round's results from the device, and turns them into the columns that are reported."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from nebulajax.programs.commit import Committed, Counts
from nebulajax.programs.round_inputs import Drafts
from nebulajax.protocol.messages import Scored
from nebulajax.protocol.steps import ChunkScores, Columns, Verdicts
from nebulajax.sampling.logprobs import Logprobs


@dataclasses.dataclass(slots=True)
class PendingScores:
    """Of one chunk of a prompt, in slices."""

    slot: int
    start: int
    size: int
    top: int  # How many of the likeliest tokens to report.
    slices: list[Logprobs]

    def read(self) -> ChunkScores:
        scored = []
        for part in jax.device_get(self.slices):
            scored += _as_scored(part, self.top)
        return ChunkScores(self.slot, self.start, scored[: self.size])


@dataclasses.dataclass(slots=True)
class PendingRound:
    """What a launched round will have made: a pooled draft's `drafts`, or else `committed`."""

    slots: list[int]
    last_output: Any = None  # To wait for, if it has neither.
    drafts: tuple[Drafts, jax.Array] | None = None  # With how far each row's KV reaches.
    committed: Committed | None = None
    tops: dict[int, int] = dataclasses.field(default_factory=dict)  # By row, if it wants logprobs.
    prompt_scores: list[PendingScores] = dataclasses.field(default_factory=list)
    # By slot, the length at which each request with masks began the round.
    constrained_lengths: dict[int, int] = dataclasses.field(default_factory=dict)
    # By row: the proposals up to where its grammar proved too hard to follow, and why.
    errors: dict[int, tuple[list[int], str]] = dataclasses.field(default_factory=dict)

    def begin_copying(self) -> None:
        """Or the copies to the host would queue behind the next round."""
        wanted: Any = self.drafts
        if self.committed:
            wanted = self.committed if self.tops else self.committed[:-1]
        for array in jax.tree.leaves(wanted):
            array.copy_to_host_async()

    def read(self) -> Columns:
        if self.committed:
            return self._read_committed(self.committed)
        if self.drafts:
            return self._read_drafts(*self.drafts)
        jax.block_until_ready(self.last_output)
        return Columns()

    def _read_drafts(self, drafts: Drafts, reach: jax.Array) -> Columns:
        rows = slice(len(self.slots))
        counts = np.asarray(drafts.counts)[rows].tolist()
        return Columns(
            slots=self.slots,
            tokens=_cut(np.asarray(drafts.token_ids)[rows], counts),
            draft_valid=np.asarray(reach)[rows].tolist(),
            drafted=counts,
            confidences=_cut(np.asarray(drafts.confidences)[rows], counts),
        )

    def _read_committed(self, committed: Committed) -> Columns:
        all_counts = np.asarray(committed.counts)
        (live,) = Counts(*all_counts).is_live.nonzero()
        counts: Any = Counts(*all_counts[:, live].tolist())
        rows = live.tolist()
        slots = [self.slots[row] for row in rows]
        tokens = _cut(np.asarray(committed.token_ids)[live], counts.committed)
        tokens_by_row = dict(zip(rows, tokens, strict=True)) if self.tops or self.errors else {}
        ended = [slot for slot, has_ended in zip(slots, counts.has_ended, strict=True) if has_ended]
        return Columns(
            slots=slots,
            tokens=tokens,
            draft_valid=counts.draft_valid,
            drafted=counts.drafted,
            draft_hits=counts.draft_hits,
            proposed=counts.proposed,
            accepted=counts.accepted,
            calibrations=np.asarray(committed.calibrations)[live].tolist(),
            verdicts=_verdicts(committed),
            ended=ended,
            scored=self._scored(committed, tokens_by_row),
            prompt_scores=[pending.read() for pending in self.prompt_scores],
            failures=self._failures(tokens_by_row),
        )

    def _scored(
        self, committed: Committed, tokens_by_row: Mapping[int, list[int]]
    ) -> dict[int, list[Scored]]:
        if not self.tops:
            return {}
        arrays = [np.asarray(array) for array in committed.logprobs]
        scored = {}
        for row, top in self.tops.items():
            if tokens := tokens_by_row.get(row):
                of_row = [array[row, : len(tokens)] for array in arrays]
                scored[self.slots[row]] = _as_scored(of_row, top)
        return scored

    def _failures(self, tokens_by_row: Mapping[int, list[int]]) -> dict[int, str]:
        """An error beyond a rejected proposal is one that the request would never have met."""
        return {
            self.slots[row]: f"The grammar became too complex to follow: {error}"
            for row, (proposals, error) in self.errors.items()
            if tokens_by_row.get(row) == proposals
        }


def _cut(rows: np.ndarray, counts: list[int]) -> list[Any]:
    return [row[:count] for row, count in zip(rows.tolist(), counts, strict=True)]


def _verdicts(committed: Committed) -> Verdicts:
    accepted, rejected, overconfidence = np.asarray(committed.draft_verdicts).tolist()
    tries, hits = np.asarray(committed.lookup_verdicts).tolist()
    if not any(tries):
        return Verdicts(round(accepted), round(rejected), overconfidence)
    return Verdicts(round(accepted), round(rejected), overconfidence, tries, hits)


def _as_scored(logprobs: Iterable[Any], top: int) -> list[Scored]:
    """From the fields of `Logprobs`."""
    positions = zip(*[array.tolist() for array in logprobs], strict=True)
    return [
        Scored(value, rank, top_ids[:top], top_values[:top])
        for value, rank, top_ids, top_values in positions
    ]
