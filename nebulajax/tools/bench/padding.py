"""Replays chats through a config's own scheduler and buckets, and calculates what padding costs.

Each round is priced twice by the card's roofline: at its buckets' sizes, and at its own.
"""

import dataclasses
import math
import random
from collections.abc import Mapping
from typing import Any

from nebulajax.hardware.roofline import least_ns
from nebulajax.hardware.tuning import tuning_for
from nebulajax.models.spec import EMBEDDING, HEAD
from nebulajax.planning.plan import Plan
from nebulajax.programs.buckets import Buckets
from nebulajax.protocol.messages import Job, Limits, Role
from nebulajax.protocol.start import Setup
from nebulajax.protocol.steps import JobDone
from nebulajax.sched.cost.profile import Profile
from nebulajax.sched.interface import Settings
from nebulajax.sim.run import simulate
from nebulajax.sim.scenario import Scenario
from nebulajax.sim.timed import ModelsByChance, TimedRunner
from nebulajax.worker.tasks import Launch

# ShareGPT's mean prompt and answer, as the PagedAttention paper gives them. Both have long tails.
CHAT_TOKENS = (161, 338)
_LOG_DEVIATION = 1.0


class _Prices:
    """The least nanoseconds that one model's work takes."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        weights = setup.weights
        shapes = weights.spec.tensor_shapes()
        tables = [name for name in (EMBEDDING, HEAD) if name in shapes]
        self._table_bytes = [weights.bytes_of(name, shapes[name]) for name in tables]
        self._table_sizes = [math.prod(shapes[name]) for name in tables]
        self._bytes_by_tokens, self._parameters = weights.pass_cost(
            range(setup.limits.round_tokens + setup.limits.batch_rows * setup.limits.catch_up)
        )

    def layers(self, tokens: int) -> float:
        nbytes = self._bytes_by_tokens[tokens] - sum(self._table_bytes)
        return self._ns(nbytes, 2 * (self._parameters - sum(self._table_sizes)) * tokens)

    def logits(self, rows: int) -> float:
        return self._ns(self._table_bytes[-1], 2 * self._table_sizes[-1] * rows) if rows else 0

    def attention(self, context: int) -> float:
        """Its kernel skips padding."""
        return self._ns(context * self._setup.token_bytes, 0)

    def _ns(self, nbytes: float, flops: float) -> float:
        return least_ns(self._setup.card, nbytes, flops) / self._setup.shards


@dataclasses.dataclass
class _Totals:
    padded_ns: float = 0
    exact_ns: float = 0


class _PaddedRunner(TimedRunner):
    def __init__(self, replay: "_Replay", setups: list[Setup], seed: int) -> None:
        self._limits = {setup.role: setup.limits for setup in setups}
        super().__init__(replay.profile, self._limits, ModelsByChance(replay.acceptance, seed))
        self._totals = replay.totals
        self._buckets = Buckets(tuning_for(setups[0].card.platform), self._limits)
        self._prices = {setup.role: _Prices(setup) for setup in setups}

    def round_ns(self, launch: Launch, jobs: list[JobDone]) -> int:
        round_ns = 0.0
        for job in jobs:
            price = self._verifying if job.role is Role.TARGET else self._drafting
            padded_ns, exact_ns = price(launch, job)
            workload = job.workload
            attention_ns = workload.passes * self._prices[job.role].attention(workload.context)
            round_ns += padded_ns + attention_ns
            self._totals.exact_ns += exact_ns + attention_ns
        self._totals.padded_ns += round_ns
        return round(round_ns)

    def _verifying(self, launch: Launch, job: JobDone) -> tuple[float, float]:
        prices = self._prices[Role.TARGET]
        rows = len(launch.rows)
        chunk_tokens = launch.chunk_tokens(Role.TARGET)
        bucket = self._buckets.for_pass(rows, launch.proposals, chunk_tokens)[0]
        samples = self._buckets.for_logits(rows + launch.proposals)[0]
        tokens = job.workload.tokens
        return (
            prices.layers(bucket.tokens) + prices.logits(samples),
            prices.layers(tokens) + prices.logits(tokens - chunk_tokens),
        )

    def _drafting(self, launch: Launch, job: JobDone) -> tuple[float, float]:
        prices = self._prices[Role.DRAFT]
        tokens = job.workload.tokens
        if job.workload.job is Job.PREFILL:
            return prices.layers(self._buckets.for_catching_up(tokens)[0]), prices.layers(tokens)
        passes = job.workload.passes
        bucket = self._buckets.for_drafting(len(launch.depths))[0]
        first_tokens = bucket.rows * self._limits[Role.DRAFT].catch_up
        later_tokens = bucket.rows if bucket.has_own_first_pass else first_tokens
        layers_ns = prices.layers(first_tokens) + (passes - 1) * prices.layers(later_tokens)
        return (
            layers_ns + passes * prices.logits(bucket.rows),
            passes * (prices.layers(tokens) + prices.logits(tokens)),
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Replay(Scenario):
    plan: Plan
    totals: _Totals = dataclasses.field(default_factory=_Totals)

    def settings(self) -> Settings:
        return self.plan.settings

    def runner(self, limits: Mapping[Role, Limits], seed: int) -> TimedRunner:
        worker = next(worker for worker in self.plan.workers if worker.start.limits == limits)
        return _PaddedRunner(self, worker.start.setups, seed)

    def draw_lengths(self, generator: random.Random) -> tuple[int, int]:
        def draw(mean: int) -> int:
            length = mean * generator.lognormvariate(-(_LOG_DEVIATION**2) / 2, _LOG_DEVIATION)
            return min(max(round(length), 2), self.plan.context // 2)

        return draw(self.prompt_tokens), draw(self.max_tokens)


def replay(
    plan: Plan, concurrency: int, mean_tokens: tuple[int, int], acceptance: float, seed: int
) -> dict[str, Any]:
    """Each chat that ends is replaced, until three times `concurrency` have ended."""
    lanes = {role: lane for worker in plan.workers for role, lane in worker.lanes.items()}
    card = plan.workers[0].start.setups[0].card
    profile = Profile(
        version=0,
        device=card.name,
        memory_bytes=card.memory_bytes,
        target=lanes[Role.TARGET].profile,
        draft=lanes[Role.DRAFT].profile if Role.DRAFT in lanes else None,
    )
    scenario = _Replay(
        plan=plan,
        profile=profile,
        requests=concurrency,
        prompt_tokens=mean_tokens[0],
        max_tokens=mean_tokens[1],
        acceptance=acceptance,
        prefilled=False,
        transfers="profiled",
        seed=seed,
    )
    figures = simulate(scenario).figures
    return {
        "padding_share": 1 - scenario.totals.exact_ns / scenario.totals.padded_ns,
        "tokens_per_s": figures["tokens_per_s"],
    }
