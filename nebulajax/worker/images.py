"""Keeps the vectors of the slots' images on the host, and picks out those in a round's chunks."""

from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Float, Int

from nebulajax.kernels.ragged import WHOLE_ROW
from nebulajax.programs.image_inputs import VECTORS_A_WRITE, ImagePlaces
from nebulajax.protocol.images import ImageSpan
from nebulajax.protocol.start import Setup
from nebulajax.protocol.steps import Feed, Step
from nebulajax.worker.tasks import Chunk

Writes = Float[np.ndarray, "writes vectors_a_write size"]


class SlotImages:
    def __init__(self, setup: Setup) -> None:
        self._limits = setup.limits
        self._dtype = np.dtype(setup.dtype)
        self._size = setup.weights.spec.image_vector_size
        self._spans: dict[int, list[ImageSpan]] = {}  # By slot, for those that have any.
        self._vectors: dict[int, dict[int, np.ndarray]] = {}  # By slot, and by a span's start.

    def note(self, changes: Iterable[Step | Feed]) -> None:
        for step in changes:
            if isinstance(step, Feed):
                continue
            for join in step.joins:
                self._forget(join.slot)
                if join.images:
                    self._spans[join.slot] = join.images
                    self._vectors[join.slot] = {}
            for sent in step.vectors:
                vectors = np.frombuffer(sent.vectors, self._dtype).reshape(-1, self._size)
                self._vectors[sent.slot][sent.start] = vectors
            for leave in step.leaves:
                self._forget(leave.slot)

    def concerns(self, chunks: Sequence[Chunk]) -> bool:
        return any(chunk.slot in self._spans for chunk in chunks)

    def pack(self, chunks: Sequence[Chunk]) -> tuple[ImagePlaces, Writes]:
        places = ImagePlaces.for_text(self._limits)
        sources, offsets, reaches = map(np.asarray, places)
        pieces = []
        rows = 0
        first_token = 0
        for number, chunk in enumerate(chunks):
            spans = self._spans.get(chunk.slot, [])
            positions = np.arange(chunk.start, chunk.start + chunk.size)
            offsets[first_token : first_token + chunk.size] = _offsets(spans, positions)
            for span in spans:
                start = max(span.start, chunk.start)
                end = min(span.end, chunk.start + chunk.size)
                if start >= end:
                    continue
                vectors = self._vectors[chunk.slot][span.start]
                pieces.append(vectors[start - span.start : end - span.start])
                first = first_token + start - chunk.start
                sources[first : first + end - start] = range(rows, rows + end - start)
                rows += end - start
                reaches[number] = WHOLE_ROW if span.is_whole else 0
            first_token += chunk.size
        pieces.append(np.zeros((-rows % VECTORS_A_WRITE, self._size), self._dtype))
        return places, np.concatenate(pieces).reshape(-1, VECTORS_A_WRITE, self._size)

    def _forget(self, slot: int) -> None:
        self._spans.pop(slot, None)
        self._vectors.pop(slot, None)


def _offsets(
    spans: Sequence[ImageSpan], positions: Int[np.ndarray, " tokens"]
) -> Int[np.ndarray, "tokens 3"]:
    """A grid's tokens all have its first one's time, and count their rows and columns from that."""
    offsets = np.zeros((len(positions), 3), np.int32)
    for span in spans:
        if not span.columns:
            continue
        is_inside = (span.start <= positions) & (positions < span.end)
        within = positions[is_inside] - span.start
        grid = np.stack([0 * within, *np.divmod(within, span.columns)], axis=1)
        offsets[is_inside] += grid - within[:, None]
        offsets[positions >= span.end] += span.position_shift
    return offsets
