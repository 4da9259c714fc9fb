"""A device that computes nothing, and takes the time that a profile gives.

The simulator lets that time pass on its virtual clock, and an emulated worker sleeps through it.
"""

import random
import threading
import time

import msgspec

from nebulajax.profile import Profile, Workload
from nebulajax.protocol import Copied, Emulation, Job
from nebulajax.worker import control

_CHOICE, _MISTAKE = 65, 66


class TimedDevice:
    """Each proposal is right with probability `acceptance`. Copies in one direction queue."""

    def __init__(self, profile: Profile, acceptance: float, seed: int, gap_ns: int = 0) -> None:
        self._profile, self._acceptance, self._gap_ns = profile, acceptance, gap_ns
        self._random = random.Random(seed).random
        self._link_free_ns = {True: 0, False: 0}

    def perform(self, now: int, task: control.Task) -> tuple[int, control.Outcome]:
        """When `task` ends, and how."""
        prepare, model = task.prepare, self._profile.of(task.prepare.role)
        if isinstance(task, control.Compute):
            end_ns = now + self._gap_ns + model.job_ns(Workload.of(prepare.job, task.given.rows))
            tokens = [self._tokens(prepare.job, row.samples) for row in task.given.rows]
            return end_ns, control.Computed(prepare.bank, tokens)

        if isinstance(task, control.Restore):
            moved = sum([row.restore_end - row.restore_start for row in prepare.rows])
        else:
            moved = sum([row.end(prepare.job) - row.start for row in task.given.rows])
        restoring = isinstance(task, control.Restore)
        copied = Copied(moved * model.kv_token_bytes, model.copy_ns(moved, restoring=restoring))
        end_ns = max(now, self._link_free_ns[restoring]) + copied.busy_ns
        self._link_free_ns[restoring] = end_ns
        return end_ns, (control.Restored if restoring else control.Exported)(prepare.bank, copied)

    def _tokens(self, job: Job, count: int) -> list[int]:
        if job is not Job.DRAFT:
            return [_CHOICE] * count
        return [_CHOICE if self._random() < self._acceptance else _MISTAKE for _ in range(count)]


class EmulatedDevice:
    def __init__(self, emulation: Emulation) -> None:
        profile = msgspec.json.decode(emulation.profile_json, type=Profile)
        self._timed = TimedDevice(profile, emulation.acceptance, emulation.seed)
        self._lock = threading.Lock()

    def __call__(self, task: control.Task) -> control.Outcome:
        with self._lock:
            end_ns, outcome = self._timed.perform(time.monotonic_ns(), task)
        time.sleep(max(end_ns - time.monotonic_ns(), 0) / 1e9)
        return outcome
