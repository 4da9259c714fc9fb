"""Prefix caching. The fake devices check every KV entry that a request inherits."""

import pytest

from nebulajax.sim.faults.cluster import Cluster
from nebulajax.sim.faults.models import plain_decoding
from nebulajax.sim.faults.schedules import VARIANTS, settings, submit
from nebulajax.sim.faults.world import MS

PROMPT = [index % 37 for index in range(100)]
LATER = 10_000 * MS


def cached_tokens(prompts, gap_ns=LATER, cached_pages=64, **options):
    cluster = Cluster(settings(cached_pages=cached_pages, **options))
    requests = [submit(index, prompt, 20) for index, prompt in enumerate(prompts)]
    for request in requests:
        cluster.submit(request.request * gap_ns, request)
    cluster.run().check_the_end()
    assert list(cluster.outputs.values()) == [plain_decoding(request) for request in requests]
    return [cluster.cached[request.request] for request in requests]


@pytest.mark.parametrize("variant", VARIANTS)
def test_whole_pages_of_a_common_beginning_are_reused(variant):
    prompts = [PROMPT, PROMPT, PROMPT[:96], [*PROMPT[:40], 39], [39, *PROMPT[1:]]]
    assert cached_tokens(prompts, variant=variant, targets=2) == [0, 96, 80, 32, 0]


def test_a_page_is_not_reused_after_another_beginning():
    a, b, c, d = ([token] * 16 for token in range(4))
    assert cached_tokens([[*a, *b, 9], [*c, *d, 9], [*a, *d, 9]]) == [0, 0, 16]


def test_the_next_turn_of_a_chat_reuses_the_answer_too():
    answer = plain_decoding(submit(0, PROMPT[:30], 20))
    assert cached_tokens([PROMPT[:30], [*PROMPT[:30], *answer, 1, 2]]) == [0, 48]


def test_requests_that_arrive_together_compute_a_long_prompt_once():
    assert cached_tokens([PROMPT] * 4, gap_ns=0) == [0, 96, 96, 96]


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    other = PROMPT[::-1]
    assert cached_tokens([PROMPT, other, PROMPT], host_pages=12) == [0, 0, 64]
    assert cached_tokens([PROMPT, PROMPT], cached_pages=2) == [0, 32]
    assert cached_tokens([PROMPT, PROMPT], cached_pages=0) == [0, 0]


def test_a_request_that_waits_for_a_prefix_holds_up_no_other():
    cluster = Cluster(settings(targets=2, prefill_tokens=4, cached_pages=64))
    for index, prompt in enumerate([PROMPT, PROMPT, [39]]):
        cluster.submit(0, submit(index, prompt, 1))
    assert next(iter(cluster.run().reasons)) == 2 and cluster.cached[1] == 96


def test_requests_do_not_wait_for_a_last_page_that_they_could_not_share():
    cluster = Cluster(settings(cached_pages=64))
    cluster.scheduler.step(0, [submit(index, PROMPT[:64], 1) for index in range(4)])
    assert len(cluster.scheduler.admission.active) == 4
