"""A worker's process with no model, which sleeps for the times that a profile gives.

It packs and unpacks as a real worker does, so all of the host's work is there but the dispatch.
"""

import collections
import sys
import threading
import time

import numpy as np
from jaxtyping import Int

from nebulajax.hardware.tuning import tuning_for
from nebulajax.programs.buckets import bucket_for, buckets_for
from nebulajax.programs.packing import pack, unpack
from nebulajax.programs.seat_table import Field, Found, SeatTable, unpack_round
from nebulajax.programs.steps import StepOutput
from nebulajax.protocol.messages import DRAFT_CATCH_UP, Copied, Limits, Role
from nebulajax.protocol.start import Start
from nebulajax.sched.cost.profile import Profile
from nebulajax.sched.runs import round_jobs
from nebulajax.sim.timed import CHOICE, CONFIDENCE, TimedRunner
from nebulajax.worker import control, rounds
from nebulajax.worker.process import Process


class Emulation(Start, frozen=True):
    profile: Profile
    acceptance: float
    seed: int
    limits: dict[Role, Limits]


class EmulatedRunner:
    def __init__(self, start: Emulation) -> None:
        self._start = start
        self._random = np.random.default_rng(start.seed)
        self._timed = TimedRunner(start.profile, start.acceptance, start.seed)
        self._lock = threading.Lock()
        gpu = tuning_for("gpu")
        self._buckets = {role: buckets_for(gpu, role, own) for role, own in start.limits.items()}
        self._results: collections.deque[tuple[int, int, np.ndarray]] = collections.deque()
        if (target := start.limits.get(Role.TARGET)) and target.seats:
            self._layout = SeatTable(target)
            self._table = np.zeros(self._layout.shape, np.int32)

    def __call__(self, task: control.Task) -> control.Outcome | None:
        match task:
            case rounds.Launch():
                self._launch(task)
                return None
            case rounds.Read():
                end_ns, job_ns, result = self._results.popleft()
                _sleep_until(end_ns)
                return rounds.WasRead(*unpack_round(result), job_ns)
            case rounds.Flush():
                return rounds.WasFlushed(self._flush(task))
            case control.Compute(prepare, given):
                bucket = bucket_for(self._buckets[prepare.role][prepare.job], given.rows)
                pack(prepare.rows, given.rows, bucket, self._start.limits[prepare.role].context)
        with self._lock:
            end_ns, outcome = self._timed.perform(time.monotonic_ns(), task)
        _sleep_until(end_ns)
        if isinstance(task, control.Compute):
            unpack(StepOutput(*[np.zeros(bucket.samples, np.int32)] * 3), task.given.rows)  # type: ignore[arg-type]
        return outcome

    def _launch(self, task: rounds.Launch) -> None:
        for cells in self._layout.pack(task.changes, task.prefill):
            rows, columns, values = cells[:, cells[0] < len(self._table)]
            self._table[rows, columns] = values
        for chunks in task.prefill.chunks.values():
            self._layout.pack_chunks(chunks)
        result, context = self._round()
        prefilled = {role: task.prefill.tokens(role) for role in task.prefill.chunks}
        jobs = round_jobs(result[:, Found.PROPOSED].tolist(), context, prefilled)
        job_ns = sum(self._start.profile.of(role).job_ns(job) for role, _, job in jobs)
        with self._lock:
            self._results.append((self._timed.occupy(time.monotonic_ns(), job_ns), job_ns, result))

    def _round(self) -> tuple[Int[np.ndarray, "rows found"], int]:
        """As `round_step`, for a draft that is right by chance. Also gives the rows' context."""
        table = self._table
        depth = int(self._table[-1, Field.DEPTH])
        lengths, longest, draft_valid = table[:, : Field.DRAFT_VALID + 1].T
        (seats,) = np.nonzero(
            lengths < np.minimum(longest, table[:, Field.CEILING]) * table[:, Field.IS_READY]
        )
        lengths = lengths[seats]
        longest = longest[seats]
        draft_valid = draft_valid[seats]
        to_draft, to_verify = table[-1, Field.FLOORS : Field.PAGES].view(np.float32)
        while CONFIDENCE ** (depth - 1) < to_draft or (depth > 1 and CONFIDENCE**depth < to_verify):
            depth -= 1
        proposed = np.minimum(longest - 1 - lengths, depth) * (
            lengths - draft_valid <= DRAFT_CATCH_UP
        )
        is_right = self._random.random((len(seats), depth)) < self._start.acceptance
        accepted = np.minimum(is_right.cumprod(axis=1).sum(axis=1), proposed)
        kept = lengths + np.minimum(proposed - 1, accepted)
        table[seats, Field.DRAFT_VALID] = draft_valid = np.where(proposed, kept, draft_valid)
        table[seats, Field.LENGTH] = after = lengths + accepted + 1
        width = Found.TOKENS + self._start.limits[Role.TARGET].depth + 1
        result = np.full((len(seats), width), CHOICE, np.int32)
        result.T[: Found.TOKENS] = (
            seats,
            accepted + 1,
            proposed,
            accepted,
            draft_valid,
            after == longest,
        )
        return result, int(lengths.sum()) - len(seats)

    def _flush(self, task: rounds.Flush) -> Copied:
        nbytes = busy_ns = 0
        for role, spans in task.spans.items():
            tokens = sum(span.end - span.start for span in spans)
            with self._lock:
                end_ns, copied = self._timed.copy(
                    time.monotonic_ns(), role, tokens, restoring=False
                )
            _sleep_until(end_ns)
            nbytes = nbytes + copied.nbytes
            busy_ns = busy_ns + copied.busy_ns
        return Copied(nbytes, busy_ns)


def _sleep_until(end_ns: int) -> None:
    time.sleep(max(end_ns - time.monotonic_ns(), 0) / 1e9)


if __name__ == "__main__":
    Process(sys.argv[1:]).serve(Emulation, EmulatedRunner)
