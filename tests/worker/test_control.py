import itertools

import pytest

from nebulajax.kv.banks import BankState
from nebulajax.protocol.messages import (
    Copied,
    Finished,
    Input,
    Job,
    Prepare,
    Retired,
    Role,
    RowLayout,
    Stamps,
    Started,
)
from nebulajax.worker import control

ROWS = [RowLayout([1], [1], 0, 5, 0)]
FIRST, SECOND = (Prepare(bank + 1, bank, Role.TARGET, Job.VERIFY, ROWS) for bank in (0, 1))


def computing():
    worker = control.WorkerControl()
    worker.step(10, [FIRST, Input(1, []), control.Restored(0, Copied())])
    return worker


def test_a_bank_goes_through_the_five_states_and_reports_before_its_write_back():
    worker, given = control.WorkerControl(), Input(1, [])
    steps = [
        (FIRST, BankState.FILLING, [control.Restore(FIRST)]),
        (control.Restored(0, Copied(9)), BankState.READY, []),
        (given, BankState.COMPUTING, [control.Compute(FIRST, given), Started(1, Copied(9))]),
        (
            control.Computed(0, [[4]]),
            BankState.EXPORTING,
            [Finished(1, [[4]], 1, 0), control.WriteBack(FIRST, given)],
        ),
        (
            control.WrittenBack(0, Copied(3)),
            BankState.FREE,
            [Retired(1, Copied(3), Stamps(0, 1, 2, 2, 3, 4))],
        ),
    ]
    for now, (event, state, actions) in enumerate(steps):
        assert worker.step(now, [event]) == actions
        assert worker.bank_states == [state, BankState.FREE]


@pytest.mark.parametrize(
    "order",
    list(
        itertools.permutations(
            [Input(2, []), control.Restored(1, Copied()), control.Computed(0, [])]
        )
    ),
)
def test_a_batch_starts_with_the_last_of_input_kv_and_device(order):
    worker = computing()
    worker.step(11, [SECOND])
    started = [Started(2, Copied()) in worker.step(12, [event]) for event in order]
    assert started == [False, False, True]


def test_write_backs_run_in_order():
    worker = computing()
    worker.step(11, [SECOND, Input(2, []), control.Restored(1, Copied()), control.Computed(0, [])])
    write_back = control.WriteBack(SECOND, Input(2, []))
    assert write_back not in worker.step(12, [control.Computed(1, [])])
    assert write_back in worker.step(13, [control.WrittenBack(0, Copied())])


def test_stale_commands_change_nothing():
    worker = computing()
    worker.step(11, [control.Computed(0, []), control.WrittenBack(0, Copied())])
    worker.step(12, [SECOND, control.Restored(1, Copied())])
    assert worker.step(13, [FIRST, SECOND, Input(1, []), Input(3, [])]) == []
    assert worker.bank_states == [BankState.FREE, BankState.READY]
