import itertools

import pytest

from nebulajax.kv.banks import BankState
from nebulajax.protocol.messages import Copied, Limits, Role, Sampling, Stamps
from nebulajax.protocol.steps import Columns, Feed, Grant, Join, Leave, Ran, Restore, Step
from nebulajax.worker import tasks
from nebulajax.worker.control import WorkerControl

TARGET = Role.TARGET
LIMITS = Limits(
    batch_rows=2, shared_rows=4, slots=4, prefill_tokens=8, depth=0, pages=9, context=99
)
RESTORED, WRITTEN = tasks.CopiedIn(Copied(9)), tasks.WrittenBack(Copied(3))


def step(number, slot, run=0, valid=5, **join):
    """A request of six tokens joins."""
    joins = [Join(slot, [7] * 6, 16, Sampling(), [], **join)]
    grants = [Grant(slot, TARGET, [number], [number])]
    return Step(number, run, joins, grants, [Restore(slot, TARGET, 0, valid)])


def feed(number, slot):
    return Feed(number, [slot], lengths=[6], tokens=[[]], valid=[5], ends=[6])


def result(*slots):
    zeros = [0] * len(slots)
    return tasks.WasRead(Columns(list(slots), [[4]] * len(slots), proposed=zeros))


def names(actions):
    return " ".join(type(action).__name__ for action in actions)


def computing():
    worker = WorkerControl({TARGET: LIMITS})
    worker.step(10, [step(1, 0), feed(1, 0), RESTORED])
    return worker


def test_a_bank_goes_through_the_five_states_and_reports_before_its_write_back():
    worker = WorkerControl({TARGET: LIMITS})
    expected = [
        (step(1, 0), {BankState.FILLING}, "CopyIn"),
        (RESTORED, {BankState.READY}, ""),
        (feed(1, 0), {BankState.COMPUTING}, "Launch Started Read"),
        (result(0), {BankState.EXPORTING}, "Ran Gather WriteBack"),
        (WRITTEN, set(), "Saved"),
    ]
    for now, (event, states, actions) in enumerate(expected):
        assert names(last := worker.step(now, [event])) == actions
        assert worker.activities == {BankState.FREE, *states}
    assert (last[0].written, last[0].stamps) == (Copied(3), Stamps(0, 1, 2, 2, 3, 4))


@pytest.mark.parametrize("order", list(itertools.permutations([feed(2, 1), RESTORED, result(0)])))
def test_a_batch_starts_with_the_last_of_input_kv_and_device(order):
    worker = computing()
    worker.step(11, [step(2, 1)])
    assert ["Started" in names(worker.step(12, [event])) for event in order] == [False, False, True]


def test_a_batchs_new_kv_is_gathered_before_the_next_batch_takes_the_device():
    worker = computing()
    worker.step(11, [step(2, 1), feed(2, 1), RESTORED])
    _, gather, write_back, *rest = worker.step(12, [result(0)])
    assert [span[2:4] for span in gather.spans[TARGET]] == [(5, 6)] and write_back.version == 1
    assert names(rest) == "Launch Started Read"


def test_stale_commands_change_nothing():
    worker = computing()
    worker.step(11, [result(0)])
    worker.step(12, [WRITTEN, step(2, 1), RESTORED])
    assert worker.step(13, [step(1, 0), step(2, 1), feed(1, 0), feed(3, 1)]) == []
    assert worker.activities == {BankState.FREE, BankState.READY}


def test_a_run_goes_on_while_a_newcomer_is_restored_and_a_leaver_outlasts_its_rounds():
    worker = WorkerControl({TARGET: LIMITS})
    assert names(worker.step(0, [step(1, 0, run=9, valid=0)])) == "Launch Launch Read"
    assert names(worker.step(1, [step(2, 1, run=9)])) == "CopyIn"
    ran, launch, _ = worker.step(2, [result(0)])
    assert isinstance(ran, Ran) and launch.rows == [0]
    worker.step(3, [RESTORED, Step(3, 9, leaves=[Leave(0, goes_on=True)])])
    assert worker.step(4, [result(0)])[1].rows == [1]
    assert names(worker.step(5, [result(0)])) == "Ran Gather WriteBack Launch Read"
    (saved,) = worker.step(6, [WRITTEN])[0].slots
    assert (saved.slot, saved.valid, saved.has_left) == (0, {TARGET: 8}, True)


def test_a_suspect_is_announced_and_has_the_device_to_itself_until_it_commits():
    worker = WorkerControl({TARGET: LIMITS})
    worker.step(0, [step(1, 0, run=9, valid=0)])
    worker.step(1, [step(2, 1, run=9, valid=0, runs_alone=True)])
    assert names(worker.step(2, [result(0)])) == "Ran Read"
    _, started, launch, _ = worker.step(3, [result(0)])
    assert (started.alone, launch.rows) == (1, [1])
    assert worker.step(4, [result(1)])[1].rows == [0, 1]
