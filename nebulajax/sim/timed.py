"""A runner that computes nothing, and takes the time that a profile gives.

The simulator lets that time pass on its virtual clock, and an emulated worker sleeps through it.
"""

import random

from nebulajax.protocol.messages import Copied, Job, Prepare, Role, RowInput, as_drafted
from nebulajax.sched.cost.profile import Profile, Workload
from nebulajax.worker import control

CHOICE = 65
_MISTAKE = 66
CONFIDENCE = 0.6  # Whatever the acceptance, which the scheduler must learn as it would in earnest.


class TimedRunner:
    """Each proposal is right with probability `acceptance`. Copies in one direction queue."""

    def __init__(self, profile: Profile, acceptance: float, seed: int, gap_ns: int = 0) -> None:
        self._profile = profile
        self._acceptance = acceptance
        self._gap_ns = gap_ns
        self._random = random.Random(seed).random
        self._link_free_ns = {True: 0, False: 0}
        self._device_free_ns = 0

    def perform(self, now: int, task: control.BankTask) -> tuple[int, control.Outcome]:
        """When `task` ends, and how."""
        prepare = task.prepare
        model = self._profile.of(task.prepare.role)
        if isinstance(task, control.Compute):
            rows = task.given.rows
            computed = self._compute(prepare, task.given.rows)
            if prepare.job is Job.DRAFT:
                rows = as_drafted(rows, computed.tokens)
            job_ns = model.job_ns(Workload.of(prepare.job, rows))
            return self.occupy(now, job_ns), computed._replace(device_ns=job_ns)

        if isinstance(task, control.Restore):
            moved = sum([row.restore_end - row.restore_start for row in prepare.rows])
        else:
            moved = sum([row.end(prepare.job) - row.start for row in task.given.rows])
        restoring = isinstance(task, control.Restore)
        end_ns, copied = self.copy(now, prepare.role, moved, restoring=restoring)
        return end_ns, (control.Restored if restoring else control.WrittenBack)(
            prepare.bank, copied
        )

    def occupy(self, now: int, job_ns: int) -> int:
        """When a job ends that is dispatched now. The device runs one at a time."""
        self._device_free_ns = max(now, self._device_free_ns) + self._gap_ns + job_ns
        return self._device_free_ns

    def copy(self, now: int, role: Role, tokens: int, *, restoring: bool) -> tuple[int, Copied]:
        model = self._profile.of(role)
        copied = Copied(tokens * model.kv_token_bytes, model.copy_ns(tokens, restoring=restoring))
        self._link_free_ns[restoring] = max(now, self._link_free_ns[restoring]) + copied.busy_ns
        return self._link_free_ns[restoring], copied

    def _compute(self, prepare: Prepare, rows: list[RowInput]) -> control.Computed:
        if prepare.job is not Job.DRAFT:
            return control.Computed(prepare.bank, [[CHOICE] * row.samples for row in rows])
        tokens = [self._draft(row) for row in rows]
        return control.Computed(prepare.bank, tokens, [[CONFIDENCE] * len(own) for own in tokens])

    def _draft(self, row: RowInput) -> list[int]:
        proposals: list[int] = []
        while len(proposals) < row.samples and CONFIDENCE ** len(proposals) >= row.floor:
            proposals.append(CHOICE if self._random() < self._acceptance else _MISTAKE)
        return proposals
