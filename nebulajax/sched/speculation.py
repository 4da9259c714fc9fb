"""How far to speculate: the depth of the next drafts, and which proposals are worth verifying.

With a fixed depth, everything is drafted and verified. With `auto` there are three decisions, each
for the most tokens a second at the costs observed:

1. The usual depth, from the load and the overall acceptance. At 0 the draft pool is skipped.
2. Where one request's draft stops: when its chance of being right so far falls below what the
   usual depth leaves.
3. Which proposals a verify job takes: the likeliest, for as long as they pay for their time.
"""

import itertools
import math
import operator
from collections.abc import Callable

from nebulajax.models.drafters.lookup import as_text, look_up
from nebulajax.protocol.messages import Job, Role
from nebulajax.sched.acceptance import DraftAcceptance, Guess, LookupAcceptance
from nebulajax.sched.fleet import Fleet
from nebulajax.sched.interface import Settings
from nebulajax.sched.pace import Pools, pace_of, tokens_per_round
from nebulajax.sched.phase import Phase
from nebulajax.sched.profile import Workload
from nebulajax.sched.state import Batch, Request, Row, Worker

_GAIN_TO_CHANGE = 1.01
_GAIN_TO_START = 1.05  # Leaving depth 0 costs a prefill of all that the draft has missed.
_LOAD_MARGIN = 0.1  # A smaller change in the load waits for the next verdict.
_FRACTIONS = (0.25, 0.5)  # All draft one token, and only this share of them is verified.
_HIGHEST_RATE = 0.95  # For the floor, which would otherwise rise above any confidence.
_SCOUT_ROUNDS = 8
_SCOUT_SHARE = 0.015  # Of the time at depth 0.
_LEAST_SCOUT_GAP, _MOST_SCOUT_GAP = 64, 4096  # Verify jobs.
_LIKELY_SAVING = 0.2  # Of a token's time, from drafting.
_LONG_CHUNK = 512
_TRIM_STEPS = 16
_UNKNOWN = Guess()


