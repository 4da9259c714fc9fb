"""A request's life: which job it needs next, what each result commits, and every change of phase.

Each stage enters its waitlist as soon as its predecessor starts, so it can be planned ahead (F.1).
"""

import itertools
from collections.abc import Iterator

import msgspec

from nebulajax.kv.pages import PAGE_TOKENS, pages_for
from nebulajax.protocol import messages
from nebulajax.protocol.messages import STAGES, Finished, Job, Role, RowInput, Scored
from nebulajax.sched.admission import Admission
from nebulajax.sched.interface import Counters, Emit, Submit
from nebulajax.sched.phase import Phase
from nebulajax.sched.seating import Seating
from nebulajax.sched.speculation import Speculation
from nebulajax.sched.state import SUSPECT_STRIKES, Batch, Receipt, Request, Row

_NOT_FINITE_ERROR = "The model's logits are not finite; check its weights, or try dtype=float32."


class Requests:
    def __init__(
        self, admission: Admission, seating: Seating, speculation: Speculation, counters: Counters
    ) -> None:
        self.seating = seating
        self._admission, self._residency, self._counters = admission, admission.residency, counters
        self._speculation, self._shared_cores = speculation, speculation.settings.shared_cores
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
                self._advance(request, now)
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

    def inputs_for(self, batch: Batch) -> list[RowInput]:
        """Call once the rows' predecessors have finished."""
        if batch.job is Job.VERIFY:
            self._speculation.propose(batch)
        inputs = [self._input_for(batch, row) for row in batch.rows]
        return [
            _with_extras(given, row.request, batch) if given.sampling.extras else given
            for row, given in zip(batch.rows, inputs, strict=True)
        ]

    def _input_for(self, batch: Batch, row: Row) -> RowInput:
        request = row.request
        start, tokens = request.kv[batch.lane.role].valid, request.tokens
        if request.is_masked:
            return RowInput()
        if batch.job is Job.PREFILL:
            first_token = batch.lane.role is Role.TARGET and row.reach == len(tokens)
            return RowInput(start, tokens[start : row.reach], int(first_token), request.sampling)
        if batch.job is Job.VERIFY:
            if request.guess.proposals is not request.guess.draft:
                kept = _agreement(request.guess.draft, request.guess.proposals)
                request.kv[Role.DRAFT].roll_back(len(tokens) + kept)
            fed = tokens[start:] + request.guess.proposals
            return RowInput(start, fed, len(fed), request.sampling)
        if not (depth := min(request.depth, self._draft_room(request))):
            return RowInput()
        floor = self._speculation.floor_for(request)
        return RowInput(start, tokens[start:], depth, request.sampling, floor)

    def job_started(self, request: Request, batch: Batch, now: int) -> None:
        if batch.job is Job.DRAFT:
            request.enter(Phase.DRAFTED)
            self._residency.enter(request, Role.TARGET, Job.VERIFY, now, batch)
        elif batch.job is Job.VERIFY:
            request.enter(Phase.BETWEEN_ROUNDS)
            request.verifying = batch
            self._advance(request, now)

    def job_finished(self, batch: Batch, report: Finished, now: int) -> list[Emit]:
        emits, role = [], batch.lane.role
        results = zip(batch.rows, batch.inputs, report.tokens, strict=True)
        for index, (row, given, chosen) in enumerate(results):
            if (request := row.request).is_masked:
                continue
            if given.tokens and index not in report.failures:
                request.kv[role].valid = row.copy.valid = given.end(batch.job)
            scored = report.scored.get(index, [])
            if index in report.failures:
                emits.append(self.fail(request, report.failures[index]))
            elif batch.job is Job.DRAFT:
                request.guess.draft, request.guess.confidences = chosen, report.confidences[index]
            elif given.samples and not chosen:
                self._postpone(request, batch, scored)
            elif batch.job is Job.VERIFY:
                emits.append(self.commit(request, self._accept(request, chosen), scored, now))
            else:
                request.kv[role].prefilling = False
                request.prompt_scored += scored[: len(given.followers)]
                if chosen:
                    request.enter(Phase.BETWEEN_ROUNDS)
                    emits.append(self.commit(request, chosen, scored[len(given.followers) :], now))
            self._advance(request, now)
        if batch.job is Job.VERIFY:
            self._speculation.adapt(len(self._admission.active), batch)
        return emits

    def job_retired(self, batch: Batch, now: int) -> None:
        for row in batch.rows:
            request = row.request
            request.batches -= 1
            if request.is_masked:
                self._admission.release_if_retired(request)
            elif batch.job is Job.PREFILL:
                length = min(row.reach, request.kv[batch.lane.role].valid)  # If it was postponed.
                self._admission.publish(request, batch.lane.role, length)
            else:
                request.kv[batch.lane.role].strikes = 0
                self._admission.leading.discard(request.id)
            if request.awaits_seat and not request.batches:
                self._advance(request, now)

    def left_seat(self, request: Request, now: int) -> None:
        request.reserved = 0
        if request.is_masked:
            self._admission.release_if_retired(request)
        else:
            is_read = request.kv[Role.TARGET].valid == len(request.tokens) - 1
            request.enter(Phase.BETWEEN_ROUNDS if is_read else Phase.PREFILLING)
            self._advance(request, now)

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
        target, length = request.kv[Role.TARGET], len(request.tokens)
        if not (target.store and self._admission.reserve(request, self.lengths(request, length))):
            return self._preempt(request)
        request.enter(request.starts_in if target.valid == length - 1 else Phase.PREFILLING)
        del request.prompt_scored[target.valid :]
        request.guess.end_round()
        request.verifying, request.reserved, request.resumed_ns = None, 0, now
        return self._advance(request, now)

    def _mask(self, request: Request, phase: Phase) -> None:
        self.seating.vacate(request, goes_on=phase is Phase.SUSPENDED)
        request.enter(phase)
        for role, kv in request.kv.items():
            if kv.waitlist is not None:
                self._residency.leave(request, role)
        self._starved.pop(request, None)

    def _advance(self, request: Request, now: int) -> None:
        """Puts the request on the waitlists of whatever it can do next. Safe at any time."""
        if (phase := request.phase) > Phase.BETWEEN_ROUNDS:
            return
        is_prefilling = phase is Phase.PREFILLING
        # How long the request can be once the target's current job ends.
        length = len(request.tokens)
        if request.verifying or is_prefilling:
            length += len(request.guess.proposals) + 1
        depth, request.awaits_seat = self.depth_for(request), False
        draft = request.kv[Role.DRAFT]
        draft_behind = depth > 0 and (
            draft.prefilling or length - draft.valid > messages.DRAFT_CATCH_UP
        )
        if not depth and draft.waitlist is not None:
            self._residency.leave(request, Role.DRAFT)
            draft.prefilling = False
        is_in_a_job = draft.prefilling or request.kv[Role.TARGET].prefilling
        if not is_in_a_job and self._seat(request, drafts=depth > 0):
            return
        reach = length + max(depth, self._speculation.lookup_depth)

        if is_prefilling:
            self._prefill(request, Role.TARGET, now)
            if self._shared_cores:
                return  # The draft's prefill would delay the first token.
        elif request.verifying and (draft_behind or length >= request.max_length):
            return  # What comes next depends on the verdict.
        elif reach > request.reserved:
            if not self._admission.reserve(request, self.lengths(request, reach)):
                if not request.verifying:
                    self._starved[request] = None
                return
            request.reserved = pages_for(reach) * PAGE_TOKENS
        if draft_behind:
            self._prefill(request, Role.DRAFT, now)
        elif not is_prefilling:
            request.enter(Phase.ROUND_OPEN)
            request.depth, request.reach = depth, min(reach, request.max_length)
            role = Role.DRAFT if depth else Role.TARGET
            self._residency.enter(request, role, STAGES[role], now, request.verifying)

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
            self._residency.enter(request, role, Job.PREFILL, now)

    def _draft_room(self, request: Request) -> int:
        """0 for the last token, beyond the draft's context, and if it seems to kill drafts."""
        if request.kv[Role.DRAFT].strikes >= SUSPECT_STRIKES:
            return 0
        return max(min(request.max_length - 1, self.draft_context + 1) - len(request.tokens), 0)

    def lengths(self, request: Request, length: int) -> dict[Role, int]:
        """The host tokens that each model needs for a request of `length`."""
        lengths = {Role.TARGET: min(length, request.max_length)}
        if self.draft_context and self._draft_room(request):
            lengths[Role.DRAFT] = min(length, request.max_length, self.draft_context)
        return lengths

    def _postpone(self, request: Request, batch: Batch, scored: list[Scored]) -> None:
        """The target could not choose yet, as the grammar is still compiling. It asks again."""
        if batch.job is Job.PREFILL:
            request.kv[Role.TARGET].prefilling = False
            request.prompt_scored += scored
        for kv in request.kv.values():
            kv.roll_back(len(request.tokens) - 1)
            kv.version = 0  # The last batch may have written none of what is left.
        request.guess.end_round()
        request.verifying = None

    def _accept(self, request: Request, chosen: list[int]) -> list[int]:
        """The proposals that the target chose too, and then its own next token."""
        proposals = request.guess.proposals
        accepted = _agreement(proposals, chosen[:-1])  # It may not have judged them all.
        self._counters.rounds += 1
        self._counters.proposed_tokens += len(proposals)
        self._counters.accepted_tokens += accepted
        for place in range(len(proposals)):
            self._counters.proposed_by_position[place] += 1
            self._counters.accepted_by_position[place] += place < accepted
        for kv in request.kv.values():
            kv.roll_back(len(request.tokens) + accepted)
        committed = chosen[: accepted + 1]
        self._speculation.observe(request.guess, committed)
        request.guess.end_round()
        request.verifying = None
        return committed

    def commit(self, request: Request, tokens: list[int], scored: list[Scored], now: int) -> Emit:
        reason = None
        if not request.stop_token_ids.isdisjoint(tokens):
            last = next(at for at, token in enumerate(tokens) if token in request.stop_token_ids)
            tokens, reason = tokens[: last + 1], "stop"
        elif tokens[-1] == messages.NOT_FINITE:
            tokens, reason = tokens[:-1], "error"
        request.tokens += tokens
        request.committed_ns = now
        self._counters.generated_tokens += len(tokens)
        if reason is None and len(request.tokens) == request.max_length:
            reason = "length"
        if reason:
            self._close(request)
        prompt_scored, request.prompt_scored = request.prompt_scored, []
        facts = (request.receipt.cached_tokens or 0, request.receipt.queued_ns)
        error = _NOT_FINITE_ERROR if reason == "error" else None
        return Emit(request.id, tokens, reason, *facts, scored[: len(tokens)], prompt_scored, error)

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
            heir.kv[role].strikes = kv.strikes
        self._admission.enqueue(heir, is_heir=True)

    def _close(self, request: Request) -> None:
        self._mask(request, Phase.CLOSED)
        self._admission.close(request)


def _with_extras(given: RowInput, request: Request, batch: Batch) -> RowInput:
    """Adds the request's own tokens, where its options need them."""
    extras, start = given.sampling.extras, given.start
    assert extras is not None
    is_target = batch.lane.role is Role.TARGET
    needs_history = given.samples and (extras.has_penalty or (extras.grammar and is_target))
    scores_prompt = is_target and request.scores_prompt
    if not is_target:  # A draft runs unmasked.
        extras = msgspec.structs.replace(extras, grammar="")
    return msgspec.structs.replace(
        given,
        sampling=msgspec.structs.replace(given.sampling, extras=extras),
        history=request.tokens[:start] if needs_history else [],
        followers=request.tokens[start + 1 : start + 1 + len(given.tokens)]
        if scores_prompt
        else [],
    )


def _agreement(some: list[int], others: list[int]) -> int:
    """How many tokens both begin with."""
    for count, (one, other) in enumerate(zip(some, others, strict=False)):
        if one != other:
            return count
    return min(len(some), len(others))
