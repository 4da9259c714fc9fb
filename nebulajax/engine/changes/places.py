"""Shares out the few places that workers have for adapters."""

import collections
from collections.abc import Callable, Collection

from nebulajax.engine.adapters import KeptAdapter
from nebulajax.engine.samples import Sample


class AdapterPlaces:
    """Places count from 1. Samples wait here until their adapter has one."""

    def __init__(self, count: int) -> None:
        self._count = count
        # By place, the least recently used first.
        self.held = collections.OrderedDict[int, KeptAdapter]()
        # By their adapter's fingerprint, in the order of arrival.
        self.waiting: dict[str, list[Sample]] = {}
        self._closing = 0  # It takes no more requests, so that another adapter can have it.

    def add(self, sample: Sample) -> None:
        assert sample.adapter
        self.waiting.setdefault(sample.adapter.adapter.fingerprint, []).append(sample)

    def drop_unwanted(self, is_wanted: Callable[[Sample], bool]) -> None:
        """Forgets adapters whose samples have all gone, so that no place stays closed for them."""
        for fingerprint, samples in list(self.waiting.items()):
            if not any(map(is_wanted, samples)):
                del self.waiting[fingerprint]

    def take_placed(self) -> list[tuple[Sample, int]]:
        """Those whose adapter has a place, each with that place."""
        placed = []
        for place, kept in list(self.held.items()):
            if place != self._closing and kept.adapter.fingerprint in self.waiting:
                placed += [(sample, place) for sample in self.waiting.pop(kept.adapter.fingerprint)]
                self.held.move_to_end(place)
        return placed

    def make_room(self, in_use: Collection[int]) -> dict[int, KeptAdapter]:
        """The adapters to load now, by place. If a place is lacking, one is closed."""
        unused = [place for place in range(1, self._count + 1) if place not in self.held]
        unused += [place for place in self.held if place not in in_use]
        held = {kept.adapter.fingerprint for kept in self.held.values()}
        wanted = [samples[0].adapter for key, samples in self.waiting.items() if key not in held]
        self._closing = next(iter(self.held)) if wanted and not unused else 0
        loading = {place: kept for place, kept in zip(unused, wanted, strict=False) if kept}
        for place in loading:
            self.held.pop(place, None)
        return loading

    def by_place(self, loading: dict[int, KeptAdapter]) -> list[KeptAdapter | None]:
        return [loading.get(place) or self.held.get(place) for place in range(1, self._count + 1)]
