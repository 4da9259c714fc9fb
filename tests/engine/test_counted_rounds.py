"""What a co-located worker and its scheduler do for each round, counted."""

import collections

import jax
import pytest

from nebulajax.protocol.messages import LogitOptions, Sampling
from nebulajax.worker import tasks
from tests.support import hf
from tests.support.engines import random_prompt
from tests.support.rig import Rig


@pytest.fixture(scope="module")
def rig(qwen):
    return Rig(qwen, qwen, mode="colocated", depth=5)


@pytest.mark.parametrize(
    "options",
    [None, LogitOptions(request=1, prompt_length=9, logprobs=3, logit_bias={0: -1e-6})],
    ids=["plain", "with options"],
)
def test_a_steady_round_is_five_dispatches_one_read_and_one_report(rig, qwen, options, monkeypatch):
    def call(self, *arguments, original=jax.stages.Compiled.__call__):
        rig.log.append("dispatch")
        return original(self, *arguments)

    monkeypatch.setattr(jax.stages.Compiled, "__call__", call)
    prompt, number = random_prompt(9), int(bool(options))
    rig.log.clear()
    rig.submit(number, prompt, 300, Sampling(logit_options=options))
    rig.run()
    assert rig.output(number) == hf.greedy(qwen, prompt, 300, ignore_eos=True)
    turns = " ".join(rig.log).split("Read ")[2:-3]
    assert collections.Counter(turns)["Ran Launch " + "dispatch " * 5] > 0.7 * len(turns)
    # The second round is launched before the first is read, and so is every later one.
    assert [name for name in rig.log if name in ("Launch", "Read")][:3] == ["Launch"] * 2 + ["Read"]


def test_no_more_is_saved_than_was_committed(rig):
    before = rig.scheduler.counters.d2h_bytes
    for number in range(2, 6):
        rig.submit(number, random_prompt(20 + number), 200)
    rig.run()
    token_bytes = sum(rig.plan.workers[0].token_bytes.values())
    committed = sum(220 + number for number in range(2, 6)) * token_bytes
    assert 0.8 * committed < rig.scheduler.counters.d2h_bytes - before <= committed


def test_a_slow_write_back_holds_no_slot_for_long(rig, qwen, monkeypatch):
    """One save of 16 tokens ends for each ten rounds, which make over 60."""
    saver = rig.controls[0].saver
    monkeypatch.setattr(saver, "most_tokens", dict.fromkeys(saver.most_tokens, 16))
    monkeypatch.setattr(saver, "patience_rounds", 5)
    rig.submit(21, prompt := random_prompt(4), 312)
    rig.submit(22, random_prompt(5), 80)
    late, reads, held = collections.deque(), 0, 0
    while rig.tasks or late:
        if late and (reads >= 10 or not rig.tasks):
            rig.perform(*late.popleft())
            reads = 0
        elif isinstance((work := rig.tasks.popleft())[1], tasks.WriteBack):
            late.append(work)
        else:
            rig.perform(*work)
            is_read = isinstance(work[1], tasks.Read)
            reads += is_read
            held += is_read and len(rig.output(22)) == 80 and len(rig.scheduler.runs.members) == 2
    assert rig.output(21) == hf.greedy(qwen, prompt, 312, ignore_eos=True)
    # Two rounds in flight, five of patience, the two saves under way, and its own.
    assert 0 < held <= 2 + 5 + 3 * 10 and not rig.scheduler.runs.members


def test_a_stream_is_in_every_round_of_a_long_prompts_prefill(rig, qwen):
    prompts, before = {7: random_prompt(5), 8: random_prompt(250)}, rig.log.count("Ran")
    rig.submit(7, prompts[7], 300)
    rig.run(until=lambda: len(rig.rounds[7]) > 10)
    rig.submit(8, prompts[8], 9)
    rig.run(until=lambda: rig.rounds[8])
    assert len(rig.rounds[7]) == rig.log.count("Ran") - before > 14
    assert {len(tokens) for tokens in rig.rounds[7][1:]} == {6}
    rig.run()
    assert rig.output(8) == hf.greedy(qwen, prompts[8], 9, ignore_eos=True)
