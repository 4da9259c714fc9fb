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
from nebulajax.runtime.memory import Pool, Sizes, plan_memory
from nebulajax.runtime.models import open_models, profile_of
from nebulajax.sched.interface import ModelSlot, Settings
from nebulajax.tuning import tuning_for

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorkerPlan:
    roles: tuple[Role, ...]
    start: Start
    environment: Mapping[str, str] = dataclasses.field(repr=False)
    cores: tuple[int, ...] = ()  # With none, it shares them all.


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
    models = open_models(config)
    target = models[Role.TARGET].checkpoint
    roles = deployment.worker_roles(config.mode, config.draft_workers, config.target_workers)
    assert config.max_draft_batch and config.max_target_batch
    rows = deployment.batch_rows(config.mode, config.max_draft_batch, config.max_target_batch)
    pools = {
        role: Pool(
            model=model,
            devices=[index for index, held in enumerate(roles) if role in held],
            batch_rows=rows[role],
        )
        for role, model in models.items()
    }
    max_active = deployment.max_active_requests(roles, rows)
    sizes = plan_memory(config, machine, pools, max_active)
    if not config.max_model_len and sizes.context < target.weights.spec.max_positions:
        _log.warning(
            "The context is %d tokens, which is what the KV holds; set max_model_len for more.",
            sizes.context,
        )

    native = _has_native_kernels(config)
    setups = {role: _setup(config, role, pool, sizes) for role, pool in pools.items()}
    slots = {
        role: ModelSlot(limits=setups[role].limits, profile=profile_of(config, role, model))
        for role, model in models.items()
    }
    workers = [
        WorkerPlan(
            roles=held,
            start=Start([setups[role] for role in held]),
            environment=worker_environment(config.platform, index, native_threads=native),
            cores=cores_of(index, len(roles), config.worker_cores),
        )
        for index, held in enumerate(roles)
    ]
    settings = Settings(
        policy=deployment.policy_name(config.mode, config.policy),
        workers=tuple({role: slots[role] for role in held} for held in roles),
        host_pages=dict.fromkeys(pools, sizes.host_pages),
        max_active_requests=max_active,
        service_interval_ns={
            Role.DRAFT: _nanoseconds(config.draft_interval_ms),
            Role.TARGET: _nanoseconds(config.target_interval_ms),
        },
        slack_ns=_nanoseconds(config.slack_ms),
        auto_depth=config.depth == "auto",
        lookup=config.lookup,
        cached_pages=_cached_pages(config, sizes),
        shared_cores=config.platform == "cpu" and not config.worker_cores,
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
    on_devices = config.target_workers * sizes.device_pages[Role.TARGET]
    return sizes.host_pages if config.host_kv_tokens else on_devices


def _has_native_kernels(config: Config) -> bool:
    if config.platform != "cpu" or config.kernels != "auto":
        return False
    if find_library() is None:
        _log.warning(
            "nebulajax was installed without its CPU kernels, so it falls back to XLA, which is "
            "several times slower. Install a C++ compiler, then reinstall nebulajax."
        )
        return False
    return True


def _setup(config: Config, role: Role, pool: Pool, sizes: Sizes) -> Setup:
    pages = sizes.device_pages[role]
    context = min(sizes.context, pool.model.weights.spec.max_positions, pages * PAGE_TOKENS)
    limits = Limits(
        batch_rows=pool.batch_rows,
        shared_rows=BANKS * pool.batch_rows,
        prefill_tokens=tuning_for(config.platform).prefill_tokens,
        long_prefill_tokens=tuning_for(config.platform).long_prefill_tokens,
        depth=config.max_depth,
        pages=pages,
        context=context,
    )
    return Setup(
        role=role,
        weights=pool.model.weights,
        platform=config.platform,
        kernels=config.kernels,
        dtype=pool.model.dtype,
        quantization=pool.model.quantization,
        limits=limits,
        host_pages=sizes.host_pages,
    )


def _nanoseconds(milliseconds: float) -> int:
    return round(milliseconds * 1e6)
