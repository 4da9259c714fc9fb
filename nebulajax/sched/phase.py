"""The phases of a request.

    QUEUED -> PREFILLING -> BETWEEN_ROUNDS -> ROUND_OPEN -> DRAFTED
                                  ^---------------'------------'      as its verify job starts

That is in a pool. Where a round needs one worker alone, the request is IN_RUN instead, from its
prefill to its end. An admitted request may be suspended, and any may be closed.
"""

import enum


class Phase(enum.IntEnum):
    QUEUED = enum.auto()  # It awaits admission.
    PREFILLING = enum.auto()  # The target has yet to read all its tokens.
    BETWEEN_ROUNDS = enum.auto()  # It awaits a verdict, a host page, or the draft's prefill.
    ROUND_OPEN = enum.auto()  # It awaits the start of the round's first job.
    DRAFTED = enum.auto()  # Its draft job has started, and it awaits its verify job.
    IN_RUN = enum.auto()  # Its worker runs its prefill and its rounds without being asked.
    SUSPENDED = enum.auto()  # It starts again once no batch refers to it.
    CLOSED = enum.auto()


_INTERRUPTED = {Phase.SUSPENDED, Phase.CLOSED}
_STARTED = {Phase.PREFILLING, Phase.BETWEEN_ROUNDS, Phase.CLOSED}
SUCCESSORS = {
    Phase.QUEUED: _STARTED,
    Phase.PREFILLING: {Phase.BETWEEN_ROUNDS, Phase.IN_RUN, *_INTERRUPTED},
    Phase.BETWEEN_ROUNDS: {Phase.ROUND_OPEN, Phase.IN_RUN, *_INTERRUPTED},
    Phase.IN_RUN: {Phase.PREFILLING, Phase.BETWEEN_ROUNDS, *_INTERRUPTED},
    Phase.ROUND_OPEN: {Phase.DRAFTED, Phase.BETWEEN_ROUNDS, *_INTERRUPTED},
    Phase.DRAFTED: {Phase.BETWEEN_ROUNDS, *_INTERRUPTED},
    Phase.SUSPENDED: _STARTED,
    Phase.CLOSED: set(),
}
