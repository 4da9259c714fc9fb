"""An accelerator's start-up and transfers, with the CPU standing in for it."""

import os

import pytest

from nebulajax.hardware import cuda
from nebulajax.hardware.cards import CARDS
from nebulajax.kv.host import create_store
from nebulajax.kv.pages import Span
from nebulajax.kv.transfer import RestoreChunks
from nebulajax.models.loading.checkpoint import open_checkpoint
from nebulajax.protocol.messages import Limits, Role, Sampling
from nebulajax.protocol.start import COPIES, Setup
from nebulajax.protocol.steps import Grant, Join, Step
from nebulajax.worker import model, tasks
from nebulajax.worker.runner import DeviceRunner
from tests.support.cuda_driver import Driver

SETUP = Setup(
    role=Role.TARGET,
    weights=open_checkpoint("random:tiny-draft").weights,
    card=CARDS["rtx4090"],
    kernels="xla",
    dtype="float32",
    limits=Limits(
        batch_rows=2, shared_rows=4, slots=4, prefill_tokens=48, depth=0, pages=9, context=48
    ),
    host_pages=9,
    pinned_pages=9,
)


@pytest.fixture
def start():
    store = create_store(SETUP.host_pages, SETUP.weights.kv_token_bytes("float32"))
    yield lambda setup: DeviceRunner([setup], [store], lambda progress: None)
    os.close(store)


def decode(worker, pages, sampling, chunks=()):
    join = Join(0, list(range(47)), 48, sampling, [])
    step = Step(1, 0, [join], [Grant(0, Role.TARGET, [3, 1, 2], pages)])
    worker(tasks.Launch(changes=[step], chunks={Role.TARGET: chunks}, rows=[0]))
    return worker(tasks.Read()).columns.tokens


def spans(pages):
    return {Role.TARGET: [Span([3, 1, 2], pages, 0, 46)]}


@pytest.mark.parametrize("link", ["direct", "pinned", "staged"])
def test_restored_kv_gives_the_same_tokens_by_any_link(start, link, monkeypatch, caplog):
    driver = Driver()
    if link != "staged":
        monkeypatch.setattr(model, "pin", lambda memory: True)
        monkeypatch.setattr(cuda, "load_driver", lambda: driver)
        monkeypatch.setattr(model, "chunks_of", lambda _, paged: RestoreChunks.of(32, paged=paged))
    worker = start(SETUP.having_failed(COPIES) if link == "pinned" else SETUP)
    assert ("could not be pinned" in caplog.text) == (link == "staged")
    driver.sizes.clear()

    resident = decode(worker, [1, 2, 3], Sampling(), [tasks.Chunk(0, 0, 46)])
    worker(tasks.Gather(spans([1, 2, 3])))
    worker(tasks.WriteBack(1, []))
    assert decode(worker, [4, 5, 6], Sampling()) != resident
    worker(tasks.CopyIn(spans([9, 7, 8]), {}))
    coldest = Sampling(temperature=1, top_k=1)  # Greedy, through the code for sampling.
    assert decode(worker, [9, 7, 8], coldest) == resident
    crossed = 2 * 46 * SETUP.token_bytes  # With no padding.
    assert sum(driver.sizes) == (crossed if link == "direct" else 0)
