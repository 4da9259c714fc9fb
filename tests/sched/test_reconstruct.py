"""Algorithm 1 and its equations, on cases worked out by hand. A token takes 0.1 ms to restore."""

import dataclasses

import pytest

from nebulajax.protocol.messages import Copied, Job, Role, Sampling, Workload
from nebulajax.protocol.steps import Columns, Ran, Saved, Started, Step
from nebulajax.sched.cost.model import CostModel
from nebulajax.sched.fleet import Fleet
from nebulajax.sched.interface import Cancel
from nebulajax.sched.scheduler import Scheduler
from nebulajax.sched.state import KV, Batch, BatchState, Request, Row
from nebulajax.sched.waitlist import Waitlist
from nebulajax.sim.faults.schedules import PROFILE, settings, submit
from nebulajax.sim.faults.world import MS

NOW = 100 * MS


def request(number, length=1):
    made = Request(
        id=number,
        arrival=number,
        tokens=[0] * length,
        max_length=128,
        sampling=Sampling(),
        stop_token_ids=frozenset(),
        reach=length + 4,
    )
    made.kv[Role.TARGET].valid = length - 1
    return made


def running(worker, end_ms, rows=0):
    held = [Row(request(99), KV(), None, 1)] * rows
    return Batch(
        id=0,
        job=Job.DRAFT,
        lane=worker.lanes[Role.TARGET],
        bank=0,
        decoding=held,
        prefilling=[],
        state=BatchState.STARTED,
        end_ns=end_ms * MS,
    )


def target(busy_until_ms=None, rows=0, **limits):
    worker = Fleet(settings(**limits)).workers[-1]
    if busy_until_ms:
        worker.latest = worker.banks[0] = running(worker, busy_until_ms, rows)
    return worker


def batch_of(worker, waiting, interval_ms=10, slack_ms=3):
    """`waiting` has each request and when its predecessor ends, in ms."""
    times = {"service_interval_ns": {Role.TARGET: interval_ms * MS}, "slack_ns": slack_ms * MS}
    scheduler = Scheduler(dataclasses.replace(settings(), **times))
    store = worker.lanes[Role.TARGET].store
    store.waitlists[Job.VERIFY] = Waitlist(Job.VERIFY)
    for each, ready_ms in waiting:
        each.kv[Role.TARGET].store = store
        predecessor = running(worker, ready_ms) if ready_ms * MS > NOW else None
        scheduler.residency.enter([each], Role.TARGET, Job.VERIFY, ready_ms * MS, predecessor)
    return [
        row.request.id
        for row in scheduler.policy.choose(NOW, worker.lanes[Role.TARGET], Job.VERIFY).rows
    ]


def test_ranks_finished_predecessors_first_then_by_their_end_then_by_restore_time():
    waiting = [(request(0), 102), (request(1), 101), (request(2, 9), 99), (request(3), 99)]
    assert batch_of(target(), waiting) == [3, 2, 1, 0]
    assert batch_of(target(batch_rows=3), waiting) == [3, 2, 1]


@pytest.mark.parametrize(("late_ms", "expected"), [(108, [0, 1]), (109, [0])])
def test_a_request_waits_for_company_up_to_its_interval_plus_the_slack(late_ms, expected):
    assert batch_of(target(), [(request(0), 95), (request(1), late_ms)]) == expected


@pytest.mark.parametrize(("late_ms", "expected"), [(153, [0, 1]), (154, [0])])
def test_waiting_for_the_worker_is_not_charged_to_batching(late_ms, expected):
    assert batch_of(target(150), [(request(0), 0), (request(1), late_ms)]) == expected


def test_a_slow_restore_is_passed_over_for_a_later_request():
    waiting = [(request(0), 0), (request(1, 41), 1), (request(2, 31), 2)]
    assert batch_of(target(), waiting) == [0, 2]
    assert batch_of(target(104), waiting) == [0, 1, 2]


def test_a_pending_write_back_delays_the_restore():
    worker, late = target(), request(1)
    late.kv[Role.TARGET].writer = writer = running(worker, 100)
    for writer.write_back_ns, expected in [(3 * MS, [0, 1]), (4 * MS, [0])]:
        assert batch_of(worker, [(request(0), 0), (late, 1)]) == expected


