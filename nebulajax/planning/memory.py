"""Sizes each worker's KV, buffers and share of its device, and the host store.

A config that cannot fit is refused here, before any weight loads.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from nebulajax.config import Config
from nebulajax.errors import ConfigError
from nebulajax.hardware.cards import GIB, MIB
from nebulajax.hardware.discovery import Machine
from nebulajax.hardware.tuning import tuning_for
from nebulajax.kv.banks import BANKS
from nebulajax.kv.pages import PAGE_TOKENS, pages_for
from nebulajax.models.spec import EMBEDDING, HEAD, LayerSpec
from nebulajax.planning import modes
from nebulajax.planning.models import Model
from nebulajax.planning.placement import Placement
from nebulajax.planning.state_pages import StatePages, plan_state_pages
from nebulajax.protocol.messages import DRAFT_CATCH_UP, Role, saved_chunk_tokens
from nebulajax.protocol.steps import LAZY_SAVE_TOKENS, MOST_SNAPSHOTS

_PROCESS_BYTES = 600 * MIB  # Python, JAX, compiled programs and activations.
_ACCELERATOR_PROCESS_BYTES = 2 * GIB  # With the driver's libraries, and a tensor on its way.
_CUDA_PROCESS_BYTES = 768 * MIB  # On the card, outside JAX's share: context, code and graphs.
_LOGIT_COPIES = 5  # Alive at once while sampling.
_SPAN_BYTES = 192 * MIB  # Attention's partial results, and the libraries' workspaces.
_SLOT_TOKEN_BYTES = 5  # A token in the slot table, with its share of the page table.
_SLOT_OPTION_BYTES = 10 * 1024  # With its reference.
_STAGING_SHARE = 0.02  # Of a device, at most. Less where weights nearly fill it.
_MOST_PINNED_BYTES = 16 * GIB  # For each store. Pinning commits it, and takes seconds.
_CPU_KV_TOKENS = 8192  # A CPU worker has KV for so many, or for one whole context if that is more.
_CPU_STAGING_BUFFERS = 8  # Each is in use until the rounds that were launched before it have run.
_LEAST_TOKENS = 256
_CPU_STATE_BYTES = 2 * GIB
_SNAPSHOTS_A_REQUEST = 4
_LEAST_KEPT_KV = 0.9  # The share that must be left beside a larger chunk of prefill.
_MOST_DRAFT_CHUNK = 2048
_SMALL_PIECES_TOKENS = 320  # In the smaller pieces of one save.

Models = Mapping[Role, Model]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Allowance:
    """What one model may use of each of a worker's devices."""

    weight_bytes: int
    prefill_tokens: int  # The largest chunk.
    job_bytes: int = 0  # Its slots and logits, and on an accelerator its jobs' temporaries.
    staging_buffers: int
    staging_bytes: int = 0
    state_plan: StatePages

    @property
    def token_bytes(self) -> int:
        return self.state_plan.token_bytes

    @property
    def fixed_bytes(self) -> int:
        spare_page = PAGE_TOKENS * self.token_bytes
        return (
            self.weight_bytes
            + self.job_bytes
            + self.staging_bytes
            + spare_page
            + self.state_plan.nbytes
        )


