"""Takes in what workers report of their seated requests, and steers the depth of their rounds."""

import math
from collections.abc import Mapping

from nebulajax.protocol.messages import Job, Role, Stamps
from nebulajax.protocol.seats import Columns, Flushed, Ran, SeatReport
from nebulajax.sched.cost.profile import Workload
from nebulajax.sched.interface import Action, Counters, Emit, JobRecord, Send
from nebulajax.sched.mixing import ADDED_ROUNDS, largest_chunk
from nebulajax.sched.requests.lifecycle import Requests
from nebulajax.sched.requests.seating import Seat, SeatRun
from nebulajax.sched.speculation.depth import Speculation

_REVIEW_ROUNDS = 8
_LEARN_EVERY_NS = 10_000_000
_FLOOR_MARGIN = 0.05


def round_jobs(
    proposed: list[int], context: int, prefilled: Mapping[Role, int]
) -> list[tuple[Role, int, Workload]]:
    """What a round is made of, each with its rows."""
    rows = len(proposed)
    jobs = []
    if tokens := prefilled.get(Role.DRAFT):
        jobs.append((Role.DRAFT, 0, Workload(Job.PREFILL, tokens, 1, 0)))
    if drafted := rows - proposed.count(0):
        draft = Workload(Job.DRAFT, drafted, max(proposed), context * drafted // rows)
        jobs.append((Role.DRAFT, drafted, draft))
    if tokens := rows + sum(proposed) + prefilled.get(Role.TARGET, 0):
        job = Job.VERIFY if rows else Job.PREFILL
        jobs.append((Role.TARGET, rows, Workload(job, tokens, 1, context)))
    return jobs


class Runs:
    def __init__(self, requests: Requests, speculation: Speculation, counters: Counters) -> None:
        self._requests = requests
        self._seating = requests.seating
        self._speculation = speculation
        self._counters = counters
        self.records_all = False  # Else only the rounds that the costs learn from.

    def on_report(self, now: int, report: SeatReport) -> list[Action]:
        if not (run := self._seating.runs.get(report.run)) or report.number <= run.last_report:
            return []
        run.last_report = report.number
        if isinstance(report, Flushed):
            self._flushed(now, run, report)
            return []
        emits = self._commit(now, run, report.columns)
        self._counters.count_rounds(report.columns.proposed, report.columns.accepted)
        self._speculation.observe_many(report.columns.proposed, report.columns.accepted)
        run.worker.busy_ns += report.finished_ns - report.started_ns
        run.ns_since_cost_update += report.finished_ns - report.started_ns
        should_update_costs = run.ns_since_cost_update >= _LEARN_EVERY_NS
        records = (
            self._record(run, report, should_update_costs=should_update_costs)
            if should_update_costs or self.records_all
            else []
        )
        if should_update_costs:
            run.ns_since_cost_update = 0
        run.rounds += 1
        if run.probe_rounds:
            run.probe_rounds -= 1
            self._steer(run)
        if run.rounds % _REVIEW_ROUNDS == 0:
            self._review(run, report)
        return [*emits, *records]

    def sends(self) -> list[Send]:
        """One message for each worker with any change."""
        runs = [run for run in self._seating.changed if run.number in self._seating.runs]
        for run in runs:
            self._steer(run)
        self._seating.changed.clear()
        return list(map(self._seating.send, runs))

    def _commit(self, now: int, run: SeatRun, columns: Columns) -> list[Emit]:
        seats = run.seats
        ended = set(columns.ended)
        emits = []
        generated = 0
        for number, tokens in zip(columns.seats, columns.tokens, strict=True):
            seat = seats[number]
            if (request := seat.request).is_masked:
                continue
            if number in ended:
                emits.append(self._requests.commit(request, tokens, [], now))
                continue
            request.tokens += tokens
            generated += len(tokens)
            receipt = request.receipt
            emits.append(
                Emit(request.id, tokens, None, receipt.cached_tokens or 0, receipt.queued_ns)
            )
            if len(request.tokens) >= seat.next_page_check_length:
                self._extend_pages(seat)
        self._counters.generated_tokens += generated
        return emits

    def _extend_pages(self, seat: Seat) -> None:
        request = seat.request
        seat.next_page_check_length = seat.grant_at
        request.prefills_seated = False
        if len(request.tokens) >= seat.grant_at:
            most = self._requests.lengths(request, request.max_length)
            if not self._seating.grant(seat, most) and len(request.tokens) >= seat.ceiling:
                self._seating.vacate(request)  # To wait for pages as any request does.

    def _record(self, run: SeatRun, report: Ran, *, should_update_costs: bool) -> list[JobRecord]:
        """A round is one program, so only its whole time is known.

        Each job takes the surprise in proportion to its share. The shares vary with the depth, so
        over many rounds the models' costs come apart.
        """
        lanes = run.worker.lanes
        jobs = round_jobs(report.columns.proposed, report.context, report.prefilled)
        predicted = [lanes[role].cost.job_ns(workload) + 1 for role, _, workload in jobs]
        elapsed_ns = report.finished_ns - report.started_ns
        at_ns = report.started_ns
        records = []
        surprise = (elapsed_ns + 1) / sum(predicted)
        for (role, rows, workload), own in zip(jobs, predicted, strict=True):
            own_ns, device_ns = (
                ns * own // sum(predicted) for ns in (elapsed_ns, report.device_ns)
            )
            if should_update_costs:
                weight = own * sum(predicted) / sum(each * each for each in predicted)
                lanes[role].cost.observe(workload, round(own * surprise**weight))
            stamps = Stamps(at_ns, at_ns, at_ns, at_ns, at_ns + own_ns, at_ns + own_ns, device_ns)
            records.append(
                JobRecord(run.worker.index, role, rows, workload, stamps, 0, run.written_bytes)
            )
            at_ns = at_ns + own_ns
            run.written_bytes = 0
        return records

    def _review(self, run: SeatRun, report: Ran) -> None:
        """A request leaves its seat for a moment if its draft is to catch up."""
        speculation = self._speculation
        context = report.context // max(len(report.columns.seats), 1)
        speculation.adapt_to_rounds(self._requests.active, run.worker, context, _REVIEW_ROUNDS)
        run.worth_verifying = speculation.worth_verifying(len(report.columns.seats))
        self._steer(run)
        self._size_chunks(run, report)
        if Role.DRAFT not in run.worker.lanes or not (
            speculation.depth_cap or speculation.wants_probe
        ):
            return
        for seat in run.seats.values():
            if not (seat.is_drafted or seat.is_leaving) and self._requests.depth_for(seat.request):
                self._seating.vacate(seat.request)
                if not speculation.depth_cap:
                    return

    def _size_chunks(self, run: SeatRun, report: Ran) -> None:
        """The largest that keeps a round like this one within bounds."""
        lanes = run.worker.lanes
        proposed = report.columns.proposed

        def round_ns(chunk: int) -> int:
            prefilled = dict.fromkeys(lanes if run.depth else [Role.TARGET], chunk)
            jobs = round_jobs(proposed, report.context, prefilled)
            return sum(lanes[role].cost.job_ns(workload) for role, _, workload in jobs)

        if not proposed:
            return
        longest_ns = (1 + sum(ADDED_ROUNDS.values())) * round_ns(0)
        size = largest_chunk(run.target.limits.prefill_tokens, lambda n: round_ns(n) <= longest_ns)
        if size != run.chunk_tokens:
            run.chunk_tokens = size
            self._seating.changed[run] = None

    def _steer(self, run: SeatRun) -> None:
        depth = self._speculation.depth_cap or min(run.probe_rounds, 1)
        floors = self._speculation.floor, 0.0 if run.probe_rounds else run.worth_verifying
        if depth != run.depth or math.dist(floors, run.floors) > _FLOOR_MARGIN:
            run.depth = depth
            run.floors = floors
            self._seating.changed[run] = None
            for seat in () if depth else run.seats.values():
                seat.is_drafted = False

    def _flushed(self, now: int, run: SeatRun, report: Flushed) -> None:
        self._counters.d2h_bytes += report.written.nbytes
        run.written_bytes += report.written.nbytes
        for saved in report.saved:
            seat = run.seats[saved.seat]
            request = seat.request
            for role, lane in seat.lanes.items():
                kv = request.kv[role]
                # Tokens that came after it was masked were dropped.
                kv.valid = kv.copies[lane].valid = min(saved.valid[role], len(request.tokens) - 1)
                kv.version = 0
            self._seating.note_saved(seat)
            if saved.has_left:
                self._seating.free(seat)
                self._requests.left_seat(request, now)
