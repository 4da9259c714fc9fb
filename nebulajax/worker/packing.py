"""Pads a batch's rows into a bucket, and unpacks the result."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nebulajax.kernels.ragged import Ragged
from nebulajax.kv.pages import SPARE_PAGE, pages_for
from nebulajax.models.sampling import SamplingRows
from nebulajax.protocol import (
    DRAFT_CATCH_UP,
    STAGES,
    Job,
    Limits,
    Role,
    RowInput,
    RowLayout,
    Sampling,
    Scored,
    Setup,
)
from nebulajax.tuning import tuning_for
from nebulajax.worker.edits import NO_CHANGES, changes_for, pack_edits
from nebulajax.worker.steps import Shape, StepInput, StepOutput

_PREFILL_TILE_TOKENS = 64
_DRAFT_EDITS = 256  # For each row.


class Chosen(NamedTuple):
    """As in `protocol.Finished`."""

    tokens: list[list[int]]
    confidences: list[list[float]]
    scored: Mapping[int, list[Scored]] = {}
    failures: Mapping[int, str] = {}


def shapes_of(setup: Setup) -> dict[Job, list[Shape]]:
    """All the programs of one model. A batch takes the first of its job's that it fits."""
    role, tuning = setup.role, tuning_for(setup.card.platform)
    shapes: dict[Job, list[Shape]] = {Job.PREFILL: [], STAGES[role]: []}
    for job, own in shapes.items():
        for bucket in tuning.buckets(role, job, setup.limits):
            shape = shape_of(role, job, bucket, setup.limits)
            # Sampling's branches cost little beside a prefill chunk, which is not worth a compile.
            if tuning.greedy_programs and shape.tile_tokens != _PREFILL_TILE_TOKENS:
                own.append(dataclasses.replace(shape, greedy=True))
            own.append(shape)
            if job is Job.VERIFY and bucket >= setup.limits.batch_rows * (setup.limits.depth + 1):
                break
    return shapes


def shape_for(shapes: Sequence[Shape], rows: Sequence[RowInput]) -> Shape:
    tokens = sum([len(row.tokens) for row in rows])
    is_greedy = not any(row.sampling.temperature or row.sampling.extras for row in rows)
    return next(
        shape
        for shape in shapes
        if shape.tokens >= tokens and shape.rows >= len(rows) and is_greedy >= shape.greedy
    )


def shape_of(role: Role, job: Job, bucket: int, limits: Limits) -> Shape:
    """`bucket` is one of `Tuning.buckets`."""
    if job is Job.DRAFT:
        return Shape(
            tokens=bucket * DRAFT_CATCH_UP,
            rows=bucket,
            samples=bucket * limits.depth,
            tile_tokens=DRAFT_CATCH_UP,
            edits=bucket * _DRAFT_EDITS,
        )
    verify_tokens = limits.batch_rows * (limits.depth + 1) if role is Role.TARGET else 0
    return Shape(
        tokens=bucket,
        rows=min(bucket, limits.batch_rows),
        samples=min(bucket, verify_tokens),
        tile_tokens=limits.depth + 1 if bucket <= verify_tokens else _PREFILL_TILE_TOKENS,
    )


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
    layouts: Sequence[RowLayout], rows: Sequence[RowInput], shape: Shape, context: int
) -> StepInput:
    page_table: Any = np.full((shape.rows, pages_for(context)), SPARE_PAGE, np.int32)
    for pages, layout in zip(page_table, layouts, strict=False):
        pages[: len(layout.device_pages)] = layout.device_pages
    step = StepInput(
        token_ids=padded([token for row in rows for token in row.tokens], np.int32, shape.tokens),
        batch=Ragged(
            starts=padded([row.start for row in rows], np.int32, shape.rows),
            counts=padded([len(row.tokens) for row in rows], np.int32, shape.rows),
            page_table=page_table,
        ),
        samples=padded([row.samples for row in rows], np.int32, shape.rows),
        floors=padded([row.floor for row in rows], np.float32, shape.rows),
        sampling=None if shape.greedy else pack_sampling([r.sampling for r in rows], shape.rows),
    )
    if shape.greedy or not shape.edits:
        return step
    # A draft only has to guess well, so it keeps the first position's edits for all its proposals.
    changes = [
        changes_for(row, 1, _DRAFT_EDITS)[0] if row.sampling.extras else NO_CHANGES for row in rows
    ]
    return step._replace(edits=pack_edits(changes, shape.rows, shape.edits))


def unpack(output: StepOutput, rows: Sequence[RowInput]) -> Chosen:
    flat = iter(np.asarray(output.token_ids).tolist())
    tokens = [[each for each in itertools.islice(flat, row.samples) if each != -1] for row in rows]
    if output.confidences is None:
        return Chosen(tokens, [])
    flat = iter(np.asarray(output.confidences).tolist())
    asked = [list(itertools.islice(flat, row.samples)) for row in rows]
    return Chosen(tokens, [each[: len(own)] for each, own in zip(asked, tokens, strict=True)])
