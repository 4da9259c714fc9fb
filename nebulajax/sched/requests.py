"""A request's life: which job it needs next, and what each result commits.

    queued -> prefill (both models at once) -> draft -> verify -> draft -> ... -> closed

Each stage enters its pool as soon as its predecessor starts, so it can be planned ahead (F.1).
"""

import dataclasses
import itertools

from nebulajax.kv.pages import PAGE_TOKENS, pages_for
from nebulajax.protocol import DRAFT_CATCH_UP, Job, Role, RowInput
from nebulajax.sched.admission import Admission
from nebulajax.sched.interface import Counters, Emit, Settings, Submit
from nebulajax.sched.policies.base import Policy
from nebulajax.sched.state import KV, STAGES, Batch, Request, Row


class Requests:
    def __init__(self, settings: Settings, policy: Policy, counters: Counters) -> None:
        self.admission = Admission(settings.host_pages, settings.max_active_requests, policy)
        self._placement, self._counters = policy.placement, counters
        drafts = [slots[Role.DRAFT].limits for slots in settings.workers if Role.DRAFT in slots]
        self._depth = min((limits.depth for limits in drafts), default=0)
        self._draft_context = min((limits.context for limits in drafts), default=0)
        self._interrupted = False
        self._arrivals = itertools.count()
        self._starved: dict[Request, None] = {}  # They need a host page to go on.

    def submit(self, submit: Submit) -> None:
        request = self.admission.queued[submit.request] = Request(
            id=submit.request,
            arrival=next(self._arrivals),
            tokens=list(submit.prompt),
            max_length=len(submit.prompt) + submit.max_tokens,
            sampling=submit.sampling,
            stop_token_ids=submit.stop_token_ids,
        )
        if submit.prefilled:
            request.decoding = True
            for kv in request.kv.values():
                kv.valid = len(request.tokens) - 1

    def cancel(self, request_id: int) -> None:
        admission = self.admission
        if request := admission.active.get(request_id) or admission.queued.get(request_id):
            self._interrupted = True
            self._close(request)

    def settle(self, now: int) -> bool:
        """Admits and unblocks requests. Returns whether any was cancelled or preempted."""
        self._share_host_pages(now)
        interrupted, self._interrupted = self._interrupted, False
        return interrupted

    def _share_host_pages(self, now: int) -> None:
        """Older requests come first. As a last resort the youngest gives up its pages."""
        while self._starved:
            oldest = min(self._starved, key=lambda request: request.arrival)
            del self._starved[oldest]
            self._advance(oldest, now)
            if oldest in self._starved:
                youngest = next(reversed(self.admission.active.values()))
                if youngest is oldest or self.admission.draining:
                    return
                self._preempt(youngest)
        for request in self.admission.admit(lambda each: self._lengths(each, len(each.tokens))):
            self._advance(request, now)

    def input_for(self, batch: Batch, row: Row) -> RowInput:
        """Call once the row's predecessor has finished."""
        request = row.request
        start, tokens = request.kv[batch.lane.role].valid, request.tokens
        if request.closed:
            return RowInput()
        if batch.job is Job.PREFILL:
            first_token = batch.lane.role is Role.TARGET and row.reach == len(tokens)
            return RowInput(start, tokens[start : row.reach], int(first_token), request.sampling)
        if batch.job is Job.VERIFY:
            fed = tokens[start:] + request.proposals
            return RowInput(start, fed, len(fed), request.sampling)
        depth = self._depth_for(request)
        return RowInput(start, tokens[start:], depth, request.sampling) if depth else RowInput()

    def job_started(self, request: Request, batch: Batch, now: int) -> None:
        if batch.job is Job.DRAFT:
            request.drafted = True
            self._placement.enter(request, Role.TARGET, Job.VERIFY, now, batch)
        elif batch.job is Job.VERIFY:
            request.verifying, request.round_open, request.drafted = batch, False, False
            self._advance(request, now)

    def job_finished(
        self, row: Row, batch: Batch, given: RowInput, chosen: list[int], now: int
    ) -> Emit | None:
        request = row.request
        kv, emit = request.kv[batch.lane.role], None
        if given.tokens:
            kv.valid = row.copy.valid = given.end(batch.job)
        if batch.job is Job.DRAFT:
            request.proposals = chosen
        elif batch.job is Job.VERIFY:
            emit = self._commit(request, self._accept(request, chosen), now)
        else:
            kv.prefilling = False
            if chosen:
                request.decoding = True
                emit = self._commit(request, chosen, now)
        if not request.round_open:
            self._advance(request, now)
        return emit

    def job_retired(self, request: Request) -> None:
        request.batches -= 1
        if request.closed:
            self.admission.release_if_retired(request)

    def _advance(self, request: Request, now: int) -> None:
        """Puts the request in the pools of whatever it can do next. Safe to call at any time."""
        if request.closed or request.round_open:
            return
        # How long the request can be once the target's current job ends.
        length = len(request.tokens)
        if request.verifying or not request.decoding:
            length += len(request.proposals) + 1
        depth, draft = self._depth_for(request), request.kv[Role.DRAFT]
        draft_behind = depth > 0 and (draft.prefilling or length - draft.valid > DRAFT_CATCH_UP)

        if not request.decoding:
            self._prefill(request, Role.TARGET, now)
        elif request.verifying and (draft_behind or length >= request.max_length):
            return  # What comes next depends on the verdict.
        elif length + depth > request.reserved:
            if not self.admission.reserve(request, self._lengths(request, length + depth)):
                if not request.verifying:
                    self._starved[request] = None
                return
            request.reserved = pages_for(length + depth) * PAGE_TOKENS
        if draft_behind:
            self._prefill(request, Role.DRAFT, now)
        elif request.decoding:
            request.round_open, request.reach = True, min(length + depth, request.max_length)
            role = Role.DRAFT if depth else Role.TARGET
            self._placement.enter(request, role, STAGES[role], now, request.verifying)

    def _prefill(self, request: Request, role: Role, now: int) -> None:
        if not request.kv[role].prefilling:
            request.kv[role].prefilling = True
            self._placement.enter(request, role, Job.PREFILL, now)

    def _depth_for(self, request: Request) -> int:
        """Falls to 0 for the last token, and beyond the draft's context. It never rises."""
        room = min(request.max_length - 1, self._draft_context + 1) - len(request.tokens)
        return self._depth if room >= self._depth else max(room, 0)

    def _lengths(self, request: Request, length: int) -> dict[Role, int]:
        """The host tokens that each model needs for a request of `length`."""
        lengths = {Role.TARGET: min(length, request.max_length)}
        if self._depth_for(request):
            lengths[Role.DRAFT] = min(length, request.max_length, self._draft_context)
        return lengths

    def _accept(self, request: Request, chosen: list[int]) -> list[int]:
        """The proposals that the target chose too, and then its own next token."""
        accepted = 0
        while accepted < len(request.proposals) and request.proposals[accepted] == chosen[accepted]:
            accepted += 1
        self._counters.rounds += 1
        self._counters.proposed_tokens += len(request.proposals)
        self._counters.accepted_tokens += accepted
        valid = len(request.tokens) + accepted
        for kv in request.kv.values():
            if kv.valid > valid:
                kv.valid = valid
                for copy in kv.copies.values():
                    if copy.valid > valid:
                        copy.valid = valid
        request.proposals, request.verifying = [], None
        return chosen[: accepted + 1]

    def _commit(self, request: Request, tokens: list[int], now: int) -> Emit:
        reason = None
        if not request.stop_token_ids.isdisjoint(tokens):
            last = next(at for at, token in enumerate(tokens) if token in request.stop_token_ids)
            tokens, reason = tokens[: last + 1], "stop"
        request.tokens += tokens
        request.committed_ns = now
        self._counters.generated_tokens += len(tokens)
        if reason is None and len(request.tokens) == request.max_length:
            reason = "length"
        if reason:
            self._close(request)
        return Emit(request.id, tokens, reason)

    def _preempt(self, request: Request) -> None:
        """Its KV is computed again later. The text is the same, as it depends on the seed alone."""
        self._close(request)
        self._counters.preemptions += 1
        self._interrupted = True
        self.admission.queued[request.id] = dataclasses.replace(
            request,
            kv={role: KV() for role in Role},
            batches=0,
            reserved=0,
            drafted=False,
            proposals=[],
            verifying=None,
            decoding=False,
            round_open=False,
            closed=False,
        )
        self.admission.queued.move_to_end(request.id, last=False)

    def _close(self, request: Request) -> None:
        for role, kv in request.kv.items():
            if kv.pool is not None:
                self._placement.leave(request, role)
        self._starved.pop(request, None)
        self.admission.close(request)
