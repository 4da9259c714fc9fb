"""Turns a config into what the scheduler and each worker are started with."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence

import msgspec

from nebulajax.config import Config
from nebulajax.errors import ConfigError
from nebulajax.hardware.discovery import Machine, share_cores
from nebulajax.hardware.processes import worker_environment
from nebulajax.hardware.tuning import tuning_for
from nebulajax.kernels.cpu.library import find_library
from nebulajax.kv.banks import BANKS
from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.models.checkpoint import Checkpoint, open_checkpoint
from nebulajax.planning import modes
from nebulajax.planning.memory import Budget, Sizes, plan_memory
from nebulajax.planning.models import Model, open_models
from nebulajax.planning.placement import Placement, place_workers
from nebulajax.planning.profiles import profile_of
from nebulajax.protocol.messages import Limits, Role
from nebulajax.protocol.start import Setup, Start
from nebulajax.sched.interface import LaneSpec, Settings, StoreSpec

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorkerPlan:
    start: Start
    lanes: Mapping[Role, LaneSpec]
    token_bytes: Mapping[Role, int]
    environment: Mapping[str, str] = dataclasses.field(repr=False)
    cores: tuple[int, ...] = ()  # With none, it shares them all.
    niceness: int = 0
    module: str = "nebulajax.worker.process"
    devices: tuple[int, ...] = ()  # As in `Placement`.
    budget: Budget | None = None  # An emulated worker has none.

    @property
    def roles(self) -> tuple[Role, ...]:
        return tuple(self.lanes)

    @property
    def role(self) -> str:
        return "both" if len(self.roles) > 1 else self.roles[0].value

    @property
    def store(self) -> StoreSpec:
        """A host's stores are alike for both models."""
        return self.lanes[self.roles[0]].store


@dataclasses.dataclass(frozen=True, kw_only=True)
class HostState:
    """A host to plan workers for, and what is settled there so far."""

    machine: Machine
    number: int = 0
    store: StoreSpec | None = None  # If its stores have been sized.
    context: int | None = None  # If the engine's has been settled.
    taken_cores: frozenset[int] = frozenset()


@dataclasses.dataclass(frozen=True)
class Plan:
    model: str
    target: Checkpoint
    context: int
    workers: tuple[WorkerPlan, ...]
    settings: Settings
    prefilled: bool = False  # As in `Submit`, for emulated workers.


@dataclasses.dataclass(frozen=True)
class Planner:
    """Plans workers on the host that will run them, to which it can be sent."""

    config: Config  # From `settle_config`.

    def check(self) -> None:
        """Refuses what no host could run."""
        open_models(self.config)

    def plan_workers(self, host: HostState, placements: Sequence[Placement]) -> list[WorkerPlan]:
        config, machine = self.config, host.machine
        models = open_models(config)
        sizes = self._sizes(host, models, placements)
        store = host.store or StoreSpec(
            host=host.number, pages=sizes.host_pages, cached_pages=_cached_pages(config, sizes)
        )
        on_cpu = [placement for placement in placements if not placement.devices]
        native = bool(on_cpu) and _has_native_kernels(config)
        cores = share_cores(len(on_cpu), config.worker_cores, host.taken_cores)
        workers = []
        for placement in placements:
            setups = [
                _setup(config, role, models[role], placement, sizes) for role in placement.rows
            ]
            environment = worker_environment(
                placement.card.platform,
                machine.ids_of(placement.devices) or ["cpu"] * placement.shards,
                share=sizes.budgets[placement].share_bytes / max(placement.card.memory_bytes, 1),
                native_threads=native and placement in on_cpu,
            )
            lanes = {
                each.role: LaneSpec(
                    limits=each.limits,
                    profile=profile_of(config, each.role, models[each.role], placement.card),
                    store=store,
                )
                for each in setups
            }
            workers.append(
                WorkerPlan(
                    start=Start(setups),
                    lanes=lanes,
                    token_bytes={role: models[role].token_bytes for role in placement.rows},
                    environment=environment,
                    cores=cores.pop(0) if placement in on_cpu else (),
                    niceness=config.worker_niceness,
                    devices=placement.devices,
                    budget=sizes.budgets[placement],
                )
            )
        return workers

    def assemble(self, workers: Sequence[WorkerPlan]) -> Plan:
        config = self.config
        target = open_checkpoint(config.pinned_model, dummy=config.load_format == "dummy")
        if config.generation_config == "none":
            target = dataclasses.replace(target, sampling_defaults={})
        elif defaults := target.sampling_defaults:
            _log.warning(
                "The model's generation_config.json sets %s for requests that do not; "
                "generation_config=none ignores it.",
                ", ".join(f"{name}={value}" for name, value in defaults.items()),
            )
        context = min(
            w.lanes[Role.TARGET].limits.context for w in workers if Role.TARGET in w.roles
        )
        if not config.max_model_len and context < target.weights.spec.max_positions:
            _log.warning(
                "The context is %d tokens, which is what the KV holds; set max_model_len for more.",
                context,
            )
        is_one_device = len({(each.store.host, each.devices) for each in workers}) == 1
        takes_turns = len(workers) > 1 if workers[0].devices else not config.worker_cores
        settings = modes.settings_for(
            config,
            [each.lanes for each in workers],
            lookup=config.lookup,
            shared_cores=is_one_device and takes_turns,
            copies_take_cores=not any(w.devices for w in workers if Role.TARGET in w.roles),
        )
        return Plan(config.model, target, context, tuple(workers), settings)

    def _sizes(
        self, host: HostState, models: Mapping[Role, Model], placements: Sequence[Placement]
    ) -> Sizes:
        config = self.config
        assert config.max_draft_batch and config.max_target_batch
        rows = modes.batch_rows(config.mode, config.max_draft_batch, config.max_target_batch)
        max_active = modes.max_active_requests(
            {r: rows[r] for r in own} for own in modes.roles_of(config)
        )
        if host.context:
            config = msgspec.structs.replace(config, max_model_len=host.context)
        host_pages = host.store.pages if host.store else None
        return plan_memory(config, host.machine, models, placements, max_active, host_pages)


