"""A grammar follows its request's tokens, wherever they were made and whichever were dropped."""

import pytest

from nebulajax.engine.settling import settle_config
from nebulajax.kv.host import create_store
from nebulajax.planning.plan import make_plan
from nebulajax.protocol.messages import LogitOptions, Role, Sampling
from nebulajax.protocol.steps import Feed, Grant, Join, Step
from nebulajax.worker import tasks
from nebulajax.worker.runner import DeviceRunner
from tests.support import engines

PROMPT = [1, 2, 3]


@pytest.fixture(scope="module")
def target(qwen):
    plan = make_plan(*settle_config(None, engines.SMALL | {"model": qwen}))
    (setup,) = plan.workers[0].start.setups
    runner = DeviceRunner([setup], [create_store(setup.host_pages, setup.token_bytes)], print)
    return runner, [plan.target.tokenizer.backend.encode(letter).ids[-1] for letter in "abcdefgh"]


def joining(request, output):
    options = LogitOptions(
        request=request, prompt_length=3, grammar="start: /a/ /b/ /c/ /d/ /e/ /f/"
    )
    join = Join(0, PROMPT + output, 16, Sampling(logit_options=options), [])
    return Step(1, 0, [join], [Grant(0, Role.TARGET, [1], [1])])


def next_tokens(runner, *changes):
    """It commits nothing until the grammar has compiled."""
    while True:
        runner(tasks.Launch(changes=changes, rows=[0]))
        columns, changes = runner(tasks.Read()).columns, ()
        assert not columns.failures
        if columns.tokens[0]:
            return columns.tokens[0]


def test_a_request_that_comes_back_from_another_target(target):
    runner, letters = target
    assert next_tokens(runner, joining(1, [])) == letters[:1]
    assert next_tokens(runner, Feed(2, [0], lengths=[6], tokens=[letters[1:3]])) == letters[3:4]


def test_a_request_whose_last_rounds_were_dropped(target):
    runner, letters = target
    assert (
        next_tokens(runner, joining(2, [])) + next_tokens(runner) + next_tokens(runner)
        == letters[:3]
    )
    assert next_tokens(runner, joining(2, letters[:1])) + next_tokens(runner) == letters[1:3]
