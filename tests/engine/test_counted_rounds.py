"""A scheduler and a real co-located worker in one thread, so that what they do can be counted."""

import collections
import itertools

import jax
import pytest

from nebulajax.engine.settling import settle_config
from nebulajax.kv.host import HostStore, create_store
from nebulajax.planning.plan import make_plan
from nebulajax.protocol.messages import Sampling
from nebulajax.sched.interface import Emit, Send, Submit
from nebulajax.sched.scheduler import Scheduler
from nebulajax.worker import control, rounds
from nebulajax.worker.runner import DeviceRunner
from tests.support import engines, hf
from tests.support.engines import random_prompt


class Rig:
    def __init__(self, model):
        options = {"model": model, "draft_model": model, "mode": "colocated", "depth": 5}
        plan = make_plan(*settle_config(None, engines.SMALL | options))
        (self.worker,), self.clock = plan.workers, itertools.count(0, 1_000_000)
        stores = [
            create_store(self.worker.store.pages, n) for n in self.worker.token_bytes.values()
        ]
        self.runner = DeviceRunner(self.worker.start.setups, stores, lambda _: None)
        self.scheduler, self.control = Scheduler(plan.settings), control.WorkerControl()
        self.tasks, self.log, self.outputs = collections.deque(), [], collections.defaultdict(list)

    def submit(self, number, prompt, max_tokens):
        self.schedule(Submit(number, prompt, max_tokens, Sampling(), frozenset()))

    def schedule(self, event):
        for action in self.scheduler.step(next(self.clock), [event]):
            if isinstance(action, Send):
                self.log.append("sent")
                self.work(action.command)
            elif isinstance(action, Emit):
                self.outputs[action.request] += action.tokens

    def work(self, event):
        actions = self.control.step(next(self.clock), [event])
        self.tasks += [each for each in actions if isinstance(each, control.Task)]
        for report in (each for each in actions if not isinstance(each, control.Task)):
            self.log.append(type(report).__name__)
            self.schedule(report)

    def run(self, until=lambda: False):
        while self.tasks and not until():
            self.log.append(type(task := self.tasks.popleft()).__name__)
            if (outcome := self.runner(task)) is not None:
                self.work(outcome)


@pytest.fixture(scope="module")
def rig(qwen):
    return Rig(qwen)


def test_a_steady_round_is_one_dispatch_one_read_and_a_message_each_way(rig, qwen, monkeypatch):
    def call(self, *arguments, original=jax.stages.Compiled.__call__):
        rig.log.append("dispatch")
        return original(self, *arguments)

    monkeypatch.setattr(jax.stages.Compiled, "__call__", call)
    prompt = random_prompt(9)
    rig.submit(0, prompt, 300)
    rig.run()
    assert rig.outputs[0] == hf.greedy(qwen, prompt, 300, ignore_eos=True)
    turns = " ".join(rig.log).split("Read ")[2:-3]
    steady = collections.Counter(each for each in turns if "Flush" not in each)
    assert set(steady) == {"Ran Launch dispatch ", "Ran sent Launch dispatch "}
    assert steady["Ran Launch dispatch "] > 0.7 * len(turns)
    # The second round is launched before the first is read, and so is every later one.
    assert [name for name in rig.log if name in ("Launch", "Read")][:3] == ["Launch"] * 2 + ["Read"]


def test_no_more_is_written_back_than_was_committed(rig):
    before = rig.scheduler.counters.d2h_bytes
    for number in range(1, 5):
        rig.submit(number, random_prompt(20 + number), 200)
    rig.run()
    committed = sum(220 + number for number in range(1, 5)) * sum(rig.worker.token_bytes.values())
    assert 0.8 * committed < rig.scheduler.counters.d2h_bytes - before <= committed


def test_a_write_back_waits_for_the_rounds_once_and_not_for_each_piece(rig, monkeypatch):
    def call(self, *arguments, original=jax.stages.Compiled.__call__):
        rig.log.append("dispatch")
        return original(self, *arguments)

    def write(self, *arguments, original=HostStore.write):
        rig.log.append("write")
        return original(self, *arguments)

    monkeypatch.setattr(jax.stages.Compiled, "__call__", call)
    monkeypatch.setattr(HostStore, "write", write)
    rig.log.clear()
    rig.submit(20, random_prompt(100), 2)
    rig.run()
    assert "dispatch write" in (log := " ".join(rig.log)) and "write dispatch" not in log
    assert "Flush dispatch dispatch" in log


def test_a_slow_write_back_holds_no_seat_for_long(rig, qwen, monkeypatch):
    """One flush of 16 tokens ends for each ten rounds, which make over 60."""
    monkeypatch.setattr(rig.control.rounds, "limits", rounds.FlushLimits(tokens=16, rounds=5))
    rig.submit(21, prompt := random_prompt(4), 312)
    rig.submit(22, random_prompt(5), 80)
    late, reads, held = [], 0, 0
    while rig.tasks or late:
        task = rig.tasks.popleft() if rig.tasks and (reads < 10 or not late) else late.pop()
        if isinstance(task, rounds.Flush) and rig.tasks and reads < 10:
            late.append(task)
            continue
        reads = 0 if isinstance(task, rounds.Flush) else reads + isinstance(task, rounds.Read)
        if (outcome := rig.runner(task)) is not None:
            rig.work(outcome)
        is_held = len(rig.outputs[22]) == 80 and len(rig.scheduler.seating.seats) == 2
        held += is_held and isinstance(task, rounds.Read)
    assert rig.outputs[21] == hf.greedy(qwen, prompt, 312, ignore_eos=True)
    # Two rounds in flight, five of patience, the flush under way, and its own.
    assert 0 < held <= 2 + 5 + 10 + 10 and not rig.scheduler.seating.seats


def test_a_stream_is_in_every_round_of_a_long_prompts_prefill(rig, qwen):
    prompts, before = {5: random_prompt(5), 6: random_prompt(250)}, rig.log.count("Ran")
    rig.submit(5, prompts[5], 300)
    rig.run(until=lambda: rig.outputs[5])
    rig.submit(6, prompts[6], 9)
    rig.run(until=lambda: rig.outputs[6])
    assert len(rig.outputs[5]) == 6 * (rig.log.count("Ran") - before) > 36
    rig.run()
    assert rig.outputs[6] == hf.greedy(qwen, prompts[6], 9, ignore_eos=True)
    assert "Compute" not in rig.log
