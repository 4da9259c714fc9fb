"""Takes in what workers report of their runs, and steers their rounds' depth and chunks."""

from nebulajax.protocol.messages import Role, Stamps
from nebulajax.protocol.steps import Columns, Ran, Saved, Started
from nebulajax.sched.interface import Action, Counters, JobRecord, Send
from nebulajax.sched.mixing import chunk_tokens_beside
from nebulajax.sched.requests import joining
from nebulajax.sched.requests.lifecycle import Requests
from nebulajax.sched.requests.runs import Member, WorkerRun
from nebulajax.sched.results import Results, learn_costs, predicted_ns
from nebulajax.sched.speculation.depth import Speculation
from nebulajax.sched.state import SUSPECT_CRASHES

# A run's depth is reviewed after so many rounds or so much time, whichever comes first.
_REVIEW_ROUNDS = 8
_REVIEW_NS = 40_000_000
_COST_UPDATE_NS = 10_000_000


class RunReports:
    def __init__(self, requests: Requests, speculation: Speculation, counters: Counters) -> None:
        self._requests = requests
        self._runs = requests.runs
        self._speculation = speculation
        self._counters = counters
        self._results = Results(requests, speculation, counters)

    def on_report(
        self, now: int, report: Started | Ran | Saved, *, records_jobs: bool
    ) -> list[Action]:
        """A report of a run that has ended, or one that has come before, is dropped."""
        run = self._runs.by_id.get(report.step)
        if run is None or report.number <= run.last_report:
            return []
        run.last_report = report.number
        if isinstance(report, Ran):
            actions = self._on_ran(now, run, report)
            return actions + self._records(run, report) if records_jobs else actions
        if isinstance(report, Saved):
            self._on_saved(now, run, report)
        else:
            self._on_started(run, report)
        return []

    def sends(self, now: int) -> list[Send]:
        """Lets the requests that wait join, and sends each run its changes."""
        for member in self._requests.join_runs():
            self._set_depth(member)
            self._speculation.guide(member.run.worker, now, len(member.run.members))
        for run in self._runs.changed:
            if run.depth_cap != self._speculation.depth_cap:  # The load has changed.
                self._set_depths(run)
        return self._runs.sends()

    def _on_started(self, run: WorkerRun, report: Started) -> None:
        self._counters.h2d_bytes += report.restored.nbytes
        run.restored_bytes += report.restored.nbytes
        if report.alone is not None and not run.members[report.alone].is_leaving:
            run.alone = run.members[report.alone]

    def _on_ran(self, now: int, run: WorkerRun, report: Ran) -> list[Action]:
        columns = report.columns
        for scores in columns.prompt_scores:
            run.members[scores.slot].request.note_prompt_scores(scores.start, scores.scored)
        members = [run.members[slot] for slot in columns.slots]
        emits = self._results.commit(now, [member.request for member in members], columns)
        if run.suspects:
            _clear_suspicion(run, members, columns)
        for member, tokens in zip(members, columns.tokens, strict=True):
            if len(member.request.tokens) >= member.next_page_check_length and tokens:
                member.request.is_prefilling_in_run = False
                self._runs.extend_pages(member, self._requests.lengths)
        if self._speculation.references:
            for member in members:
                if not member.is_leaving and joining.refer(run.worker, member.slot):
                    self._runs.changed[run] = None

        elapsed_ns = report.finished_ns - report.started_ns
        self._counters.count_prefill(report)
        run.worker.busy_ns += elapsed_ns
        run.ns_since_cost_update += elapsed_ns
        if run.ns_since_cost_update >= _COST_UPDATE_NS:
            run.ns_since_cost_update = 0
            learn_costs(run.worker, report)
        run.ns_since_review += elapsed_ns
        run.rounds_since_review += 1
        is_due = run.rounds_since_review >= _REVIEW_ROUNDS or run.ns_since_review >= _REVIEW_NS
        if is_due and members:
            self._review(now, run, report)
        return [*emits]

    def _review(self, now: int, run: WorkerRun, report: Ran) -> None:
        """Chooses the depths, the guidance and the chunks' sizes again."""
        speculation = self._speculation
        worker = run.worker
        rows = len(report.columns.slots)
        context = report.jobs[-1].workload.context // rows
        speculation.adapt_to_run(self._requests.active, worker, context, run.rounds_since_review)
        run.rounds_since_review = 0
        run.ns_since_review = 0
        self._set_depths(run)
        if speculation.guide(worker, now, rows):
            self._runs.changed[run] = None

        verify_tokens = rows + sum(report.columns.proposed)
        round_ns = speculation.round_ns(rows)
        has_streams = any(member.request.origin.is_streamed for member in run.members.values())
        sizes = {
            role: chunk_tokens_beside(lane, round_ns, verify_tokens if role is Role.TARGET else 0)
            if has_streams
            else lane.limits.prefill_tokens
            for role, lane in worker.lanes.items()
        }
        if sizes != run.chunk_tokens:
            run.chunk_tokens = sizes
            worker.slots.changes.chunk_tokens = sizes
            self._runs.changed[run] = None

    def _set_depths(self, run: WorkerRun) -> None:
        run.depth_cap = self._speculation.depth_cap
        if Role.DRAFT in run.worker.lanes:
            for member in run.members.values():
                self._set_depth(member)

    def _set_depth(self, member: Member) -> None:
        can_draft = Role.DRAFT in member.lanes or not self._speculation.fleet.draft_has_kv
        if member.is_leaving or not can_draft:
            return
        depth = self._speculation.depth_cap
        # One that drafts goes on. Any other may have too little left to repay its catching up.
        if not (depth and member.depth) or member.request.draft_state.rest.rounds_left:
            depth = self._requests.depth_for(member.request)
        if depth != member.depth:
            member.depth = depth
            member.run.worker.slots.changes.depths[member.slot.number] = depth
            self._runs.changed[member.run] = None

    def _on_saved(self, now: int, run: WorkerRun, report: Saved) -> None:
        self._counters.d2h_bytes += report.written.nbytes
        run.written_bytes += report.written.nbytes
        for order in report.snapshots:
            member = run.members[order.slot]
            snapshots = member.lanes[order.role].store.snapshots
            snapshot = member.saves.pop((order.role, order.index))
            snapshots.publish(snapshot)
            snapshots.release(snapshot)
        for saved in report.slots:
            member = run.members[saved.slot]
            request = member.request
            for role, lane in member.lanes.items():
                kv = request.kv[role]
                # Tokens that came after it was masked were dropped.
                kv.valid = min(saved.valid[role], len(request.tokens) - 1)
                kv.copies[lane].valid = kv.valid
                kv.version = 0
            self._runs.note_saved(member)
            if saved.has_left:
                self._runs.free(member)
                self._requests.left_run(request, now)

    def _records(self, run: WorkerRun, report: Ran) -> list[Action]:
        """A record for each of a round's jobs, which share its time as they were predicted to."""
        predictions = predicted_ns(run.worker, report)
        total_ns = sum(predictions)
        start_ns = report.started_ns
        records: list[Action] = []
        for job, job_ns in zip(report.jobs, predictions, strict=True):
            end_ns = start_ns + (report.finished_ns - report.started_ns) * job_ns // total_ns
            device_ns = report.device_ns * job_ns // total_ns
            record = JobRecord(
                worker=run.worker.index,
                role=job.role,
                rows=job.rows,
                workload=job.workload,
                stamps=Stamps(start_ns, start_ns, start_ns, start_ns, end_ns, end_ns, device_ns),
                restored_bytes=run.restored_bytes,
                written_bytes=run.written_bytes,
            )
            records.append(record)
            start_ns = end_ns
            run.restored_bytes = 0
            run.written_bytes = 0
        return records


def _clear_suspicion(run: WorkerRun, members: list[Member], columns: Columns) -> None:
    """A request that gets through one model's job has not been what killed that model's workers."""
    for member, tokens, drafted in zip(members, columns.tokens, columns.drafted, strict=True):
        if member not in run.suspects or not tokens:
            continue
        kv = member.request.kv
        kv[Role.TARGET].crash_count = 0
        if drafted:
            kv[Role.DRAFT].crash_count = 0
        if run.alone is member:
            run.alone = None
        if not 0 < kv[Role.DRAFT].crash_count < SUSPECT_CRASHES:
            run.suspects.remove(member)
