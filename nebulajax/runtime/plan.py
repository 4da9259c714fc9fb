"""Turns a config into what the scheduler and each worker are started with."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence

import msgspec

from nebulajax import deployment
from nebulajax.config import Config
from nebulajax.errors import ConfigError
from nebulajax.kernels.cpu.library import find_library
from nebulajax.kv.banks import BANKS
from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.models.checkpoint import Checkpoint, open_checkpoint
from nebulajax.protocol import Limits, Role, Setup, Start
from nebulajax.runtime.devices import Machine, share_cores, worker_environment
from nebulajax.runtime.memory import Budget, Sizes, longest_row, plan_memory
from nebulajax.runtime.models import Model, open_models, profile_of
from nebulajax.runtime.seats import Place, Seat, place_workers, seat_at
from nebulajax.sched.interface import HostSlot, ModelSlot, Settings
from nebulajax.tuning import tuning_for

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorkerPlan:
    roles: tuple[Role, ...]
    start: Start
    slots: Mapping[Role, ModelSlot]
    token_bytes: Mapping[Role, int]
    environment: Mapping[str, str] = dataclasses.field(repr=False)
    cores: tuple[int, ...] = ()  # With none, it shares them all.
    niceness: int = 0
    devices: tuple[int, ...] = ()  # As in `Place`.
    budget: Budget | None = None  # An emulated worker has none.

    @property
    def role(self) -> str:
        return "both" if len(self.roles) > 1 else self.roles[0].value

    @property
    def store(self) -> HostSlot:
        """A host's stores are alike for both models."""
        return self.slots[self.roles[0]].store


@dataclasses.dataclass(frozen=True, kw_only=True)
class Site:
    """A host to plan workers for."""

    machine: Machine
    number: int = 0
    store: HostSlot | None = None  # If its stores have been sized.
    context: int | None = None  # If the engine's has been settled.
    taken_cores: frozenset[int] = frozenset()


@dataclasses.dataclass(frozen=True, kw_only=True)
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

    @property
    def roles(self) -> list[tuple[Role, ...]]:
        config = self.config
        return deployment.worker_roles(config.mode, config.draft_workers, config.target_workers)

    def check(self) -> None:
        """Refuses what no host could run."""
        open_models(self.config)

    def plan_workers(self, site: Site, places: Sequence[Place]) -> list[WorkerPlan]:
        config, machine = self.config, site.machine
        seats, models = [seat_at(config, machine, each) for each in places], open_models(config)
        sizes = self._sizes(site, models, seats)
        store = site.store or HostSlot(
            host=site.number, pages=sizes.host_pages, cached_pages=_cached_pages(config, sizes)
        )
        on_cpu = [seat for seat in seats if not seat.devices]
        native = bool(on_cpu) and _has_native_kernels(config)
        cores = share_cores(len(on_cpu), config.worker_cores, site.taken_cores)
        workers = []
        for seat in seats:
            setups = [_setup(config, role, models[role], seat, sizes) for role in seat.rows]
            environment = worker_environment(
                seat.card.platform,
                machine.ids_of(seat.devices) or ["cpu"] * seat.shards,
                share=sizes.budgets[seat].share_bytes / max(seat.card.memory_bytes, 1),
                native_threads=native and seat in on_cpu,
            )
            slots = {
                each.role: ModelSlot(
                    limits=each.limits,
                    profile=profile_of(config, each.role, models[each.role], seat.card),
                    store=store,
                )
                for each in setups
            }
            workers.append(
                WorkerPlan(
                    roles=tuple(seat.rows),
                    start=Start(setups),
                    slots=slots,
                    token_bytes={role: models[role].token_bytes for role in seat.rows},
                    environment=environment,
                    cores=cores.pop(0) if seat in on_cpu else (),
                    niceness=config.worker_niceness,
                    devices=seat.devices,
                    budget=sizes.budgets[seat],
                )
            )
        return workers

    def assemble(self, workers: Sequence[WorkerPlan]) -> Plan:
        config = self.config
        target = open_checkpoint(config.model, dummy=config.load_format == "dummy")
        context = min(
            w.slots[Role.TARGET].limits.context for w in workers if Role.TARGET in w.roles
        )
        if not config.max_model_len and context < target.weights.spec.max_positions:
            _log.warning(
                "The context is %d tokens, which is what the KV holds; set max_model_len for more.",
                context,
            )
        is_one_device = len({(each.store.host, each.devices) for each in workers}) == 1
        takes_turns = len(workers) > 1 if workers[0].devices else not config.worker_cores
        settings = Settings(
            policy=deployment.policy_name(config.mode, config.policy),
            workers=tuple(each.slots for each in workers),
            max_active_requests=deployment.max_active_requests(
                {role: slot.limits.batch_rows for role, slot in each.slots.items()}
                for each in workers
            ),
            service_interval_ns={
                Role.DRAFT: _nanoseconds(config.draft_interval_ms),
                Role.TARGET: _nanoseconds(config.target_interval_ms),
            },
            slack_ns=_nanoseconds(config.slack_ms),
            auto_depth=config.depth == "auto",
            lookup=config.lookup,
            shared_cores=is_one_device and takes_turns,
            copies_take_cores=not any(w.devices for w in workers if Role.TARGET in w.roles),
        )
        return Plan(
            model=config.model,
            target=target,
            context=context,
            workers=tuple(workers),
            settings=settings,
        )

    def _sizes(self, site: Site, models: Mapping[Role, Model], seats: list[Seat]) -> Sizes:
        config = self.config
        assert config.max_draft_batch and config.max_target_batch
        rows = deployment.batch_rows(config.mode, config.max_draft_batch, config.max_target_batch)
        max_active = deployment.max_active_requests({r: rows[r] for r in own} for own in self.roles)
        if site.context:
            config = msgspec.structs.replace(config, max_model_len=site.context)
        host_pages = site.store.pages if site.store else None
        return plan_memory(config, site.machine, models, seats, max_active, host_pages)


def make_plan(config: Config, machine: Machine) -> Plan:
    """For this machine alone."""
    if config.ray_address:
        raise ConfigError("This command runs on one machine; leave ray_address out.")
    planner = Planner(config)
    places = place_workers(config, machine)
    return planner.assemble(planner.plan_workers(Site(machine=machine), places))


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


def _setup(config: Config, role: Role, model: Model, seat: Seat, sizes: Sizes) -> Setup:
    budget, tuning = sizes.budgets[seat], tuning_for(seat.card.platform)
    # Any worker of a pool must be able to take any of its requests.
    peers = [
        min(each.pages * PAGE_TOKENS, longest_row(peer, role))
        for peer, each in sizes.budgets.items()
        if role in peer.rows
    ]
    limits = Limits(
        batch_rows=seat.rows[role],
        shared_rows=BANKS * seat.rows[role],
        prefill_tokens=tuning.prefill_tokens,
        long_prefill_tokens=tuning.long_prefill_tokens,
        depth=config.max_depth,
        pages=budget.pages,
        context=min(sizes.context, model.weights.spec.max_positions, *peers),
    )
    return Setup(
        role=role,
        weights=model.weights,
        card=seat.card,
        kernels=config.kernels,
        dtype=model.dtype,
        quantization=model.quantization,
        shards=seat.shards,
        limits=limits,
        host_pages=sizes.host_pages,
        pinned_pages=sizes.pinned_pages if seat.card.platform == "gpu" else 0,
        staging_buffers=budget.models[role].staging_buffers,
        vocabulary=model.checkpoint.vocabulary if role is Role.TARGET else None,
    )


def _nanoseconds(milliseconds: float) -> int:
    return round(milliseconds * 1e6)
