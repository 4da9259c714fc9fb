"""An accelerator's start-up and transfers, with the CPU standing in for it."""

import os

import pytest

from nebulajax.hardware.cards import CARDS
from nebulajax.kv.host import create_store
from nebulajax.kv.transfer import Chunks
from nebulajax.models.loading.checkpoint import open_checkpoint
from nebulajax.programs import compiling
from nebulajax.programs.buckets import bucket_for, buckets_of
from nebulajax.protocol.messages import (
    Input,
    Job,
    Limits,
    Prepare,
    Role,
    RowInput,
    RowLayout,
    Sampling,
)
from nebulajax.protocol.start import Setup
from nebulajax.worker import executor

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
        options = {True: {"xla_unheard_of": 1}, False: {}}
        monkeypatch.setattr(
            compiling, "compiler_options", lambda _, whole_graphs=True: options[whole_graphs]
        )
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
    buckets, rows = buckets_of(SETUP)[Job.VERIFY], [RowInput(0, [1], 1)]
    assert bucket_for(buckets, rows).greedy
    assert not bucket_for(buckets, [*rows, RowInput(0, [1], 1, Sampling(temperature=1))]).greedy
