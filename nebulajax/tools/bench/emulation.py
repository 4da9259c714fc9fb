"""An engine with real processes and messages, whose workers sleep for a profile's times."""

import dataclasses
from collections.abc import Sequence

from nebulajax.config import Config
from nebulajax.engine.llm import InternalLLM
from nebulajax.errors import ConfigError
from nebulajax.hardware.cards import CARDS
from nebulajax.hardware.discovery import inspect_machine
from nebulajax.hardware.processes import worker_environment
from nebulajax.hardware.tuning import tuning_for
from nebulajax.models.loading.checkpoint import open_checkpoint
from nebulajax.planning.placement import Placement
from nebulajax.planning.plan import HostState, Plan, Planner, WorkerPlan
from nebulajax.protocol.messages import Role
from nebulajax.sim.scenario import Scenario
from nebulajax.tools.bench import emulated_worker
from nebulajax.tools.bench.emulated_worker import Emulation

_MODEL = "random:tiny"  # For its tokenizer.
_USUAL_VOCAB_SIZE = 151_936  # Qwen3's, for the time of options. A profile does not say.


@dataclasses.dataclass(frozen=True)
class _Emulator(Planner):
    scenario: Scenario

    def plan_workers(self, host: HostState, placements: Sequence[Placement]) -> list[WorkerPlan]:
        scenario = self.scenario
        profile = scenario.effective_profile
        cards = [card for card in CARDS.values() if profile.device.startswith(card.name)]
        vocabulary = open_checkpoint(_MODEL).vocabulary
        workers = []
        for seed, placement in enumerate(placements, 1000 * scenario.seed + 300 * host.number):
            lanes = scenario.lanes(tuple(placement.rows), host.number)
            start = Emulation(
                setups=[],
                profile=profile,
                acceptance=scenario.acceptance,
                seed=seed,
                model_limits={role: lane.limits for role, lane in lanes.items()},
                vocabulary=vocabulary,
                card=cards[0] if cards else CARDS["rtx4090"],
                vocab_size=_USUAL_VOCAB_SIZE,
            )
            workers.append(
                WorkerPlan(
                    module=emulated_worker.__name__,
                    start=start,
                    lanes=lanes,
                    # Stores of the real size, which stay empty unless KV moves between hosts.
                    token_bytes={role: spec.profile.kv_token_bytes for role, spec in lanes.items()},
                    environment=worker_environment("cpu"),
                )
            )
        return workers

    def assemble(self, workers: Sequence[WorkerPlan]) -> Plan:
        scenario = self.scenario
        return Plan(
            model="emulated",
            target=open_checkpoint(_MODEL),
            context=scenario.prompt_tokens + scenario.max_tokens,
            workers=tuple(workers),
            settings=dataclasses.replace(
                scenario.settings(), workers=tuple(w.lanes for w in workers)
            ),
            prefilled=scenario.prefilled,
        )


class EmulatedLLM(InternalLLM):
    def __init__(self, scenario: Scenario, ray_address: str | None = None) -> None:
        has_draft = Role.DRAFT in scenario.roles[0]
        config = Config(
            model="emulated",
            platform="cpu",
            language_model_only=True,
            mode=scenario.mode if has_draft else "pooled",  # type: ignore[arg-type]
            draft_workers=scenario.draft_workers * has_draft,
            target_workers=scenario.target_workers,
            ray_address=ray_address,
            **tuning_for("cpu").defaults,
        )
        if ray_address and scenario.mode != "pooled":
            raise ConfigError("Ray places pooled workers only; leave mode out.")
        self._start(_Emulator(config, scenario), inspect_machine("cpu"))
