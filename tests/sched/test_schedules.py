"""Whole schedules against fake devices that check each row's KV."""

import pytest

from nebulajax.kv.banks import BankState
from nebulajax.sim.faults.cluster import Cluster
from nebulajax.sim.faults.schedules import VARIANTS, settings, submit
from nebulajax.sim.faults.world import MS


def busy_cluster(**limits):
    cluster = Cluster(settings(**limits))
    for index in range(12):
        cluster.submit(0, submit(index, [index] * 10, 60))
    return cluster.run()


def test_one_bank_copies_while_the_other_computes():
    overlaps = busy_cluster(drafts=2, targets=2).overlaps
    assert {BankState.COMPUTING, BankState.FILLING} in overlaps
    assert {BankState.COMPUTING, BankState.EXPORTING} in overlaps


def test_batches_are_rebuilt_from_different_predecessors():
    drafted_in, merged = {}, 0
    for number, each in enumerate(busy_cluster(drafts=2, targets=2).rounds):
        if each.worker < 2:
            drafted_in |= dict.fromkeys(each.rows, number)
        elif not each.chunks:
            merged += len({drafted_in[request] for request in each.rows}) > 1
    assert merged > 0


def test_restores_move_the_prefix_and_write_backs_only_the_suffix():
    cluster = Cluster(settings(drafts=0))
    cluster.submit(0, submit(0, [1] * 20, 10))
    counters = cluster.run().scheduler.counters  # A fake token is one byte.
    assert counters.d2h_bytes == 20 + 9
    assert counters.h2d_bytes == sum(range(20, 29))
    assert (counters.rounds, counters.migrations) == (10, 0)


@pytest.mark.parametrize("variant", VARIANTS[2:])
def test_the_baselines_restore_nothing(variant):
    assert busy_cluster(targets=2, variant=variant).scheduler.counters.h2d_bytes == 0


def test_resident_restores_a_small_part_of_what_the_paper_does_and_still_migrates():
    paper, resident = (
        busy_cluster(drafts=2, targets=2, pages=64, variant=variant).scheduler.counters
        for variant in VARIANTS[:2]
    )
    assert resident.migrations > 0 and resident.h2d_bytes < 0.1 * paper.h2d_bytes


@pytest.mark.parametrize(("pages", "at_once"), [(8, 2), (20, 4), (64, 12)])
def test_on_the_cpu_admission_stops_at_what_stays_resident_but_not_below_a_batch(pages, at_once):
    options = {"drafts": 0, "variant": "pooled:resident", "batch_rows": 2, "pages": pages}
    cluster = Cluster(settings(features={"copies_take_cores": True}, **options))
    for index in range(12):
        cluster.submit(0, submit(index, [index] * 10, 60))  # Five pages each.
    active = []
    cluster.at(MS, lambda: active.extend(cluster.scheduler.admission.active))
    counters = cluster.run().scheduler.counters
    assert len(active) == at_once and (counters.h2d_bytes == 0) == (pages > 8)
