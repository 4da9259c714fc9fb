"""Moves a request's KV to another host: whether it pays, and whether to copy or recompute."""

import itertools
import math
from typing import NamedTuple

from nebulajax.kv.pages import PAGE_TOKENS, pages_for
from nebulajax.protocol.messages import STAGES, Job, Role, Workload
from nebulajax.sched.interface import Counters, Move, Moved
from nebulajax.sched.phase import Phase
from nebulajax.sched.requests.admission import Admission
from nebulajax.sched.speculation.depth import Speculation
from nebulajax.sched.state import Request, Store
from nebulajax.sched.states import kind_of

_LATENCY_NS = 5_000_000  # Of a copy: a call to each of two hosts.
_SMOOTHING = 0.25
_LEAST_GAIN = 0.15  # Of a round's time. Anything less is within the noise of the predictions.
_LIKELY_TOKENS = 256  # The most that a request is expected to have left.
_CANDIDATES = 4


class _Copying(NamedTuple):
    request: Request
    source: Store
    destination: Store
    pages: list[int]  # The destination's. They are the copy's until it ends, wanted or not.


class Mover:
    def __init__(self, speculation: Speculation, admission: Admission, counters: Counters) -> None:
        self._fleet = speculation.fleet
        self._speculation = speculation
        self._admission = admission
        self._counters = counters
        self._byte_ns = 1 / speculation.settings.network_bytes_per_ns
        self._ids = itertools.count()
        self.copying: dict[int, _Copying] = {}
        self._awaited: dict[Request, int] = {}

    def next_to_move(self, role: Role) -> tuple[Request, Store] | None:
        """A request, and a store where it would gain more than its move would cost."""
        stores = self._fleet.open_stores[role]
        if len(stores) < 2:
            return None
        source = max(stores, key=lambda store: self._round_ns(store, 0))
        destination = min(stores, key=lambda store: self._round_ns(store, 1))
        now_ns = self._round_ns(source, 0)
        gain_ns = now_ns - self._round_ns(destination, 1)
        if source is destination or gain_ns <= _LEAST_GAIN * now_ns:
            return None
        settled = (
            request
            for request in reversed(source.requests)
            if Phase.PREFILLING < request.phase < Phase.SUSPENDED
            and request.committed_ns > request.resumed_ns
        )
        for request in itertools.islice(settled, _CANDIDATES):
            tokens_left = min(request.max_length - len(request.tokens), _LIKELY_TOKENS)
            rounds = tokens_left / (self._speculation.depth + 1)
            cost_ns = now_ns + min(self._costs_ns(request.kv[role].valid, destination))
            room = destination.pages.free - len(destination.requests)
            if gain_ns * rounds > cost_ns and room > len(request.kv[role].pages):
                return request, destination
        return None

    def awaits_copy(self, request: Request) -> bool:
        """Whether the request's KV is being copied. One that is no longer wanted does not count."""
        copying = self.copying.get(self._awaited.get(request, -1))
        if copying and self._is_wanted(copying):
            return True
        self._awaited.pop(request, None)
        return False

    def start(self, request: Request, role: Role) -> Move | None:
        """Begins to move a request that no batch refers to.

        Returns the copy to make, or None if its KV is to be recomputed.
        """
        kv = request.kv[role]
        source = kv.store
        destination = kv.destination
        count = pages_for(kv.valid)
        if source and destination and not source.is_lost and 0 < count <= destination.pages.free:
            copy_ns, recompute_ns = self._costs_ns(kv.valid, destination)
            if copy_ns < recompute_ns:
                number = next(self._ids)
                pages = destination.pages.take(count)
                self.copying[number] = _Copying(request, source, destination, pages)
                self._awaited[request] = number
                return Move(number, role, source.host, kv.pages[:count], destination.host, pages)
        self._recompute(request, role)
        return None

    def finish(self, moved: Moved) -> None:
        """Gives the request its new pages, or else frees them and has its KV recomputed."""
        request, source, destination, pages = copying = self.copying.pop(moved.id)
        is_wanted = self._awaited.get(request) == moved.id and self._is_wanted(copying)
        if self._awaited.get(request) == moved.id:
            del self._awaited[request]
        if moved.copied:
            self._counters.network_bytes += moved.copied.nbytes
            byte_ns = max(moved.copied.busy_ns - _LATENCY_NS, 0) / moved.copied.nbytes
            self._byte_ns += _SMOOTHING * (byte_ns - self._byte_ns)
        if is_wanted and moved.copied:
            kv = request.kv[source.role]
            valid = kv.valid
            self._admission.release(request, source.role)
            kv.store = destination
            kv.pages = pages
            kv.valid = valid
            self._counters.moves_copied += 1
            return
        destination.pages.release(pages)
        if is_wanted:
            self._recompute(request, source.role)

    def _is_wanted(self, copying: _Copying) -> bool:
        kv = copying.request.kv[copying.source.role]
        return kv.destination is copying.destination and not copying.source.is_lost

    def _recompute(self, request: Request, role: Role) -> None:
        kv = request.kv[role]
        self._counters.moves_recomputed += bool(kv.valid)
        self._admission.release(request, role)
        kv.store = kv.destination

    def _costs_ns(self, tokens: int, destination: Store) -> tuple[float, float]:
        """How long it would take to copy so much KV there, and how long to recompute it."""
        lane = destination.lanes[0]
        nbytes = pages_for(tokens) * PAGE_TOKENS * lane.profile.kv_token_bytes
        copy_ns = _LATENCY_NS + nbytes * self._byte_ns + lane.cost.restore.time_ns(tokens)
        if not kind_of(destination).is_worth_copying:
            copy_ns = math.inf
        chunk = min(max(tokens, 1), lane.limits.prefill_tokens)
        return copy_ns, tokens / chunk * lane.cost.job_ns(Workload(Job.PREFILL, chunk, 1, 0))

    def _round_ns(self, store: Store, more: int) -> float:
        """How long a store's workers take to serve all its requests once, with `more` of them."""
        lanes = store.lanes
        depth = self._speculation.depth
        job = STAGES[store.role]
        requests_a_lane = (len(store.requests) + more) / len(lanes)
        total_ns = 0.0
        for lane in lanes:
            rows = max(min(round(requests_a_lane), lane.limits.batch_rows), 1)
            shape = (rows, depth) if job is Job.DRAFT else (rows * (depth + 1), 1)
            batches = max(requests_a_lane / lane.limits.batch_rows, 1)
            total_ns += batches * lane.cost.job_ns(Workload(job, *shape, 0))
        return total_ns / len(lanes)
