"""Turns a config into what the scheduler and each worker are started with."""

import dataclasses
import logging
from collections.abc import Mapping

from nebulajax import deployment
from nebulajax.config import Config
from nebulajax.kernels.cpu.library import find_library
from nebulajax.kv.banks import BANKS
from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.models.checkpoint import Checkpoint
from nebulajax.protocol import Limits, Role, Setup, Start
from nebulajax.runtime.devices import Machine, cores_of, worker_environment
from nebulajax.runtime.memory import Budget, Sizes, longest_row, plan_memory
from nebulajax.runtime.models import Model, open_models, profile_of
from nebulajax.runtime.seats import Seat, seat_workers
from nebulajax.sched.interface import ModelSlot, Settings
from nebulajax.tuning import tuning_for

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorkerPlan:
    roles: tuple[Role, ...]
    start: Start
    environment: Mapping[str, str] = dataclasses.field(repr=False)
    cores: tuple[int, ...] = ()  # With none, it shares them all.
    device: int | None = None  # As in `Seat`.
    budget: Budget | None = None  # An emulated worker has none.

    @property
    def role(self) -> str:
        return "both" if len(self.roles) > 1 else self.roles[0].value


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    model: str
    target: Checkpoint
    context: int
    workers: tuple[WorkerPlan, ...]
    token_bytes: Mapping[Role, int]
    settings: Settings
    prefilled: bool = False  # As in `Submit`, for emulated workers.


def make_plan(config: Config, machine: Machine) -> Plan:
    """`config` comes from `settle_config`."""
    seats, models = seat_workers(config, machine), open_models(config)
    target = models[Role.TARGET].checkpoint
    max_active = deployment.max_active_requests([seat.rows for seat in seats])
    sizes = plan_memory(config, machine, models, seats, max_active)
    if not config.max_model_len and sizes.context < target.weights.spec.max_positions:
        _log.warning(
            "The context is %d tokens, which is what the KV holds; set max_model_len for more.",
            sizes.context,
        )

    on_cpu = [seat for seat in seats if seat.device is None]
    native = bool(on_cpu) and _has_native_kernels(config)
    workers, slots = [], []
    for seat in seats:
        setups = [_setup(config, role, models[role], seat, sizes) for role in seat.rows]
        budget = sizes.budgets[seat]
        environment = worker_environment(
            seat.card.platform,
            seat.device or 0,
            share=budget.share_bytes / max(seat.card.memory_bytes, 1),
            native_threads=native and seat in on_cpu,
        )
        cores = (
            cores_of(on_cpu.index(seat), len(on_cpu), config.worker_cores) if seat in on_cpu else ()
        )
        workers.append(
            WorkerPlan(
                roles=tuple(seat.rows),
                start=Start(setups),
                environment=environment,
                cores=cores,
                device=seat.device,
                budget=budget,
            )
        )
        slots.append(
            {
                each.role: ModelSlot(
                    limits=each.limits,
                    profile=profile_of(config, each.role, models[each.role], seat.card),
                )
                for each in setups
            }
        )
    is_one_device = len({seat.device for seat in seats}) == 1
    settings = Settings(
        policy=deployment.policy_name(config.mode, config.policy),
        workers=tuple(slots),
        host_pages=dict.fromkeys(models, sizes.host_pages),
        max_active_requests=max_active,
        service_interval_ns={
            Role.DRAFT: _nanoseconds(config.draft_interval_ms),
            Role.TARGET: _nanoseconds(config.target_interval_ms),
        },
        slack_ns=_nanoseconds(config.slack_ms),
        auto_depth=config.depth == "auto",
        lookup=config.lookup,
        cached_pages=_cached_pages(config, sizes),
        shared_cores=is_one_device and (not config.worker_cores if on_cpu else len(seats) > 1),
    )
    return Plan(
        model=config.model,
        target=target,
        context=sizes.context,
        workers=tuple(workers),
        token_bytes={role: model.token_bytes for role, model in models.items()},
        settings=settings,
    )


def _cached_pages(config: Config, sizes: Sizes) -> int:
    """Unless the user sized the host store, idle prefixes must not take all the host's memory."""
    if not config.enable_prefix_caching:
        return 0
    on_devices = sum(each.pages for each in sizes.budgets.values() if Role.TARGET in each.models)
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
        limits=limits,
        host_pages=sizes.host_pages,
        pinned_pages=sizes.pinned_pages if seat.card.platform == "gpu" else 0,
        staging_buffers=budget.models[role].staging_buffers,
        vocabulary=model.checkpoint.vocabulary if role is Role.TARGET else None,
    )


def _nanoseconds(milliseconds: float) -> int:
    return round(milliseconds * 1e6)
