import os

import jax
import numpy as np
import pytest

from nebulajax.kv import device
from nebulajax.kv.host import HostStore, StaleKVError, create_store, slots_of
from nebulajax.kv.pages import PageAllocator
from nebulajax.kv.transfer import Restorer, write_back
from nebulajax.protocol import RowLayout

TOKEN, DTYPE, TOKEN_BYTES = (3, 4, 8), np.dtype(np.float32), 3 * 4 * 8 * 4
HOST_PAGES, DEVICE_PAGES = [5, 2, 7, 1], [3, 6, 1, 4]


@pytest.fixture
def views():
    """Two workers' views of one store."""
    descriptor = create_store(8, TOKEN_BYTES)
    yield [HostStore(descriptor, 8, TOKEN, DTYPE) for _ in range(2)]
    os.close(descriptor)


def empty_pool():
    return device.DevicePool([jax.ShapeDtypeStruct((7, 16, *TOKEN[1:]), DTYPE)] * TOKEN[0])


def restorer(store, pool, chunks):
    def scatter(layers, slots, kv):
        chunks.append(len(slots))
        return jax.jit(device.scatter, donate_argnums=0)(layers, slots, kv)

    return Restorer(store, pool, {2: scatter, 8: scatter}, buffers=2)


def test_suffixes_written_by_one_worker_are_restored_by_another_in_bounded_chunks(views):
    kv = np.random.default_rng(0).normal(size=(50, *TOKEN)).astype(DTYPE)
    rejected = np.full((9, *TOKEN), np.nan, DTYPE)
    write_back(views[0], np.concatenate([kv[:30], rejected]), slots_of(HOST_PAGES, 0, 39), 1)
    padded = np.concatenate([kv[30:], rejected])
    assert write_back(views[0], padded, slots_of(HOST_PAGES, 30, 50), 2).nbytes == 20 * TOKEN_BYTES

    pool, chunks = empty_pool(), []
    copied = restorer(views[1], pool, chunks).restore(
        [RowLayout(HOST_PAGES, DEVICE_PAGES, 1, 50, 2)]
    )
    assert (copied.nbytes, chunks) == (49 * TOKEN_BYTES, [8] * 6 + [2])
    pages = np.stack(pool.update(lambda layers: (layers, layers)), axis=2)
    sequence = pages[DEVICE_PAGES].reshape(-1, *TOKEN)
    np.testing.assert_array_equal(sequence[1:50], kv[1:])
    assert not (sequence[0].any() or sequence[50:].any() or pages[[2, 5]].any())


def test_a_stale_restore_and_a_late_write_back_are_refused(views):
    kv, slots = np.ones((4, *TOKEN), DTYPE), slots_of(HOST_PAGES, 0, 4)
    write_back(views[0], kv, slots, 7)
    with pytest.raises(StaleKVError, match="version 7, not 8"):
        row = RowLayout(HOST_PAGES, DEVICE_PAGES, 0, 4, 8)
        restorer(views[1], empty_pool(), []).restore([row])
    with pytest.raises(StaleKVError):
        write_back(views[1], 2 * kv, slots, 6)
    views[0].read(slots, out=kv)
    assert (kv == 1).all()


def test_the_allocator_keeps_the_spare_page_and_refuses_a_second_release():
    pages = PageAllocator(3)
    assert (pages.take(0), pages.take(3), pages.free) == ([], [1, 2, 3], 0)
    pages.release([2])
    with pytest.raises(AssertionError):
        pages.release([2])
    assert pages.take(1) == [2]
