"""Takes in what workers report of a batch: proposals, verdicts and chunks of prefill."""

from nebulajax.protocol.messages import Finished, Job, Role
from nebulajax.sched.interface import Counters, Emit
from nebulajax.sched.phase import Phase
from nebulajax.sched.requests.lifecycle import Requests
from nebulajax.sched.speculation.acceptance import common_prefix_length
from nebulajax.sched.speculation.depth import Speculation
from nebulajax.sched.state import Batch, Request


class Results:
    def __init__(self, requests: Requests, speculation: Speculation, counters: Counters) -> None:
        self._requests = requests
        self._speculation = speculation
        self._counters = counters

    def on_report(self, now: int, batch: Batch, report: Finished) -> list[Emit]:
        failed = [(batch.rows[at].request, error) for at, error in report.failures.items()]
        emits = [self._requests.fail(each, error) for each, error in failed if not each.is_masked]
        if batch.job is Job.DRAFT:
            self._drafted(batch, report)
        elif batch.job is Job.VERIFY:
            emits += self._verified(now, batch, report)
            self._speculation.adapt(self._requests.active, batch)
        for index in range(len(batch.decoding), len(batch.rows)):
            if not batch.rows[index].request.is_masked:
                emits += self._prefilled(now, batch, report, index)
        return emits

    def _drafted(self, batch: Batch, report: Finished) -> None:
        role = Role.DRAFT
        for index, row in enumerate(batch.rows):
            if (request := row.request).is_masked:
                continue
            given = batch.inputs[index]
            draft = report.tokens[index]
            request.draft_state.draft = draft
            request.draft_state.confidences = report.confidences[index]
            if given.tokens:
                request.kv[role].valid = row.copy.valid = given.end(batch.job)

    def _verified(self, now: int, batch: Batch, report: Finished) -> list[Emit]:
        """Commits the proposals that the target chose too, and then its own next token."""
        requests = self._requests
        emits = []
        proposed = []
        accepted = []
        draft = Role.DRAFT
        target = Role.TARGET
        between_rounds = Phase.BETWEEN_ROUNDS
        learns = self._speculation.tracks_each_request
        for index, row in enumerate(batch.decoding):
            if (request := row.request).is_masked:
                continue
            draft_state = request.draft_state
            chosen = report.tokens[index]
            request.verifying = None
            if chosen:
                # It may not have judged them all.
                kept = common_prefix_length(draft_state.proposals, chosen[:-1])
                proposed.append(len(draft_state.proposals))
                accepted.append(kept)
                request.kv[target].valid = row.copy.valid = len(request.tokens) + kept
                request.kv[draft].roll_back(row.copy.valid)
                del chosen[kept + 1 :]
                if learns:
                    self._speculation.observe(draft_state, chosen)
                emits.append(requests.commit(request, chosen, report.scored.get(index), now))
            else:
                _postpone(request)
            draft_state.end_round()
            if request.phase is between_rounds:
                requests.advance(request, now)
        self._counters.count_rounds(proposed, accepted)
        if not learns:
            self._speculation.observe_many(proposed, accepted)
        return emits

    def _prefilled(self, now: int, batch: Batch, report: Finished, index: int) -> list[Emit]:
        row = batch.rows[index]
        given = batch.inputs[index]
        chosen = report.tokens[index]
        request = row.request
        scored = report.scored.get(index, [])
        emits = []
        kv = request.kv[batch.lane.role]
        kv.prefilling = False
        if given.tokens:
            kv.valid = row.copy.valid = given.end(Job.PREFILL)
        request.prompt_scored += scored[: len(given.followers)]
        if chosen:
            emits.append(self._requests.begin(request, chosen, scored[len(given.followers) :], now))
        elif given.samples:
            _postpone(request)
        self._requests.advance(request, now)
        return emits


def _postpone(request: Request) -> None:
    """The target could not choose yet, as the grammar is still compiling. It asks again."""
    for kv in request.kv.values():
        kv.roll_back(len(request.tokens) - 1)
        kv.version = 0  # The last batch may have written none of what is left.
