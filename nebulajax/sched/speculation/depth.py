"""How far to speculate: the depth of the next drafts, and which proposals are worth verifying.

With a fixed depth, everything is drafted and verified. With `auto` there are three decisions, each
for the most tokens a second at the costs observed:

1. The usual depth, from the load and the overall acceptance. At 0 the draft pool is skipped.
2. Where one request's draft stops: when its chance of being right so far falls below what the
   usual depth leaves.
3. Which proposals a verify job takes: the likeliest, for as long as they pay for their time.

The last two are made on the device, by the `Guidance` that is sent from here.

At depth 0 nothing would show that the draft had become useful or cheap. So now and then one request
probes: it drafts one token in each of a few rounds.
"""

import math
from collections.abc import Callable, Sequence

from nebulajax.protocol.messages import Job, Role, Workload
from nebulajax.protocol.steps import Columns, Guidance
from nebulajax.sched.cost.pace import Pools, pace_of, tokens_per_round
from nebulajax.sched.fleet import Fleet
from nebulajax.sched.interface import Settings
from nebulajax.sched.phase import Phase
from nebulajax.sched.speculation.acceptance import DraftAcceptance, LookupAcceptance
from nebulajax.sched.speculation.suffixes import References
from nebulajax.sched.state import Batch, Request, Worker

_GAIN_TO_CHANGE = 1.01
_GAIN_TO_START = 1.05  # Leaving depth 0 costs a prefill of all that the draft has missed.
_LOAD_MARGIN = 0.1  # A smaller change in the load waits for the next verdict.
_FRACTIONAL_DEPTHS = (0.25, 0.5)  # All draft one token, and only this share of them is verified.
_HIGHEST_RATE = 0.95  # For the floor, which would otherwise rise above any confidence.
_PROBE_ROUNDS = 8
_PROBE_TIME_SHARE = 0.015  # Of the time at depth 0.
_FEWEST_JOBS_BETWEEN_PROBES = 64
_MOST_JOBS_BETWEEN_PROBES = 4096
_LIKELY_SAVING = 0.2  # Of a token's time, from drafting.
_LONG_CHUNK = 512
_GUIDANCE_NS = 30_000_000  # A worker's is renewed no more often.
_ROOM_TO_GROW = 1.25  # A bucket has room for so many times the proposals of recent rounds.
_SMOOTHING = 0.25


