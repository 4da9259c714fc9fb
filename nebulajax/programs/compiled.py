"""Programs that are each compiled once: ahead of their use, or else at their first."""

import concurrent.futures
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, TypeVar

import jax

KeyT = TypeVar("KeyT")


class CompiledPrograms(Generic[KeyT]):
    """Its methods are safe from any thread."""

    def __init__(self, compilers: Mapping[KeyT, Callable[[], jax.stages.Compiled]]) -> None:
        self._compilers = compilers
        self._locks = {key: threading.Lock() for key in compilers}
        self._ready: dict[KeyT, jax.stages.Compiled] = {}

    @property
    def missing(self) -> list[KeyT]:
        return [key for key in self._compilers if key not in self._ready]

    def is_ready(self, key: KeyT) -> bool:
        return key in self._ready

    def get(self, key: KeyT) -> jax.stages.Compiled:
        """It waits for a program that is not ready."""
        if key not in self._ready:
            with self._locks[key]:
                if key not in self._ready:
                    self._ready[key] = self._compilers[key]()
        return self._ready[key]

    def compile(
        self, keys: Sequence[KeyT], threads: int, on_progress: Callable[[float], None]
    ) -> None:
        with concurrent.futures.ThreadPoolExecutor(threads) as pool:
            on_progress(0)
            for count, _ in enumerate(pool.map(self.get, keys), 1):
                on_progress(count / len(keys))
