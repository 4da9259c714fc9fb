"""The messages about seated requests, whose rounds a worker runs by itself.

A run is one worker's rounds, from its start to its end. The scheduler sends only what changes, and
hears of each round. Numbers only grow in each direction, which is the fence against stale messages.
"""

from typing import NamedTuple

from nebulajax.protocol.messages import Copied, Message, Record, Role, Sampling

MOST_STOPS = 8  # Token ids that a seat holds.
MOST_CHUNKS = 32  # Of prefill, in one round and for each model.
FLUSH_TOKENS = 64  # About the most that a crash makes a request compute again.


class Pages(Record, frozen=True):
    """More of one model's pages. Both lists are as long."""

    host: list[int]
    device: list[int]


class Grant(Record, frozen=True):
    seat: int
    pages: dict[Role, Pages]
    ceiling: int  # A round may start only below this length.


class Join(Record, frozen=True):
    """Its first grant follows. A model's KV must be both on the device and in the host store."""

    seat: int
    length: int
    tokens: list[int]  # The last ones: all that some model has yet to read, or may have to.
    max_length: int
    valid: dict[Role, int]  # With no entry for the draft, it is not drafted.
    awaited: int  # Others may wait for so many tokens to be written back.
    sampling: Sampling
    stop_token_ids: list[int]
    # For a model with windows: so many tokens later, a token's KV is overwritten on the device.
    ring_tokens: dict[Role, int]
    draft_lag: int = 0  # As in `Limits`.


class Leave(Record, frozen=True):
    seat: int
    goes_on: bool  # Then its last, partial pages are written back too.


class Changes(Message, frozen=True):
    """They apply in the order of the fields."""

    number: int  # Among the batch ids, so it is also the version of the KV that is written next.
    run: int
    joins: list[Join]
    grants: list[Grant]
    leaves: list[Leave]
    depth: int
    # The product of a draft's confidences below which it stops, and below which a proposal is not
    # worth verifying.
    floors: tuple[float, float]
    chunk_tokens: tuple[int, int]  # Of prefill in a round: alone, and beside requests that decode.


class Prefill(NamedTuple):
    """A round's, as its worker has chosen it."""

    chunks: dict[Role, list[tuple[int, int, list[int]]]]  # The seat, a position, and its tokens.
    ready: list[int]  # The seats whose prefill ends with this.

    def tokens(self, role: Role) -> int:
        return sum([len(tokens) for _, _, tokens in self.chunks.get(role, ())])


class Columns(Record, frozen=True):
    """One round, with an entry for each request that was in it."""

    seats: list[int]
    tokens: list[list[int]]  # Committed. They end at a stop token.
    proposed: list[int]
    accepted: list[int]
    ended: list[int]  # Only the seats that met a stop token or their last.


class Ran(Message, frozen=True):
    number: int
    run: int
    columns: Columns
    context: int  # Summed over the requests.
    prefilled: dict[Role, int]  # Tokens.
    started_ns: int
    finished_ns: int
    device_ns: int  # As in `Stamps`.
    compiles_after_warmup: int


class Saved(Record, frozen=True):
    seat: int
    valid: dict[Role, int]  # In the host store.
    has_left: bool


class Flushed(Message, frozen=True):
    number: int
    run: int
    saved: list[Saved]
    written: Copied


SeatReport = Ran | Flushed
