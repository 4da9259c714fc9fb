"""Turns a config into what the scheduler and each worker are started with."""

import dataclasses
import logging
from collections.abc import Mapping

from nebulajax import deployment
from nebulajax.config import Config
from nebulajax.errors import ConfigError
from nebulajax.kernels.cpu.library import find_library
from nebulajax.kv.banks import BANKS
from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.models.checkpoint import Checkpoint, open_checkpoint
from nebulajax.models.weights import Weights
from nebulajax.profile import ModelProfile, Point, read_profile
from nebulajax.protocol import Limits, Role, Setup, Start
from nebulajax.runtime.devices import Machine, cores_of, worker_environment
from nebulajax.runtime.memory import Pool, Sizes, plan_memory
from nebulajax.sched.interface import ModelSlot, Settings
from nebulajax.tuning import Tuning, tuning_for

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
    target = open_checkpoint(config.model)
    roles = deployment.worker_roles(config.mode, config.draft_workers, config.target_workers)
    assert config.max_draft_batch and config.max_target_batch
    rows = deployment.batch_rows(config.mode, config.max_draft_batch, config.max_target_batch)
    pools = _pools(config, target, roles, rows)
    max_active = deployment.max_active_requests(roles, rows)
    sizes = plan_memory(config, machine, pools, max_active)
    if not config.max_model_len and sizes.context < target.weights.spec.max_positions:
        _log.warning(
            "The context is %d tokens, which is what the KV holds; set max_model_len for more.",
            sizes.context,
        )

    native = _has_native_kernels(config)
    setups = {role: _setup(config, role, pool, sizes) for role, pool in pools.items()}
    profile, tuning = config.profile and read_profile(config.profile), tuning_for(config.platform)
    slots = {
        role: ModelSlot(
            limits=setups[role].limits,
            profile=profile.of(role) if profile else _roofline_profile(pool, tuning),
        )
        for role, pool in pools.items()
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
    )
    return Plan(
        model=config.model,
        target=target,
        context=sizes.context,
        workers=tuple(workers),
        token_bytes={role: pool.token_bytes for role, pool in pools.items()},
        settings=settings,
    )


def _pools(
    config: Config, target: Checkpoint, roles: list[tuple[Role, ...]], rows: Mapping[Role, int]
) -> dict[Role, Pool]:
    def pool(role: Role, weights: Weights) -> Pool:
        devices = [index for index, held in enumerate(roles) if role in held]
        return Pool(
            weights=weights, dtype=_dtype(config, weights), devices=devices, batch_rows=rows[role]
        )

    pools = {}
    if config.draft_model is not None:
        draft = open_checkpoint(config.draft_model)
        if difference := target.tokenizer.first_difference(draft.tokenizer):
            raise ConfigError(
                f"{config.model} and {config.draft_model} have different tokenizers "
                f"({difference}); choose a draft_model from the target's family."
            )
        pools[Role.DRAFT] = pool(Role.DRAFT, draft.weights)
    pools[Role.TARGET] = pool(Role.TARGET, target.weights)
    return pools


def _dtype(config: Config, weights: Weights) -> str:
    """`auto` never rounds the weights. The CPU computes in float32 at no extra cost."""
    if config.dtype != "auto":
        return config.dtype
    native = {"cpu": (), "tpu": ("bfloat16",), "gpu": ("bfloat16", "float16")}[config.platform]
    return weights.dtype if weights.dtype in native else "float32"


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
    context = min(sizes.context, pool.weights.spec.max_positions, pages * PAGE_TOKENS)
    limits = Limits(
        batch_rows=pool.batch_rows,
        shared_rows=BANKS * pool.batch_rows,
        prefill_tokens=tuning_for(config.platform).prefill_tokens,
        depth=config.depth,
        pages=pages,
        context=context,
    )
    return Setup(
        role=role,
        weights=pool.weights,
        platform=config.platform,
        kernels=config.kernels,
        dtype=pool.dtype,
        limits=limits,
        host_pages=sizes.host_pages,
    )


def _roofline_profile(pool: Pool, tuning: Tuning) -> ModelProfile:
    """A pass takes as long as reading the weights or multiplying by them, whichever is longer."""
    read_ns = pool.weights.nbytes / tuning.memory_bytes_per_ns
    token_ns = 2 * pool.weights.spec.parameters / tuning.flops_per_ns
    curve = tuple(Point(tokens=2**n, ms=max(read_ns, 2**n * token_ns) / 1e6) for n in range(11))
    return ModelProfile(
        model="",
        decode=curve,
        prefill=curve,
        context_token_ns=pool.token_bytes / tuning.memory_bytes_per_ns,
        weight_bytes=pool.weights.nbytes,
        kv_token_bytes=pool.token_bytes,
        restore_gb_per_s=tuning.link_bytes_per_ns,
        write_back_gb_per_s=tuning.link_bytes_per_ns,
        copy_latency_ms=tuning.link_latency_ns / 1e6,
    )


def _nanoseconds(milliseconds: float) -> int:
    return round(milliseconds * 1e6)
