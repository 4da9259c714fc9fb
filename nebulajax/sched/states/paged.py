"""Ordinary KV, with an entry for every token. It can be restored to any length, anywhere."""

from nebulajax.kv.snapshots import Snapshot
from nebulajax.protocol.steps import Replay, TakeSnapshot
from nebulajax.sched.state import Batch, Request, Store


class Paged:
    """The other kinds override what differs for them."""

    # Whether a device's copy is still right after rounds whose results were dropped.
    survives_dropped_rounds = True
    # Whether copying its pages to another host spares computing them there.
    is_worth_copying = True

    def usable_pages(self, request: Request, store: Store, found: int) -> int:
        """How many of the `found` pages of a cached prefix the request can start after."""
        return found

    def on_admission(self, request: Request, store: Store) -> None:
        """For a request that has just been given its cached prefix."""

    def is_far_behind(self, request: Request, store: Store) -> bool:
        """Whether a suspended request would resume better by starting again from its prompt."""
        return False

    def plan_replay(self, request: Request, store: Store) -> tuple[Replay | None, Snapshot | None]:
        """What a device must read again, besides having its KV restored, and from what snapshot.

        The snapshot is held until it is released.
        """
        return None, None

    def snapshots_for_batch(self, batch: Batch, ends: list[int]) -> list[TakeSnapshot]:
        """Those to take of the fed rows, which read up to `ends`. It adds them to `batch.saves`."""
        return []

    def snapshots_for_run(
        self, request: Request, store: Store, slot: int
    ) -> list[tuple[TakeSnapshot, Snapshot]]:
        """Those to take of a request that joins a run. Each is held until it is released."""
        return []


KIND = Paged()