class Speculation:
    """Makes the three decisions, and learns from every verdict."""

    def __init__(self, settings: Settings, fleet: Fleet) -> None:
        self.settings = settings
        self.fleet = fleet
        target = fleet.lanes[Role.TARGET][0]
        limits = target.limits
        self.max_depth = limits.depth  # As compiled.
        self.lookup_depth = limits.lookup_depth
        self.references = None
        if self.lookup_depth:
            keeps_outputs = target.store.shares_prefixes
            self.references = References(settings.index_tokens, keeps_outputs=keeps_outputs)

        self.depth = 0  # The usual one.
        self.depth_cap = 0  # The most that a confident request may draft.
        self.context = 0  # The mean length of the requests that were verified last.
        self.wants_probe = False

        self._is_auto = settings.auto_depth
        self._drafts = DraftAcceptance()
        self._lookups = LookupAcceptance()
        self._cost_of: dict[Role, Callable[[Workload], int]] = {}
        self._load = 0  # The active requests when the depth was last chosen.
        self._usual_proposals: float = 0  # Verified for each request. `depth` rounds it up.
        self._recent_proposals = 0.0  # For each row, with lookup's.
        self._target_idle_ns = 0.0  # Between two verify jobs.
        self._jobs_since_draft = 0
        self.fleet_changed()

    @property
    def acceptance(self) -> float:
        """The share of the draft's recent proposals that were accepted."""
        return self._drafts.rate

    def fleet_changed(self) -> None:
        """Takes in a worker's coming or going. With no draft worker the depth is 0."""
        settings = self.settings
        drafts = self.fleet.lanes[Role.DRAFT]
        targets = self.fleet.lanes[Role.TARGET]
        self._can_draft = bool(drafts and self.max_depth)
        self._load = 0  # So that the next call chooses the depth again.
        if not (self._is_auto and drafts):
            self.depth = self.max_depth if drafts else 0
            self.depth_cap = self.depth
            self._usual_proposals = 0
            self._target_idle_ns = 0
            self.wants_probe = False
        for lane in drafts + targets:
            self._cost_of.setdefault(lane.role, lane.cost.job_ns)
        self.pools = Pools(
            draft_workers=len(drafts),
            target_workers=1 if settings.shared_cores else max(len(targets), 1),
            draft_rows=drafts[0].limits.batch_rows if drafts else 0,
            target_rows=targets[0].limits.batch_rows if targets else 1,
            in_turns=settings.shared_cores or settings.policy == "cohorts",
            job_ns=self._cost_of,
        )

    def round_ns(self, requests: int) -> int:
        """How long a usual round of so many requests takes, on one worker of each pool."""
        rows = min(requests, self.pools.target_rows)
        total_ns = self._verify_ns(rows * (self.depth + 1))
        if self.depth:
            total_ns += self._draft_ns(rows, self.depth)
        return total_ns

    # Decision 1: the usual depth.

    def adapt(self, requests: int, finished: Batch | None = None) -> None:
        """Chooses the usual depth again, when the load has changed or a verify job has finished."""
        if not finished:
            self._choose_depth(requests, new_jobs=0)
            return
        self.context = finished.workload.context // len(finished.rows)
        for role, kv in finished.rows[0].request.kv.items():
            if kv.last_run:  # An unused worker's costs have never been corrected.
                self._cost_of[role] = kv.last_run.cost.job_ns
        self._choose_depth(requests, new_jobs=1)

    def adapt_to_run(self, requests: int, worker: Worker, context: int, rounds: int) -> None:
        """Chooses the usual depth again, after so many rounds of a worker's run."""
        self.context = context
        for role, lane in worker.lanes.items():
            self._cost_of[role] = lane.cost.job_ns
        self._choose_depth(requests, new_jobs=rounds)

    def depth_for(self, request: Request, room: int) -> int:
        """The most to draft in the request's next round. If a probe is due, it may become that."""
        can_probe = request.phase in (Phase.BETWEEN_ROUNDS, Phase.IN_RUN) and room >= _PROBE_ROUNDS
        if self.wants_probe and can_probe:
            self._start_probe(request)
        if not self.depth_cap:
            return min(1, room) if request.draft_state.probe_rounds else 0
        request.draft_state.probe_rounds = 0
        if request.draft_state.rest.rounds_left:
            return 0
        if self._is_auto and not self._is_worth_catching_up(request, room):
            return 0
        return min(self.depth_cap, room)

    def _choose_depth(self, requests: int, *, new_jobs: int) -> None:
        if not (self._is_auto and self._can_draft and requests):
            return
        has_load_changed = abs(requests - self._load) > _LOAD_MARGIN * self._load
        if not (new_jobs or has_load_changed):
            return
        self._load = requests

        paces = {}
        tokens_per_ns = {}
        for proposals in (0, *_FRACTIONAL_DEPTHS, *range(1, self.max_depth + 1)):
            paces[proposals] = pace_of(self.pools, requests, self.context, proposals)
            tokens = tokens_per_round(self._drafts.rate, proposals)
            tokens_per_ns[proposals] = paces[proposals].rounds_per_ns * tokens
        tokens_per_ns[self._usual_proposals] *= _GAIN_TO_CHANGE if self.depth else _GAIN_TO_START
        self._usual_proposals = max(tokens_per_ns, key=tokens_per_ns.__getitem__)
        self._target_idle_ns = paces[self._usual_proposals].idle_ns
        self.depth = math.ceil(self._usual_proposals)

        if self.depth:
            # A job lasts as long as its deepest row, so only a few rows may go far beyond the rest.
            self.depth_cap = min(self.depth + self.max_depth // requests**2, self.max_depth)
            self._jobs_since_draft = 0
        else:
            self.depth_cap = 0
            self._jobs_since_draft += new_jobs
        self.wants_probe = self._is_probe_due()

    def _is_worth_catching_up(self, request: Request, room: int) -> bool:
        """Whether the request has enough tokens left to repay the draft's prefill of the rest."""
        missed_tokens = len(request.tokens) - request.kv[Role.DRAFT].valid
        if missed_tokens <= 2 * self.max_depth or not self.fleet.draft_has_kv:
            return True
        rows = min(self._load or 1, self.pools.target_rows)
        plain_token_ns = self._verify_ns(rows) / rows
        catch_up_ns = missed_tokens * self._draft_prefill_ns(_LONG_CHUNK) / _LONG_CHUNK
        return catch_up_ns <= room * plain_token_ns * _LIKELY_SAVING

    def _is_probe_due(self) -> bool:
        if self._jobs_since_draft < _FEWEST_JOBS_BETWEEN_PROBES:
            return False
        if self._jobs_since_draft >= _MOST_JOBS_BETWEEN_PROBES:
            return True
        probe_ns = _PROBE_ROUNDS * self._draft_ns(1, 1)
        if self.fleet.draft_has_kv:
            probe_ns += self._draft_prefill_ns(self.context)
        since_draft_ns = self._jobs_since_draft * self._verify_ns(1)
        return probe_ns <= _PROBE_TIME_SHARE * since_draft_ns

    def _start_probe(self, request: Request) -> None:
        self.wants_probe = False
        self._jobs_since_draft = 0
        request.draft_state.probe_rounds = _PROBE_ROUNDS
        self._drafts.discount_history()

    # Decisions 2 and 3: where a draft stops, and which proposals to verify.

    def guide(self, worker: Worker, now: int, rows: int) -> bool:
        """Adds new guidance to the worker's next step, if that is due. Returns whether it was."""
        is_due = worker.guided_ns is None or now >= worker.guided_ns + _GUIDANCE_NS
        if not (is_due and (self._is_auto or self.lookup_depth)):
            return False
        worker.guided_ns = now
        lookup_chances = self._lookups.chances if self.lookup_depth else []
        if not self._is_auto:
            guidance = Guidance(self._drafts.calibration, lookup_chances=lookup_chances)
        else:
            rate = min(self._drafts.rate, _HIGHEST_RATE)
            guidance = Guidance(
                calibration=self._drafts.calibration,
                draft_floor=rate ** max(self.depth - 0.5, 0),
                lookup_chances=lookup_chances,
                round_ns=self._round_times(worker, rows),
                proposals_a_row=max(self._usual_proposals, _ROOM_TO_GROW * self._recent_proposals),
            )
        worker.slots.changes.guidance = guidance
        return True

    def _round_times(self, worker: Worker, rows: int) -> dict[int, float]:
        """How long a target takes from one verify job to the next, by that job's tokens."""
        lane = worker.lanes.get(Role.TARGET)
        if lane is None:
            return {}
        times = {}
        for tokens in sorted({1, *lane.cost.bends(), lane.limits.round_tokens}):
            workload = Workload(Job.VERIFY, tokens, 1, rows * self.context)
            times[tokens] = self._target_idle_ns + max(lane.cost.job_ns(workload), 1)
        return times

    # Learning from verdicts.

    def observe(self, requests: Sequence[Request], columns: Columns) -> None:
        """Learns from one round of a target, whose rows were those of `requests`."""
        rows = len(requests)
        if not rows:
            return
        proposals = sum(columns.proposed) / rows
        self._recent_proposals += _SMOOTHING * (proposals - self._recent_proposals)
        self._lookups.observe(columns.verdicts)
        drafted_rows = rows - columns.drafted.count(0)
        self._drafts.observe(columns.verdicts, drafted_rows)
        if self._is_auto and self.depth_cap:
            verdicts = zip(requests, columns.drafted, columns.draft_hits, strict=True)
            for request, drafted, hits in verdicts:
                request.draft_state.rest.observe(drafted, hits)
        if drafted_rows and not self.depth_cap:
            for request, drafted in zip(requests, columns.drafted, strict=True):
                if drafted and request.draft_state.probe_rounds:
                    request.draft_state.probe_rounds -= 1

    # The costs of jobs, without the time to read KV.

    def _verify_ns(self, tokens: int) -> int:
        return self._cost_of[Role.TARGET](Workload(Job.VERIFY, tokens, 1, 0))

    def _draft_ns(self, rows: int, depth: int) -> int:
        return self._cost_of[Role.DRAFT](Workload(Job.DRAFT, rows, depth, 0))

    def _draft_prefill_ns(self, tokens: int) -> int:
        return self._cost_of[Role.DRAFT](Workload(Job.PREFILL, tokens, 1, 0))