def test_rows_held_by_the_other_bank_are_not_available():
    waiting = [(request(number), number) for number in range(4)]
    assert batch_of(target(101, rows=4, shared_rows=6), waiting) == [0, 1]


def test_a_bank_takes_half_the_pages_unless_one_request_needs_more():
    def fit(*lengths):
        waiting = [(request(number, length), number) for number, length in enumerate(lengths)]
        return batch_of(target(pages=8), waiting, slack_ms=1000)

    assert fit(28, 40, 28, 1) == [0, 2]
    assert fit(100, 1) == [0]


def test_nothing_overtakes_a_head_that_does_not_fit_yet():
    worker = target(pages=8)
    worker.lanes[Role.TARGET].page_pool.pages.take(4)
    assert batch_of(worker, [(request(0, 100), 0), (request(1), 1)]) == []


def test_costs_follow_the_table_and_then_the_observations():
    cost, small, large = CostModel(PROFILE), *(Workload(Job.VERIFY, n, 1, 0) for n in (1, 127))
    assert (cost.job_ns(small), cost.job_ns(large)) == (2 * MS, 10 * MS)
    assert cost.job_ns(Workload(Job.DRAFT, 1, 4, 0)) == 8 * MS
    cost.observe(small, 6 * MS)
    assert cost.job_ns(large) == 30 * MS
    for _ in range(400):
        cost.observe(small, 4 * MS)
        cost.observe(large, 5 * MS)
        cost.restore.observe(Copied(100, 50 * MS))
    assert (cost.job_ns(small), cost.job_ns(large)) == pytest.approx((4 * MS, 5 * MS), rel=1e-3)
    assert cost.restore.time_ns(10) == pytest.approx(5 * MS, rel=1e-3)
    assert cost.write_back.time_ns(10) == pytest.approx(MS, rel=1e-3)


def commands(actions):
    return [action.command for action in actions if hasattr(action, "command")]


def drafted(batch, draft):
    columns = Columns([0], [draft], draft_valid=[5], drafted=[4], confidences=[[1] * 4])
    return Ran(batch, 0, columns)


def drafting():
    """A scheduler whose one request has been given to the draft worker."""
    scheduler = Scheduler(settings())
    prefill, _ = commands(scheduler.step(0, [submit(0, [7], 20)]))
    first_token = Columns(
        [0], [[8]], [1], [0], draft_hits=[0], proposed=[0], accepted=[0], calibrations=[0]
    )
    number = prefill.number
    done = [Started(number, 0), Ran(number, 0, first_token), Saved(number, 0)]
    step, feed = commands(scheduler.step(1, done))
    assert (step.joins[0].tokens, feed.valid, feed.depths) == ([7, 8], [0], [4])
    return scheduler, step.number


def test_verify_is_prepared_while_its_draft_runs_and_fed_when_it_ends():
    scheduler, draft = drafting()
    (step,) = commands(scheduler.step(2, [Started(draft, 0)]))
    assert isinstance(step, Step) and step.restores[0].role is Role.TARGET
    (feed,) = commands(scheduler.step(3, [drafted(draft, [1, 2, 3, 4])]))
    assert (feed.step, feed.lengths, feed.drafts) == (step.number, [2], [[1, 2, 3, 4]])


def test_a_cancelled_row_is_left_out_and_keeps_its_pages_until_every_copy_is_saved():
    scheduler, draft = drafting()
    (verify,) = commands(scheduler.step(2, [Started(draft, 0)]))
    (feed,) = commands(scheduler.step(3, [Cancel(0)]))
    assert feed.slots == []
    pages = scheduler.fleet.stores[0, Role.DRAFT].pages
    for ran in (Ran(verify.number, 0, Columns()), drafted(draft, [1, 2, 3, 4])):
        assert pages.free < pages.capacity
        assert commands(scheduler.step(4, [Started(ran.step, 0), ran, Saved(ran.step, 0)])) == []
    assert pages.free == pages.capacity
