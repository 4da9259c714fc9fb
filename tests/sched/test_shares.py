"""Sharing the engine between clients and calls, and a prompt between its samples."""

import pytest

from nebulajax.protocol.messages import Role
from nebulajax.sim.faults.cluster import Cluster
from nebulajax.sim.faults.models import VOCAB
from nebulajax.sim.faults.schedules import VARIANTS, settings, submit
from nebulajax.sim.faults.world import MS


def prefilled(cluster):
    """Each chunk's model, request and tokens, in order."""
    return [chunk for each in cluster.rounds for chunk in each.chunks]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("hog", [{"call": 0}, {"client": "hog"}], ids=["one call", "one client"])
@pytest.mark.parametrize("host_pages", [24, 400])
def test_a_newcomer_ends_before_any_request_of_a_hog_that_fills_the_engine(
    variant, hog, host_pages
):
    cluster = Cluster(settings(variant=variant, host_pages=host_pages), agreement=0)
    for index in range(20):
        cluster.submit(0, submit(index, [index], 100, **hog))
    cluster.submit(150 * MS, submit(99, [1, 2], 3))
    cluster.run().check_the_end()
    assert next(iter(cluster.reasons)) == 99


def test_equals_are_admitted_in_order_of_arrival_and_preempt_nobody():
    cluster = Cluster(settings(host_pages=400))
    for index in range(40):
        cluster.submit(index * MS, submit(index, [index, 0], 20, call=index // 2))
    firsts = [
        key for role, key, _ in prefilled(cluster.run()) if role is Role.TARGET and key % 2 == 0
    ]
    assert firsts == sorted(firsts) and cluster.scheduler.counters.preemptions == 0


def test_a_call_of_long_prompts_keeps_few_chunks_ahead_of_a_newcomer():
    cluster = Cluster(settings(drafts=0, prefill_tokens=8, host_pages=400))
    for index in range(11):
        cluster.submit(0, submit(index, [index] * 100, 1, call=0))
    cluster.submit(1, submit(99, [1, 2], 1))
    assert [key for _, key, _ in prefilled(cluster.run())].index(99) <= 5


@pytest.mark.parametrize("variant", ["pooled:paper", "colocated"])
@pytest.mark.parametrize("cached_pages", [0, 64])
def test_both_models_prefill_a_prompt_once_for_all_its_samples(cached_pages, variant):
    cluster = Cluster(settings(cached_pages=cached_pages, variant=variant), agreement=0)
    for index in range(6):
        cluster.submit(0, submit(index, [7] * 100, 20, call=0, leader=0))
    cluster.run().check_the_end()
    for role in Role:
        assert sum(n for own, _, n in prefilled(cluster) if own is role) <= 100 + 6 * 15


@pytest.mark.parametrize("variant", ["pooled:paper", "pooled:resident", "colocated", "plain"])
@pytest.mark.parametrize("length", [3, 16, 17, 31, 100])
def test_with_its_last_page_copied_a_sample_reads_only_the_last_token(length, variant):
    cluster = Cluster(settings(variant=variant, features={"copies_last_pages": True}), agreement=0)
    prompt = [place % VOCAB for place in range(length)]
    for index in range(4):
        cluster.submit(0, submit(index, prompt, 20, call=0, leader=0))
    cluster.run().check_the_end()
    read = [(key, tokens) for role, key, tokens in prefilled(cluster) if role is Role.TARGET]
    assert sum(tokens for key, tokens in read if key == 0) >= length - 1
    assert all(tokens <= 1 for key, tokens in read if key != 0)
