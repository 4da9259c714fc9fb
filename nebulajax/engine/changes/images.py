"""Holds requests back until their images are encoded, and keeps the vectors for later prompts."""

import collections
import dataclasses
from collections.abc import Callable
from concurrent.futures import Future

from nebulajax.engine.encoders.queue import EncoderQueue
from nebulajax.engine.image_prompts import PlacedImage
from nebulajax.engine.samples import Sample
from nebulajax.protocol.encoding import ImageJob, TowerModel
from nebulajax.protocol.images import PromptImage

_Key = tuple[bytes, bytes]  # As in the prefix cache, no tenant can tell what another has sent.


@dataclasses.dataclass
class _Encoded:
    runs: Future[list[bytes]]
    nbytes: int
    users: int = 0


class EncodedImages:
    """For the engine's thread. Where the vectors in use fill its memory, later requests wait."""

    def __init__(self, tower: EncoderQueue, most_bytes: int, wake: Callable[[], None]) -> None:
        model = tower.plan.setup.model
        assert isinstance(model, TowerModel)
        self._tower = tower
        self._token_bytes = model.vector_bytes
        self._most_bytes = most_bytes
        self._wake = wake
        self._cache = collections.OrderedDict[_Key, _Encoded]()  # Least recently used first.
        self._cached_bytes = 0
        self._queued = collections.deque[Sample]()
        self._encoding: list[Sample] = []
        self._users: dict[int, Sample] = {}  # By request: those that hold vectors.

    @property
    def has_waiting(self) -> bool:
        return bool(self._queued or self._encoding)

    def add(self, sample: Sample) -> None:
        self._queued.append(sample)

    def take_ready(
        self, is_wanted: Callable[[Sample], bool], fail: Callable[[Sample, Exception], None]
    ) -> list[Sample]:
        """Those whose images are all encoded. Each keeps its vectors while it is wanted."""
        for sample in [user for user in self._users.values() if not is_wanted(user)]:
            self._release(sample)
        while self._queued and (not is_wanted(first := self._queued[0]) or self._begin(first)):
            self._queued.popleft()
        ready = []
        encoding = [sample for sample in self._encoding if sample.request in self._users]
        self._encoding = []
        for sample in encoding:
            futures = [self._cache[key].runs for key in _images_of(sample)]
            errors = [future.exception() for future in futures if future.done()]
            if error := next(filter(None, errors), None):
                fail(sample, error)  # type: ignore[arg-type]
                self._release(sample)
            elif len(errors) == len(futures):
                ready.append(sample)
            else:
                self._encoding.append(sample)
        return ready

    def of(self, sample: Sample) -> list[PromptImage]:
        """For one that was ready, and is still wanted."""
        salt = sample.submit.origin.salt
        return [
            PromptImage(*pair)
            for image in sample.images
            for pair in zip(image.spans, self._cache[salt, image.digest].runs.result(), strict=True)
        ]

    def forget(self) -> None:
        """Drops every encoded image. Call it only while no request runs."""
        for sample in list(self._users.values()):
            self._release(sample)
        self._evict_down_to(0, sparing={})

    def _begin(self, sample: Sample) -> bool:
        """Has the images that are new encoded, unless there is no room for them yet."""
        images = _images_of(sample)
        new = {key: image for key, image in images.items() if key not in self._cache}
        sizes = {key: self._token_bytes * sum(_run_tokens(image)) for key, image in new.items()}
        self._evict_down_to(self._most_bytes - sum(sizes.values()), sparing=images)
        if new and self._users and self._cached_bytes + sum(sizes.values()) > self._most_bytes:
            return False
        jobs = [ImageJob(image.content, _run_tokens(image)) for image in new.values()]
        futures = self._tower.submit(jobs, [sum(job.run_tokens) for job in jobs])
        for key, runs in zip(new, futures, strict=True):
            runs.add_done_callback(lambda _: self._wake())
            self._cache[key] = _Encoded(runs, sizes[key])
            self._cached_bytes += sizes[key]
        for key in images:
            self._cache[key].users += 1
            self._cache.move_to_end(key)
        self._users[sample.request] = sample
        self._encoding.append(sample)
        return True

    def _release(self, sample: Sample) -> None:
        del self._users[sample.request]
        for key in _images_of(sample):
            encoded = self._cache[key]
            encoded.users -= 1
            if not encoded.users and (encoded.runs.cancel() or _has_failed(encoded.runs)):
                self._drop(key)
        self._evict_down_to(self._most_bytes, sparing={})

    def _evict_down_to(self, nbytes: int, sparing: dict[_Key, PlacedImage]) -> None:
        if self._cached_bytes <= nbytes:
            return
        for key in [key for key, encoded in self._cache.items() if not encoded.users]:
            if self._cached_bytes > nbytes and key not in sparing:
                self._drop(key)

    def _drop(self, key: _Key) -> None:
        self._cached_bytes -= self._cache.pop(key).nbytes


def _images_of(sample: Sample) -> dict[_Key, PlacedImage]:
    return {(sample.submit.origin.salt, image.digest): image for image in sample.images}


def _run_tokens(image: PlacedImage) -> list[int]:
    return [span.end - span.start for span in image.spans]


def _has_failed(runs: Future[list[bytes]]) -> bool:
    return runs.done() and runs.exception() is not None
