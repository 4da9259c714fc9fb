"""What to simulate: a deployment on a profile's devices, and a workload."""

import dataclasses
import random
from collections.abc import Mapping
from typing import Literal

import msgspec

from nebulajax.config import STEPWISE_DEPTH
from nebulajax.errors import ConfigError
from nebulajax.kv.banks import BANKS
from nebulajax.kv.pages import PAGE_TOKENS, pages_for
from nebulajax.planning import modes
from nebulajax.protocol.messages import Limits, Role
from nebulajax.sched.cost.profile import ModelProfile, Profile
from nebulajax.sched.interface import LaneSpec, Settings, StoreSpec
from nebulajax.sim.timed import ModelsByChance, TimedRunner

_PREFILL_TOKENS = 512


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scenario:
    """The defaults are the paper's experiment."""

    profile: Profile
    mode: str = "pooled"
    policy: str = "resident"
    draft_workers: int = 2
    target_workers: int = 2
    depth: int | Literal["auto"] = 4
    max_draft_batch: int = 128
    max_target_batch: int = 32
    draft_interval_ms: float = 160
    target_interval_ms: float = 130
    slack_ms: float = 30

    requests: int = 512
    prompt_tokens: int = 20
    max_tokens: int = 128
    min_tokens: int | None = None  # If given, lengths are uniform from here to `max_tokens`.
    acceptance: float = 0.7
    prefilled: bool = True
    transfers: str = "ideal"  # They take no time and memory has no limit; or `profiled`.
    gap_ms: float = 0  # Added to every job, for a runtime's overhead.
    window: str | None = None  # As in `sim.run`. By default it follows from `transfers`.
    seed: int = 0

    hosts: int = 1  # Each pool is spread over them, and the engine is on the first.
    network_gbit_per_s: float = 25
    network_latency_ms: float = 0.1  # One way.
    engine_us_per_round: float = 0  # What a request's round takes of the engine's one thread.

    def __post_init__(self) -> None:
        if (self.min_tokens or 0) > self.max_tokens:
            raise ConfigError("min_tokens is above max_tokens; lower it.")
        if self.hosts > 1 and self.mode != "pooled":
            raise ConfigError("Only mode=pooled runs on several hosts.")
        if self.mode == "auto":
            raise ConfigError("Timed devices need a named mode; `nebulajax plan` compares them.")

    @property
    def roles(self) -> list[tuple[Role, ...]]:
        if not self.depth or (self.mode == "pooled" and not self.draft_workers):
            return modes.worker_roles("plain", 0, self.target_workers)
        return modes.worker_roles(self.mode, self.draft_workers, self.target_workers)

    @property
    def effective_profile(self) -> Profile:
        if self.transfers != "ideal":
            return self.profile

        def instant(model: ModelProfile | None) -> ModelProfile | None:
            rates = {"restore_gb_per_s": 1e12, "write_back_gb_per_s": 1e12, "copy_latency_ms": 0}
            return model and msgspec.structs.replace(model, **rates)

        models = {"draft": instant(self.profile.draft), "target": instant(self.profile.target)}
        return msgspec.structs.replace(self.profile, **models)

    def lanes(self, held: tuple[Role, ...], host: int) -> dict[Role, LaneSpec]:
        context = self.prompt_tokens + self.max_tokens
        rows = modes.batch_rows(self.mode, self.max_draft_batch, self.max_target_batch)
        depth = STEPWISE_DEPTH if self.depth == "auto" else self.depth
        # Twice over, as a request that has ended holds its pages a little longer.
        all_pages = 2 * self.requests * (pages_for(context) + 1)
        pages = all_pages if self.transfers == "ideal" else self.device_pages(held)
        return {
            role: LaneSpec(
                profile=self.effective_profile.of(role),
                store=StoreSpec(host=host, pages=all_pages),
                limits=Limits(
                    batch_rows=rows[role],
                    shared_rows=BANKS * rows[role],
                    prefill_tokens=_PREFILL_TOKENS,
                    depth=depth if Role.DRAFT in self.roles[0] else 0,
                    pages=min(pages, all_pages),
                    context=context,
                    slots=modes.slots(self.mode, rows[role], 2 * self.requests, context),
                ),
            )
            for role in held
        }

    def settings(self) -> Settings:
        workers = [self.lanes(held, index % self.hosts) for index, held in enumerate(self.roles)]
        return modes.settings_for(self, workers, network_bytes_per_ns=self.network_gbit_per_s / 8)

    def runner(self, limits: Mapping[Role, Limits], seed: int) -> TimedRunner:
        models = ModelsByChance(self.acceptance, seed)
        return TimedRunner(self.effective_profile, limits, models, round(self.gap_ms * 1e6))

    def draw_lengths(self, generator: random.Random) -> tuple[int, int]:
        """Of one request's prompt, and of its answer."""
        shortest = self.min_tokens or self.max_tokens
        return self.prompt_tokens, generator.randint(shortest, self.max_tokens)

    def device_pages(self, held: tuple[Role, ...]) -> int:
        """For each of the models that one device holds."""
        context = self.prompt_tokens + self.max_tokens
        models = [self.profile.of(role) for role in held]
        room = self.profile.memory_bytes - sum(model.weight_bytes for model in models)
        tokens = max(room, 0) // sum(model.kv_token_bytes for model in models)
        if tokens // PAGE_TOKENS < pages_for(context):
            raise ConfigError(
                f"The profile's device holds {tokens} tokens of KV, and a request needs {context}; "
                "lower prompt_tokens or max_tokens."
            )
        return tokens // PAGE_TOKENS
