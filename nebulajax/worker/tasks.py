"""What a worker's control logic asks of its device, and what it hears back.

`Launch`, `Read` and `Gather` must be performed in the order in which they are asked for. Each kind
of copy is in order too, and runs beside everything else.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nebulajax.kv.pages import Span
from nebulajax.protocol.messages import Copied, Role
from nebulajax.protocol.steps import Columns, Feed, Step, TakeSnapshot


class Chunk(NamedTuple):
    """Committed tokens for a model to read. The device leaves out the last one, and any beyond."""

    slot: int
    start: int
    size: int


class SnapshotLoad(NamedTuple):
    snapshot: int  # Its index in the host store.
    first_page: int  # On the device, which is what owns a recurrent state.


class SnapshotTake(NamedTuple):
    order: TakeSnapshot
    first_page: int


class CopyIn(NamedTuple):
    """Restores one step's KV and snapshots. Its outcome is `CopiedIn`."""

    spans: dict[Role, list[Span]]
    snapshots: dict[Role, list[SnapshotLoad]]


class Launch(NamedTuple):
    """Dispatches one round, without waiting for it."""

    changes: Sequence[Step | Feed] = ()  # To apply to the slot table first.
    chunks: Mapping[Role, Sequence[Chunk]] = {}
    # The slots that draft or decode, unless the device finds that they have ended.
    rows: Sequence[int] = ()
    depths: Sequence[int] = ()  # The most to draft, for the first rows.
    feed: Feed | None = None  # It has the first rows' proposals, if another worker drafted them.
    proposals: int = 0  # The target's pass must have room for so many.
    context: int = 0  # The rows' KV, summed.
    snapshots: Sequence[SnapshotTake] = ()  # To take afterwards.
    # For a head in a pool: the target's features for each chunk, and for each row.
    chunk_features: Sequence[Span] = ()
    row_features: Sequence[Span] = ()

    def chunk_tokens(self, role: Role) -> int:
        return sum([chunk.size for chunk in self.chunks.get(role, ())])


class Read(NamedTuple):
    """Waits for the oldest round that was launched. Its outcome is `WasRead`."""


class Gather(NamedTuple):
    """Dispatches copies of KV on the device, which later rounds cannot disturb."""

    spans: dict[Role, list[Span]]


class WriteBack(NamedTuple):
    """Moves the oldest gather, and snapshots, to the host store. Its outcome is `WrittenBack`."""

    version: int
    snapshots: list[TakeSnapshot]


class CopiedIn(NamedTuple):
    copied: Copied


class WasRead(NamedTuple):
    columns: Columns
    device_ns: int = 0
    compiles_after_warmup: int = 0
    can_draft: bool = True  # Whether the draft's programs are there yet.


class WrittenBack(NamedTuple):
    copied: Copied


Task = CopyIn | Launch | Read | Gather | WriteBack
Outcome = CopiedIn | WasRead | WrittenBack
