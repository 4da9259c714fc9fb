"""The record of a run: every job with its transfers, and when each request got its tokens."""

import dataclasses
from typing import NamedTuple

from nebulajax.profile import Workload
from nebulajax.protocol import Role, Stamps


class JobRecord(NamedTuple):
    worker: int
    role: Role
    rows: int
    workload: Workload
    stamps: Stamps
    restored_bytes: int
    written_bytes: int


@dataclasses.dataclass(slots=True)
class RequestRecord:
    arrival_ns: int
    deliveries: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # (time, tokens)
    finished: bool = False


@dataclasses.dataclass
class Trace:
    jobs: list[JobRecord] = dataclasses.field(default_factory=list)
    requests: list[RequestRecord] = dataclasses.field(default_factory=list)
