"""The production scheduler and worker control on a virtual clock, with fake devices.

A fake KV entry is a hash of the whole prefix up to it, and a fake model's choice is a function of
that and the row's key. Each job checks every entry that it would read, so a wrong, stale or
misplaced copy fails at once. Copies move one row at a time in virtual time, which exposes a page
that is recycled early.
"""

import heapq
import itertools
import random

import msgspec

from nebulajax import deployment
from nebulajax.kv.banks import BankState
from nebulajax.kv.pages import PAGE_TOKENS, pages_for
from nebulajax.profile import ModelProfile, Point
from nebulajax.protocol import Copied, Job, Limits, Prepare, Role, Sampling
from nebulajax.sched.interface import Cancel, Emit, ModelSlot, Send, Settings, Submit
from nebulajax.sched.scheduler import Scheduler
from nebulajax.worker import control

MS = 1_000_000
VOCAB = 40
CONFIDENCE = 0.6
CURVE = (Point(tokens=1, ms=2), Point(tokens=64, ms=6))
PROFILE = ModelProfile(
    model="fake",
    decode=CURVE,
    prefill=CURVE,
    weight_bytes=1,
    kv_token_bytes=1,
    restore_gb_per_s=1e-5,
    write_back_gb_per_s=1e-5,
)
VARIANTS = ["pooled:paper", "pooled:resident", "paired", "colocated", "plain"]


def settings(
    drafts=1,
    targets=1,
    variant="pooled:paper",
    host_pages=64,
    draft_context=None,
    slack_ns=3 * MS,
    features=(),
    **limits,
):
    mode, _, policy = variant.partition(":")
    roles = deployment.worker_roles(mode, drafts, targets)
    defaults = {"batch_rows": 4, "shared_rows": 8, "prefill_tokens": 32, "pages": 32}
    limits = {**defaults, "context": 128, "depth": 4, **limits}
    limits["depth"] *= Role.DRAFT in roles[0] or dict(features).get("lookup", False)
    contexts = {Role.DRAFT: draft_context or limits["context"], Role.TARGET: limits["context"]}
    slots = {
        role: ModelSlot(limits=Limits(**limits | {"context": context}), profile=PROFILE)
        for role, context in contexts.items()
    }
    return Settings(
        policy=deployment.policy_name(mode, policy),
        workers=tuple({role: slots[role] for role in held} for held in roles),
        host_pages={role: host_pages for held in roles for role in held},
        max_active_requests=12,
        service_interval_ns={Role.DRAFT: 16 * MS, Role.TARGET: 13 * MS},
        slack_ns=slack_ns,
        **dict(features),
    )


def submit(request, prompt, max_tokens, stop_token_ids=()):
    """The sampling key tells the fake device whose row it has."""
    return Submit(request, prompt, max_tokens, Sampling(key=request), frozenset(stop_token_ids))


def entry_after(entry, token):
    return hash((entry, token))


def choice(entry, key):
    """Every third request says little else than 4 and 5, which gives lookup something to find."""
    value = hash((entry, key))
    return 4 + (value % 8 == 0) if key % 3 == 2 else value % VOCAB


def plain_decoding(request):
    entry, output = 0, []
    for token in request.prompt:
        entry = entry_after(entry, token)
    while len(output) < request.max_tokens and not request.stop_token_ids.intersection(output):
        output.append(choice(entry, request.request))
        entry = entry_after(entry, output[-1])
    return output


