"""Pads a batch's rows into a bucket, and unpacks the result."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nebulajax.kernels.ragged import Ragged
from nebulajax.kv.host import HostStore, slots_of
from nebulajax.kv.pages import SPARE_PAGE, pages_for
from nebulajax.programs.buckets import DRAFT_EDITS, Bucket
from nebulajax.programs.edits import NO_CHANGES, changes_for, pack_edits
from nebulajax.programs.steps import StepInput, StepOutput
from nebulajax.protocol.messages import RowInput, RowLayout, Sampling, Scored
from nebulajax.protocol.start import Setup
from nebulajax.sampling.filters import SamplingRows


class Chosen(NamedTuple):
    """As in `messages.Finished`."""

    tokens: list[list[int]]
    confidences: list[list[float]]
    scored: Mapping[int, list[Scored]] = {}
    failures: Mapping[int, str] = {}


def padded(values: Sequence[Any], dtype: type, size: int, fill: int = 0) -> Any:
    array: np.ndarray = np.full(size, fill, dtype)
    array[: len(values)] = values
    return array


def pack_sampling(rows: Sequence[Sampling], size: int) -> SamplingRows:
    return SamplingRows(
        temperature=padded([row.temperature for row in rows], np.float32, size),
        top_k=padded([row.top_k for row in rows], np.int32, size),
        top_p=padded([row.top_p for row in rows], np.float32, size, fill=1),
        min_p=padded([row.min_p for row in rows], np.float32, size),
        key=padded([row.key for row in rows], np.uint64, size).view(np.uint32).reshape(-1, 2),
    )


def pack(
    layouts: Sequence[RowLayout], rows: Sequence[RowInput], bucket: Bucket, context: int
) -> StepInput:
    page_table: Any = np.full((bucket.rows, pages_for(context)), SPARE_PAGE, np.int32)
    for pages, layout in zip(page_table, layouts, strict=False):
        pages[: len(layout.device_pages)] = layout.device_pages
    step = StepInput(
        token_ids=padded([token for row in rows for token in row.tokens], np.int32, bucket.tokens),
        batch=Ragged(
            starts=padded([row.start for row in rows], np.int32, bucket.rows),
            counts=padded([len(row.tokens) for row in rows], np.int32, bucket.rows),
            page_table=page_table,
        ),
        samples=padded([row.samples for row in rows], np.int32, bucket.rows),
        floors=padded([row.floor for row in rows], np.float32, bucket.rows),
        sampling=None if bucket.greedy else pack_sampling([r.sampling for r in rows], bucket.rows),
    )
    if bucket.greedy or not bucket.edits:
        return step
    # A draft only has to guess well, so it keeps the first position's edits for all its proposals.
    changes = [
        changes_for(row, 1, DRAFT_EDITS)[0] if row.sampling.logit_options else NO_CHANGES
        for row in rows
    ]
    return step._replace(edits=pack_edits(changes, bucket.rows, bucket.edits))


def with_features(
    step: StepInput, setup: Setup, rows: Sequence[RowInput] = (), store: HostStore | None = None
) -> StepInput:
    """For a head. `store` is the target's, as bytes."""
    if not (source := setup.source):
        return step
    features: Any = np.zeros((len(step.token_ids), setup.weights.spec.hidden_size), source.dtype)
    slots = [
        slots_of(r.source_pages, r.start, r.start + len(r.tokens))
        for r in rows
        if r.tokens
        if store
    ]
    if slots and store:
        own = slice(source.first_byte, source.first_byte + features[0].nbytes)
        found = store.read_part(np.concatenate(slots), own)
        features[: len(found)] = found.view(source.dtype)
    return step._replace(features=features)


def unpack(output: StepOutput, rows: Sequence[RowInput]) -> Chosen:
    flat = iter(np.asarray(output.token_ids).tolist())
    tokens = [[each for each in itertools.islice(flat, row.samples) if each != -1] for row in rows]
    if output.confidences is None:
        return Chosen(tokens, [])
    flat = iter(np.asarray(output.confidences).tolist())
    confidences = [list(itertools.islice(flat, row.samples)) for row in rows]
    return Chosen(tokens, [each[: len(own)] for each, own in zip(confidences, tokens, strict=True)])
