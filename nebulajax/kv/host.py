"""The host store: one model's KV in shared memory, where any worker can reach it.

The memory has no name, only descriptors. So it is not bound by the size of /dev/shm, and it
vanishes with the last process that holds it, however that process ends.
"""

import contextlib
import math
import mmap
import os
import tempfile
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Int, Shaped

from nebulajax.kv.pages import PAGE_TOKENS, SPARE_PAGE, Span, pages_for

_VERSION = np.dtype(np.int64)


class StaleKVError(RuntimeError):
    """A copy found another version of a page than the scheduler planned for."""


def create_store(pages: int, token_bytes: int, snapshot_bytes: int = 0) -> int:
    """Returns the descriptor of a new store. Memory is committed as pages are first written."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("nebulajax-kv")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    page_bytes = PAGE_TOKENS * token_bytes + _VERSION.itemsize
    os.ftruncate(descriptor, (pages + 1) * page_bytes + snapshot_bytes)
    return descriptor


def empty_store(descriptor: int) -> None:
    """Gives its memory back, where the system can. No worker may have it."""
    with mmap.mmap(descriptor, 0) as memory, contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_REMOVE)


def read_pages(descriptor: int, token_bytes: int, pages: Sequence[int]) -> bytes:
    size = PAGE_TOKENS * token_bytes
    return b"".join(os.pread(descriptor, size, page * size) for page in pages)


def write_pages(descriptor: int, token_bytes: int, pages: Sequence[int], content: bytes) -> None:
    size = PAGE_TOKENS * token_bytes
    view = memoryview(content)
    for index, page in enumerate(pages):
        if os.pwrite(descriptor, view[index * size : (index + 1) * size], page * size) != size:
            raise OSError("a page was written only in part")


def host_slots_of(spans: Sequence[Span]) -> Int[np.ndarray, " tokens"]:
    """Where the spans' positions lie in the host store, counted in tokens from page 0."""
    return _slots_of(spans, [span.host_pages for span in spans])


def device_slots_of(spans: Sequence[Span], ring_pages: int) -> Int[np.ndarray, "2 tokens"]:
    """As `kv.device.Slots`. What a ring no longer holds at a span's end goes to the spare page."""
    in_all = _slots_of(spans, [span.device_pages for span in spans])
    if not ring_pages:
        return np.stack([in_all, in_all])
    in_rings = []
    for span in spans:
        going_round = np.resize(span.device_pages[:ring_pages], len(span.device_pages))
        in_ring = _slots_of([span], [going_round.tolist()])
        in_ring[: -ring_pages * PAGE_TOKENS] = SPARE_PAGE * PAGE_TOKENS
        in_rings.append(in_ring)
    return np.stack([in_all, np.concatenate(in_rings)])


def _slots_of(spans: Sequence[Span], page_lists: Sequence[list[int]]) -> Int[np.ndarray, " tokens"]:
    """There may be hundreds of short spans, so NumPy is called once for them all."""
    pages: list[int] = []
    starts = []  # Of each span, among the tokens of `pages`.
    for span, all_pages in zip(spans, page_lists, strict=True):
        first_page, within = divmod(span.start, PAGE_TOKENS)
        starts.append(len(pages) * PAGE_TOKENS + within)
        pages += all_pages[first_page : pages_for(span.end)]
    sizes = np.array([span.end - span.start for span in spans])
    offsets = np.cumsum(sizes) - sizes
    places = np.repeat(np.array(starts) - offsets, sizes) + np.arange(sizes.sum())
    slots = np.array(pages)[places // PAGE_TOKENS] * PAGE_TOKENS + places % PAGE_TOKENS
    return slots.astype(np.int32)


class HostStore:
    """A worker's view. A token's layers lie together, so a suffix is one range for each page."""

    def __init__(
        self, descriptor: int, pages: int, token_shape: tuple[int, ...], dtype: np.dtype
    ) -> None:
        memory = mmap.mmap(descriptor, 0)
        shape = ((pages + 1) * PAGE_TOKENS, *token_shape)
        self.token_shape = token_shape
        self.dtype = dtype
        self.token_bytes = math.prod(token_shape) * dtype.itemsize
        self._tokens = np.frombuffer(memory, dtype, math.prod(shape)).reshape(shape)
        self._address = self._tokens.ctypes.data
        self._versions = np.frombuffer(memory, _VERSION, pages + 1, self._tokens.nbytes)
        self._snapshots = np.frombuffer(memory, np.uint8)[
            self._tokens.nbytes + self._versions.nbytes :
        ]

    def snapshot(self, index: int, nbytes: int) -> Shaped[np.ndarray, " size"]:
        """A place for a recurrent state."""
        return self._snapshots[index * nbytes : (index + 1) * nbytes].view(np.float32)

    def view(self, first_page: int, pages: int) -> Shaped[np.ndarray, "tokens *kv"]:
        return self._tokens[first_page * PAGE_TOKENS : (first_page + pages) * PAGE_TOKENS]

    def check_version(self, page: int, version: int) -> None:
        if (found := self._versions[page]) != version:
            raise StaleKVError(f"host page {page} has version {found}, not {version}")

    def read(
        self, slots: Int[np.ndarray, " tokens"], out: Shaped[np.ndarray, "tokens *kv"]
    ) -> None:
        np.take(self._tokens, slots, axis=0, out=out, mode="clip")  # "raise" would copy twice.

    def read_part(
        self, slots: Int[np.ndarray, " tokens"], part: slice
    ) -> Shaped[np.ndarray, "*kv"]:
        return self._tokens[slots, part]

    def write(
        self, slots: Int[np.ndarray, " tokens"], kv: Shaped[np.ndarray, "tokens *kv"], version: int
    ) -> None:
        with self.writing(slots, version):
            self._tokens[slots] = kv

    @contextlib.contextmanager
    def writing(self, slots: Int[np.ndarray, " tokens"], version: int) -> Iterator[None]:
        """Around a write. The pages have the version only once it has ended."""
        pages = slots // PAGE_TOKENS
        if (newest := self._versions[pages].max()) > version:
            raise StaleKVError(f"version {version} would overwrite version {newest}")
        yield
        self._versions[pages] = version

    def address_of(self, slot: int) -> int:
        assert 0 <= slot < len(self._tokens), "a copy by address has no other check"
        return self._address + slot * self.token_bytes
