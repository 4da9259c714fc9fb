"""A scheduler and real workers in one thread. It starts no process, and logs all that they do."""

import collections
import hashlib
import itertools

from nebulajax.engine.settling import settle_config
from nebulajax.kv.host import create_store
from nebulajax.planning.plan import make_plan
from nebulajax.protocol.messages import Sampling
from nebulajax.sched.interface import Emit, Send, Submit
from nebulajax.sched.scheduler import Scheduler
from nebulajax.worker import tasks
from nebulajax.worker.control import WorkerControl
from nebulajax.worker.runner import DeviceRunner
from tests.support import engines


def joined(rounds):
    return [token for tokens in rounds for token in tokens]


def plan_of(model, draft_model, **options):
    options = engines.SMALL | {"model": model, "draft_model": draft_model} | options
    return make_plan(*settle_config(None, options))


class Rig:
    def __init__(self, model, draft_model, **options):
        self.plan = plan_of(model, draft_model, **options)
        self.scheduler = Scheduler(self.plan.settings)
        self.controls = [
            WorkerControl(worker.start.limits, can_draft=not worker.start.compiles_behind)
            for worker in self.plan.workers
        ]
        self.runners = []
        stores = {}
        for worker in self.plan.workers:
            for role, token_bytes in worker.token_bytes.items():
                if role not in stores:
                    snapshot_bytes = worker.snapshot_bytes[role]
                    stores[role] = create_store(worker.store.pages, token_bytes, snapshot_bytes)
            descriptors = [stores[role] for role in worker.token_bytes]
            self.runners.append(DeviceRunner(worker.start.setups, descriptors, lambda _: None))
        self.tasks = collections.deque()  # Each with its worker's index.
        self.log = []
        self.rounds = collections.defaultdict(list)  # By request, the tokens of each.
        self._clock = itertools.count(0, 1_000_000)

    def output(self, number):
        return joined(self.rounds[number])

    def submit(self, number, prompt, max_tokens, sampling=None):
        self.schedule([Submit(number, prompt, max_tokens, sampling or Sampling(), frozenset())])

    def generate(self, prompts, params):
        """Each prompt's rounds. Of `params` it takes the length, the temperature and the seed."""
        digest = hashlib.blake2b(f"{params.seed} 0".encode(), digest_size=8).digest()
        sampling = Sampling(params.temperature or 1, key=int.from_bytes(digest, "little"))
        numbers = range(len(self.rounds), len(self.rounds) + len(prompts))
        for number, prompt in zip(numbers, prompts, strict=True):
            self.submit(number, prompt, params.max_tokens, sampling)
        self.run()
        return [self.rounds[number] for number in numbers]

    def schedule(self, events):
        for action in self.scheduler.step(next(self._clock), events):
            if isinstance(action, Send):
                self.log.append("sent")
                self.work(action.worker, action.command)
            elif isinstance(action, Emit):
                self.rounds[action.request].append(action.tokens)

    def work(self, worker, event):
        actions = self.controls[worker].step(next(self._clock), [event])
        self.tasks += [(worker, action) for action in actions if isinstance(action, tasks.Task)]
        for report in (action for action in actions if not isinstance(action, tasks.Task)):
            self.log.append(type(report).__name__)
            self.schedule([report])

    def perform(self, worker, task):
        self.log.append(type(task).__name__)
        if (outcome := self.runners[worker](task)) is not None:
            self.work(worker, outcome)

    def run(self, until=lambda: False):
        while not until() and (self.tasks or self.scheduler.wake_ns):
            if self.tasks:
                self.perform(*self.tasks.popleft())
            else:
                self.schedule([])