def make_plan(config: Config, machine: Machine) -> Plan:
    """For this machine alone."""
    if config.ray_address:
        raise ConfigError("This command runs on one machine; leave ray_address out.")
    planner = Planner(config)
    host = HostState(machine=machine)
    return planner.assemble(planner.plan_workers(host, place_workers(config, machine)))


def _cached_pages(config: Config, sizes: Sizes) -> int:
    """Unless the user sized the host store, idle prefixes must not take all the host's memory."""
    if not config.enable_prefix_caching:
        return 0
    budgets = sizes.budgets.values()
    on_devices = sum(each.pages for each in budgets if Role.TARGET in each.models)
    on_devices = on_devices or sum(each.pages for each in budgets)
    return sizes.host_pages if config.host_kv_tokens else on_devices


def _has_native_kernels(config: Config) -> bool:
    if config.kernels != "auto":
        return False
    if find_library() is None:
        _log.warning(
            "nebulajax was installed without its CPU kernels, so it falls back to XLA, which is "
            "several times slower. Install a C++ compiler, then reinstall nebulajax."
        )
        return False
    return True


def _setup(config: Config, role: Role, model: Model, placement: Placement, sizes: Sizes) -> Setup:
    budget, tuning = sizes.budgets[placement], tuning_for(placement.card.platform)
    # Any worker of a pool must be able to take any of its requests.
    peers = [
        min(each.pages * PAGE_TOKENS, peer.longest_row(role))
        for peer, each in sizes.budgets.items()
        if role in peer.rows
    ]
    limits = Limits(
        batch_rows=placement.rows[role],
        shared_rows=BANKS * placement.rows[role],
        prefill_tokens=tuning.prefill_tokens,
        long_prefill_tokens=tuning.long_prefill_tokens,
        depth=config.max_depth,
        pages=budget.pages,
        seats=0 if config.lookup else modes.seats(config.mode, placement.rows[role]),
        context=min(sizes.context, model.weights.spec.max_positions, *peers),
    )
    return Setup(
        role=role,
        weights=model.weights,
        card=placement.card,
        kernels=config.kernels,
        dtype=model.dtype,
        quantization=model.quantization,
        shards=placement.shards,
        limits=limits,
        host_pages=sizes.host_pages,
        pinned_pages=sizes.pinned_pages if placement.card.platform == "gpu" else 0,
        staging_buffers=budget.models[role].staging_buffers,
        vocabulary=model.checkpoint.vocabulary if role is Role.TARGET else None,
    )
