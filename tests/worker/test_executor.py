"""An accelerator's start-up and transfers, with the CPU standing in for it."""

import os
import types

import msgspec
import pytest

from nebulajax.cards import CARDS, GIB
from nebulajax.kv.host import create_store
from nebulajax.kv.transfer import Chunks
from nebulajax.models.checkpoint import open_checkpoint
from nebulajax.protocol import (
    Input,
    Job,
    Limits,
    Prepare,
    Role,
    RowInput,
    RowLayout,
    Sampling,
    Setup,
)
from nebulajax.worker import executor, probe
from nebulajax.worker.packing import shape_for, shapes_of

SETUP = Setup(
    role=Role.TARGET,
    weights=open_checkpoint("random:tiny-draft").weights,
    card=CARDS["rtx4090"],
    kernels="xla",
    dtype="float32",
    limits=Limits(batch_rows=2, shared_rows=4, prefill_tokens=48, depth=1, pages=9, context=48),
    host_pages=9,
    pinned_pages=9,
)


@pytest.fixture
def start():
    store = create_store(SETUP.host_pages, SETUP.weights.kv_token_bytes("float32"))
    yield lambda: executor.Executor(SETUP, store, lambda progress: None)
    os.close(store)


def verify(worker, pages, sampling, restore_end=0):
    prepare = Prepare(
        2, 0, Role.TARGET, Job.VERIFY, [RowLayout([3, 1, 2], pages, 0, restore_end, 0)]
    )
    worker.restore(prepare)
    return worker.compute(prepare, Input(2, [RowInput(46, [7, 8], 2, sampling)])).tokens


@pytest.mark.parametrize("can_pin", [True, False])
def test_restored_kv_gives_the_same_tokens_whether_or_not_graphs_and_pinning_work(
    start, can_pin, monkeypatch, caplog
):
    if can_pin:
        monkeypatch.setattr(executor, "pin", lambda memory: True)
        monkeypatch.setattr(
            executor, "chunks_of", lambda setup, direct: Chunks.of(32, direct=direct)
        )
    else:
        monkeypatch.setattr(executor, "graph_options", lambda platform: {"xla_unheard_of": 1})
    worker = start()
    assert worker.is_pinned == can_pin
    assert (
        ("could not be pinned" in caplog.text) == ("graphs failed" in caplog.text) == (not can_pin)
    )

    prepare = Prepare(1, 0, Role.TARGET, Job.PREFILL, [RowLayout([3, 1, 2], [1, 2, 3], 0, 0, 0)])
    given = Input(1, [RowInput(0, list(range(46)))])
    worker.compute(prepare, given)
    worker.write_back(prepare, given)
    coldest = Sampling(temperature=1, top_k=1)  # Greedy, through the sampling program.
    resident = verify(worker, [1, 2, 3], Sampling())
    assert verify(worker, [4, 5, 6], Sampling()) != resident
    assert verify(worker, [9, 7, 8], coldest, restore_end=46) == resident


def test_only_a_batch_with_no_sampling_takes_a_greedy_program():
    shapes, rows = shapes_of(SETUP)[Job.VERIFY], [RowInput(0, [1], 1)]
    assert shape_for(shapes, rows).greedy
    assert not shape_for(shapes, [*rows, RowInput(0, [1], 1, Sampling(temperature=1))]).greedy


def test_an_unlisted_card_is_described_by_what_it_and_its_driver_say():
    def memory(free, total):
        free.contents.value, total.contents.value = 40 * GIB, 45 * GIB
        return 0

    calls = dict.fromkeys(
        ["cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuCtxSetCurrent"], lambda *_: 0
    )
    driver = types.SimpleNamespace(cuMemGetInfo_v2=memory, **calls)
    device = types.SimpleNamespace(
        device_kind="NVIDIA L40S",
        platform="gpu",
        compute_capability="8.9",
        core_count=142,
        local_hardware_id=0,
        memory_stats=lambda: {"bytes_limit": 44 * GIB},
    )
    found = probe.describe(device, driver)
    changes = {"name": "NVIDIA L40S", "cores": 142, "memory_bytes": 45 * GIB}
    assert found.card == msgspec.structs.replace(CARDS["rtx4090"], **changes)
    assert (found.free_bytes, probe.describe(device, None).free_bytes) == (40 * GIB, 44 * GIB)
