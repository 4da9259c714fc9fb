"""Puts requests and changes in one order, so that each request runs on one version throughout.

A change waits for the requests that came before it, and those that come after wait for it. Each
change is a generator, which yields whenever it must wait. All this is on the engine's thread.
"""

import collections
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import NamedTuple, Protocol

from nebulajax.config import Config
from nebulajax.engine.adapters import KeptAdapter
from nebulajax.engine.changes.images import EncodedImages
from nebulajax.engine.changes.new_weights import NewWeights
from nebulajax.engine.changes.places import AdapterPlaces
from nebulajax.engine.encoders.pooling import ASLEEP, Encoders
from nebulajax.engine.samples import Sample
from nebulajax.engine.supervisor import Supervisor
from nebulajax.errors import ConfigError, EngineError, NebulaError
from nebulajax.sched.interface import Origin, Submit

Waits = Iterator[None]


class Behind(Protocol):
    """What lies behind the gate."""

    def origins(self) -> list[Origin]:
        """Of the requests that have passed, until nothing more is computed for them."""

    def is_idle(self) -> bool: ...

    def is_wanted(self, sample: Sample) -> bool:
        """Whether it is neither cancelled nor past its deadline."""

    def fail(self, sample: Sample, error: Exception) -> None: ...

    def evict_prefixes(self) -> None: ...


class _Change(NamedTuple):
    waits: Waits
    done: Future[int]  # With the version of the weights.


class ChangeGate:
    def __init__(
        self, behind: Behind, supervisor: Supervisor, encoders: Encoders, config: Config
    ) -> None:
        self.weight_version = 0
        self._behind = behind
        self._supervisor = supervisor
        self._outage_timeout_s = config.outage_timeout_s
        self._queue = collections.deque[Sample | _Change]()
        self._weights: NewWeights | None = None  # Until the first update.
        self._tower_weights: NewWeights | None = None  # The last that had a tower.
        self._cache_resets = 0
        self._places = AdapterPlaces(config.max_loras)
        self._placing: Waits | None = None
        self._adapters: list[KeptAdapter | None] = []  # As the workers have them.
        self._encoders = encoders
        self._images = encoders.tower and EncodedImages(
            encoders.tower, int(config.image_cache_gb * 1e9), supervisor.channels.wake
        )

    def add_sample(self, sample: Sample) -> None:
        self._queue.append(sample)

    def add_change(self, change: Callable[["ChangeGate"], Waits], done: Future[int]) -> None:
        self._queue.append(_Change(change(self), done))

    def release(self) -> list[Submit]:
        """The requests that may go to the scheduler now."""
        arrived = []
        while self._queue and isinstance(sample := self._queue[0], Sample):
            self._queue.popleft()
            if self._supervisor.is_asleep:
                self._behind.fail(sample, EngineError(ASLEEP))
            elif sample.images and self._images:
                self._images.add(sample)
            else:
                arrived.append(sample)
        if self._images:
            arrived += self._images.take_ready(self._behind.is_wanted, self._behind.fail)
        passing = []
        for sample in arrived:
            if sample.adapter:
                self._places.add(sample)
            else:
                passing.append((sample, 0))
        if self._places.waiting:
            self._places.drop_unwanted(self._behind.is_wanted)
            passing += self._places.take_placed()
        return [self._stamped(*pair) for pair in passing if self._behind.is_wanted(pair[0])]

    def advance(self) -> bool:
        """Goes on with what waits, once `release` has been acted on. Returns whether any ended."""
        if self._places.waiting or self._placing:
            self._placing = self._placing or self._place_adapters()
            if _has_ended(self._placing):
                self._placing = None
                return True
            return False
        if self._images and self._images.has_waiting:
            return False
        if not (self._queue and isinstance(change := self._queue[0], _Change)):
            return False
        try:
            if not _has_ended(change.waits):
                return False
            change.done.set_result(self.weight_version)
        except NebulaError as error:
            change.done.set_exception(error)
        self._queue.popleft()
        return True

    def close(self, error: Exception) -> None:
        for item in self._queue:
            if isinstance(item, _Change):
                item.done.set_exception(error)
        self._queue.clear()
        # Dropping these references deletes the engine's copies of their files.
        self._weights = None
        self._tower_weights = None
        self._adapters = []
        self._places.held.clear()

    # The changes.

    def update_weights(self, weights: NewWeights) -> Waits:
        yield from self._drain()
        yield from self._hold(weights, self._adapters)
        self._weights = weights
        if weights.tower and self._images:
            ended = self._encoders.replace_tower(weights.tower)
            while not ended.done():
                yield
            self._images.forget()
            self._tower_weights = weights
        self.weight_version += 1
        yield from self.reset_prefix_cache()

    def reset_prefix_cache(self) -> Waits:
        """Running requests keep their pages, but no later one has their key."""
        self._cache_resets += 1
        self._behind.evict_prefixes()
        yield from ()

    def sleep(self) -> Waits:
        """Ends the workers' processes. JAX would keep a card's memory for as long as they live."""
        yield from self._drain()
        while self._supervisor.is_resizing:
            yield
        yield from self.reset_prefix_cache()
        rests = self._encoders.fall_asleep()
        yield from self._supervisor.fall_asleep()
        while not all(rest.done() for rest in rests):
            yield

    def wake_up(self) -> Waits:
        yield from self._supervisor.wake_up()
        self._encoders.is_asleep = False

    def _drain(self) -> Waits:
        while not self._behind.is_idle():
            yield

    def _hold(self, weights: NewWeights | None, adapters: list[KeptAdapter | None]) -> Waits:
        """Has all the workers load them, or else has them all go back."""
        supervisor = self._supervisor
        before = supervisor.holding
        files = [kept.adapter if kept else None for kept in adapters]
        supervisor.hold(weights.by_role if weights else {}, files, is_tentative=True)
        deadline_s = time.monotonic() + self._outage_timeout_s
        while not (supervisor.refusal or supervisor.do_all_hold):
            if supervisor.has_target:
                deadline_s = time.monotonic() + self._outage_timeout_s
            elif time.monotonic() > deadline_s:
                supervisor.hold(before.weights, before.adapters)
                raise EngineError("No target worker came back, so nothing was changed.")
            yield
        if refusal := supervisor.refusal:
            supervisor.hold(before.weights, before.adapters)
            raise ConfigError(f"{refusal}. Nothing was changed.")
        supervisor.is_hold_tentative = False

    def _place_adapters(self) -> Waits:
        """Loads the next ones that requests wait for, as soon as any place is free."""
        places = self._places
        while not (loading := places.make_room({o.adapter for o in self._behind.origins()})):
            if not places.waiting:
                return
            yield
        adapters = places.by_place(loading)
        try:
            yield from self._hold(self._weights, adapters)
        except NebulaError as error:
            for failed in loading.values():
                for sample in places.waiting.pop(failed.adapter.fingerprint, ()):
                    self._behind.fail(sample, error)
            return
        self._adapters = adapters
        places.held.update(loading)

    def _stamped(self, sample: Sample, place: int) -> Submit:
        sample.weight_version = self.weight_version
        weights = [new.digest for new in (self._weights, self._tower_weights) if new]
        adapter = sample.adapter.adapter.fingerprint if sample.adapter else ""
        key = f"{self._cache_resets} {weights} {adapter}".encode()
        origin = sample.submit.origin._replace(weights=key, adapter=place)
        images = self._images.of(sample) if sample.images and self._images else ()
        return sample.submit._replace(origin=origin, images=images)


def _has_ended(waits: Waits) -> bool:
    """Runs it until it must wait."""
    return next(waits, True) is True
