"""A request's life: which job it needs next, how it ends, and every change of phase.

In a pool each stage enters its waitlist as soon as its predecessor starts, so that it can be
planned ahead (appendix F.1). Elsewhere a request only has to join its worker's run.
"""

import itertools
from collections.abc import Iterator

from nebulajax.kv.pages import PAGE_TOKENS, pages_for
from nebulajax.protocol.messages import NOT_FINITE, STAGES, Job, Role, Scored
from nebulajax.sched.interface import Counters, Emit, Submit
from nebulajax.sched.phase import Phase
from nebulajax.sched.requests.admission import Admission
from nebulajax.sched.requests.runs import Member, Runs
from nebulajax.sched.speculation.depth import Speculation
from nebulajax.sched.state import SUSPECT_CRASHES, Batch, Request, enter_all
from nebulajax.sched.states import kind_of

_NOT_FINITE_ERROR = "The model's logits are not finite; check its weights, or try dtype=float32."


class Requests:
    def __init__(
        self, admission: Admission, runs: Runs, speculation: Speculation, counters: Counters
    ) -> None:
        self.runs = runs
        self.draft_context = speculation.fleet.draft_context()
        self._admission = admission
        self._residency = admission.residency
        self._counters = counters
        self._speculation = speculation
        self._settings = speculation.settings
        self._fleet = speculation.fleet
        self._has_interrupted = False
        self._arrivals = itertools.count()
        self._starved: dict[Request, None] = {}  # They need a host page to go on.

    @property
    def active(self) -> int:
        return len(self._admission.active)

    def lengths(self, request: Request, length: int) -> dict[Role, int]:
        """The tokens that each model needs pages for, if the request is to reach `length`."""
        lengths = {Role.TARGET: min(length, request.max_length)}
        if self.draft_context and self._fleet.draft_has_kv and self._draft_room(request):
            lengths[Role.DRAFT] = min(length, request.max_length, self.draft_context)
        return lengths

    def depth_for(self, request: Request) -> int:
        """The most to draft in the request's next round."""
        return self._speculation.depth_for(request, self._draft_room(request))

    def _draft_room(self, request: Request) -> int:
        """How many more tokens could be drafted. None can be if it seems to kill drafts."""
        if request.kv[Role.DRAFT].crash_count >= SUSPECT_CRASHES:
            return 0
        longest = min(request.max_length - 1, self.draft_context + 1)
        return max(longest - len(request.tokens), 0)

    # Admission.

    def submit(self, submit: Submit, now: int) -> None:
        request = Request(
            id=submit.request,
            arrival=next(self._arrivals),
            tokens=list(submit.prompt),
            max_length=len(submit.prompt) + submit.max_tokens,
            sampling=submit.sampling,
            stop_token_ids=submit.stop_token_ids,
            origin=submit.origin,
            images=submit.images,
            submitted_ns=now,
        )
        if self._speculation.references:
            self._speculation.references.begin(request, submit.prediction)
        self._admission.enqueue(request)
        if submit.prefilled:
            request.starts_in = Phase.BETWEEN_ROUNDS
            for kv in request.kv.values():
                kv.valid = len(request.tokens) - 1

    def settle(self, now: int) -> bool:
        """Admits and unblocks requests. Returns whether any was interrupted since the last call."""
        if not (self._starved or self._admission.queued):
            self._speculation.adapt(self.active)
        elif self._find_host_pages(now):
            self._admit(now)
        has_interrupted = self._has_interrupted
        self._has_interrupted = False
        return has_interrupted

    def _find_host_pages(self, now: int) -> bool:
        """Finds host pages for those that lack them, oldest first. Returns whether all have some.

        As a last resort the youngest request gives up its pages.
        """
        while self._starved:
            oldest = min(self._starved, key=lambda request: request.arrival)
            del self._starved[oldest]
            self.advance(oldest, now)
            if oldest in self._starved:
                youngest = max(self._rivals(oldest), key=lambda request: request.arrival)
                if youngest is oldest or self._admission.draining:
                    return False
                self._preempt(youngest)
        return True

    def _rivals(self, request: Request) -> Iterator[Request]:
        """The requests with pages in one of its stores, itself included."""
        stores = {kv.store for kv in request.kv.values() if kv.store}
        for other in self._admission.active.values():
            if any(kv.store in stores for kv in other.kv.values()):
                yield other

    def _admit(self, now: int) -> None:
        """Starts queued requests, preempting any that has more than its share."""
        while True:
            admitted, victim = self._admission.admit(
                now, lambda request: self.lengths(request, len(request.tokens))
            )
            self._speculation.adapt(self.active)
            for request in admitted:
                request.enter(request.starts_in)
                self.advance(request, now)
            if victim is None:
                return
            self._preempt(victim)

    # What a request does next.

    def advance(self, request: Request, now: int) -> None:
        """Makes the request wait for whatever it can do next. It is safe to call at any time."""
        if request.phase > Phase.BETWEEN_ROUNDS:
            return
        if self._settings.has_runs:
            self._wait_for_a_run(request)
            return

        depth = self.depth_for(request)
        draft = request.kv[Role.DRAFT]
        if not depth and draft.waitlist is not None:
            self._residency.leave(request, Role.DRAFT)
            draft.prefilling = False
        is_draft_behind = depth > 0 and (draft.prefilling or self._is_far_ahead_of_draft(request))

        if request.phase is not Phase.PREFILLING:
            self._open_round(request, now, depth, is_draft_behind=is_draft_behind)
            return
        self._prefill(request, Role.TARGET, now)
        # On shared cores the draft's prefill would delay the first token. A head's needs features.
        if is_draft_behind and not (self._settings.shared_cores or self._fleet.lag):
            self._prefill(request, Role.DRAFT, now)

    def _is_far_ahead_of_draft(self, request: Request) -> bool:
        """Whether the draft needs a prefill. A draft job makes up for a round that it missed."""
        missed_tokens = len(request.tokens) - request.kv[Role.DRAFT].valid
        return missed_tokens > self._fleet.catch_up + self._speculation.lookup_depth

    def _prefill(self, request: Request, role: Role, now: int) -> None:
        if not request.kv[role].prefilling:
            request.kv[role].prefilling = True
            self._residency.enter([request], role, Job.PREFILL, now)

    def end_prefill(self, request: Request) -> None:
        """For a request in a pool that is about to commit its first token."""
        request.enter(Phase.BETWEEN_ROUNDS)

    def _open_round(self, request: Request, now: int, depth: int, *, is_draft_behind: bool) -> None:
        """Reserves host pages for a round, and has the request wait for its first job."""
        length = len(request.tokens)  # The most that it can be when that job starts.
        if request.verifying:
            length += max(len(request.draft_state.draft), self._speculation.lookup_depth) + 1
            if is_draft_behind or length >= request.max_length:
                return  # What comes next depends on the verdict.
        if len(request.tokens) <= self._fleet.lag:  # The target has yet to make a feature.
            depth = 0

        reach = length + self._round_reach(depth)
        if reach > request.reserved:
            wanted = reach + self._admission.tokens_ahead(request)
            if not self._admission.reserve(request, self.lengths(request, wanted)):
                if not request.verifying:
                    self._starved[request] = None
                return
            request.reserved = pages_for(wanted) * PAGE_TOKENS

        if is_draft_behind:
            self._prefill(request, Role.DRAFT, now)
            return
        request.enter(Phase.ROUND_OPEN)
        request.depth = depth
        request.reach = min(reach, request.max_length)
        role = Role.DRAFT if depth else Role.TARGET
        self._residency.enter([request], role, STAGES[role], now, request.verifying)

    def _round_reach(self, depth: int) -> int:
        """How far beyond the committed tokens a round can write."""
        block = self._fleet.block if depth else 0
        return max(depth, block, self._speculation.lookup_depth)

    def job_started(self, batch: Batch, now: int) -> None:
        """Has a batch's requests wait for their next job, which can now be planned."""
        requests = [row.request for row in batch.decoding if not row.request.is_masked]
        if batch.job is Job.DRAFT:
            enter_all(requests, Phase.DRAFTED)
            self._residency.enter(requests, Role.TARGET, Job.VERIFY, now, batch)
        elif batch.job is Job.VERIFY:
            enter_all(requests, Phase.BETWEEN_ROUNDS)
            self._open_next_rounds(requests, batch, now)

    def _open_next_rounds(self, requests: list[Request], batch: Batch, now: int) -> None:
        """Does as `advance`, but quickly for those whose next round is just like their last."""
        depth = self._speculation.depth_cap
        is_usual = not self._speculation.wants_probe
        # The verdict, and then the next round.
        growth = max(depth, self._speculation.lookup_depth) + 1 + self._round_reach(depth)
        context = self.draft_context if depth else batch.lane.limits.context
        steady = []
        for request in requests:
            request.verifying = batch
            reach = len(request.tokens) + growth
            has_room = reach <= request.reserved and reach < request.max_length and reach < context
            drafts_alike = request.depth == depth and not request.draft_state.rest.rounds_left
            if is_usual and has_room and drafts_alike:
                request.reach = reach
                steady.append(request)
            else:
                self.advance(request, now)
        enter_all(steady, Phase.ROUND_OPEN)
        role = Role.DRAFT if depth else Role.TARGET
        self._residency.enter(steady, role, STAGES[role], now, batch)

    def job_retired(self, batch: Batch) -> None:
        """Shares the KV that a batch has saved, and lets go of its requests."""
        role = batch.lane.role
        admission = self._admission
        for row in batch.prefilling:
            request = row.request
            if not request.is_masked:  # It is not all valid if its first token was put off.
                admission.publish(request, role, min(row.reach, request.kv[role].valid))
        for row in batch.decoding:
            if row.kv.crash_count and not row.request.is_masked:
                row.kv.crash_count = 0
        if admission.prefilling_leaders:
            served = [row.request.id for row in batch.decoding if not row.request.is_masked]
            admission.prefilling_leaders.difference_update(served)
        for row in batch.rows:
            row.predecessor = None  # Or every batch would keep all earlier ones alive.
            kv = row.kv
            if kv.writer is batch:
                kv.writer = None
            if kv.unsaved is batch:
                kv.unsaved = None
            request = row.request
            request.holds -= 1
            if request.is_masked:
                admission.release_if_retired(request)

    # Runs.

    def _wait_for_a_run(self, request: Request) -> None:
        if self._admission.reserve(request, self.lengths(request, len(request.tokens))):
            self.runs.waiting[request] = None
        else:
            self._starved[request] = None

    def join_runs(self) -> list[Member]:
        """Puts the requests that wait into their workers' runs, as far as there is room."""
        joined = self.runs.join_waiting(self.lengths)
        enter_all([member.request for member in joined], Phase.IN_RUN)
        return joined

    def left_run(self, request: Request, now: int) -> None:
        if request.is_masked:
            self._admission.release_if_retired(request)
            return
        is_read = request.kv[Role.TARGET].valid == len(request.tokens) - 1
        request.enter(Phase.BETWEEN_ROUNDS if is_read else Phase.PREFILLING)
        self.advance(request, now)

    # Ends and interruptions.

    def commit_unusual(
        self, request: Request, tokens: list[int], scored: list[Scored], now: int
    ) -> Emit:
        """Adds tokens that have scores or end the request. `Results.commit` adds all others."""
        reason = None
        error = None
        if tokens[-1] == NOT_FINITE:
            tokens = tokens[:-1]
            reason = "error"
            error = _NOT_FINITE_ERROR
        elif tokens[-1] in request.stop_token_ids:
            reason = "stop"
        elif len(request.tokens) + len(tokens) == request.max_length:
            reason = "length"
        request.tokens += tokens
        request.committed_ns = now
        self._counters.generated_tokens += len(tokens)

        prompt_scored = request.prompt_scored
        request.prompt_scored = []
        if reason:
            self._finish(request)
        return Emit(
            request=request.id,
            tokens=tokens,
            finish_reason=reason,
            cached_tokens=request.cached_tokens,
            queued_ns=request.queued_ns,
            scored=scored[: len(tokens)],
            prompt_scored=prompt_scored,
            error=error,
        )

    def cancel(self, request_id: int) -> None:
        admission = self._admission
        request = admission.active.get(request_id) or admission.queued.get(request_id)
        if request:
            self._has_interrupted = True
            self._finish(request)  # It may have met a stop string.

    def fail(self, request: Request, error: str) -> Emit:
        self._has_interrupted = True
        self._close(request)
        return Emit(request.id, [], "error", error=error)

    def suspend(self, request: Request) -> None:
        """Masks the request, until `resume` is called."""
        is_prefilling = request.phase is Phase.PREFILLING
        request.starts_in = Phase.PREFILLING if is_prefilling else Phase.BETWEEN_ROUNDS
        self._mask(request, Phase.SUSPENDED)

    def resume(self, request: Request, now: int) -> None:
        """Starts a suspended request again, from its committed tokens and the KV in its stores."""
        target = request.kv[Role.TARGET]
        length = len(request.tokens)
        stores = [kv.store for kv in request.kv.values() if kv.store]
        is_far_behind = any(kind_of(store).is_far_behind(request, store) for store in stores)
        can_go_on = target.store and not is_far_behind
        if not (can_go_on and self._admission.reserve(request, self.lengths(request, length))):
            self._preempt(request)
            return
        request.enter(request.starts_in if target.valid == length - 1 else Phase.PREFILLING)
        del request.prompt_scored[target.valid :]
        request.draft_state.draft = []
        request.draft_state.confidences = []
        request.verifying = None
        request.reserved = 0
        request.resumed_ns = now
        self.advance(request, now)

    def _preempt(self, request: Request) -> None:
        """Frees a request's pages, and queues it again. Its text depends on the seed alone."""
        self._close(request)
        self._counters.preemptions += 1
        self._has_interrupted = True
        self._admission.enqueue(request.heir())

    def _finish(self, request: Request) -> None:
        if self._speculation.references:
            self._speculation.references.finish(request)
        self._close(request)

    def _close(self, request: Request) -> None:
        self._mask(request, Phase.CLOSED)
        self._admission.close(request)

    def _mask(self, request: Request, phase: Phase) -> None:
        """Takes a request off all that it waits for. Its rows in frozen batches do nothing."""
        self.runs.remove(request, goes_on=phase is Phase.SUSPENDED)
        request.enter(phase)
        for role, kv in request.kv.items():
            if kv.waitlist is not None:
                self._residency.leave(request, role)
        self._starved.pop(request, None)