def slot(pages, position):
    return pages[position // PAGE_TOKENS], position % PAGE_TOKENS


class FakeWorker:
    def __init__(self, cluster, slots):
        self.cluster, self.control = cluster, control.WorkerControl()
        self.models = {role: FakeModel(self, role, slot.limits) for role, slot in slots.items()}
        self.inbound_ns = self.outbound_ns = 0

    def handle(self, event):
        cluster = self.cluster
        if isinstance(event, Prepare):
            self.models[event.role].check_layout(event)
        for action in self.control.step(cluster.now, [event]):
            if isinstance(action, control.Task):
                perform = getattr(self.models[action.prepare.role], type(action).__name__.lower())
                cluster.spawn(perform(*action))
            else:
                self.outbound_ns = cluster.send(self.outbound_ns, cluster.inbox.append, action)
        cluster.overlaps.add(frozenset(self.control.bank_states))


class FakeModel:
    def __init__(self, worker, role, limits):
        self.worker, self.cluster, self.limits = worker, worker.cluster, limits
        self.host, self.versions = self.cluster.host[role], self.cluster.versions[role]
        self.device, self.held, self.new_kv, self.newest = {}, {}, {}, 0

    def check_layout(self, prepare):
        if prepare.batch <= self.newest:
            return
        self.newest, self.held[prepare.bank] = prepare.batch, prepare.rows
        rows, owners = [row for rows in self.held.values() for row in rows], {}
        for row in rows:
            for page, owner in zip(row.device_pages, row.host_pages, strict=False):
                assert owners.setdefault(page, owner) == owner, "requests share a device page"
        assert all(0 < page <= self.limits.pages for row in rows for page in row.device_pages)
        assert len(prepare.rows) <= self.limits.batch_rows
        assert len(rows) <= self.limits.shared_rows

    def restore(self, prepare):
        for row in prepare.rows:
            yield self.cluster.delay(1)
            if row.version and row.restore_start < row.restore_end:
                assert self.versions[slot(row.host_pages, row.restore_end - 1)[0]] == row.version
            for position in range(row.restore_start, row.restore_end):
                entry = self.host[slot(row.host_pages, position)]
                self.device[slot(row.device_pages, position)] = entry
        moved = sum(row.restore_end - row.restore_start for row in prepare.rows)
        self.worker.handle(control.Restored(prepare.bank, Copied(moved, self.cluster.delay(1))))

    def compute(self, prepare, given):
        assert self.worker.control.bank_states.count(BankState.COMPUTING) == 1
        if prepare.job is Job.PREFILL:
            assert sum(len(row.tokens) for row in given.rows) <= self.limits.prefill_tokens
        yield self.cluster.delay(self.cluster.job_ms.get(prepare.job, 8))
        tokens = [
            self.run_row(prepare.job, *pair) for pair in zip(prepare.rows, given.rows, strict=True)
        ]
        confidences = [[CONFIDENCE] * len(own) for own in tokens]
        self.new_kv[prepare.bank] = dict(self.device)  # As a real job returns it.
        self.worker.handle(control.Computed(prepare.bank, tokens, confidences))

    def run_row(self, job, layout, row):
        if not row.tokens:
            return []
        assert row.end(job) <= self.limits.context
        assert job is not Job.DRAFT or len(row.tokens) <= 2
        assert job is not Job.VERIFY or len(row.tokens) <= self.limits.depth + 1
        while job is Job.DRAFT and CONFIDENCE ** (row.samples - 1) < row.floor:
            row = msgspec.structs.replace(row, samples=row.samples - 1)
        request, entry = row.sampling.key, 0
        for position, token in enumerate(self.cluster.truth[request][: row.start]):
            entry = entry_after(entry, token)
            assert self.device[slot(layout.device_pages, position)] == entry, "wrong KV"
        fed, chosen = list(row.tokens), []
        for position in range(row.start, row.end(job)):
            entry = entry_after(entry, fed[position - row.start])
            self.device[slot(layout.device_pages, position)] = entry
            is_wrong = job is Job.DRAFT and self.cluster.random.random() > self.cluster.agreement
            chosen.append((choice(entry, request) + is_wrong) % VOCAB)
            if position - row.start + 1 == len(fed):
                fed.append(chosen[-1])
        return chosen[len(chosen) - row.samples :]

    def export(self, prepare, given):
        moved = 0
        for layout, row in zip(prepare.rows, given.rows, strict=True):
            yield self.cluster.delay(1)
            for position in range(row.start, row.end(prepare.job)):
                at = slot(layout.host_pages, position)
                assert self.versions.get(at[0], 0) <= prepare.batch, "a late write-back"
                self.host[at] = self.new_kv[prepare.bank][slot(layout.device_pages, position)]
                self.versions[at[0]], moved = prepare.batch, moved + 1
        del self.held[prepare.bank]
        self.worker.handle(control.Exported(prepare.bank, Copied(moved, self.cluster.delay(1))))


class Cluster:
    def __init__(self, settings, seed=0, agreement=0.7, stalls=0.0, replays=0.0, job_ms=()):
        """`stalls` is the chance of a very long delay; `replays`, of a message coming again."""
        self.random, self.agreement = random.Random(seed), agreement
        self.stalls, self.replays, self.job_ms = stalls, replays, dict(job_ms)
        self.settings = settings
        self.scheduler, self.now, self.inbox = Scheduler(settings), 0, []
        self.host, self.versions = ({role: {} for role in Role} for _ in range(2))
        self.workers = [FakeWorker(self, spec) for spec in settings.workers]
        self.truth, self.outputs, self.reasons, self.cancelled = {}, {}, {}, set()
        self.sent, self.overlaps, self.cached = [], set(), {}
        self._heap, self._order = [], itertools.count()

    def delay(self, typical_ms):
        stall = 40 if self.random.random() < self.stalls else 1
        return int(self.random.random() * typical_ms * MS * stall)

    def at(self, time, function, *arguments):
        heapq.heappush(self._heap, (time, next(self._order), function, arguments))

    def spawn(self, task):
        self.at(self.now, self._resume, task)

    def send(self, after, receive, message):
        """A link keeps its messages in order. Returns when this one arrives."""
        arrival = max(after, self.now + self.delay(0.2))
        self.at(arrival, receive, message)
        if self.random.random() < self.replays:
            self.at(arrival + self.delay(30), receive, message)
        return arrival

    def submit(self, time, request):
        self.truth[request.request] = request.prompt + plain_decoding(request)
        self.outputs[request.request] = []
        self.at(time, self.inbox.append, request)

    def cancel(self, time, request):
        self.at(time, self.cancelled.add, request)
        self.at(time, self.inbox.append, Cancel(request))

    def run(self):
        for _ in range(1_000_000):
            if not self._heap:
                return self
            self.now, _, function, arguments = heapq.heappop(self._heap)
            function(*arguments)
            if (self.inbox or self.scheduler.wake_ns == self.now) and not (
                self._heap and self._heap[0][0] == self.now
            ):
                events = list(self.inbox)
                self.inbox.clear()
                for action in self.scheduler.step(self.now, events):
                    self._perform(action)
                if self.scheduler.wake_ns is not None:
                    assert self.scheduler.wake_ns > self.now
                    self.at(self.scheduler.wake_ns, lambda: None)
        raise AssertionError("the schedule never ends")

    def assert_everything_is_free(self):
        scheduler = self.scheduler
        admission = scheduler.requests.admission
        assert not (admission.active or admission.queued or admission.draining)
        assert not any(scheduler.policy.placement.waiting.values())
        caches = [lane.cache for worker in scheduler.workers for lane in worker.lanes.values()]
        assert all(cache.room == cache.pages.capacity for cache in caches)
        assert not admission._promised
        for pages in [*admission.pages.values(), *(cache.pages for cache in caches)]:
            assert sorted(pages.take(pages.free)) == list(range(1, pages.capacity + 1))
        assert all(worker.banks == [None, None] for worker in scheduler.workers)
        assert all(set(w.control.bank_states) == {BankState.FREE} for w in self.workers)

    def _resume(self, task):
        if (wait := next(task, None)) is not None:
            self.at(self.now + wait, self._resume, task)

    def _perform(self, action):
        match action:
            case Send(index, command):
                self.sent.append(action)
                worker = self.workers[index]
                worker.inbound_ns = self.send(worker.inbound_ns, worker.handle, command)
            case Emit(request, tokens, reason, cached_tokens):
                self.cached[request] = cached_tokens
                assert request not in self.reasons and request not in self.cancelled
                self.outputs[request] += tokens
                if reason:
                    self.reasons[request] = reason


def random_cluster(seed, variant):
    """Random limits, often tight, with random arrivals and cancellations."""
    pick = random.Random(seed)
    context, rows = pick.choice([24, 64, 128]), pick.randint(1, 6)
    drafts, least = pick.choice([0, 1, 1, 2, 3]), pages_for(context)
    chosen = settings(
        drafts=drafts,
        variant=variant,
        targets=pick.randint(1, 3),
        host_pages=least * pick.choice([1, 1, 2, 20]),
        draft_context=pick.choice([context, context, context // 2]),
        slack_ns=pick.choice([0, 3 * MS, 100 * MS]),
        batch_rows=rows,
        shared_rows=pick.randint(rows, 2 * rows),
        prefill_tokens=pick.choice([1, 7, 16, 64]),
        depth=pick.randint(0, 8),
        pages=least * pick.choice([1, 2, 10]),
        context=context,
        features={
            "auto_depth": pick.random() < 0.5,
            "lookup": pick.random() < 0.5,
            "shared_cores": pick.random() < 0.3,
            "cached_pages": pick.choice([0, 2, 100]),
        },
    )
    cluster = Cluster(
        chosen,
        seed,
        agreement=pick.choice([0, 0.7, 1]),
        stalls=pick.choice([0, 0.05]),
        replays=pick.choice([0, 0.1]),
    )
    spread = pick.choice([0, 50 * MS, 1000 * MS])
    requests = []
    for index in range(pick.randint(1, 20)):
        prompt = pick.choices(range(VOCAB), k=pick.randint(1, pick.choice([4, context - 1])))
        if requests and pick.random() < 0.5:
            earlier = cluster.truth[pick.randrange(index)]
            prompt = (earlier[: pick.randint(1, context)] + prompt[: pick.randint(0, 9)])[
                : context - 1
            ]
        room = context - len(prompt)
        max_tokens = pick.choice([room, pick.randint(1, room)])
        requests.append(submit(index, prompt, max_tokens, pick.choice([(), (), (0,), (1, 2, 3)])))
        arrival = pick.randint(0, spread)
        cluster.submit(arrival, requests[-1])
        if pick.random() < 0.3:
            cluster.cancel(arrival + pick.randint(0, pick.choice([5, 100, 600]) * MS), index)
    return cluster, requests
