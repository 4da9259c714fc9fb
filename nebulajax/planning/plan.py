"""Turns a config into what the scheduler and each worker are started with."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence

import msgspec

from nebulajax.config import Config
from nebulajax.errors import ConfigError
from nebulajax.hardware.discovery import Machine, share_cores
from nebulajax.hardware.processes import worker_environment
from nebulajax.kernels.cpu.library import find_library
from nebulajax.kv.banks import BANKS
from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.models.loading.checkpoint import Checkpoint
from nebulajax.planning import modes
from nebulajax.planning.encoders import without_encoders_room
from nebulajax.planning.memory import Budget, Sizes, plan_memory
from nebulajax.planning.models import Model, open_models
from nebulajax.planning.placement import Placement, place_workers
from nebulajax.planning.profiles import profile_of
from nebulajax.planning.target import open_for_requests
from nebulajax.protocol.messages import Limits, Role
from nebulajax.protocol.start import Setup, Start
from nebulajax.sched.interface import LaneSpec, Settings, StoreSpec

_log = logging.getLogger(__name__)

_FEW_LAYERS = 8  # A model with no more compiles so quickly that nothing is left for later.
_LEAST_CACHED_PAGES = 512  # Of idle prefixes on a CPU, however small its host store.


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorkerPlan:
    start: Start
    lanes: Mapping[Role, LaneSpec]
    token_bytes: Mapping[Role, int]  # Of each store that it maps. A head reads the target's too.
    snapshot_bytes: Mapping[Role, int] = dataclasses.field(default_factory=dict)  # In each.
    environment: Mapping[str, str] = dataclasses.field(repr=False)
    cores: tuple[int, ...] = ()  # With none, it shares them all.
    niceness: int = 0
    module: str = "nebulajax.worker.process"
    devices: tuple[int, ...] = ()  # As in `Placement`.
    budget: Budget | None = None  # An emulated worker has none.
    fingerprints: Mapping[Role, str] | None = None  # Of all the engine's models, on its host.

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
    processes_logprobs: bool = False


@dataclasses.dataclass(frozen=True)
class Planner:
    """Plans workers on the host that will run them, to which it can be sent."""

    config: Config  # From `settle_config`.
    # Of the models that the engine started with.
    fingerprints: Mapping[Role, str] | None = dataclasses.field(default=None, kw_only=True)

    def pinned(self) -> "Planner":
        """One that takes the models only as they are now. It refuses what no host could run."""
        return dataclasses.replace(self, fingerprints=_fingerprints_of(open_models(self.config)))

    def plan_workers(self, host: HostState, placements: Sequence[Placement]) -> list[WorkerPlan]:
        config = self.config
        machine = host.machine
        models = open_models(config)
        fingerprints = _fingerprints_of(models)
        for role, expected in (self.fingerprints or {}).items():
            if fingerprints[role] != expected:
                raise ConfigError(
                    f"The {role} model's files differ from those that the engine started with; put "
                    "those back, or start the engine again to serve the new ones."
                )
        sizes = self._sizes(host, models, placements)
        store = host.store or StoreSpec(
            host=host.number,
            pages=sizes.host_pages,
            cached_pages=_cached_pages(config, sizes),
            snapshots=sizes.host_snapshots,
        )
        on_cpu = [placement for placement in placements if not placement.devices]
        native = bool(on_cpu) and _has_native_kernels(config)
        cores = share_cores(len(on_cpu), config.worker_cores, host.taken_cores)
        workers = []
        for placement in placements:
            setups = [_setup(config, role, models, placement, sizes) for role in placement.rows]
            snapshot_bytes = {
                setup.role: store.snapshots * setup.state_bytes
                for setup in setups
                if setup.limits.has_kv
            }
            if setups[0].source:
                target = models[Role.TARGET]
                state_bytes = target.weights.spec.state_bytes(target.depth + 1)
                snapshot_bytes[Role.TARGET] = store.snapshots * state_bytes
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
                    token_bytes={role: models[role].token_bytes for role in snapshot_bytes},
                    snapshot_bytes=snapshot_bytes,
                    environment=environment,
                    cores=cores.pop(0) if placement in on_cpu else (),
                    niceness=config.worker_niceness,
                    devices=placement.devices,
                    budget=sizes.budgets[placement],
                    fingerprints=fingerprints,
                )
            )
        return workers

    def assemble(self, workers: Sequence[WorkerPlan]) -> Plan:
        config = self.config
        target = open_for_requests(self.config)
        context = min(
            w.lanes[Role.TARGET].limits.context for w in workers if Role.TARGET in w.roles
        )
        spec = target.weights.spec
        if not config.max_model_len and context < spec.for_context(None).max_positions:
            _log.warning(
                "The context is %d tokens, which is what the KV holds; set max_model_len for more.",
                context,
            )
        is_one_device = len({(each.store.host, each.devices) for each in workers}) == 1
        takes_turns = len(workers) > 1 if workers[0].devices else not config.worker_cores
        is_on_cpu = not any(w.devices for w in workers if Role.TARGET in w.roles)
        settings = modes.settings_for(
            config,
            [each.lanes for each in workers],
            shared_cores=is_one_device and takes_turns,
            copies_take_cores=is_on_cpu,
            # An accelerator reads a few tokens as quickly, and a cluster's stores are out of reach.
            copies_last_pages=is_on_cpu and not config.ray_address,
        )
        return Plan(
            config.adapter or config.model,
            target,
            context,
            tuple(workers),
            settings,
            processes_logprobs=config.logprobs_mode == "processed_logprobs",
        )

    def _sizes(
        self, host: HostState, models: Mapping[Role, Model], placements: Sequence[Placement]
    ) -> Sizes:
        config = self.config
        max_active = modes.max_active_of(config)
        if host.context:
            config = msgspec.structs.replace(config, max_model_len=host.context)
        host_pages = host.store.pages if host.store else None
        machine = without_encoders_room(config, host.machine, models)
        return plan_memory(config, machine, models, placements, max_active, host_pages)


def make_plan(config: Config, machine: Machine) -> Plan:
    """For this machine alone."""
    if config.ray_address:
        raise ConfigError("This command runs on one machine; leave ray_address out.")
    planner = Planner(config)
    host = HostState(machine=machine)
    return planner.assemble(planner.plan_workers(host, place_workers(config, machine)))


def _fingerprints_of(models: Mapping[Role, Model]) -> dict[Role, str]:
    return {role: model.checkpoint.fingerprint for role, model in models.items()}


def _cached_pages(config: Config, sizes: Sizes) -> int:
    """Unless the user sized the host store, idle prefixes must not take all the host's memory."""
    if not config.enable_prefix_caching:
        return 0
    budgets = sizes.budgets.values()
    state_plans = [
        (each.pages, own.state_plan) for each in budgets if (own := each.models.get(Role.TARGET))
    ]
    on_devices = sum(
        pages + state_plan.pages * state_plan.requests for pages, state_plan in state_plans
    )
    on_devices = on_devices or sum(each.pages for each in budgets)
    if config.host_kv_tokens:
        return sizes.host_pages
    if config.platform == "cpu" and not config.kv_tokens:  # Its devices' KV is the host's memory.
        return min(on_devices, max(sizes.host_pages // 2, _LEAST_CACHED_PAGES))
    return on_devices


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


def _setup(
    config: Config, role: Role, models: Mapping[Role, Model], placement: Placement, sizes: Sizes
) -> Setup:
    model = models[role]
    is_head = models[role].weights.spec.head is not None
    budget = sizes.budgets[placement]
    # Any worker of a pool must be able to take any of its requests.
    peers = [
        min(each.pages * PAGE_TOKENS, peer.longest_row(role))
        for peer, each in sizes.budgets.items()
        if role in peer.rows
    ]
    state_plan = budget.models[role].state_plan
    is_on_cpu = not placement.devices and placement.shards == 1
    is_slow_to_compile = len(models[Role.TARGET].weights.spec.layers) > _FEW_LAYERS
    rows = placement.rows[role]
    limits = Limits(
        state_pages=state_plan.pages,
        state_capacity=state_plan.pages * state_plan.requests,
        is_recurrent=state_plan.state_bytes > 0,
        batch_rows=rows,
        shared_rows=BANKS * rows,
        prefill_tokens=budget.models[role].prefill_tokens,
        depth=model.depth,
        lag=int(is_head),
        block=model.weights.spec.block,
        pages=budget.pages,
        slots=modes.slots(config.mode, rows, modes.max_active_of(config), sizes.context),
        lookup_depth=model.lookup_depth,
        has_kv=model.has_kv,
        context=min(sizes.context, model.weights.spec.max_positions, *peers),
    )
    return Setup(
        role=role,
        weights=model.weights,
        card=placement.card,
        kernels=config.kernels,
        dtype=model.dtype,
        kv_dtype=model.kv_dtype,
        is_exact=model.is_exact,
        rounds_to_fp8=config.dtype == "auto" and placement.card.has_fp8,
        shards=placement.shards,
        limits=limits,
        host_pages=sizes.host_pages,
        pinned_pages=sizes.pinned_pages if placement.card.platform == "gpu" else 0,
        staging_buffers=budget.models[role].staging_buffers,
        vocabulary=model.checkpoint.vocabulary if role is Role.TARGET else None,
        source=models[Role.TARGET].source if is_head else None,
        adapter_places=model.adapter_places,
        adapter_rank=model.adapter_rank,
        adapter_dtype=model.adapter_dtype,
        weight_cache_bytes=int(config.weight_cache_gb * 1e9) if is_on_cpu else 0,
        # A card must compile while it is empty, and find out whether its graphs work.
        compiles_behind=config.compile_behind and is_on_cpu and is_slow_to_compile,
    )