Allowances = Mapping[Placement, Mapping[Role, Allowance]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Budget:
    """One worker's."""

    models: Mapping[Role, Allowance]
    pages: int  # For each of them.
    share_bytes: int = 0  # Of an accelerator.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sizes:
    context: int
    budgets: Mapping[Placement, Budget]
    host_pages: int
    host_snapshots: int
    pinned_pages: int  # Of each store, for GPUs.


def plan_memory(
    config: Config,
    machine: Machine,
    models: Models,
    placements: Sequence[Placement],
    max_active: int,
    host_pages: int | None = None,
) -> Sizes:
    """`host_pages` is the size of the host's stores, if it has them already."""
    longest = _longest_context(config, models[Role.TARGET], placements)
    least = _round_up(config.max_model_len or min(longest, _LEAST_TOKENS))
    useful = max_active * _round_up(longest)
    host_token_bytes = sum(model.token_bytes for model in models.values() if model.has_kv)
    least_host_bytes = 0 if host_pages else (config.host_kv_tokens or least) * host_token_bytes

    budgets: dict[Placement, Budget] = {}

    def allowances(devices: tuple[int, ...], chunk_tokens: int | None) -> Allowances:
        return {
            placement: {
                role: _allowance(config, role, models[role], placement, longest, chunk_tokens)
                for role in placement.rows
            }
            for placement in placements
            if placement.devices == devices
        }

    def share(devices: tuple[int, ...], chunk_tokens: int | None) -> dict[Placement, Budget]:
        free_bytes = min(machine.devices[device].free_bytes for device in devices)
        sharing = allowances(devices, chunk_tokens)
        return _share_accelerator(config, free_bytes, sharing, least, useful, max_active)

    spare = machine.free_host_bytes
    for devices in {placement.devices for placement in placements} - {()}:
        shared = _with_largest_chunks(functools.partial(share, devices), longest)
        budgets |= shared
        spare -= len(shared) * _ACCELERATOR_PROCESS_BYTES
        spare -= sum(each.staging_bytes for own in shared.values() for each in own.models.values())

    on_cpu = allowances((), None)
    held = [each for own in on_cpu.values() for each in own.values()]
    token_bytes = sum(each.token_bytes for each in held)
    spare -= len(on_cpu) * _PROCESS_BYTES + sum(each.weight_bytes + each.job_bytes for each in held)
    on_cpu = _with_state_pages(on_cpu, min(spare // 4, _CPU_STATE_BYTES), max_active)
    spare -= sum(each.state_plan.nbytes for own in on_cpu.values() for each in own.values())
    if (shortfall := (config.kv_tokens or least) * token_bytes + least_host_bytes - spare) > 0:
        raise _too_little(
            machine.free_host_bytes,
            shortfall,
            "host memory",
            "Use a smaller model or fewer workers, or lower max_model_len, kv_tokens or "
            "host_kv_tokens.",
        )
    if on_cpu:
        # As much is left for the host store. Both take their memory only as it is used.
        room = (spare - least_host_bytes) * 3 // 7
        # A power of two, or each start would find other free memory, and compile afresh.
        share = 2 ** int(math.log2(max(room // token_bytes, 1)))
        wanted = max(_CPU_KV_TOKENS, _round_up(longest))
        tokens = config.kv_tokens or max(min(share, wanted, useful), least)
        budgets |= {
            each: Budget(models=on_cpu[each], pages=tokens // PAGE_TOKENS) for each in on_cpu
        }
        spare -= tokens * token_bytes

    state_bytes = sum(m.weights.spec.state_bytes(m.depth + 1) for m in models.values())
    snapshots = state_bytes and min(
        max(spare, 0) // 3 // state_bytes, _SNAPSHOTS_A_REQUEST * max_active
    )
    spare -= snapshots * state_bytes
    host_tokens = config.host_kv_tokens or max(
        min(spare * 3 // 4 // host_token_bytes, useful), least
    )
    host_pages = host_pages or host_tokens // PAGE_TOKENS
    pages = min([host_pages, *(own.pages for own in budgets.values() if Role.TARGET in own.models)])
    if config.max_model_len and pages * PAGE_TOKENS < config.max_model_len:
        raise ConfigError(
            f"The KV holds {pages * PAGE_TOKENS} tokens, fewer than max_model_len="
            f"{config.max_model_len}; lower it, or raise kv_tokens and host_kv_tokens to {least} "
            "or more."
        )
    widest = max(model.token_bytes for model in models.values())
    pinned_tokens = min(_MOST_PINNED_BYTES // widest, max(spare, 0) // 4 // host_token_bytes)
    return Sizes(
        context=min(longest, pages * PAGE_TOKENS),
        budgets=budgets,
        host_pages=host_pages,
        host_snapshots=snapshots,
        pinned_pages=min(pinned_tokens // PAGE_TOKENS, host_pages),
    )


def _with_largest_chunks(
    share: Callable[[int | None], dict[Placement, Budget]], longest: int
) -> dict[Placement, Budget]:
    """One accelerator's budgets. A larger chunk may cost a little KV, but none of the context."""
    usual = share(None)
    placement, least = next(iter(usual.items()))
    for chunk_tokens in tuning_for(placement.card.platform).larger_prefill_tokens:
        with contextlib.suppress(ConfigError):
            budgets = share(chunk_tokens)
            pages = budgets[placement].pages
            keeps_context = pages >= min(least.pages, pages_for(longest))
            keeps_states = all(
                budgets[placement].models[role].state_plan.requests
                >= _LEAST_KEPT_KV * allowance.state_plan.requests
                for role, allowance in least.models.items()
            )
            is_useful = chunk_tokens <= pages * PAGE_TOKENS // 2
            if (
                keeps_context
                and keeps_states
                and is_useful
                and pages >= _LEAST_KEPT_KV * least.pages
            ):
                return budgets
    return usual


def _with_state_pages(
    sharing: Allowances, nbytes: int, max_active: int
) -> dict[Placement, dict[Role, Allowance]]:
    """They share `nbytes`, so that each has state pages for about as many requests."""
    total = sum(each.state_plan.request_bytes for own in sharing.values() for each in own.values())

    def sized(own: Allowance, placement: Placement, role: Role) -> Allowance:
        share = nbytes * own.state_plan.request_bytes // max(total, 1)
        most = max_active if placement.devices else min(max_active, BANKS * placement.rows[role])
        return dataclasses.replace(
            own, state_plan=own.state_plan.within(share, most, is_steady=not placement.devices)
        )

    return {
        at: {role: sized(e, at, role) for role, e in own.items()} for at, own in sharing.items()
    }


def _share_accelerator(
    config: Config,
    free_bytes: int,
    sharing: Allowances,
    least: int,
    useful: int,
    max_active: int,
) -> dict[Placement, Budget]:
    """Every model on a device gets KV for the same number of tokens."""
    card, shards = next((placement.card, placement.shards) for placement in sharing)
    usable = int(config.gpu_memory_utilization * card.memory_bytes)
    if card.platform == "gpu":
        # In coarse steps, or each start would find other free memory, and compile afresh.
        idle = (free_bytes - _CUDA_PROCESS_BYTES) // (256 * MIB) * 256 * MIB
        others = len(sharing) - 1 + len(sharing) * (shards > 1)  # NCCL's buffers are as large.
        usable = max(min(usable, idle) - others * _CUDA_PROCESS_BYTES, 0)
    held = [each for own in sharing.values() for each in own.values()]
    needed = sum(each.fixed_bytes + (config.kv_tokens or least) * each.token_bytes for each in held)
    sharing = _with_state_pages(sharing, (usable - needed) * 2 // 3, max_active)
    held = [each for own in sharing.values() for each in own.values()]
    room = usable - sum(each.fixed_bytes for each in held)
    token_bytes = sum(each.token_bytes for each in held)
    if (shortfall := (config.kv_tokens or least) * token_bytes - room) > 0:
        weights = sum(each.weight_bytes for each in held)
        remedy = f"The weights take {weights / GIB:.1f} GiB; use a smaller model"
        remedy += (
            ", or fewer workers on the card." if len(held) > 1 else ", or raise target_devices."
        )
        if (fitting := room // token_bytes // PAGE_TOKENS * PAGE_TOKENS) > 0:
            option = "kv_tokens" if config.kv_tokens else "max_model_len"
            remedy = f"Lower {option} to {fitting}."
        elif weights + _SPAN_BYTES + GIB // 2 < usable:
            remedy = "Lower max_target_batch, max_draft_batch or depth."
        if free_bytes < 0.9 * card.memory_bytes:
            held_gib = (card.memory_bytes - free_bytes) / GIB
            remedy += f" Other programs hold {held_gib:.1f} GiB, with any encoder of ours."
        raise _too_little(usable, shortfall, f"each {card.name}", remedy)
    pages = (config.kv_tokens or min(room // token_bytes, useful)) // PAGE_TOKENS
    unused = room - pages * PAGE_TOKENS * token_bytes
    return {
        placement: Budget(
            models=own,
            pages=pages,
            share_bytes=unused // len(sharing)
            + sum(m.fixed_bytes + pages * PAGE_TOKENS * m.token_bytes for m in own.values()),
        )
        for placement, own in sharing.items()
    }


def _allowance(
    config: Config,
    role: Role,
    model: Model,
    placement: Placement,
    context: int,
    chunk_tokens: int | None,
) -> Allowance:
    """`nebulajax check` holds these estimates against what the compiler reports."""
    card = placement.card
    spec = model.weights.spec
    rows = placement.rows[role]
    tuning = tuning_for(card.platform)
    chunk_tokens = chunk_tokens or tuning.prefill_tokens
    if role is Role.DRAFT:
        chunk_tokens = min(chunk_tokens, _MOST_DRAFT_CHUNK)
    elif spec.images and spec.images.whole_tokens:  # A ring must also hold what is not yet saved.
        chunk_tokens = max(chunk_tokens, spec.images.whole_tokens + LAZY_SAVE_TOKENS + PAGE_TOKENS)
    round_tokens = rows * (model.depth + 1)
    shards = placement.shards if placement.devices else 1
    # A chunk that is piggybacked on a verify job is no larger than one that runs alone.
    most_proposals = max(model.depth, model.lookup_depth)
    state_plan = plan_state_pages(model, shards, context, most_proposals, chunk_tokens)
    slots = modes.slots(config.mode, rows, modes.max_active_of(config), context)
    slot_table = slots * (_SLOT_TOKEN_BYTES * context + _SLOT_OPTION_BYTES)
    if not placement.devices:
        kept_logits = round_tokens * spec.vocab_size * 4 if role is Role.TARGET else 0
        job_bytes = slot_table + kept_logits
        return Allowance(
            weight_bytes=model.weight_bytes,
            prefill_tokens=chunk_tokens,
            job_bytes=job_bytes,
            staging_buffers=_CPU_STAGING_BUFFERS,
            state_plan=state_plan,
        )
    is_packed = config.kernels != "xla" and model.dtype != "float32"
    weight_bytes = model.weights.placed_bytes(shards, tuning.packed_tile if is_packed else (1, 1))
    # One half of each is on every device. New ones are loaded beside the old.
    weight_bytes += model.adapter_bytes * (shards + 1) // shards
    token_bytes = model.token_bytes // shards
    is_draft = role is Role.DRAFT
    logits = (rows if is_draft else max(round_tokens, tuning.scoring_tokens)) * spec.vocab_size * 4
    pass_tokens = max(chunk_tokens, rows * DRAFT_CATCH_UP if is_draft else round_tokens)
    if spec.head:  # A block's logits are made at once, but sampled a slot at a time.
        pass_tokens = max(pass_tokens, rows * max(spec.block, model.depth + DRAFT_CATCH_UP))
        logits += logits * model.depth * bool(spec.block) * 2 // _LOGIT_COPIES
    if not is_draft:  # Its passes have both.
        pass_tokens = chunk_tokens + round_tokens
    widest = max(_widest_activations(layer, spec.hidden_size) for layer in spec.layers)
    activations = 4 * pass_tokens * (widest + 4 * spec.hidden_size + spec.image_vector_size)
    snapshots = (BANKS * MOST_SNAPSHOTS + 1) * state_plan.state_bytes
    # Each bank has a save on its way to the host.
    new_kv = (
        BANKS
        * (saved_chunk_tokens(chunk_tokens) + round_tokens + _SMALL_PIECES_TOKENS)
        * token_bytes
    )
    widened = _widened_bytes(model) // placement.shards
    # Enough buffers to keep the link busy for as long as a job runs.
    job_ns = weight_bytes / card.memory_bytes_per_ns * (model.depth + 1 if is_draft else 1)
    most = _STAGING_SHARE * min(card.memory_bytes, 3 * (card.memory_bytes - weight_bytes))
    wanted = min(job_ns * card.link_bytes_per_ns, most)
    buffers = max(math.ceil(wanted / tuning.chunk_bytes), 2)
    # Logits are made beside those that the last round left. Where XLA widens its matrices, the
    # compiler reports more than either alone.
    sampling = max(_LOGIT_COPIES * logits + widened // 2, 2 * logits + widened)
    # A target's layers are a program of their own, and a draft's are in one with its sampling.
    temporaries = (
        sampling + activations if is_draft else max(sampling, 2 * logits + widened + activations)
    )
    return Allowance(
        weight_bytes=weight_bytes,
        prefill_tokens=chunk_tokens,
        job_bytes=temporaries + snapshots + new_kv + slot_table + _SPAN_BYTES,
        staging_buffers=buffers,
        staging_bytes=buffers * tuning.chunk_bytes * 9 // 8,  # Each has a small one beside it.
        state_plan=state_plan,
    )


def _widest_activations(layer: LayerSpec, hidden: int) -> int:
    """The values that one token has alive at once."""
    experts = layer.experts.chosen * (6 * layer.experts.size + 3 * hidden) if layer.experts else 0
    return experts + (3 * layer.mlp.size if layer.mlp else 0)


def _widened_bytes(model: Model) -> int:
    """XLA makes a whole quantized matrix wide before it multiplies, but only one at a time."""
    spec = model.weights.spec
    schemes = model.weights.schemes
    has_head = (EMBEDDING if spec.tied_embeddings else HEAD) in schemes
    size = max(part.size for layer in spec.layers for part in (layer.mlp, layer.experts) if part)
    outputs = max(2 * size * bool(schemes), spec.vocab_size * has_head)
    return outputs * spec.hidden_size * np.dtype(model.dtype).itemsize


def _longest_context(config: Config, target: Model, placements: Sequence[Placement]) -> int:
    positions = target.weights.spec.max_positions
    if (config.max_model_len or 0) > positions:
        raise ConfigError(
            f"max_model_len={config.max_model_len} is beyond the {positions} positions of "
            f"{config.model}; lower it."
        )
    rows = [each.longest_row(Role.TARGET) for each in placements if Role.TARGET in each.rows]
    listed = min(rows, default=positions)
    if (config.max_model_len or 0) > listed:
        raise ConfigError(
            f"At this batch size the attention kernel takes {listed} tokens a request; lower "
            "max_model_len or max_target_batch."
        )
    return config.max_model_len or min(positions, listed)


def _too_little(available: int, shortfall: int, where: str, remedy: str) -> ConfigError:
    return ConfigError(
        f"Too little memory: this config needs {(available + shortfall) / GIB:.1f} GiB of {where}, "
        f"and {available / GIB:.1f} GiB is free. {remedy}"
    )


def _round_up(tokens: int) -> int:
    return pages_for(tokens) * PAGE_TOKENS
