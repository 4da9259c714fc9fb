import pickle

import pytest

from nebulajax.sim.faults.cluster import Cluster
from nebulajax.sim.faults.schedules import VARIANTS, settings, submit


def state_of(scheduler):
    """All that the scheduler knows, but for the policy's own notes and remembered predictions."""
    for worker in scheduler.workers:
        for lane in worker.lanes.values():
            lane.cost._predictions.clear()  # noqa: SLF001
    return pickle.dumps([scheduler.fleet, scheduler.speculation, scheduler.admission.active])


@pytest.mark.parametrize("variant", VARIANTS[:3])
def test_choosing_rows_changes_nothing(variant):
    cluster, chosen = Cluster(settings(drafts=2, targets=2, variant=variant)), []
    scheduler, choose = cluster.scheduler, cluster.scheduler.policy.choose

    def watched(*arguments):
        before, decision = state_of(scheduler), choose(*arguments)
        assert state_of(scheduler) == before
        chosen.extend(decision.rows if decision else ())
        return decision

    scheduler.policy.choose = watched
    for index in range(6):
        cluster.submit(0, submit(index, [index] * 10, 12))
    cluster.run().check_the_end()
    assert len(chosen) > 24
