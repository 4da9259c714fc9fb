"""An engine with real processes and messages, whose workers sleep for a profile's times."""

import dataclasses
from collections.abc import Sequence

import msgspec

from nebulajax.config import Config
from nebulajax.errors import ConfigError
from nebulajax.models.checkpoint import open_checkpoint
from nebulajax.protocol import Emulation, Role, Start
from nebulajax.runtime.devices import inspect_machine, worker_environment
from nebulajax.runtime.llm import LLM
from nebulajax.runtime.plan import Plan, Planner, Site, WorkerPlan
from nebulajax.runtime.seats import Place
from nebulajax.sim.scenario import Scenario


@dataclasses.dataclass(frozen=True)
class _Emulator(Planner):
    scenario: Scenario

    def check(self) -> None:
        pass

    def plan_workers(self, site: Site, places: Sequence[Place]) -> list[WorkerPlan]:
        scenario, workers = self.scenario, []
        profile = msgspec.json.encode(scenario.effective_profile)
        for seed, place in enumerate(places, 1000 * scenario.seed + 300 * site.number):
            slots = scenario.slots(place.roles, site.number)
            workers.append(
                WorkerPlan(
                    roles=place.roles,
                    start=Start([], Emulation(profile, scenario.acceptance, seed)),
                    slots=slots,
                    # Stores of the real size, which stay empty unless KV moves between hosts.
                    token_bytes={role: slot.profile.kv_token_bytes for role, slot in slots.items()},
                    environment=worker_environment("cpu"),
                )
            )
        return workers

    def assemble(self, workers: Sequence[WorkerPlan]) -> Plan:
        scenario = self.scenario
        return Plan(
            model="emulated",
            target=open_checkpoint("random:tiny"),
            context=scenario.prompt_tokens + scenario.max_tokens,
            workers=tuple(workers),
            settings=dataclasses.replace(
                scenario.settings(), workers=tuple(w.slots for w in workers)
            ),
            prefilled=scenario.prefilled,
        )


def emulated_llm(scenario: Scenario, ray_address: str | None = None) -> LLM:
    has_draft = Role.DRAFT in scenario.roles[0]
    config = Config(
        model="emulated",
        platform="cpu",
        mode=scenario.mode if has_draft else "pooled",  # type: ignore[arg-type]
        draft_workers=scenario.draft_workers * has_draft,
        target_workers=scenario.target_workers,
        ray_address=ray_address,
    )
    if ray_address and scenario.mode != "pooled":
        raise ConfigError("Ray places pooled workers only; leave mode out.")
    llm = LLM.__new__(LLM)
    llm._start(_Emulator(config, scenario), inspect_machine("cpu"))
    return llm
