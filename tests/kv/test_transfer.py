import functools
import os

import jax
import numpy as np
import pytest

from nebulajax.hardware import cuda
from nebulajax.kernels import paged
from nebulajax.kernels.reference import Kernels
from nebulajax.kv import device
from nebulajax.kv.direct import DirectLink
from nebulajax.kv.host import HostStore, StaleKVError, create_store, host_slots_of
from nebulajax.kv.pages import PageAllocator, Span
from nebulajax.kv.transfer import RestoreChunk, RestoreChunks, StagedLink, restore
from tests.support.cuda_driver import Driver

TOKEN, DTYPE, TOKEN_BYTES = (3, 4, 8), np.dtype(np.float32), 3 * 4 * 8 * 4
HOST_PAGES, DEVICE_PAGES = [5, 2, 7, 1], [3, 6, 1, 4]


@pytest.fixture
def views():
    """Two workers' views of one store."""
    descriptor = create_store(8, TOKEN_BYTES)
    yield [HostStore(descriptor, 8, TOKEN, DTYPE) for _ in range(2)]
    os.close(descriptor)


def slots_of(pages, start, end):
    return host_slots_of([Span(pages, [], start, end)])


def empty_cache():
    return device.DeviceCache(
        [jax.numpy.zeros((7, 16, *TOKEN[1:]), DTYPE) for _ in range(TOKEN[0])]
    )


def scatter_for(seen):
    def scatter(layers, slots, pieces):
        seen.append([len(piece) for piece in pieces])
        program = functools.partial(paged.scatter, Kernels(platform="cpu"))
        return jax.jit(program, donate_argnums=0)(layers, slots, pieces)

    return lambda chunk: scatter


def staged_link(store, cache=None, seen=None, pinned_pages=0):
    paged_chunk = RestoreChunk(2, 16) if pinned_pages else None
    chunks = RestoreChunks(RestoreChunk(1, 2), RestoreChunk(1, 8), paged_chunk)
    return StagedLink(store, cache, chunks, scatter_for(seen), 2, pinned_pages)


def write_back(store, pieces, slots, version):
    return staged_link(store).write_back(pieces, slots, version)


@pytest.mark.parametrize(
    ("start", "pinned_pages", "expected"),
    [
        (1, 0, [[8]] * 6 + [[2]]),
        (1, 8, [[16, 16], [8], [8], [2]]),
        (0, 6, [[16, 16], [8], [8], [2]]),
        (1, 6, [[8]] * 6 + [[2]]),
    ],
)
def test_what_one_worker_wrote_is_restored_by_another_in_bounded_chunks(
    views, start, pinned_pages, expected
):
    kv = np.random.default_rng(0).normal(size=(50, *TOKEN)).astype(DTYPE)
    rejected = np.full((9, *TOKEN), np.nan, DTYPE)
    write_back(views[0], [np.concatenate([kv[:30], rejected])], slots_of(HOST_PAGES, 0, 39), 1)
    padded = np.concatenate([kv[30:], rejected])
    assert write_back(views[0], [padded], slots_of(HOST_PAGES, 30, 50), 2) == 20

    cache, chunks = empty_cache(), []
    row = Span(HOST_PAGES, DEVICE_PAGES, start, 50, 2)
    copied = restore(staged_link(views[1], cache, chunks, pinned_pages), views[1], [row])
    assert (copied.nbytes, chunks) == ((50 - start) * TOKEN_BYTES, expected)
    pages = np.stack(cache.update(lambda layers: (layers, layers)), axis=2)
    sequence = pages[DEVICE_PAGES].reshape(-1, *TOKEN)
    np.testing.assert_array_equal(sequence[start:50], kv[start:])
    assert not (sequence[:start].any() or sequence[50:].any() or pages[[2, 5]].any())


def test_direct_copies_take_whole_runs_but_none_across_the_end_of_pinned_memory(views, monkeypatch):
    driver, cache = Driver(), empty_cache()
    monkeypatch.setattr(cuda, "load_driver", lambda: driver)
    chunks = RestoreChunks.of(24, paged=False)
    sizes = {"restore_buffers": 2, "gather_buffers": {64: 0}, "pinned_pages": 4}
    writer, reader = (DirectLink(view, cache, chunks, scatter_for([]), **sizes) for view in views)
    kv = np.random.default_rng(0).normal(size=(64, *TOKEN)).astype(DTYPE)
    pages = [2, 3, 4, 1]

    assert writer.write_back([jax.numpy.array(kv)], slots_of(pages, 0, 50), 3) == 50
    assert driver.sizes == [tokens * TOKEN_BYTES for tokens in (32, 16, 2)]
    assert not views[1].view(1, 1)[2:].any()

    restore(reader, views[1], [Span(pages, DEVICE_PAGES, 0, 50, 3)])
    held = np.stack(cache.update(lambda layers: (layers, layers)), axis=2)
    sequence = held[DEVICE_PAGES].reshape(-1, *TOKEN)
    np.testing.assert_array_equal(sequence[:50], kv[:50])
    assert not sequence[50:].any()


def test_a_stale_restore_and_a_late_write_back_are_refused(views):
    kv, slots = np.ones((4, *TOKEN), DTYPE), slots_of(HOST_PAGES, 0, 4)
    write_back(views[0], [kv], slots, 7)
    with pytest.raises(StaleKVError, match="version 7, not 8"):
        row = Span(HOST_PAGES, DEVICE_PAGES, 0, 4, 8)
        restore(staged_link(views[1], empty_cache(), []), views[1], [row])
    with pytest.raises(StaleKVError):
        write_back(views[1], [2 * kv], slots, 6)
    views[0].read(slots, out=kv)
    assert (kv == 1).all()


def test_the_allocator_keeps_the_spare_page_and_refuses_a_second_release():
    pages = PageAllocator(3)
    assert (pages.take(0), pages.take(3), pages.free) == ([], [1, 2, 3], 0)
    pages.release([2])
    with pytest.raises(AssertionError):
        pages.release([2])
    assert pages.take(1) == [2]


def test_spans_lie_end_to_end_whatever_pages_they_cross():
    spans = [Span([5, 2, 7], [], 14, 18), Span([1], [], 3, 4), Span([5, 2, 7], [], 31, 33)]
    assert host_slots_of(spans).tolist() == [94, 95, 32, 33, 19, 47, 112]
