"""A runner that computes nothing, and takes the time that a profile gives.

The simulator lets that time pass on its virtual clock, and an emulated worker sleeps through it.
"""

import collections
import random
from collections.abc import Mapping

from nebulajax.kv.pages import Span
from nebulajax.protocol.messages import Copied, Limits, Role
from nebulajax.protocol.steps import JobDone
from nebulajax.sched.cost.profile import Profile
from nebulajax.sim.device import FakeDevice, FakeSlot, Models
from nebulajax.worker import tasks
from nebulajax.worker.rounds import jobs_of

CHOICE = 65
_MISTAKE = 66

Spans = dict[Role, list[Span]]


class ModelsByChance:
    """The target always chooses one token, which the draft proposes with chance `acceptance`."""

    def __init__(self, acceptance: float, seed: int) -> None:
        self._acceptance = acceptance
        self._random = random.Random(seed).random

    def read(self, role: Role, slot: FakeSlot, start: int, end: int) -> None:
        pass

    def draft(self, slot: FakeSlot, start: int, count: int) -> list[int]:
        return [CHOICE if self._random() < self._acceptance else _MISTAKE for _ in range(count)]

    def verify(self, slot: FakeSlot, proposals: list[int]) -> list[int]:
        return [CHOICE] * (len(proposals) + 1)


class TimedRunner:
    """The device runs one round at a time, and the copies in each direction queue."""

    def __init__(
        self, profile: Profile, limits: Mapping[Role, Limits], models: Models, gap_ns: int = 0
    ) -> None:
        """`gap_ns` is added to every job."""
        self.device = FakeDevice(limits, models)
        self.device_free_ns = 0
        self._profile = profile
        self._gap_ns = gap_ns
        self._link_free_ns = {True: 0, False: 0}  # By whether it is restoring.
        # Each with the time at which the device will have made it.
        self._results = collections.deque[tuple[int, tasks.WasRead]]()
        self._gathered = collections.deque[tuple[int, Spans]]()

    def perform(self, now: int, task: tasks.Task) -> tuple[int, tasks.Outcome] | None:
        """When `task` ends and how, if it has an outcome."""
        match task:
            case tasks.Launch():
                self._launch(now, task)
            case tasks.Read():
                end_ns, result = self._results.popleft()
                return max(now, end_ns), result
            case tasks.Gather(spans):
                self._gathered.append((self.device_free_ns, spans))
            case tasks.WriteBack():
                gathered_ns, spans = self._gathered.popleft()
                end_ns, copied = self._copy(max(now, gathered_ns), spans, restoring=False)
                return end_ns, tasks.WrittenBack(copied)
            case tasks.CopyIn(spans):
                end_ns, copied = self._copy(now, spans, restoring=True)
                return end_ns, tasks.CopiedIn(copied)
        return None

    def delay_last_round(self, delay_ns: int) -> None:
        """For work that a profile knows nothing of."""
        _, result = self._results.pop()
        self.device_free_ns += delay_ns
        self._results.append((self.device_free_ns, result))

    def round_ns(self, launch: tasks.Launch, jobs: list[JobDone]) -> int:
        return sum([self._profile.of(job.role).job_ns(job.workload) for job in jobs])

    def _launch(self, now: int, launch: tasks.Launch) -> None:
        self.device.apply(launch.changes)
        columns = self.device.run(launch)
        jobs = jobs_of(launch, columns)
        device_ns = self.round_ns(launch, jobs)
        self.device_free_ns = max(now, self.device_free_ns) + len(jobs) * self._gap_ns + device_ns
        self._results.append((self.device_free_ns, tasks.WasRead(columns, device_ns)))

    def _copy(self, now: int, spans: Spans, *, restoring: bool) -> tuple[int, Copied]:
        copied = Copied()
        for role, of_role in spans.items():
            model = self._profile.of(role)
            tokens = sum([span.end - span.start for span in of_role])
            copy_ns = model.copy_ns(tokens, restoring=restoring)
            copied += Copied(tokens * model.kv_token_bytes, copy_ns)
        self._link_free_ns[restoring] = max(now, self._link_free_ns[restoring]) + copied.busy_ns
        return self._link_free_ns[restoring], copied
