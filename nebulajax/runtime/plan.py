"""Turns a config into what the scheduler and each worker are started with."""

import dataclasses
import logging
from collections.abc import Mapping

from nebulajax.config import Config
from nebulajax.errors import ConfigError
from nebulajax.kernels.cpu.library import find_library
from nebulajax.kv.banks import BANKS
from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.models.checkpoint import Checkpoint, open_checkpoint
from nebulajax.models.weights import Weights
from nebulajax.protocol import Limits, Role, Setup
from nebulajax.runtime.devices import Machine, worker_environment
from nebulajax.runtime.memory import Pool, Sizes, plan_memory
from nebulajax.sched.cost import Profile
from nebulajax.sched.interface import Settings, WorkerSpec
from nebulajax.tuning import Tuning, tuning_for

_log = logging.getLogger(__name__)

_ACTIVE_BATCHES = 4  # Admitting more than this many for each worker only takes memory.


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorkerPlan:
    setup: Setup
    environment: Mapping[str, str] = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    model: str
    target: Checkpoint
    context: int
    workers: tuple[WorkerPlan, ...]
    token_bytes: Mapping[Role, int]
    settings: Settings


def make_plan(config: Config, machine: Machine) -> Plan:
    """`config` comes from `settle_config`."""
    target = open_checkpoint(config.model)
    pools = _pools(config, target)
    max_active = _ACTIVE_BATCHES * sum(len(p.devices) * p.batch_rows for p in pools.values())
    sizes = plan_memory(config, machine, pools, max_active)
    if not config.max_model_len and sizes.context < target.weights.spec.max_positions:
        _log.warning(
            "The context is %d tokens, which is what the KV holds; set max_model_len for more.",
            sizes.context,
        )

    native = _has_native_kernels(config)
    workers, specs = [], []
    for role, pool in pools.items():
        setup = _setup(config, role, pool, sizes)
        profile = _roofline_profile(pool, tuning_for(config.platform))
        for device in pool.devices:
            environment = worker_environment(config.platform, device, native_threads=native)
            workers.append(WorkerPlan(setup=setup, environment=environment))
            specs.append(WorkerSpec(role=role, limits=setup.limits, profile=profile))
    settings = Settings(
        workers=tuple(specs),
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


def _pools(config: Config, target: Checkpoint) -> dict[Role, Pool]:
    def pool(weights: Weights, first: int, count: int, rows: int | None) -> Pool:
        assert rows is not None
        devices = range(first, first + count)
        return Pool(
            weights=weights, dtype=_dtype(config, weights), devices=devices, batch_rows=rows
        )

    pools = {}
    if config.draft_model is not None:
        draft = open_checkpoint(config.draft_model)
        if difference := target.tokenizer.first_difference(draft.tokenizer):
            raise ConfigError(
                f"{config.model} and {config.draft_model} have different tokenizers "
                f"({difference}); choose a draft_model from the target's family."
            )
        pools[Role.DRAFT] = pool(draft.weights, 0, config.draft_workers, config.max_draft_batch)
    pools[Role.TARGET] = pool(
        target.weights, config.draft_workers, config.target_workers, config.max_target_batch
    )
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


def _roofline_profile(pool: Pool, tuning: Tuning) -> Profile:
    """A pass takes as long as reading the weights or multiplying by them, whichever is longer."""
    read_ns = pool.weights.nbytes / tuning.memory_bytes_per_ns
    token_ns = 2 * pool.weights.spec.parameters / tuning.flops_per_ns
    return Profile(
        pass_ns=tuple((2**n, int(max(read_ns, 2**n * token_ns)) + 1) for n in range(11)),
        context_token_ns=pool.token_bytes / tuning.memory_bytes_per_ns,
        kv_token_bytes=pool.token_bytes,
        link_bytes_per_ns=tuning.link_bytes_per_ns,
        link_latency_ns=tuning.link_latency_ns,
    )


def _nanoseconds(milliseconds: float) -> int:
    return round(milliseconds * 1e6)