class Speculation:
    def __init__(self, settings: Settings, fleet: Fleet) -> None:
        self.settings = settings
        self.fleet = fleet
        self._is_auto = settings.auto_depth
        self.most = fleet.lanes[Role.TARGET][0].limits.depth
        self.lookup_depth = self.most if settings.lookup else 0
        self.learns_from_each = self._is_auto or settings.lookup  # Else totals will do.
        self.depth = self.cap = 0
        self._drafts = DraftAcceptance()
        self._lookups = LookupAcceptance()
        self._requests = 0
        self.context = 0
        self._idle_ns = 0.0
        self._proposals: float = 0  # Verified, in a usual round.
        self._plain_jobs = 0
        self.wants_scout = False
        self._job_ns: dict[Role, Callable[[Workload], int]] = {}
        self.fleet_changed()

    @property
    def acceptance(self) -> float:
        return self._drafts.rate

    def fleet_changed(self) -> None:
        settings = self.settings
        (drafts, targets) = self.fleet.lanes.values()
        self._deepest = self.most if drafts else 0
        self._requests = 0
        if not (self._is_auto and drafts):
            self.depth = self.cap = self._deepest
            self._proposals = 0
            self._idle_ns = 0
            self.wants_scout = False
        for lane in drafts + targets:
            self._job_ns.setdefault(lane.role, lane.cost.job_ns)
        self.pools = Pools(
            draft_workers=len(drafts),
            target_workers=1 if settings.shared_cores else max(len(targets), 1),
            draft_rows=drafts[0].limits.batch_rows if drafts else 0,
            target_rows=targets[0].limits.batch_rows if targets else 1,
            in_turns=settings.shared_cores or settings.policy == "cohorts",
            job_ns=self._job_ns,
        )

    def adapt(self, requests: int, finished: Batch | None = None) -> None:
        """Decision 1. Call it when the load changes, and when a verify job has finished."""
        if finished:
            self.context = finished.workload.context // len(finished.rows)
            for role, kv in finished.rows[0].request.kv.items():
                if kv.last_run:  # An unused worker's costs have never been corrected.
                    self._job_ns[role] = kv.last_run.cost.job_ns
        self._choose(requests, jobs=int(bool(finished)))

    def adapt_to_rounds(self, requests: int, worker: Worker, context: int, rounds: int) -> None:
        """The same, after so many rounds of a worker's seated requests."""
        self.context = context
        for role, lane in worker.lanes.items():
            self._job_ns[role] = lane.cost.job_ns
        self._choose(requests, jobs=rounds)

    def _choose(self, requests: int, *, jobs: int) -> None:
        is_news = jobs or abs(requests - self._requests) > _LOAD_MARGIN * self._requests
        if not (self._is_auto and self._deepest and requests and is_news):
            return
        self._requests = requests
        choices = [0, *_FRACTIONS, *range(1, self.most + 1)]
        paces = {each: pace_of(self.pools, requests, self.context, each) for each in choices}
        rate = self._drafts.rate
        rates = {n: pace.rounds_per_ns * tokens_per_round(rate, n) for n, pace in paces.items()}
        rates[self._proposals] *= _GAIN_TO_CHANGE if self.depth else _GAIN_TO_START
        self._proposals = max(rates, key=rates.__getitem__)
        self.depth = math.ceil(self._proposals)
        self._idle_ns = paces[self._proposals].idle_ns
        # A job lasts as long as its deepest row, so only a few rows may go far beyond the usual.
        self.cap = self.depth and min(self.depth + self.most // requests**2, self.most)
        self._plain_jobs = 0 if self.depth else self._plain_jobs + jobs
        self.wants_scout = self._is_scout_due()

    def round_ns(self, requests: int) -> int:
        """A usual round of so many, on one worker of each pool."""
        rows = min(requests, self.pools.target_rows)
        job_ns = self._job_ns
        verify_ns = job_ns[Role.TARGET](Workload(Job.VERIFY, rows * (self.depth + 1), 1, 0))
        return verify_ns + (
            self.depth and job_ns[Role.DRAFT](Workload(Job.DRAFT, rows, self.depth, 0))
        )

    def depth_for(self, request: Request, room: int) -> int:
        """The most to draft in the request's next round.

        At depth 0 nothing would show that the draft had become useful or cheap, so now and then one
        request scouts: it drafts a token in each of a few rounds.
        """
        if (
            self.wants_scout
            and request.phase in (Phase.BETWEEN_ROUNDS, Phase.SEATED)
            and room >= _SCOUT_ROUNDS
        ):
            self.wants_scout = False
            self._plain_jobs = 0
            request.guess.scouting = _SCOUT_ROUNDS
            self._drafts.loosen()
        if self.cap and self._is_auto and not self._is_worth_catching_up(request, room):
            return 0
        return min(self.cap or min(request.guess.scouting, 1), room)

    @property
    def floor(self) -> float:
        """For a request of which nothing is known."""
        return self._floor(_UNKNOWN)

    def floors(self, rows: list[Row]) -> list[float]:
        """Decision 2, as `RowInput.floor`."""
        if not self._is_auto:
            return [0] * len(rows)
        return [self._floor(row.request.guess) for row in rows]

    def _floor(self, guess: Guess) -> float:
        if not self._is_auto:
            return 0
        rate = min(self._drafts.rate, _HIGHEST_RATE)
        return rate ** (max(self.depth - 0.5, 0) / self._drafts.power(guess))

    def worth_verifying(self, rows: int) -> float:
        """Decision 3 for seats: the confidence at which a proposal pays for its time."""
        if not (self._is_auto and self.depth and rows):
            return 0
        fewer, usual = (
            self._job_ns[Role.TARGET](Workload(Job.VERIFY, rows * width, 1, 0))
            for width in (self.depth, self.depth + 1)
        )
        tokens = tokens_per_round(self._drafts.rate, self._proposals)
        chance = max(usual - fewer, 0) * tokens / max(self.round_ns(rows), 1)
        return min(chance, self._drafts.rate) ** (1 / self._drafts.power(_UNKNOWN))

    def propose(self, batch: Batch) -> None:
        """Sets the proposals of a verify job's rows."""
        if not self.learns_from_each:
            for row in batch.decoding:
                row.request.guess.proposals = row.request.guess.draft
            return
        rows = [row for row in batch.decoding if not row.request.is_masked]
        survivals = [self._gather(row.request, row.reach) for row in rows]
        if self._is_auto and any(survivals):
            context = sum([len(row.request.tokens) for row in rows])
            counts = self._counts_to_verify(survivals, batch, context)
            for row, count in zip(rows, counts, strict=True):
                row.request.guess.proposals = row.request.guess.proposals[:count]

    def observe(self, guess: Guess, committed: list[int]) -> None:
        if guess.draft:
            self._drafts.observe(guess, committed)
            guess.scouting = max(guess.scouting - 1, 0)
        if guess.match.tokens:
            self._lookups.observe(guess.match, committed)

    def observe_many(self, proposed: list[int], accepted: list[int]) -> None:
        """Given each request's counts in one round."""
        if any(proposed):
            self._drafts.observe_many(sum(accepted), sum(map(operator.lt, accepted, proposed)))

    def _is_worth_catching_up(self, request: Request, room: int) -> bool:
        """A request that is near its end cannot earn back a long prefill of the draft."""
        missed = len(request.tokens) - request.kv[Role.DRAFT].valid
        if missed <= 2 * self.most:
            return True
        rows = min(self._requests or 1, self.pools.target_rows)
        plain_ns = self._job_ns[Role.TARGET](Workload(Job.VERIFY, rows, 1, 0)) / rows
        chunk_ns = self._job_ns[Role.DRAFT](Workload(Job.PREFILL, _LONG_CHUNK, 1, 0))
        return missed * chunk_ns / _LONG_CHUNK <= room * plain_ns * _LIKELY_SAVING

    def _is_scout_due(self) -> bool:
        if not _LEAST_SCOUT_GAP <= self._plain_jobs < _MOST_SCOUT_GAP:
            return self._plain_jobs >= _MOST_SCOUT_GAP
        job_ns = self._job_ns
        scout_ns = _SCOUT_ROUNDS * job_ns[Role.DRAFT](Workload(Job.DRAFT, 1, 1, 0))
        scout_ns += job_ns[Role.DRAFT](Workload(Job.PREFILL, self.context, 1, 0))
        plain_ns = self._plain_jobs * job_ns[Role.TARGET](Workload(Job.VERIFY, 1, 1, 0))
        return scout_ns <= _SCOUT_SHARE * plain_ns

    def _gather(self, request: Request, reach: int) -> list[float]:
        """Takes the draft, extended by lookup, or else the lookup alone if that is likelier.

        Returns each proposal's chance of being accepted, along with all before it.
        """
        guess = request.guess
        guess.proposals, chances = guess.draft, self._drafts.chances(guess)
        if not self.lookup_depth:
            return _survivals(chances)
        room = min(self.most, min(reach, request.max_length - 1) - len(request.tokens))
        guess.text += as_text(request.tokens[len(guess.text) :])
        guess.match = look_up(guess.text, room)
        alone = _survivals(self._lookups.chances(guess.match))
        if guess.draft:
            extension = look_up(guess.text + as_text(guess.draft), room - len(guess.draft))
            extended = _survivals(chances + self._lookups.chances(extension))
            if sum(extended) >= sum(alone):
                guess.proposals = guess.draft + extension.tokens
                return extended
        guess.proposals = guess.match.tokens
        return alone

    def _counts_to_verify(
        self, survivals: list[list[float]], batch: Batch, context: int
    ) -> list[int]:
        """Decision 3: how many of each row's proposals."""
        rows = len(survivals)
        role = Role.TARGET
        riding = sum([row.reach - row.request.kv[role].valid for row in batch.prefilling])
        ranked = sorted([(-each, row) for row, own in enumerate(survivals) for each in own])
        tokens = list(itertools.accumulate([-each for each, _ in ranked], initial=float(rows)))

        def rate(taken: int) -> float:
            workload = Workload(Job.VERIFY, rows + taken + riding, 1, context)
            return tokens[taken] / (self._idle_ns + max(batch.lane.cost.job_ns(workload), 1))

        step = -(-len(ranked) // _TRIM_STEPS)
        counts = [0] * rows
        for _, row in ranked[: max([*range(len(ranked), 0, -step), 0], key=rate)]:
            counts[row] += 1
        return counts


def _survivals(chances: list[float]) -> list[float]:
    return list(itertools.accumulate(chances, operator.mul))
