"""The small arrays that the host gives a round's programs, and how it packs them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from nebulajax.protocol.messages import Limits
from nebulajax.protocol.steps import LONGEST_MATCH, MOST_CHUNKS, Guidance


class Chunks(NamedTuple):
    """Stretches of committed tokens to read. Padding has size 0."""

    slots: Int[Array, " chunks"]
    starts: Int[Array, " chunks"]
    sizes: Int[Array, " chunks"]


class Drafts(NamedTuple):
    """What a draft has proposed for each of a round's rows."""

    token_ids: Int[Array, "batch_rows depth"]
    confidences: Float[Array, "batch_rows depth"]
    counts: Int[Array, " batch_rows"]


class GuidanceArrays(NamedTuple):
    """As `Guidance`."""

    calibration: Float[Array, ""]
    draft_floor: Float[Array, ""]
    lookup_chances: Float[Array, " longest_match+1"]
    trims: Bool[Array, ""]  # Whether `round_ns` is given.
    round_ns: Float[Array, " round_tokens+1"]  # For every number of tokens.


def padded(values: Sequence[Any], size: int, fill: int = 0) -> Any:
    array = np.full(size, fill, np.int32)
    array[: len(values)] = values
    return array


def pack_slots(slots: Sequence[int], limits: Limits) -> Any:
    """Padding has the spare slot."""
    return padded(slots, limits.batch_rows, fill=limits.slots)


def pack_chunks(chunks: Sequence[tuple[int, int, int]], limits: Limits) -> Chunks:
    """Each is a slot, a start and a size."""
    columns: Any = np.zeros((3, min(MOST_CHUNKS, limits.batch_rows)), np.int32)
    columns[0] = limits.slots
    if chunks:
        columns[:, : len(chunks)] = np.transpose(chunks)
    return Chunks(*columns)


def pack_drafts(
    drafts: Sequence[list[int]], confidences: Sequence[list[float]], limits: Limits
) -> Drafts:
    counts = padded([len(draft) for draft in drafts], limits.batch_rows)
    is_drafted = np.arange(limits.depth) < counts[:, None]
    token_ids: Any = np.zeros(is_drafted.shape, np.int32)
    token_ids[is_drafted] = [token for draft in drafts for token in draft]
    all_confidences: Any = np.ones(is_drafted.shape, np.float32)
    all_confidences[is_drafted] = [value for of_row in confidences for value in of_row]
    return Drafts(token_ids, all_confidences, counts)


def pack_guidance(guidance: Guidance, limits: Limits) -> GuidanceArrays:
    known_ns = guidance.round_ns or {0: 1.0}
    round_ns = np.interp(range(limits.round_tokens + 1), list(known_ns), list(known_ns.values()))
    arrays: Any = (
        np.float32(guidance.calibration),
        np.float32(guidance.draft_floor),
        np.array(guidance.lookup_chances or [1] * (LONGEST_MATCH + 1), np.float32),
        np.bool_(bool(guidance.round_ns)),
        round_ns.astype(np.float32),
    )
    return GuidanceArrays(*arrays)
