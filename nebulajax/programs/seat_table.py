"""The table of seats that lives on the device, the changes sent to it, and a round's result.

It is one matrix of int32 with a row for each seat, so that any change is a scatter. Its last row
holds the round's own settings.
"""

import enum
import struct
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Int

from nebulajax.config import MAX_DEPTH
from nebulajax.kv.pages import pages_for
from nebulajax.protocol.messages import NOT_FINITE, Limits, Role
from nebulajax.protocol.seats import MOST_CHUNKS, MOST_STOPS, Changes, Columns, Join, Prefill

MOST_EDITS = 512  # In one program.
RECENT_TOKENS = MAX_DEPTH + 1  # The most that a draft has to catch up on.

Cells = Int[np.ndarray, "3 edits"]  # The row, the column and the value.
# For one model: the chunks' seats, their starts and their sizes, and then all their tokens.
Chunked = Int[np.ndarray, " 3*chunks+tokens"]


class Field(enum.IntEnum):
    """The columns before the pages. Floats are held as their bits."""

    LENGTH = 0
    MAX_LENGTH = 1  # 0 for a seat that is empty, or whose request has ended.
    DRAFT_VALID = 2
    RECENT = 3
    LAST_TOKEN = RECENT + RECENT_TOKENS - 1
    TOP_K = LAST_TOKEN + 1
    TEMPERATURE = TOP_K + 1
    TOP_P = TOP_K + 2
    MIN_P = TOP_K + 3
    KEY = TOP_K + 4
    STOPS = KEY + 2
    IS_READY = STOPS + MOST_STOPS  # Its prefill has ended.
    CEILING = IS_READY + 1
    DEPTH = CEILING + 1
    FLOORS = DEPTH + 1
    PAGES = FLOORS + 2  # The target's, and then the draft's.


class Found(enum.IntEnum):
    """The columns of a round's result."""

    SEAT = 0
    COUNT = 1  # 0 for padding, which comes last.
    PROPOSED = 2
    ACCEPTED = 3
    DRAFT_VALID = 4
    HAS_ENDED = 5
    TOKENS = 6


class SeatTable:
    def __init__(self, limits: Limits) -> None:
        """`limits` are the target's."""
        self.pages = pages_for(limits.context)
        self.shape = (limits.seats + 1, Field.PAGES + self.pages * (2 if limits.depth else 1))
        self.chunks = min(MOST_CHUNKS, limits.batch_rows)
        self.chunk_tokens = limits.prefill_tokens
        self._next_column: dict[tuple[int, Role], int] = {}

    def first_page(self, role: Role) -> int:
        return Field.PAGES + self.pages * (role is Role.DRAFT)

    def no_edits(self) -> Cells:
        return np.full((3, MOST_EDITS), self.shape[0], np.int32)

    def pack_chunks(self, chunks: Sequence[tuple[int, int, list[int]]] = ()) -> Chunked:
        packed = np.zeros(3 * self.chunks + self.chunk_tokens, np.int32)
        rows = packed[: 3 * self.chunks].reshape(3, -1)
        at = 3 * self.chunks
        for row, (seat, start, tokens) in enumerate(chunks):
            rows[:, row] = seat, start, len(tokens)
            packed[at : (at := at + len(tokens))] = tokens
        return packed

    def pack(self, all_changes: Iterable[Changes], prefill: Prefill) -> list[Cells]:
        """None if nothing changes."""
        cells: dict[tuple[int, int], int] = {}  # The last change to each.
        for changes in all_changes:
            for join in changes.joins:
                cells |= {(join.seat, at): value for at, value in enumerate(_fields_of(join))}
                self._next_column |= {(join.seat, role): self.first_page(role) for role in Role}
            for grant in changes.grants:
                cells[grant.seat, Field.CEILING] = grant.ceiling
                for role, more in grant.pages.items():
                    first = self._next_column[grant.seat, role]
                    cells |= {(grant.seat, at): page for at, page in enumerate(more.device, first)}
                    self._next_column[grant.seat, role] += len(more.device)
            cells |= {(leave.seat, Field.MAX_LENGTH): 0 for leave in changes.leaves}
            cells[self.shape[0] - 1, Field.DEPTH] = changes.depth
            floors = enumerate(_bits("ff", *changes.floors), Field.FLOORS)
            cells |= {(self.shape[0] - 1, at): bits for at, bits in floors}
        for seat, start, tokens in prefill.chunks.get(Role.DRAFT, ()):
            cells[seat, Field.DRAFT_VALID] = start + len(tokens)
        cells |= {(seat, Field.IS_READY): 1 for seat in prefill.ready}
        if not cells:
            return []
        edits = np.array([*zip(*cells, strict=True), list(cells.values())], np.int32)
        packed = []
        for first in range(0, len(cells), MOST_EDITS):
            packed.append(own := self.no_edits())
            own[:, : len(cells) - first] = edits[:, first : first + MOST_EDITS]
        return packed


def unpack_round(result: Int[np.ndarray, "rows found"]) -> tuple[Columns, list[int]]:
    """Also gives how far each one's draft is valid."""
    result = result[: np.count_nonzero(result[:, Found.COUNT])]
    seats, counts, proposed, accepted, draft_valid, _ = result[:, : Found.TOKENS].T.tolist()
    tokens = result[:, Found.TOKENS :].tolist()
    if result.shape[1] > Found.TOKENS + 1:
        tokens = [own[:count] for own, count in zip(tokens, counts, strict=True)]
    ended = result[result[:, Found.HAS_ENDED] > 0, Found.SEAT].tolist()
    return Columns(seats, tokens, proposed, accepted, ended), draft_valid


def _fields_of(join: Join) -> list[int]:
    """Up to the ceiling."""
    sampling = join.sampling
    stops = join.stop_token_ids + [NOT_FINITE] * MOST_STOPS
    return [
        *(join.length, join.max_length, join.valid.get(Role.DRAFT, -2 * RECENT_TOKENS)),
        *(*([0] * RECENT_TOKENS + join.tokens[-RECENT_TOKENS:])[-RECENT_TOKENS:], sampling.top_k),
        *_bits("fffQ", sampling.temperature, sampling.top_p, sampling.min_p, sampling.key),
        *(*stops[:MOST_STOPS], 0),
    ]


def _bits(form: str, *values: float) -> tuple[int, ...]:
    raw = struct.pack(f"<{form}", *values)
    return struct.unpack(f"<{len(raw) // 4}i", raw)
