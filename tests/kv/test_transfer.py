import functools
import os

import jax
import numpy as np
import pytest

from nebulajax.kernels import paged
from nebulajax.kernels.reference import Kernels
from nebulajax.kv import device
from nebulajax.kv.host import HostStore, StaleKVError, create_store, host_slots_of
from nebulajax.kv.pages import PageAllocator, Span
from nebulajax.kv.transfer import RestoreChunk, RestoreChunks, Restorer, write_back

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


def restorer(store, cache, seen, pinned_pages=0):
    def scatter(layers, slots, pieces):
        seen.append([len(piece) for piece in pieces])
        program = functools.partial(paged.scatter, Kernels(platform="cpu"))
        return jax.jit(program, donate_argnums=0)(layers, slots, pieces)

    chunks = RestoreChunks(
        RestoreChunk(1, 2), RestoreChunk(1, 8), RestoreChunk(2, 16) if pinned_pages else None
    )
    return Restorer(store, cache, chunks, lambda chunk: scatter, 2, pinned_pages)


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
    assert (
        write_back(views[0], [padded], slots_of(HOST_PAGES, 30, 50), 2).nbytes == 20 * TOKEN_BYTES
    )

    cache, chunks = empty_cache(), []
    row = Span(HOST_PAGES, DEVICE_PAGES, start, 50, 2)
    copied = restorer(views[1], cache, chunks, pinned_pages).restore([row])
    assert (copied.nbytes, chunks) == ((50 - start) * TOKEN_BYTES, expected)
    pages = np.stack(cache.update(lambda layers: (layers, layers)), axis=2)
    sequence = pages[DEVICE_PAGES].reshape(-1, *TOKEN)
    np.testing.assert_array_equal(sequence[start:50], kv[start:])
    assert not (sequence[:start].any() or sequence[50:].any() or pages[[2, 5]].any())


def test_a_stale_restore_and_a_late_write_back_are_refused(views):
    kv, slots = np.ones((4, *TOKEN), DTYPE), slots_of(HOST_PAGES, 0, 4)
    write_back(views[0], [kv], slots, 7)
    with pytest.raises(StaleKVError, match="version 7, not 8"):
        row = Span(HOST_PAGES, DEVICE_PAGES, 0, 4, 8)
        restorer(views[1], empty_cache(), []).restore([row])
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
