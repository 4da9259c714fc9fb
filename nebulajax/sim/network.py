"""The links between simulated hosts. Each host sends one thing at a time."""

import collections

import msgspec

from nebulajax.framing import frame
from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.protocol import Copied
from nebulajax.sched.interface import Move
from nebulajax.sim.scenario import Scenario


class Network:
    def __init__(self, scenario: Scenario) -> None:
        self._scenario, self._latency_ns = scenario, round(scenario.network_latency_ms * 1e6)
        # Copies have connections of their own, and a message does not wait behind one.
        self._free_ns: dict[tuple[int, bool], int] = collections.defaultdict(int)

    def send(self, now: int, worker: int, message: msgspec.Struct, *, to_engine: bool) -> int:
        """When it arrives."""
        if not (host := worker % self._scenario.hosts):
            return now
        return self._carry(now, (host if to_engine else 0, False), len(frame(message)))

    def copy(self, now: int, move: Move) -> tuple[int, Copied]:
        token_bytes = self._scenario.profile.of(move.role).kv_token_bytes
        nbytes = len(move.source_pages) * PAGE_TOKENS * token_bytes
        # The engine's call, and then the answer.
        end_ns = self._carry(now + self._latency_ns, (move.source, True), nbytes) + self._latency_ns
        return end_ns, Copied(nbytes, end_ns - now)

    def _carry(self, now: int, queue: tuple[int, bool], nbytes: int) -> int:
        sending_ns = round(8 * nbytes / self._scenario.network_gbit_per_s)
        self._free_ns[queue] = max(now, self._free_ns[queue]) + sending_ns
        return self._free_ns[queue] + self._latency_ns
