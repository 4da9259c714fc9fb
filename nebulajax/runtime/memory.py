"""Sizes the KV on each worker and in the host store, or refuses before any weight loads."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from nebulajax.config import Config
from nebulajax.errors import ConfigError
from nebulajax.kv.banks import BANKS
from nebulajax.kv.pages import PAGE_TOKENS, pages_for
from nebulajax.protocol import Role
from nebulajax.runtime.devices import Machine
from nebulajax.runtime.models import Model
from nebulajax.tuning import GIB, MIB, tuning_for

_PROCESS_BYTES = 600 * MIB  # Python, JAX, compiled programs and activations.
_LOGIT_COPIES = 6  # Alive at once while sampling.
_CPU_KV_TOKENS = 8192  # A CPU worker's pool is resident from the start, so it is kept modest.
_LEAST_TOKENS = 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pool:
    """The workers of one role."""

    model: Model
    devices: Sequence[int]
    batch_rows: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sizes:
    context: int
    device_pages: Mapping[Role, int]
    host_pages: int


def plan_memory(
    config: Config, machine: Machine, pools: Mapping[Role, Pool], max_active: int
) -> Sizes:
    longest = _longest_context(config, pools[Role.TARGET])
    least = _round_up(config.max_model_len or min(longest, _LEAST_TOKENS))
    host_token_bytes = sum(pool.model.token_bytes for pool in pools.values())
    least_host_bytes = (config.host_kv_tokens or least) * host_token_bytes
    workers = {device for pool in pools.values() for device in pool.devices}
    spare = machine.free_host_bytes - len(workers) * _PROCESS_BYTES

    useful = max_active * _round_up(longest)

    if config.platform == "cpu":
        token_bytes = sum(len(pool.devices) * pool.model.token_bytes for pool in pools.values())
        spare -= sum(len(pool.devices) * pool.model.weight_bytes for pool in pools.values())
        _require(
            (config.kv_tokens or least) * token_bytes + least_host_bytes - spare,
            machine.free_host_bytes,
            "host memory",
        )
        # A power of two, or each start would find other free memory, and compile afresh.
        share = 2 ** int(math.log2(max((spare - least_host_bytes) // 2 // token_bytes, 1)))
        wanted = min(share, _CPU_KV_TOKENS, useful)
        tokens = dict.fromkeys(pools, config.kv_tokens or max(wanted, least))
        spare -= tokens[Role.TARGET] * token_bytes
    else:
        tokens = {}
        for role, pool in pools.items():
            memory = min(machine.device_bytes[device] for device in pool.devices)
            sharing = [each for each in pools.values() if each.devices == pool.devices]
            room = memory - sum(p.model.weight_bytes + _working_bytes(config, p) for p in sharing)
            token_bytes = sum(each.model.token_bytes for each in sharing)
            needed = (config.kv_tokens or least) * token_bytes
            _require(needed - room, memory, f"a {role} worker's device memory")
            tokens[role] = config.kv_tokens or min(room // token_bytes, useful)
        _require(least_host_bytes - spare, machine.free_host_bytes, "host memory")

    share = min(spare * 3 // 4 // host_token_bytes, useful)
    host_tokens = config.host_kv_tokens or max(share, least)
    held = min(tokens[Role.TARGET], host_tokens) // PAGE_TOKENS * PAGE_TOKENS
    if config.max_model_len and held < config.max_model_len:
        raise ConfigError(
            f"The KV holds {held} tokens, fewer than max_model_len={config.max_model_len}; "
            f"lower it, or raise kv_tokens and host_kv_tokens to {least} or more."
        )
    return Sizes(
        context=min(longest, held),
        device_pages={role: count // PAGE_TOKENS for role, count in tokens.items()},
        host_pages=host_tokens // PAGE_TOKENS,
    )


def _longest_context(config: Config, target: Pool) -> int:
    positions = target.model.weights.spec.max_positions
    if (config.max_model_len or 0) > positions:
        raise ConfigError(
            f"max_model_len={config.max_model_len} is beyond the {positions} positions of "
            f"{config.model}; lower it."
        )
    return config.max_model_len or positions


def _working_bytes(config: Config, pool: Pool) -> int:
    """What an accelerator needs besides weights and KV."""
    tuning = tuning_for(config.platform)
    logits = pool.batch_rows * (config.max_depth + 1) * pool.model.weights.spec.vocab_size * 4
    staging = BANKS * tuning.staging_buffers * tuning.chunk_bytes
    new_kv = BANKS * max(tuning.prefill_tokens, pool.batch_rows * (config.max_depth + 1))
    return _LOGIT_COPIES * logits + staging + new_kv * pool.model.token_bytes + 256 * MIB


def _require(shortfall: int, available: int, where: str) -> None:
    if shortfall > 0:
        raise ConfigError(
            f"Too little memory: this config needs {(available + shortfall) / GIB:.1f} GiB of "
            f"{where}, and {available / GIB:.1f} GiB is free. Use a smaller model or fewer "
            "workers, or lower max_model_len, kv_tokens or host_kv_tokens."
        )


def _round_up(tokens: int) -> int:
    return pages_for(tokens) * PAGE_TOKENS
