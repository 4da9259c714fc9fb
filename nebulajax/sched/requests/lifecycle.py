"""A request's life: which job it needs next, what it commits, and every change of phase.

Each stage enters its waitlist as soon as its predecessor starts, so it can be planned ahead (F.1).
"""

import itertools
from collections.abc import Iterator

from msgspec.structs import replace

from nebulajax.kv.pages import PAGE_TOKENS, pages_for
from nebulajax.protocol import messages
from nebulajax.protocol.messages import STAGES, Job, Role, Scored
from nebulajax.sched.interface import Counters, Emit, Submit
from nebulajax.sched.phase import Phase
from nebulajax.sched.requests import recurrent
from nebulajax.sched.requests.admission import Admission
from nebulajax.sched.requests.seating import Seating
from nebulajax.sched.speculation.depth import Speculation
from nebulajax.sched.state import SUSPECT_CRASHES, Batch, Receipt, Request, enter_all

_NOT_FINITE_ERROR = "The model's logits are not finite; check its weights, or try dtype=float32."


class Requests:
    def __init__(
        self, admission: Admission, seating: Seating, speculation: Speculation, counters: Counters
    ) -> None:
        self.seating = seating
        self._admission = admission
        self._residency = admission.residency
        self._counters = counters
        self._speculation = speculation
        self._shared_cores = speculation.settings.shared_cores
        self._fleet = speculation.fleet
        self.draft_context = speculation.fleet.draft_context()
        self._interrupted = False
        self._arrivals = itertools.count()
        self._starved: dict[Request, None] = {}  # They need a host page to go on.

    @property
    def active(self) -> int:
        return len(self._admission.active)

    def submit(self, submit: Submit, now: int) -> None:
        request = Request(
            id=submit.request,
            arrival=next(self._arrivals),
            tokens=list(submit.prompt),
            max_length=len(submit.prompt) + submit.max_tokens,
            sampling=submit.sampling,
            stop_token_ids=submit.stop_token_ids,
            origin=submit.origin,
            receipt=Receipt(now),
        )
        self._admission.enqueue(request)
        if submit.prefilled:
            request.starts_in = Phase.BETWEEN_ROUNDS
            for kv in request.kv.values():
                kv.valid = len(request.tokens) - 1

    def cancel(self, request_id: int) -> None:
        admission = self._admission
        if request := admission.active.get(request_id) or admission.queued.get(request_id):
            self._interrupted = True
            self._close(request)

    def settle(self, now: int) -> bool:
        """Admits and unblocks requests. Returns whether any was cancelled or preempted."""
        if self._starved or self._admission.queued:
            self._share_host_pages(now)
        else:
            self._speculation.adapt(len(self._admission.active))
        interrupted = self._interrupted
        self._interrupted = False
        return interrupted

    def _share_host_pages(self, now: int) -> None:
        """Older requests come first. As a last resort the youngest gives up its pages."""
        while self._starved:
            oldest = min(self._starved, key=lambda request: request.arrival)
            del self._starved[oldest]
            self.advance(oldest, now)
            if oldest in self._starved:
                youngest = max(self._rivals(oldest), key=lambda request: request.arrival)
                if youngest is oldest or self._admission.draining:
                    return
                self._preempt(youngest)
        while True:
            admitted, victim = self._admission.admit(
                now, lambda each: self.lengths(each, len(each.tokens))
            )
            self._speculation.adapt(len(self._admission.active))
            for request in admitted:
                request.enter(request.starts_in)
                self.advance(request, now)
            if victim is None:
                return
            self._preempt(victim)

    def _rivals(self, request: Request) -> Iterator[Request]:
        """Those with pages in one of its stores, itself included."""
        for other in self._admission.active.values():
            if any(
                kv.store and kv.store is other.kv[role].store for role, kv in request.kv.items()
            ):
                yield other

    def job_started(self, batch: Batch, now: int) -> None:
        requests = [row.request for row in batch.decoding if not row.request.is_masked]
        if batch.job is Job.DRAFT:
            enter_all(requests, Phase.DRAFTED)
            self._residency.enter(requests, Role.TARGET, Job.VERIFY, now, batch)
        elif batch.job is Job.VERIFY:
            enter_all(requests, Phase.BETWEEN_ROUNDS)
            self._open_next_rounds(requests, batch, now)

    def _open_next_rounds(self, requests: list[Request], batch: Batch, now: int) -> None:
        """Most have pages for another round like their last, and open it together."""
        depth = self._speculation.depth_cap
        steady = []
        ahead = max(depth, self._speculation.lookup_depth)
        role = Role.DRAFT if depth else Role.TARGET
        is_usual = not (self._speculation.wants_probe or batch.lane.limits.seats)
        context = self.draft_context if depth else batch.lane.limits.context
        for request in requests:
            request.verifying = batch
            draft_state = request.draft_state
            length = len(request.tokens) + len(draft_state.proposals) + 1
            reach = length + ahead
            has_room = reach <= request.reserved and reach < request.max_length and reach < context
            has_kept_up = not depth or length - request.kv[role].valid <= self._fleet.catch_up
            if (
                is_usual
                and has_room
                and has_kept_up
                and request.depth == depth
                and not draft_state.probe_rounds
            ):
                request.reach = reach
                steady.append(request)
            else:
                self.advance(request, now)
        enter_all(steady, Phase.ROUND_OPEN)
        self._residency.enter(steady, role, STAGES[role], now, batch)

    def job_retired(self, batch: Batch, now: int) -> None:
        role = batch.lane.role
        admission = self._admission
        for row in batch.prefilling:
            if not (request := row.request).is_masked:  # It is not all valid if it was postponed.
                admission.publish(request, role, min(row.reach, request.kv[role].valid))
        served = [row.request for row in batch.decoding if not row.request.is_masked]
        for request in served:
            request.kv[role].crash_count = 0
        if admission.prefilling_leaders:
            admission.prefilling_leaders.difference_update([request.id for request in served])
        for row in batch.rows:
            request = row.request
            request.batches -= 1
            if request.is_masked:
                admission.release_if_retired(request)
            elif request.awaits_seat and not request.batches:
                self.advance(request, now)

    def left_seat(self, request: Request, now: int) -> None:
        request.reserved = 0
        if request.is_masked:
            self._admission.release_if_retired(request)
        else:
            is_read = request.kv[Role.TARGET].valid == len(request.tokens) - 1
            request.enter(Phase.BETWEEN_ROUNDS if is_read else Phase.PREFILLING)
            self.advance(request, now)

    def depth_for(self, request: Request) -> int:
        return self._speculation.depth_for(request, self._draft_room(request))

    def fail(self, request: Request, error: str) -> Emit:
        self._interrupted = True
        self._close(request)
        return Emit(request.id, [], "error", error=error)

    def suspend(self, request: Request) -> None:
        is_prefilling = request.phase is Phase.PREFILLING
        request.starts_in = Phase.PREFILLING if is_prefilling else Phase.BETWEEN_ROUNDS
        self._mask(request, Phase.SUSPENDED)

    def resume(self, request: Request, now: int) -> None:
        """From its committed tokens, and the KV that is in its stores."""
        target = request.kv[Role.TARGET]
        length = len(request.tokens)
        can_go_on = target.store and not recurrent.is_far_behind(request)
        if not (can_go_on and self._admission.reserve(request, self.lengths(request, length))):
            return self._preempt(request)
        request.enter(request.starts_in if target.valid == length - 1 else Phase.PREFILLING)
        del request.prompt_scored[target.valid :]
        request.draft_state.end_round()
        request.verifying = None
        request.reserved = 0
        request.resumed_ns = now
        return self.advance(request, now)

    def _mask(self, request: Request, phase: Phase) -> None:
        self.seating.vacate(request, goes_on=phase is Phase.SUSPENDED)
        request.enter(phase)
        for role, kv in request.kv.items():
            if kv.waitlist is not None:
                self._residency.leave(request, role)
        self._starved.pop(request, None)

    def advance(self, request: Request, now: int) -> None:
        """Puts the request on the waitlists of whatever it can do next. Safe at any time."""
        if (phase := request.phase) > Phase.BETWEEN_ROUNDS:
            return
        is_prefilling = phase is Phase.PREFILLING
        # How long the request can be once the target's current job ends.
        length = len(request.tokens)
        if request.verifying or is_prefilling:
            length += len(request.draft_state.proposals) + 1
        depth = self.depth_for(request)
        request.awaits_seat = False
        draft = request.kv[Role.DRAFT]
        draft_behind = depth > 0 and (
            draft.prefilling or length - draft.valid > self._fleet.catch_up
        )
        if not depth and draft.waitlist is not None:
            self._residency.leave(request, Role.DRAFT)
            draft.prefilling = False
        is_in_a_job = draft.prefilling or request.kv[Role.TARGET].prefilling
        if not is_in_a_job and self._seat(request, drafts=depth > 0):
            return
        if length <= self._fleet.lag:  # The target has yet to make a feature.
            depth = 0
        reach = length + max(depth, self._speculation.lookup_depth)

        if is_prefilling:
            self._prefill(request, Role.TARGET, now)
            if self._shared_cores or self._fleet.lag:
                return  # The draft's prefill would delay the first token, or needs the target's.
        elif request.verifying and (draft_behind or length >= request.max_length):
            return  # What comes next depends on the verdict.
        elif reach > request.reserved:
            granted = reach + self._admission.tokens_ahead(request)
            if not self._admission.reserve(request, self.lengths(request, granted)):
                if not request.verifying:
                    self._starved[request] = None
                return
            request.reserved = pages_for(granted) * PAGE_TOKENS
        if draft_behind:
            self._prefill(request, Role.DRAFT, now)
        elif not is_prefilling:
            request.enter(Phase.ROUND_OPEN)
            request.depth, request.reach = depth, min(reach, request.max_length)
            role = Role.DRAFT if depth else Role.TARGET
            self._residency.enter([request], role, STAGES[role], now, request.verifying)

    def _seat(self, request: Request, *, drafts: bool) -> bool:
        """True if it is seated now, or is to be once its batches have retired."""
        if not (run := self.seating.run_for(request)):
            return False
        if request.batches:
            request.awaits_seat = True
            return True
        most = self.lengths(request, request.max_length)
        if not self.seating.take(run, request, most, drafts=drafts):
            return False
        request.enter(Phase.SEATED)
        self._starved.pop(request, None)
        return True

    def _prefill(self, request: Request, role: Role, now: int) -> None:
        if not request.kv[role].prefilling:
            request.kv[role].prefilling = True
            self._residency.enter([request], role, Job.PREFILL, now)

    def _draft_room(self, request: Request) -> int:
        """0 for the last token, beyond the draft's context, and if it seems to kill drafts."""
        if request.kv[Role.DRAFT].crash_count >= SUSPECT_CRASHES:
            return 0
        return max(min(request.max_length - 1, self.draft_context + 1) - len(request.tokens), 0)

    def lengths(self, request: Request, length: int) -> dict[Role, int]:
        """The host tokens that each model needs for a request of `length`."""
        lengths = {Role.TARGET: min(length, request.max_length)}
        if self.draft_context and self._draft_room(request):
            lengths[Role.DRAFT] = min(length, request.max_length, self.draft_context)
        return lengths

    def begin(self, request: Request, tokens: list[int], scored: list[Scored], now: int) -> Emit:
        """Commits the token that ends its prefill."""
        request.enter(Phase.BETWEEN_ROUNDS)
        prompt_scored = request.prompt_scored
        request.prompt_scored = []
        return replace(self.commit(request, tokens, scored, now), prompt_scored=prompt_scored)

    def commit(
        self, request: Request, tokens: list[int], scored: list[Scored] | None, now: int
    ) -> Emit:
        reason = None
        if not request.stop_token_ids.isdisjoint(tokens):
            last = next(at for at, token in enumerate(tokens) if token in request.stop_token_ids)
            tokens = tokens[: last + 1]
            reason = "stop"
        elif tokens[-1] == messages.NOT_FINITE:
            tokens = tokens[:-1]
            reason = "error"
        request.tokens += tokens
        request.committed_ns = now
        self._counters.generated_tokens += len(tokens)
        if reason is None and len(request.tokens) == request.max_length:
            reason = "length"
        receipt = request.receipt
        emit = Emit(request.id, tokens, reason, receipt.cached_tokens or 0, receipt.queued_ns)
        if reason:
            self._close(request)
        elif not scored:
            return emit
        error = _NOT_FINITE_ERROR if reason == "error" else None
        return replace(emit, scored=(scored or [])[: len(tokens)], error=error)

    def _preempt(self, request: Request) -> None:
        """It is admitted again later. The text is the same, as it depends on the seed alone."""
        self._close(request)
        self._counters.preemptions += 1
        self._interrupted = True
        heir = Request(
            id=request.id,
            arrival=request.arrival,
            tokens=list(request.tokens),
            max_length=request.max_length,
            sampling=request.sampling,
            stop_token_ids=request.stop_token_ids,
            origin=request.origin,
            committed_ns=request.committed_ns,
            receipt=request.receipt,
        )
        for role, kv in request.kv.items():
            heir.kv[role].crash_count = kv.crash_count
        self._admission.enqueue(heir, was_preempted=True)

    def _close(self, request: Request) -> None:
        self._mask(request, Phase.CLOSED)
        self._admission.close(request)
