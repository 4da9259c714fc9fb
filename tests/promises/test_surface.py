"""A program written against a release keeps working."""

import functools
import json

import pytest

from tests.promises import surface
from tests.promises.conftest import RELEASES
from tests.promises.surface import broken
from tests.support.serving import serving

# No release's docs showed these, and the changelog has their upgrade step.
WITHDRAWN = ["/LLM/members/chat/params is gone", "/LLM/members/generate/params is gone"]


def test_the_librarys_names_and_arguments(promised):
    assert sorted(broken(promised["library"], surface.library())) == WITHDRAWN


def test_the_named_configs_and_every_options_default(promised):
    found = json.loads(json.dumps(surface.configs()))
    for name, released in promised["configs"].items():
        for limit in ("max_draft_batch", "max_target_batch"):  # They may rise.
            if (found[name][limit] or 0) > (released[limit] or 0):
                found[name][limit] = released[limit]
    assert broken(promised["configs"], found) == []


flags_of = functools.cache(surface.flags)


@pytest.mark.slow
def test_the_commands_and_their_flags(promised):
    found = {command: flags_of(command) for command in promised["flags"]}
    assert set(broken(promised["flags"], found)) <= {"/bench_rounds/against is gone"}


@functools.cache
def report_of(command):
    """It only reads its folder, so one run serves for every release."""
    flags = [*surface.REPORTS[command], "--json"]
    return surface.shape(json.loads(surface.run(command, flags, RELEASES[0])))


@pytest.mark.slow
@pytest.mark.parametrize("command", surface.REPORTS)
def test_what_a_command_prints_as_json(promised, command):
    promised["reports"]["faults"]["met"] = {}  # Its keys depend on the schedule.
    assert broken(promised["reports"][command], report_of(command)) == []


@pytest.fixture(scope="module")
def served():
    options = surface.TINY | {"draft_model": "random:tiny-draft", "admin_key": "key"}
    with serving("random:tiny", **options) as (http, _):
        http.headers["Authorization"] = "Bearer key"
        return {"routes": surface.routes(http), "metrics": surface.metrics(http)}


@pytest.mark.slow
def test_the_routes_stats_metrics_and_seeded_answers(promised, served):
    assert broken({part: promised[part] for part in served}, served) == []


@pytest.mark.parametrize(
    ("now", "fault"),
    [
        ({"a": {"place": 0, "default": "1"}, "b": {"default": "2"}}, None),
        ({"b": {"place": 0, "default": "1"}}, "a is gone"),
        ({"a": {"place": 1, "default": "1"}}, "place was 0, and is 1"),
        ({"a": {"place": 0, "default": "2"}}, "default was '1', and is '2'"),
        ({"a": {"place": 0, "default": "1"}, "b": {"required": True}}, "b is new and required"),
    ],
)
def test_an_addition_is_no_break_and_any_other_change_is(now, fault):
    faults = broken({"members": {"a": {"place": 0, "default": "1"}}}, {"members": now})
    assert [fault in each for each in faults] == [True] * bool(fault)
