"""Where a prompt has images, and what follows from that for its KV, positions and chunks.

An image's tokens all have one id, which is all that a draft sees of it. The target is given vectors
in their place.
"""

import itertools
import struct
from collections.abc import Sequence
from typing import NamedTuple

from nebulajax.protocol.messages import Record

DIGEST_BYTES = 32


class ImageSpan(Record, frozen=True):
    """Consecutive tokens of an image. One that is cut into tiles has a span for each."""

    start: int
    end: int
    digest: bytes  # Of the image, and of all that made vectors of it.
    columns: int = 0  # If its positions form a grid.
    is_whole: bool = False  # Its tokens see each other, so no chunk may end among them.

    @property
    def position_shift(self) -> int:
        """Of all later tokens. A grid takes only as many positions as its longer side has."""
        tokens = self.end - self.start
        return max(self.columns, tokens // self.columns) - tokens if self.columns else 0


class PromptImage(NamedTuple):
    span: ImageSpan
    vectors: bytes  # In the type of the target's activations.


class ImageVectors(Record, frozen=True):
    """For one of a slot's spans. They are sent only if the target has yet to read it."""

    slot: int
    start: int
    vectors: bytes


def keyed_tokens(tokens: list[int], spans: Sequence[ImageSpan]) -> list[int]:
    """With each image's digest in place of its tokens, to tell whose KV is the same."""
    if not spans:
        return tokens
    keyed = tokens.copy()
    for span in spans:
        words = itertools.cycle(struct.unpack(f"<{DIGEST_BYTES // 8}q", span.digest))
        keyed[span.start : span.end] = itertools.islice(words, span.end - span.start)
    return keyed


def end_between_images(spans: Sequence[ImageSpan], start: int, end: int) -> int:
    """Where to stop reading in place of `end`: before a whole image, or else just after it."""
    for span in spans:
        if span.is_whole and span.start < end < span.end:
            return span.start if start < span.start else span.end
    return end


def end_of_chunk(spans: Sequence[ImageSpan], start: int, end: int) -> int:
    """As `end_between_images`, but a whole image gets a chunk to itself."""
    for span in spans:
        if span.is_whole and start < span.end and span.start < end:
            return span.start if start < span.start else span.end
    return end
